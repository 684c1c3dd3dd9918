"""Brings matmul and conv into the forms that a GPU runs best."""

from gpuep.codegen.product import as_product
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType
from gpuep.ir.graph import Value, is_weight
from gpuep.ir.guards import hint, less
from gpuep.ir.rewrite import Readers
from gpuep.ir.sizes import product

_FEW_ROWS = 4
_FEW_CHANNELS = 4


def for_gpu(value: Value) -> Value:
    if value.primitive == "conv" and _cuts_patches(value):
        value = _on_patches(value)
    left, right, *bias = value.inputs
    if value.primitive == "conv" or right.rank == 2:
        right = _with_depth_innermost(right) or right
        value = value.builder.add(value.primitive, (left, right, *bias), value.shape, value.dtype, **value.attributes)
    return _few_rows(value) or value


def narrow_before_gelu(cast: Value, readers: Readers) -> Value | None:
    """No library has an exact GELU, so under fp16 the product before it goes through memory, and best as float16."""
    gelu = cast.inputs[0]
    if not cast.attributes.get("checked") or gelu.operation != "gelu" or not readers.sole(gelu):
        return None
    total = gelu.inputs[0]
    if total.primitive != "matmul" or total.inputs[0].dtype != cast.dtype or not readers.sole(total):
        return None

    def checked(value: Value, dtype: DType) -> Value:
        return value.builder.add("cast", (value,), value.shape, dtype, checked=True)

    return checked(p.apply("gelu", checked(checked(total, cast.dtype), total.dtype)), cast.dtype)


def sum_of_products(value: Value, left: Value, right: Value, axes: list[int]) -> Value:
    wide = as_product(value).sum_type
    sums = p.reduce("add", p.cast(left, wide) * p.cast(right, wide, at_run_time=right.dtype != wide), axes)
    result = p.cast(p.reshape(sums, value.shape), value.dtype)
    return result + value.inputs[2] if len(value.inputs) > 2 else result


def _cuts_patches(conv: Value) -> bool:
    """Whether the windows tile an image of few channels, as in a vision transformer. Libraries do that slowly."""
    *kernel, channels, _ = conv.inputs[1].shape
    tiles = tuple(kernel) == conv.attributes["strides"] and product(kernel) != 1
    padded = any(amount != 0 for amount in (*conv.attributes["before"], *conv.attributes["after"]))
    return tiles and not padded and conv.attributes["groups"] == 1 and hint(channels) <= _FEW_CHANNELS


def _on_patches(conv: Value) -> Value:
    image, weights, *bias = conv.inputs
    # Narrowing comes after the cutting, so that one kernel does both.
    source = image.inputs[0] if image.primitive == "cast" else image
    patches = p.window(source, weights.shape[:-2], conv.attributes["strides"], conv.attributes["dilations"])
    patches = p.reshape(patches, (*conv.shape[:-1], -1))
    if source is not image:
        patches = conv.builder.add("cast", (patches,), patches.shape, image.dtype, **image.attributes)
    return p.matmul(patches, p.reshape(weights, (-1, conv.shape[-1])), bias[0] if bias else None, conv.dtype)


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
