"""The quantised operators of com.microsoft, as ONNX Runtime's quantisers write them."""

from collections.abc import Callable
from typing import Any

from gpuep import errors
from gpuep.errors import InvalidArgument
from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32
from gpuep.ir.graph import Value
from gpuep.ir.guards import equal, hint
from gpuep.ir.sizes import ceil_divide
from gpuep.ops import activations, pooling, recurrent
from gpuep.ops.fused import MICROSOFT, embed_layer_normalization, plus
from gpuep.ops.fused_attention import self_attention
from gpuep.ops.integer_products import matmul_integer, product_scale
from gpuep.ops.linear import matmul
from gpuep.ops.normalization import trailing_axes
from gpuep.ops.packing import UINT8, look_up, read_as, unpack_bits
from gpuep.ops.quantization import as_real, dequantize, dequantize_blocks, dynamic_quantize_linear, quantize, to_codes
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import channels_first, channels_last


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    context: Context,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = p.cast(matmul_integer(context, a, b, a_zero, b_zero), FLOAT32)
    return plus(p.cast(sums * product_scale(a_scale, b_scale), a_scale.dtype), bias)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    context: Context, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(context, a)
    return matmul_integer_to_float(context, codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    context: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (p.transpose(x, (1, 0)) if transposed else x for x, transposed in ((a, transA), (b, transB)))
    sums = p.cast(plus(matmul_integer(context, a, b, a_zero, b_zero), c), FLOAT32)
    factor = product_scale(a_scale, b_scale) * alpha
    return to_codes(sums * (factor / scale), zero, zero.dtype) if scale and zero else sums * factor


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value | None]:
    projected = matmul_integer_to_float(context, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return self_attention(projected, mask, past, None, **attributes)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(context: Context, *inputs: Any, epsilon: float = 1e-12) -> list[Value]:
    """Five quantised tables and vectors come after the tokens and segments; then the mask, scales and zero points."""
    tokens, segments, codes, mask, scales, zeros = *inputs[:2], inputs[2:7], inputs[7], inputs[8:13], inputs[13:]
    real = [each and dequantize(each, scale, zero) for each, scale, zero in zip(codes, scales, zeros, strict=True)]
    words, places, kinds, scale, shift = real
    return embed_layer_normalization(
        context, tokens, segments, words, places, kinds, scale, shift, mask, epsilon=epsilon
    )


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(context: Context, x: Value, *inputs: Any, **attributes: Any) -> list[Value]:
    """Only the weights are quantised. ONNX Runtime also rounds the input and each step's state to 8 bits."""

    def restore(codes: Value, *parameters: Value) -> Value:
        scale, zero = (p.reshape(each, (codes.shape[0], 1, -1)) for each in parameters)
        return p.move_axis(dequantize(codes, scale, zero), 1, 2)

    weights = restore(inputs[0], *inputs[7:9]), restore(inputs[1], *inputs[9:11])
    return recurrent.lstm(context, x, *weights, *inputs[2:7], **attributes)


def _unpacked(words: Value, bits: int, shape: tuple[Any, ...]) -> Value:
    """Codes as float32. Each row of the shape starts at a new byte."""
    rows = unpack_bits(p.reshape(words, (*shape[:-1], -1)), bits)
    return p.cast(p.narrow(rows, -1, 0, shape[-1]), FLOAT32)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    context: Context,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` allows less precise arithmetic, and does not demand it."""
    if weight_prepacked:
        raise errors.NotImplemented("the weights are prepacked for one kernel; export them with weight_prepacked=0")
    if b.size == 0:
        return plus(p.full(context.builder, (*a.shape[:-1], N), 0, a.dtype), bias)
    shape = (N, ceil_divide(K, block_size))
    if not equal(8 * b.size, N * shape[1] * block_size * bits) or not equal(scales.size, N * shape[1]):
        raise InvalidArgument(
            f"{hint(b.size)} bytes and {hint(scales.size)} scales do not fit {K}x{N} weights "
            f"of {bits} bits in blocks of {block_size}"
        )
    codes, scales = _unpacked(b, bits, (N, shape[1] * block_size)), p.reshape(scales, shape)
    if not zeros:
        zeros = p.full(context.builder, shape, 2 ** (bits - 1), FLOAT32)
    else:
        zeros = _unpacked(zeros, bits, shape) if zeros.dtype == UINT8 else read_as(p.reshape(zeros, shape), FLOAT32)
    if groups:  # The block of each row is listed.
        zeros, scales = (p.gather(each, [p.narrow(groups, 0, 0, K)], 1) for each in (zeros, read_as(scales, FLOAT32)))
        weights = (p.narrow(codes, 1, 0, K) - zeros) * scales
    else:
        weights = p.narrow(dequantize_blocks(codes, scales, zeros, 1, block_size), 1, 0, K)
    return plus(matmul(context, a, p.transpose(p.cast(weights, a.dtype), (1, 0))), bias)


_FLOAT4 = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
# Quantiles of the normal distribution.
_NORMAL4 = (
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_four_bit_floats(
    context: Context,
    a: Value,
    b: Value,
    peaks: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    high_first = p.narrow(p.reshape(unpack_bits(b, 4), (-1, 2)), 1, 1, 2, -1)
    fractions = look_up(_NORMAL4 if quant_type else _FLOAT4, p.narrow(p.reshape(high_first, (-1,)), 0, 0, N * K))
    weights = p.reshape(p.cast(dequantize_blocks(fractions, peaks, None, 0, block_size), a.dtype), (N, K))
    return matmul(context, a, p.transpose(weights, (1, 0)) if transB else weights)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    context: Context,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, quantize_axis = (p.normalize_axis(each, data.rank) for each in (gather_axis, quantize_axis))
    is_packed = data.dtype == UINT8
    codes = p.cast(unpack_bits(data, bits), FLOAT32) if is_packed else as_real(data)
    block = block_size or codes.shape[quantize_axis]
    scales = p.broadcast(
        scales, p.with_size(codes.shape, quantize_axis, ceil_divide(codes.shape[quantize_axis], block))
    )
    if is_packed:
        middle = p.full(context.builder, scales.shape, 2 ** (bits - 1), FLOAT32)
        zeros = _unpacked(zeros, bits, scales.shape) if zeros else middle
    table = dequantize_blocks(codes, scales, zeros and as_real(zeros), quantize_axis, block)
    count = table.shape[axis]
    inside = p.apply("and", p.apply("less_equal", -count, indices), p.apply("less", indices, count))
    rows = p.gather(table, [p.apply("where", inside, indices, 0)], axis)
    inside = p.reshape(inside, (*indices.shape, *[1] * (data.rank - 1 - axis)))
    return p.cast(p.apply("where", inside, rows, 0), scales.dtype)


def _real_operands(inputs: tuple[Any, ...]) -> list[Value]:
    """From triples of codes, scale and zero point."""
    return [dequantize(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]


def _through_real(op_type: str, count: int, function: Callable[..., Value]) -> None:
    """Register an operator that takes triples and then the result's scale and zero point."""

    @operator(op_type, domain=MICROSOFT)
    def quantized(context: Context, *inputs: Any, **attributes: Any) -> Value:
        is_last = attributes.pop("channels_last", 0)
        operands = [channels_first(x) if is_last else x for x in _real_operands(inputs[: 3 * count])]
        result = function(context, *operands, **attributes)
        scale, zero = inputs[3 * count], next(iter(inputs[3 * count + 1 :]), None)
        return quantize(channels_last(result) if is_last else result, scale, zero, inputs[0].dtype)


def _softmax(context: Context, x: Value, *, opset: int, axis: int = -1) -> Value:
    return composites.softmax(x, [axis] if opset >= 13 else trailing_axes(x, axis))


_through_real("QLinearAdd", 2, lambda context, a, b: a + b)
_through_real("QLinearMul", 2, lambda context, a, b: a * b)
_through_real("QLinearSigmoid", 1, lambda context, x: p.apply("sigmoid", x))
_through_real("QLinearLeakyRelu", 1, activations.leaky_relu)
_through_real("QLinearSoftmax", 1, _softmax)
_through_real("QLinearAveragePool", 1, pooling.average_pool)
_through_real("QLinearGlobalAveragePool", 1, pooling.global_average_pool)


@operator("QLinearConcat", domain=MICROSOFT)
def quantized_concat(context: Context, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    return quantize(p.concat(_real_operands(inputs), axis), scale, zero, zero.dtype)


@operator("QLinearWhere", domain=MICROSOFT)
def quantized_where(context: Context, condition: Value, *inputs: Value) -> Value:
    scale, zero = inputs[6:]
    return quantize(p.apply("where", condition, *_real_operands(inputs[:6])), scale, zero, zero.dtype)


@operator("NhwcMaxPool", domain=MICROSOFT)
def channels_last_max_pool(context: Context, x: Value, **attributes: Any) -> Value:
    return channels_last(pooling.max_pool(context, channels_first(x), **attributes)[0])
