"""Runs float32 contractions (matmul, convolution, attention) on half operands. docs/precision.md has the rules."""

import numpy as np

from gpuep.ir import primitives as p
from gpuep.ir.composites import FEW_QUERIES
from gpuep.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.graph import VIEWS, Graph, Value, is_weight, topological
from gpuep.ir.guards import less
from gpuep.ir.passes.matching import is_reduction, number
from gpuep.ir.rewrite import rebuild, with_inputs

_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}
_OPERAND_COUNTS = {"matmul": 2, "conv": 2, "attention": 3}  # A bias or a mask follows them, and stays float32.
# A shallower product gains nothing, and is usually arithmetic on positions or coordinates that needs its digits.
_LEAST_DEPTH = 8


def lower_precision(graph: Graph, precision: str) -> Graph:
    if precision not in _TYPES:
        return graph
    return rebuild(graph, _Narrowing(graph, _TYPES[precision]).narrow_contractions)


class _Narrowing:
    def __init__(self, graph: Graph, dtype: DType) -> None:
        self.dtype = dtype
        self.users = graph.users()
        self.values = [value for value in self.users if not is_weight(value)]
        self.given = self._given()
        self.pinned = self.given | set(topological(graph.outputs, lambda value: value.primitive not in VIEWS))
        self.contractions = {value for value in self.values if self._gains(value)}
        self.stored = self._stored()
        self.halves: dict[Value, Value] = {}  # The narrow form of each stored value.

    def _given(self) -> set[Value]:
        """Inputs and constants, and views that show any. They are in memory as float32 whatever this pass does."""
        given: set[Value] = set()
        for value in self.users:
            if value.key or not value.inputs or (value.primitive in VIEWS and not given.isdisjoint(value.inputs)):
                given.add(value)
        return given

    def _gains(self, value: Value) -> bool:
        operands = _operands(value)
        if not operands or any(each.dtype != FLOAT32 for each in (value, *operands)):
            return False
        depth = operands[0].shape[-1]
        if value.primitive == "matmul" and isinstance(depth, int) and depth < _LEAST_DEPTH:
            return False
        # A few queries read a float32 cache about once, so converting the cache would cost more than it saves.
        if value.primitive == "attention" and operands[1] in self.given and not less(FEW_QUERIES, value.shape[2]):
            return False
        return self.dtype != FLOAT16 or all(_fits_float16(each) for each in operands)

    def _moves(self, value: Value) -> bool:
        """Whether the value only picks among elements that can be stored narrow, so that rounding may come first."""
        if value.primitive == "pad" and value.attributes["fill"] not in (0, -np.inf):
            return False
        pools = is_reduction(value, "maximum") and value.inputs[0].primitive == "window"
        picks = pools or value.primitive in VIEWS or value.primitive == "gather"
        return picks and self.pinned.isdisjoint(_data(value))

    def _stored(self) -> set[Value]:
        """The values that exist only in the narrow type."""
        fed = {operand for value in self.contractions for operand in _operands(value)} - self.pinned
        for value in reversed(self.values):
            if value in fed and self._moves(value):
                fed.update(_data(value))
        convolutions = {value for value in self.contractions if value.primitive == "conv"}
        stored = set(fed)
        for value in reversed(self.values):
            if value not in self.contractions or value in stored:
                continue
            # Libraries add a residual only if it has the result's type, and have no convolution of mixed types.
            result, reader = value, self._follower(value)
            residual = _other_term(reader, value)
            shortcut = residual in convolutions and value in convolutions
            if reader and residual and (residual in fed or shortcut):
                stored.add(residual)
                result, reader = reader, self._follower(reader)
            if reader and result not in fed and reader.operation == "maximum" and 0 in map(number, reader.inputs):
                result = reader
            if value in convolutions or (residual in fed and result not in self.pinned):
                stored.add(result)
        return stored

    def _follower(self, value: Value) -> Value | None:
        return self.users[value][0] if len(self.users[value]) == 1 else None

    def narrow_contractions(self, old: Value, inputs: list[Value]) -> Value:
        if old in self.stored and self._moves(old):
            halves = [self.halves[operand] for operand in _data(old)]
            operands = [*halves, *inputs[len(halves) :]]
            self.halves[old] = old.builder.add(old.primitive, operands, old.shape, self.dtype, **old.attributes)
            # Padding may be infinite, which no checked cast must meet.
            if old.primitive in VIEWS - {"concat"}:
                return with_inputs(old, inputs)
            return self._cast(self.halves[old], FLOAT32)
        if old in self.contractions:
            for position, operand in enumerate(_operands(old)):
                inputs[position] = self.halves.get(operand) or self._cast(inputs[position], self.dtype)
        new = with_inputs(old, inputs)
        if old not in self.stored:
            return new
        half = self.halves[old] = self._cast(new, self.dtype)
        return new if new.inputs == (half,) else self._cast(half, FLOAT32)

    def _cast(self, value: Value, dtype: DType) -> Value:
        if value.primitive == "cast" and value.inputs[0].dtype == dtype == self.dtype:
            return value.inputs[0]
        if self.dtype != FLOAT16 or value.key is not None:
            return p.cast(value, dtype)
        return value.builder.add("cast", (value,), value.shape, dtype, checked=True)


def _operands(value: Value) -> tuple[Value, ...]:
    return value.inputs[: _OPERAND_COUNTS.get(value.primitive, 0)]


def _other_term(total: Value | None, term: Value) -> Value | None:
    others = [each for each in total.inputs if each is not term] if total and total.operation == "add" else []
    return others[0] if others else None


def _data(value: Value) -> tuple[Value, ...]:
    return value.inputs[:1] if value.primitive == "gather" else value.inputs


def _fits_float16(operand: Value) -> bool:
    """False if the operand shows a constant that would overflow, or whose largest element would lose digits."""
    limits = np.finfo(np.float16)
    for value in topological([operand], lambda value: value.primitive not in VIEWS):
        if value.key is not None and value.primitive not in VIEWS:
            array = evaluate_constant(value)
            peak = max(array.max(), -array.min())
            if not (peak == 0 or limits.smallest_normal <= peak <= limits.max):
                return False
    return True
