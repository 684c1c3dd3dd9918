"""Finds log-softmax that is spelled out, which as written rounds the logarithm of a probability near 1 to 0."""

from collections.abc import Sequence

from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import bare, is_reduction, reduces
from gpuep.ir.rewrite import Readers


def log_probabilities(x: Value, axes: Sequence[int]) -> Value:
    shifted = x - p.reduce("maximum", x, axes)
    # The peak's own 1 stays out of the sum, where it would swallow a small remainder.
    is_peak = p.apply("equal", shifted, 0)
    rest = p.reduce("add", p.apply("where", is_peak, 0, p.apply("exp", shifted)), axes)
    return shifted - p.apply("log1p", rest + (p.reduce("add", p.cast(is_peak, x.dtype), axes) - 1))


def find_log_softmax(value: Value, readers: Readers) -> Value | None:
    if value.operation != "subtract":
        return None
    dtype = value.dtype
    shifted, logarithm = (bare(operand, dtype) for operand in value.inputs)
    if shifted.operation != "subtract" or logarithm.operation != "log":
        return None
    x, peak, total = (bare(operand, dtype) for operand in (*shifted.inputs, *logarithm.inputs))
    if not reduces(peak, "maximum", x, dtype) or not is_reduction(total, "add"):
        return None
    weights = bare(total.inputs[0], dtype)
    if (
        weights.operation == "exp"
        and bare(weights.inputs[0], dtype) is shifted
        and total.inputs[0].shape == x.shape
        and peak.attributes["axes"] == total.attributes["axes"]
        and x.shape == value.shape
        and readers.private(value, x)
    ):
        return p.cast(log_probabilities(widen(x), total.attributes["axes"]), dtype)
    return None
