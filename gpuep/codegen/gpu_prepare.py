"""Brings matmul and conv into the forms that a GPU runs best."""

from gpuep.codegen.product import as_product, windows
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value, is_weight
from gpuep.ir.guards import hint, less
from gpuep.ir.sizes import product

_FEW_ROWS = 4
_FEW_CHANNELS = 4


def for_gpu(value: Value) -> Value:
    if value.primitive == "conv" and _cuts_patches(value):
        left, weights = windows(value), value.inputs[1]
        left = p.reshape(left, (*value.shape[:-1], -1))
        value = p.matmul(left, p.reshape(weights, (-1, value.shape[-1])), *value.inputs[2:], dtype=value.dtype)
    left, right, *bias = value.inputs
    if value.primitive == "conv" or right.rank == 2:
        right = _with_depth_innermost(right) or right
        value = value.builder.add(value.primitive, (left, right, *bias), value.shape, value.dtype, **value.attributes)
    return _few_rows(value) or value


def sum_of_products(value: Value, left: Value, right: Value, axes: list[int]) -> Value:
    wide = as_product(value).sum_type
    sums = p.reduce("add", p.cast(left, wide) * p.cast(right, wide, at_run_time=right.dtype != wide), axes)
    result = p.cast(p.reshape(sums, value.shape), value.dtype)
    return result + value.inputs[2] if len(value.inputs) > 2 else result


def _cuts_patches(conv: Value) -> bool:
    """Whether the windows tile an image of few channels, as in a vision transformer. Libraries do that slowly."""
    *kernel, channels, _ = conv.inputs[1].shape
    tiles = tuple(kernel) == conv.attributes["strides"] and product(kernel) != 1
    return tiles and conv.attributes["groups"] == 1 and hint(channels) <= _FEW_CHANNELS


def _with_depth_innermost(weights: Value) -> Value | None:
    """Store weights feature by feature: the order that vendor libraries and matrix-vector products both want.

    Quantised weights are reordered as they are stored, before the arithmetic that widens them.
    """
    if is_weight(weights):
        order = (*range(1, weights.rank), 0)
        stored = p.move_axis(weights, -1, 0)
        return weights.builder.add("transpose", (stored,), weights.shape, weights.dtype, order=order, at_run_time=True)
    if weights.primitive not in ("elementwise", "cast") or not _follows_from_weights(weights):
        return None
    inputs = [_with_depth_innermost(operand) or operand for operand in weights.inputs]
    return weights.builder.add(weights.primitive, inputs, weights.shape, weights.dtype, **weights.attributes)


def _follows_from_weights(value: Value, depth: int = 4) -> bool:
    return value.key is not None or (
        depth > 0 and bool(value.inputs) and all(_follows_from_weights(each, depth - 1) for each in value.inputs)
    )


def _few_rows(value: Value) -> Value | None:
    """A product with few rows, as in decoding, is bound by reading its right side, which a reduction does best."""
    left, right = value.inputs[:2]
    if value.primitive != "matmul" or right.rank != 2 or hint(right.shape[0]) < 64:
        return None
    if less(_FEW_ROWS, product(value.shape[:-1])):
        return None
    return sum_of_products(value, p.reshape(left, (*left.shape[:-1], 1, -1)), p.transpose(right, (1, 0)), [-1])
