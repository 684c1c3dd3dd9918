"""Finds softmax that is spelled out. Without the subtracted maximum it overflows differently, so that form stays."""

from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import bare, quotients, reduces
from gpuep.ir.rewrite import Readers


def find_softmax(value: Value, readers: Readers) -> Value | None:
    dtype = value.dtype
    for weights, total in quotients(value):
        if weights.operation != "exp" or not reduces(total, "add", weights, dtype):
            continue
        if weights.inputs[0].operation != "subtract":
            continue
        x, peak = (bare(operand, dtype) for operand in weights.inputs[0].inputs)
        if (
            reduces(peak, "maximum", x, dtype)
            and peak.attributes["axes"] == total.attributes["axes"]
            and x.shape == value.shape
            and readers.private(value, x)
        ):
            return p.cast(composites.softmax(x, total.attributes["axes"]), dtype)
    return None
