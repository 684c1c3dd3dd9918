"""Orders a graph into steps. Work that goes row by row over the same rows joins one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuep.ir.graph import Graph, Value, is_weight, topological
from gpuep.ir.indexing import SIMPLE_VIEWS
from gpuep.ir.simplify import unbroadcast
from gpuep.ir.sizes import Shape


def operands(value: Value) -> Sequence[Value]:
    """numpy broadcasts by itself."""
    return [unbroadcast(each) for each in value.inputs] if value.primitive == "elementwise" else value.inputs


def is_fresh(value: Value) -> bool:
    """Whether its array is made for it, and so is seen by nobody else."""
    return not is_weight(value) and value.primitive not in SIMPLE_VIEWS - {"pad"} | {"input", "bitcast", "custom"}


@dataclass(eq=False)
class Step:
    values: list[Value]
    domain: Shape = ()  # The largest shape among them.
    leading: int = 0  # How many of its axes can be cut into blocks.
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    spent: list[Value] = field(default_factory=list)  # Inputs that no later step reads.
    own: list[Value] = field(default_factory=list)  # Fresh inputs that no other step reads.

    def join(self, value: Value) -> bool:
        domain, leading = _rows(value)
        leading = min(leading, self.leading)
        is_statistic = len(domain) == len(self.domain) and all(size == 1 for size in domain[leading:])
        if not leading or domain[:leading] != self.domain[:leading] or not (domain == self.domain or is_statistic):
            return False
        self.values.append(value)
        self.leading = leading
        return True


def _rows(value: Value) -> tuple[Shape, int]:
    if value.primitive == "reduce":
        return value.inputs[0].shape, value.attributes["axes"][0]
    return value.shape, value.rank if value.primitive in ("elementwise", "cast") else 0


def order_steps(graph: Graph) -> list[Step]:
    steps: list[Step] = []
    growing: list[Step] = []  # At most one. It comes after all the others.
    members: set[Value] = set()
    for value in topological(graph.outputs, is_weight, operands):
        if value.primitive == "input" or is_weight(value):
            continue
        follows = not members.isdisjoint(operands(value))
        if follows and growing[0].join(value):
            members.add(value)
            continue
        step = Step([value], *_rows(value))
        if follows or (step.leading and not growing):
            steps += growing
            growing, members = ([step], {value}) if step.leading else ([], set())
        if step not in growing:
            steps.append(step)
    steps += growing
    _connect(steps, graph.outputs)
    return steps


def _connect(steps: Sequence[Step], outputs: Sequence[Value]) -> None:
    readers: dict[Value, list[Step | None]] = {}
    for step in steps:
        inside = set(step.values)
        step.inputs = list({each: None for value in step.values for each in operands(value) if each not in inside})
        for value in step.inputs:
            readers.setdefault(value, []).append(step)
    for value in outputs:
        readers.setdefault(value, []).append(None)
    for step in steps:
        step.outputs = [value for value in step.values if value in readers]
        step.spent = [value for value in step.inputs if readers[value][-1] is step]
        step.own = [value for value in step.spent if len(readers[value]) == 1 and is_fresh(value)]
