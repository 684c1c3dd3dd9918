"""Finds softmax that is spelled out. Without the subtracted maximum it overflows differently, so that form stays."""

from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import bare, is_reduction, quotients
from gpuep.ir.rewrite import Readers


def find_softmax(value: Value, readers: Readers) -> Value | None:
    dtype = value.dtype
    for weights, total in quotients(value):
        if weights.operation != "exp" or not is_reduction(total, "add") or bare(total.inputs[0], dtype) is not weights:
            continue
        if weights.inputs[0].operation != "subtract":
            continue
        x, peak = (bare(operand, dtype) for operand in weights.inputs[0].inputs)
        if (
            is_reduction(peak, "maximum")
            and bare(peak.inputs[0], dtype) is x
            and peak.attributes["axes"] == total.attributes["axes"]
            and x.shape == value.shape
            and readers.private(value, x)
        ):
            return p.cast(composites.softmax(x, total.attributes["axes"]), dtype)
    return None
