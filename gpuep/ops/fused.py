"""The com.microsoft operators that stand for a few plain ones, as ONNX Runtime's optimisers write them."""

from collections.abc import Sequence
from typing import Any

from gpuep.errors import InvalidArgument
from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.composites import mean, widen
from gpuep.ir.dtypes import FLOAT32, INT32
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint, less
from gpuep.ops import activations
from gpuep.ops.convolution import conv
from gpuep.ops.elementwise import clamp
from gpuep.ops.linear import gemm, matmul, wide_matmul
from gpuep.ops.normalization import affine, inverse_root, moments
from gpuep.ops.registry import Context, choose, operator
from gpuep.ops.sampling import grid_sample
from gpuep.ops.slices import triangle
from gpuep.ops.spatial import channels_first, channels_last

MICROSOFT = "com.microsoft"

# ONNX took these over later.
operator("GridSample", domain=MICROSOFT)(grid_sample)
operator("Trilu", domain=MICROSOFT)(triangle)


def plus(x: Value, bias: Value | None) -> Value:
    return x + bias if bias else x


@operator("Gelu", domain=MICROSOFT)
@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(context: Context, x: Value, bias: Value | None = None) -> Value:
    return p.apply("gelu", plus(x, bias))


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(context: Context, x: Value, bias: Value | None = None) -> Value:
    return p.apply("gelu_tanh", plus(x, bias))


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(context: Context, x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(context, x, alpha=alpha)


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(context: Context, x: Value, bias: Value) -> Value:
    x, half = x + bias, x.shape[-1] // 2
    return p.narrow(x, -1, 0, half) * p.apply("gelu", p.narrow(x, -1, half, half))


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(context: Context, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


def _activate(context: Context, x: Value, name: str, settings: Sequence[float]) -> Value:
    def named(*names: str) -> dict[str, float]:
        return dict(zip(names, settings, strict=False))

    functions = {
        "": lambda: x,
        "Relu": lambda: activations.relu(context, x),
        "Tanh": lambda: p.apply("tanh", x),
        "Sigmoid": lambda: p.apply("sigmoid", x),
        "Clip": lambda: clamp(x, *settings),
        "LeakyRelu": lambda: activations.leaky_relu(context, x, **named("alpha")),
        "ThresholdedRelu": lambda: activations.thresholded_relu(context, x, **named("alpha")),
        "Elu": lambda: activations.elu(context, x, **named("alpha")),
        "Selu": lambda: activations.selu(context, x, **named("alpha", "gamma")),
        "HardSigmoid": lambda: activations.hard_sigmoid(context, x, **named("alpha", "beta")),
        "HardSwish": lambda: activations.hard_swish(context, x),
        "Softplus": lambda: activations.softplus(context, x),
        "Softsign": lambda: activations.softsign(context, x),
    }
    return choose("activation", name, functions)()


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    return _activate(context, plus(conv(context, x, weights, bias, **attributes), skip), activation, activation_params)


@operator("NhwcConv", domain=MICROSOFT)
def channels_last_conv(
    context: Context, x: Value, weights: Value, bias: Value | None = None, **attributes: Any
) -> Value:
    return channels_last(conv(context, channels_first(x), channels_first(weights), bias, **attributes))


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(context: Context, *inputs: Value, activation: str = "", **attributes: Any) -> Value:
    names = ("activation_alpha", "activation_beta", "activation_gamma")
    settings = [attributes.pop(name) for name in names if name in attributes]
    return _activate(context, gemm(context, *inputs, **attributes), activation, settings)


@operator("FusedMatMul", domain=MICROSOFT)
@operator("TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    context: Context,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arrange(x: Value, rows_are_first: int, transposed: int) -> Value:
        x = p.move_axis(x, 0, -2) if rows_are_first and x.rank > 2 else x
        return p.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    a, b = arrange(a, transBatchA, transA), arrange(b, transBatchB, transB)
    return p.cast((matmul if alpha == 1 else wide_matmul)(context, a, b) * alpha, a.dtype)


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(context: Context, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(context, matmul(context, x, weights), bias)


@operator("CDist", domain=MICROSOFT)
def distances(context: Context, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    differences = p.reshape(a, (a.shape[0], 1, a.shape[1])) - b
    squares = p.reshape(p.reduce("add", differences * differences, [2]), differences.shape[:2])
    return p.apply("sqrt", squares) if choose("metric", metric, {"sqeuclidean": False, "euclidean": True}) else squares


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    context: Context,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = widen(plus(x, bias)) + widen(skip)
    result = p.cast(affine(composites.normalize(total, [-1], epsilon), scale, shift), x.dtype)
    average, variance = moments(total, [-1])
    return [result, p.cast(average, FLOAT32), p.cast(inverse_root(variance, epsilon), FLOAT32), p.cast(total, x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    context: Context, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = widen(plus(x, bias)) + widen(skip)
    result = p.cast(affine(composites.normalize(total, [-1], epsilon, center=False), scale), x.dtype)
    factor = p.cast(inverse_root(mean(total * total, [-1]), epsilon), FLOAT32)
    return [result, p.full(x.builder, factor.shape, 0, FLOAT32), factor, p.cast(total, x.dtype)]


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    context: Context,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    batch, length = tokens.shape
    if not positions and less(position_table.shape[0], length):
        raise InvalidArgument(f"{hint(length)} tokens are more than the {hint(position_table.shape[0])} positions")
    places = p.gather(position_table, [positions]) if positions else p.narrow(position_table, 0, 0, length)
    words = p.gather(token_table, [tokens])
    total = widen(words) + widen(places)
    if segments and segment_table:
        total += widen(p.gather(segment_table, [segments]))
    result = p.cast(affine(composites.normalize(total, [-1], epsilon), scale, shift), words.dtype)
    counts = p.full(context.builder, (batch,), 0, INT32)
    if mask:
        counts = p.reshape(p.reduce("add", p.cast(p.apply("equal", mask, 1), INT32), [1]), (batch,))
    return [result, counts, p.cast(total, words.dtype)]


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    context: Context, x: Value, scale: Value, shift: Value, *, groups: int, activation: int, **attributes: Any
) -> Value:
    is_last = attributes.get("channels_last", 1)
    image = widen(x if is_last else channels_last(x))
    grouped = p.reshape(image, (image.shape[0], -1, groups, image.shape[-1] // groups))
    normalized = composites.normalize(grouped, [1, 3], attributes.get("epsilon", 1e-5))
    result = affine(p.reshape(normalized, image.shape), scale, shift)
    result = p.cast(activations.swish(context, result) if activation else result, x.dtype)
    return result if is_last else channels_first(result)


@operator("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    context: Context, x: Value, scale: Value, shift: Value, skip: Value, bias: Value | None = None, **attributes: Any
) -> list[Value]:
    total = plus(x + (p.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1])) if skip.rank == 2 else skip), bias)
    return [group_norm(context, total, scale, shift, **attributes), total]
