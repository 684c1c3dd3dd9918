"""The two ways in which a pass changes a graph. Both return the same object if nothing changed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuep import debug
from gpuep.ir.graph import VIEWS, Graph, Value, is_weight, topological


class Readers:
    """Who reads each value of a graph. Replacing work that something else still reads would only repeat it."""

    def __init__(self, graph: Graph) -> None:
        self.users = graph.users()

    def sole(self, value: Value) -> bool:
        """Whether the value has one reader. The caller counts as a reader of each output."""
        return len(self.users.get(value, ())) == 1

    def private(self, result: Value, operand: Value) -> bool:
        """Whether all that is computed between an operand and a result serves that result alone."""
        inner: set[Value | None] = set()
        for value in topological([result], lambda value: value is operand or is_weight(value)):
            if any(each is operand or each in inner for each in value.inputs):
                inner.add(value)
        return all(inner.issuperset(self.users[value]) for value in inner if value and value is not result)


# A rule gets a value of the graph and returns a replacement of the same shape and type, or None.
Rule = Callable[[Value, Readers], Value | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Replace each value by the first rule that has something for it.

    Rules see the graph as it came. They go from the outputs back, so the largest match wins, and they are applied
    neither to the inside of a match nor to what they make.
    """
    readers = Readers(graph)
    done: dict[Value, Value] = {}
    stack: list[tuple[Value, Value | None]] = [(output, None) for output in reversed(graph.outputs)]
    while stack:
        value, result = stack.pop()
        if result is value:
            done[value] = with_inputs(value, [done[operand] for operand in value.inputs])
        elif result is not None:
            done[value] = done[result]
        elif is_weight(value):
            done[value] = value
        elif value not in done:
            result = _apply(rules, value, readers) if value in readers.users else value
            stack.append((value, result))
            stack.extend((operand, None) for operand in (value.inputs if result is value else [result]))
    return _with_outputs(graph, done, rules)


def rebuild(graph: Graph, make: Callable[[Value, list[Value]], Value]) -> Graph:
    """Go from the inputs forward: `make` gets each value with its rebuilt operands, and returns its replacement."""
    done: dict[Value, Value] = {}
    for value in graph.values():
        graph.builder.origins = value.origins
        done[value] = value if is_weight(value) else make(value, [done[operand] for operand in value.inputs])
    return _with_outputs(graph, done, [make])


def with_inputs(value: Value, inputs: Sequence[Value]) -> Value:
    """The same computation on other operands of the same shapes."""
    if tuple(inputs) == value.inputs:
        return value
    value.builder.origins = value.origins
    return value.builder.add(value.primitive, inputs, value.shape, value.dtype, **value.attributes)


def _apply(rules: Sequence[Rule], value: Value, readers: Readers) -> Value:
    value.builder.origins = value.origins
    for rule in rules:
        result = rule(value, readers)
        if result is not None and result is not value:
            assert (result.rank, result.dtype) == (value.rank, value.dtype), f"{value} cannot become {result}"
            _credit(value, result, readers)
            return result
    return value


def _credit(old: Value, new: Value, readers: Readers) -> None:
    """Give the work in a replacement the ONNX nodes of the work that it replaces."""
    built = dict.fromkeys(topological([new], lambda value: value in readers.users or is_weight(value)))
    replaced = topological([old], lambda value: value in built or is_weight(value))
    origins = [origin for value in replaced if value not in built and value.key is None for origin in value.origins]
    for value in built:
        if value not in readers.users and value.key is None and value.primitive not in VIEWS:
            value.origins = tuple(dict.fromkeys(origins))


def _with_outputs(graph: Graph, done: dict[Value, Value], causes: Sequence[Callable[..., object]]) -> Graph:
    outputs = tuple(done[output] for output in graph.outputs)
    if outputs == graph.outputs:
        return graph
    graph = replace(graph, outputs=outputs)
    debug.report("graph", lambda: f"# after {', '.join(cause.__name__ for cause in causes)}\n{graph}\n")
    return graph
