"""Runs a rule over a graph. Every pass is a rule."""

from collections.abc import Callable
from dataclasses import replace

from gpuep import debug
from gpuep.ir.graph import Graph, Value, is_weight, topological

# A rule gets a value whose inputs are already rewritten, and a test for whether a value has a single reader.
# It returns a replacement of the same shape and type, or None.
Rule = Callable[[Value, Callable[[Value], bool]], Value | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """The rewritten graph; the same object if nothing changed."""
    builder = graph.builder
    replacements: dict[Value, Value] = {}
    readers: dict[Value, int] = {}
    for old, users in graph.users().items():
        new = old
        if not is_weight(old):
            builder.origins = old.origins
            inputs = tuple(replacements[operand] for operand in old.inputs)
            if inputs != old.inputs:
                new = builder.add(old.primitive, inputs, old.shape, old.dtype, **old.attributes)
            if (result := rule(new, lambda value: readers.get(value, 1) == 1)) is not None and result is not new:
                assert (result.rank, result.dtype) == (new.rank, new.dtype), f"{new} cannot become {result}"
                _adopt(new, result, readers)
                new = result
        replacements[old] = new
        # A value that stands in for its own reader takes over that reader's readers.
        readers[new] = readers.get(new, 0) + len(users) - any(replacements.get(each) is new for each in old.inputs)
    outputs = tuple(replacements[output] for output in graph.outputs)
    if outputs == graph.outputs:
        return graph
    graph = replace(graph, outputs=outputs)
    debug.report("graph", lambda: f"# after {rule.__name__}\n{graph}\n")
    return graph


def _adopt(old: Value, new: Value, readers: dict[Value, int]) -> None:
    """Count the readers of a replacement's new values, and credit them with the ONNX nodes of what they replace."""
    built = topological([new], lambda value: value in readers or is_weight(value))
    kept = {value for value in built if value in readers}
    matched = topological([old], lambda value: value in kept or is_weight(value) or readers.get(value, 1) > 2)
    origins = [origin for value in matched if value not in kept and value.key is None for origin in value.origins]
    for value in built:
        if value not in kept and value.key is None:
            value.origins = tuple(dict.fromkeys([*origins[-64:], *value.origins]))
            readers[value] = sum(value in reader.inputs for reader in built)
