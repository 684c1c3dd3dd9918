"""Undoes a concat that is only taken apart again, as the indices of GatherND are."""

from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.rewrite import Readers
from gpuep.ir.sizes import Size


def pick_part(value: Value, readers: Readers) -> Value | None:
    if value.primitive != "slice" or value.inputs[0].primitive != "concat" or set(value.attributes["steps"]) != {1}:
        return None
    joined = value.inputs[0]
    axis = joined.attributes["axis"]
    start: Size = 0
    for part in joined.inputs:
        if part.shape == value.shape and value.attributes["starts"] == p.with_size((0,) * value.rank, axis, start):
            return part
        start = start + part.shape[axis]
    return None
