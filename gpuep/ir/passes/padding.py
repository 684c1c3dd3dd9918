"""Moves zero padding into the convolution that reads it."""

from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.passes.transposes import transposition
from gpuep.ir.rewrite import Readers


def fold_padding(value: Value, readers: Readers) -> Value | None:
    if value.primitive != "conv":
        return None
    padded, *parameters = value.inputs
    if order := transposition(padded):
        padded = padded.inputs[0]
    if padded.primitive != "pad" or padded.attributes["fill"] != 0:
        return None
    order = order or tuple(range(padded.rank))
    x = padded.inputs[0]
    if any(padded.shape[axis] != x.shape[axis] for axis in (order[0], order[-1])):
        return None
    offsets, geometry = padded.attributes["before"], dict(value.attributes)
    geometry["before"] = tuple(own + offsets[axis] for own, axis in zip(geometry["before"], order[1:-1], strict=True))
    geometry["after"] = tuple(
        own + padded.shape[axis] - x.shape[axis] - offsets[axis]
        for own, axis in zip(geometry["after"], order[1:-1], strict=True)
    )
    return value.builder.add("conv", (p.transpose(x, order), *parameters), value.shape, value.dtype, **geometry)
