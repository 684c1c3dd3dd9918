"""Keeps a padding mask at one row: exporters give it a row for each query with a test that always holds."""

from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import number
from gpuep.ir.rewrite import Readers


def drop_certain_comparison(value: Value, readers: Readers) -> Value | None:
    """`0 <= arange(n)` is true throughout."""
    if value.operation != "less_equal" or number(value.inputs[0]) != 0:
        return None
    positions = value.inputs[1]
    while positions.primitive in ("reshape", "broadcast") or (
        positions.operation == "add" and number(positions.inputs[1]) == 0
    ):
        positions = positions.inputs[0]
    return p.full(value.builder, value.shape, True, value.dtype) if positions.primitive == "iota" else None
