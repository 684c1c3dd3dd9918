"""The layers of networks as steps, in the forms that rewrites look for and the sizes that special kernels take."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.trust import bounds
from tests.trust.bounds import FLOATS, moved, pointwise, summed
from tests.trust.graphs import BOOL, FLOAT32, INT32, RUNS, fixed, is_fixed, need
from tests.trust.steps import apply, convert, partner, permute, reduce, reshape_to

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


def _shared(draft, x):
    """Now and then a layer's inner value has another reader, which must keep a rewrite from dropping it."""
    if draft.chance(0.08):
        draft.pool.append(x)
    return x


def _multiply(draft, left, right):
    return _shared(draft, draft.add("MatMul", [left, right], summed(max(left.shape[-1]), 0, 1), function=np.matmul))


def _columns(draft):
    return draft.pick(draft.size(), draft.size(), fixed(draft.pick(1, 2, 15, 32, 48, 64, 70, 130)))


def _affine(draft, y, axis):
    """What often follows a product. The constants lie along the features, or only look as if they did."""
    for _ in range(draft.pick(0, 1, 1, 2, 3) if y.rank else 0):
        along = (axis if draft.chance(0.8) else draft.random.randrange(y.rank)) % y.rank
        other = draft.fresh([y.shape[along], *[fixed(1)] * (y.rank - 1 - along)], y.dtype, constant=0.9, tame=True)
        y = _shared(draft, apply(draft, draft.pick("Add", "Add", "Mul", "Sub", "Div"), y, other))
    return y


def matmul(draft, x):
    need(x.rank and x.dtype != BOOL)
    depth = x.shape[-1]
    batch = [draft.pick(size, size, fixed(1)) for size in x.shape[:-2]] if draft.chance(0.35) else []
    if draft.chance(0.08):
        return _multiply(draft, x, draft.fresh([depth], x.dtype))
    if x.rank > 1 and draft.chance(0.15):
        return _multiply(draft, draft.fresh([*batch, draft.size(), x.shape[-2]], x.dtype), x)
    if draft.chance(0.25):
        right = draft.fresh([*batch, _columns(draft), depth], x.dtype)
        return _multiply(draft, x, permute(draft, right, *range(len(batch)), len(batch) + 1, len(batch)))
    if x.rank > 1 and draft.chance(0.15):  # Products with one operand in common may be merged.
        for _ in range(2):
            y = _multiply(draft, x, draft.fresh([depth, _columns(draft)], x.dtype, constant=1))
            draft.pool.append(permute(draft, y, *reversed(range(y.rank))))
    return _affine(draft, _multiply(draft, x, draft.fresh([*batch, depth, _columns(draft)], x.dtype, constant=0.7)), -1)


def gemm(draft, x):
    need(x.rank == 2 and x.dtype in FLOATS)
    flips = {"transA": draft.pick(0, 0, 1), "transB": draft.pick(0, 1)}
    rows, depth = x.shape[:: -1 if flips["transA"] else 1]
    columns = _columns(draft)
    right = draft.fresh([depth, columns][:: -1 if flips["transB"] else 1], x.dtype, constant=0.7)
    addend = draft.fresh(draft.pick([], [columns], [rows, fixed(1)], [rows, columns]), x.dtype, constant=0.7)
    scales = {"alpha": draft.pick(1.0, 0.5), "beta": draft.pick(1.0, 2.0)}
    return draft.add("Gemm", [x, right, addend], summed(max(depth) + 2, 0, 1, 2), **flips, **scales)


def rows(draft, dtype):
    """An input for a long product, as in decoding."""
    count = draft.free_size((1, 2, 5, 13, 40, 101)) if draft.is_dynamic else fixed(draft.pick(1, 3, 7, 20, 100))
    return draft.fresh([count, fixed(draft.pick(16, 32, 64, 96, 130, 256, 520))], dtype, constant=0)


def image(draft, dtype):
    channels = draft.pick(1, 2, 3, 3, 4, 6, 8, 16, 17, 24, 24, 32, 40)
    rank = draft.pick(1, 2, 2, 2, 2, 3 if channels < 9 else 1)
    sizes = [(7, 9, 16, 23, 50), (5, 7, 8, 9, 12, 14, 17), (4, 5, 6)][rank - 1]
    space = [
        draft.free_size(sizes, (3, 4)) if draft.is_dynamic and draft.chance(0.6) else fixed(draft.pick(*sizes))
        for _ in range(rank)
    ]
    batch = draft.free_size((1, 2, 3)) if draft.is_dynamic and draft.chance(0.4) else fixed(draft.pick(1, 1, 2))
    return draft.fresh([batch, fixed(channels), *space], dtype, constant=0)


def _geometry(draft, x, plain=0.4):
    need(3 <= x.rank <= 5)
    rank = x.rank - 2
    if draft.chance(plain):
        kernel = [3] * rank if draft.chance(0.7) else [*[1] * (rank - 1), draft.pick(3, 5, 7)]
        strides, dilations = [1] * rank, [draft.pick(1, 1, 1, 2)] * rank
    else:
        kernel, strides, dilations = (
            [draft.pick(*each) for _ in range(rank)] for each in [(1, 1, 2, 3, 4), (1, 1, 2, 3), (1, 1, 1, 2)]
        )
        strides = kernel if draft.chance(0.15) else strides
    pads = (
        [draft.pick(0, taps // 2, taps // 2, taps - 1) for taps in kernel * 2] if draft.chance(0.8) else [0] * 2 * rank
    )
    for axis, size in enumerate(x.shape[2:]):
        need(min(size) > 0 and min(size) + pads[axis] + pads[rank + axis] > (kernel[axis] - 1) * dilations[axis])
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def _windows(x, fill, kernel_shape, strides, dilations, pads):
    """[batch, channels, *positions, taps]. The reference's pools mark padding with NaN, and are slow."""
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel_shape, dilations, strict=True)]
    view = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    view = view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    return view.reshape(*view.shape[: x.ndim], math.prod(kernel_shape))


def _convolve(geometry, groups):
    def function(x, weights, bias=None):
        windows = np.split(_windows(x, 0, **geometry), groups, 1)
        filters = np.split(weights.reshape(*weights.shape[:2], -1), groups)
        # Not tensordot, whose BLAS may skip a factor of 0, and so lose the NaN that it makes of an infinity.
        pairs = zip(windows, filters, strict=True)
        sums = [np.einsum("nc...t,fct->n...f", left, right) for left, right in pairs]
        return np.moveaxis(np.concatenate(sums, -1) + (0 if bias is None else bias), -1, 1)

    return function


def _filters(draft, x, geometry, dtype):
    need(is_fixed(x.shape[1]) and 0 < (channels := x.shape[1][0]) <= 64)
    groups = draft.pick(1, 1, 1, channels, *(each for each in (2, 3) if channels % each == 0))
    features = groups * (draft.pick(1, 1, 1, 2, 5) if groups > 1 else draft.pick(1, 2, 3, 8, 16, 24, 24, 32, 37, 70))
    shape = [features, channels // groups, *geometry["kernel_shape"]]
    return draft.fresh([*map(fixed, shape)], dtype, constant=0.9, tame=True), groups


def conv(draft, x):
    need(x.dtype in FLOATS)
    if x.rank > 2 and draft.chance(0.15):
        amounts = [amount for _ in range(2) for amount in (0, 0, *(draft.pick(0, 1, 2) for _ in x.shape[2:]))]
        x = draft.add("Pad", [x, draft.constant(amounts), draft.constant(draft.pick(0, 0, 1), x.dtype)], moved(0, 2))
    geometry = _geometry(draft, x)
    weights, groups = _filters(draft, x, geometry, x.dtype)
    bias = [draft.fresh(weights.shape[:1], x.dtype, constant=0.9, tame=True)] * draft.chance(0.6)
    features, channels, *kernel = (size[0] for size in weights.shape)
    patches = min(features, channels) >= 24 and set(geometry["strides"]) == {1} and max(kernel) > 2
    rule = summed(channels * math.prod(kernel) + 1, 0, 1, 2, patches=patches)
    y = draft.add("Conv", [x, weights, *bias], rule, None, _convolve(geometry, groups), group=groups, **geometry)
    return _affine(draft, _shared(draft, y), 1)


def conv_transpose(draft, x):
    need(x.dtype in FLOATS and x.rank in (3, 4) and is_fixed(x.shape[1]) and min(map(min, x.shape)) > 0)
    kernel, strides = ([draft.pick(*each) for _ in x.shape[2:]] for each in [(2, 3, 4), (1, 2, 2, 3)])
    pads = [draft.pick(0, (taps - 1) // 2) for taps in kernel * 2]
    weights = draft.fresh([x.shape[1], *map(fixed, [draft.pick(1, 3, 8, 17), *kernel])], x.dtype, 0.9, tame=True)
    need(x.shape[1][0] < 24 and all(np.isfinite(run.value).all() for run in x.runs))

    def function(x, weights):
        sizes = [(size - 1) * stride + taps for size, stride, taps in zip(x.shape[2:], strides, kernel, strict=True)]
        y = np.zeros((len(x), weights.shape[1], *sizes))
        for tap in np.ndindex(*kernel):
            places = (
                slice(at, at + size * step, step) for at, size, step in zip(tap, x.shape[2:], strides, strict=True)
            )
            y[(..., *places)] += np.moveaxis(np.tensordot(x, weights[(..., *tap)], (1, 0)), -1, 1)
        return y[(..., *(slice(pads[axis], size - pads[len(sizes) + axis]) for axis, size in enumerate(sizes)))]

    rule = summed(x.shape[1][0] * math.prod(kernel), 0, 1)
    return draft.add("ConvTranspose", [x, weights], rule, None, function, strides=strides, pads=pads)


def pool(draft, x):
    geometry = _geometry(draft, x, plain=0.2)
    inside = [_windows(np.ones((1, 1, *run.value.shape[2:])), 0, **geometry).any(-1).all() for run in x.runs]
    need(all(inside))
    if draft.chance(0.5):

        def greatest(x):
            return _windows(x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, **geometry).max(-1)

        return draft.add("MaxPool", [x], bounds.extreme, None, greatest, **geometry)
    counted = draft.pick(0, 1)

    def mean(x):
        return _windows(x, 0, **geometry).sum(-1) / _windows(np.ones_like(x), counted, **geometry).sum(-1)

    rule = summed(math.prod(geometry["kernel_shape"]), 0)
    return draft.add("AveragePool", [x], rule, None, mean, count_include_pad=counted, **geometry)


def _whole_or_in_steps(draft, operator, inputs, definition, **attributes):
    return draft.composite(operator, inputs, definition, **attributes) if draft.chance(0.5) else definition()


def _softmax(draft, x, axis):
    def definition():
        powers = _shared(draft, apply(draft, "Exp", apply(draft, "Sub", x, reduce(draft, "ReduceMax", x, [axis]))))
        return apply(draft, "Div", powers, reduce(draft, "ReduceSum", powers, [axis]))

    return _whole_or_in_steps(draft, "Softmax", [x], definition, axis=axis)


def softmax(draft, x):
    need(x.rank and x.dtype in FLOATS)
    return _softmax(draft, x, draft.pick(-1, draft.random.randrange(x.rank)))


def norm(draft, x):
    need(x.rank and x.dtype in FLOATS[:3] and min(x.shape[-1]) > 0)
    scale, centres = draft.fresh(x.shape[-1:], x.dtype, constant=0.8, tame=True), draft.chance(0.6)

    def definition():
        wide = convert(draft, x, FLOAT32)
        centred = apply(draft, "Sub", wide, reduce(draft, "ReduceMean", wide, [-1])) if centres else wide
        variance = reduce(draft, "ReduceMean", apply(draft, "Mul", centred, _shared(draft, centred)), [-1])
        normal = apply(
            draft, "Div", centred, apply(draft, "Sqrt", apply(draft, "Add", _shared(draft, variance), 2**-10))
        )
        return apply(draft, "Mul", convert(draft, normal, x.dtype), scale)

    operator = "LayerNormalization" if centres else "RMSNormalization"
    return _whole_or_in_steps(draft, operator, [x, scale], definition, epsilon=2**-10)


def gelu(draft, x):
    need(x.dtype in FLOATS)
    gate = apply(
        draft, "Add", _shared(draft, apply(draft, "Erf", apply(draft, "Div", x, draft.pick(2**0.5, 2**0.5, 1.5)))), 1
    )
    return apply(draft, "Mul", apply(draft, "Mul", x, gate), 0.5)


def attention(draft, dtype):
    need(dtype in FLOATS)
    batch, shared_heads, group = (fixed(draft.pick(1, 1, 2)) for _ in range(3))
    heads = fixed(shared_heads[0] * group[0])
    lengths = (1, 2, 3, 5, 17, 33, 50, 70)
    queries, keys = (
        draft.free_size(options, (1,)) if draft.is_dynamic else fixed(draft.pick(*options))
        for options in (draft.pick(lengths, lengths, (1,)), (*lengths, 130, 300))
    )
    depth, width = (fixed(draft.pick(1, 3, 8, 16, 20, 32, 64)) for _ in range(2))
    shapes = [(heads, queries, depth), (shared_heads, keys, depth), (shared_heads, keys, width)]
    query, key, value = (draft.fresh([batch, *shape], dtype, constant=0, tame=True) for shape in shapes)

    def repeated(x):
        x = draft.add("Unsqueeze", [x, draft.constant([2])], moved(0))
        x = draft.add("Expand", [x, draft.constant([1, 1, group[0], 1, 1])], moved(0))
        return reshape_to(draft, x, [batch, heads, *x.shape[3:]])

    draft.pool += [query, key, value]
    scores = _multiply(draft, query, permute(draft, repeated(key), 0, 1, 3, 2))
    scores = apply(draft, *draft.pick(("Mul", scores, 0.25), ("Div", scores, 8)))
    for masking in draft.random.sample(["add", "where", "causal"], draft.pick(0, 1, 1, 2)):
        fill = draft.constant(draft.pick(-np.inf, -1e4, -1e30 if dtype != np.float16 else -6e4), dtype)
        if masking == "add":
            scores = apply(draft, "Add", scores, partner(draft, scores, grows=False))
            continue
        allowed = partner(draft, scores, BOOL, grows=False)
        if masking == "causal":
            allowed = draft.fed([np.tri(queries[run], keys[run]) for run in range(RUNS)], BOOL)
        scores = _shared(draft, draft.add("Where", [allowed, scores, fill], bounds.choice, dtype))
    return _multiply(draft, _softmax(draft, scores, -1), repeated(value))


def _bytes(draft, shape, dtype, constant):
    limits, shapes = np.iinfo(dtype), [[size[run] for size in shape] for run in range(RUNS)]
    arrays = [draft.numbers.integers(limits.min, limits.max + 1, each) for each in shapes]
    return (
        draft.constant(arrays[0], dtype)
        if all(map(is_fixed, shape)) and draft.chance(constant)
        else draft.fed(arrays, dtype)
    )


def integer_product(draft, dtype):
    left_type, right_type = draft.pick(INT8, UINT8), draft.pick(INT8, INT8, UINT8)
    x = _bytes(draft, draft.pick(rows, image)(draft, left_type).shape, left_type, 0)
    zeros = [_bytes(draft, [], left_type, 0.5), _bytes(draft, [], right_type, 0.9)][: draft.pick(0, 1, 2)]
    if x.rank == 2:
        weights = _bytes(draft, [x.shape[1], _columns(draft)], right_type, 0.8)
        operator, multiply, attributes = "MatMulInteger", np.matmul, {}
    else:
        geometry = _geometry(draft, x)
        like, groups = _filters(draft, x, geometry, right_type)
        weights = _bytes(draft, like.shape, right_type, 0.9)
        operator, multiply, attributes = "ConvInteger", _convolve(geometry, groups), {"group": groups, **geometry}

    def function(x, weights, x_zero=0, weights_zero=0):
        return multiply(x.astype(np.float64) - x_zero, weights.astype(np.float64) - weights_zero).astype(INT32)

    return draft.add(operator, [x, weights, *zeros], bounds.certain, INT32, function, **attributes)


def quantized_weights(draft, dtype):
    """Scales are powers of two, so the weights are exact."""
    need(dtype in FLOATS[:2])
    x, columns = rows(draft, dtype), draft.pick(1, 2, 5, 16, 40, 64, 100)
    depth = x.shape[1][0]
    if draft.chance(0.5):
        kind = draft.pick(INT8, UINT8)
        stored, zero = _bytes(draft, [fixed(depth), fixed(columns)], kind, 1), _bytes(draft, [fixed(columns)], kind, 1)
        scale = draft.constant(2.0 ** draft.numbers.integers(-9, -5, columns), dtype)
        weights = draft.add(
            "DequantizeLinear", [stored, scale, zero], pointwise(), dtype, lambda q, s, z: (q.astype(float) - z) * s
        )
        return _affine(draft, _multiply(draft, x, weights), -1)
    block = draft.pick(16, 32, 64)
    blocks = -(-depth // block)
    codes = draft.numbers.integers(0, 16, (columns, blocks, block))
    scales = 2.0 ** draft.numbers.integers(-5, -1, (columns, blocks, 1))
    plain = ((codes - 8) * scales).reshape(columns, -1)[:, :depth].T
    inputs = [x, draft.constant(codes[..., ::2] + 16 * codes[..., 1::2], UINT8), draft.constant(scales[..., 0], dtype)]
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": block}
    return draft.composite(
        "MatMulNBits", inputs, lambda: _multiply(draft, x, draft.constant(plain, dtype)), "com.microsoft", **sizes
    )


def _on(source, layer):
    return lambda draft, dtype: layer(draft, source(draft, dtype))


def _any_tensor(draft, dtype):
    return draft.fresh([draft.size() for _ in range(draft.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4))], dtype, constant=0.03)


# How a graph may begin, and the steps that may follow, each with its weight.
STARTS = {
    _any_tensor: 60,
    _on(image, conv): 22,
    _on(image, pool): 5,
    _on(image, conv_transpose): 3,
    _on(rows, matmul): 6,
    attention: 10,
    integer_product: 3,
    quantized_weights: 5,
}
LAYERS = {matmul: 9, gemm: 3, conv: 6, conv_transpose: 1, pool: 4, softmax: 3, norm: 3, gelu: 1}
