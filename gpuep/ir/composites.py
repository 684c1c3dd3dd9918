"""Primitives that keep their names so that a back end can specialise them. Each has one stable decomposition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType, arithmetic_type
from gpuep.ir.graph import Value
from gpuep.ir.guards import equal, hints, same_shape
from gpuep.ir.sizes import Shape, product

FEW_QUERIES = 4  # Up to this many, attention is bound by reading its keys and values, as in decoding.


def _axes(x: Value, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted({p.normalize_axis(axis, x.rank) for axis in axes}))


def widen(x: Value) -> Value:
    return p.cast(x, arithmetic_type(x.dtype))


def mean(x: Value, axes: Sequence[int]) -> Value:
    return p.reduce("add", x, axes) / product(x.shape[axis] for axis in _axes(x, axes))


def _composite(primitive: str, inputs: Sequence[Value], shape: Shape, dtype: DType, **attributes: Any) -> Value:
    if all(operand.key for operand in inputs):  # Only plain primitives fold.
        return p.cast(DECOMPOSITIONS[primitive](*inputs, **attributes), dtype)
    return inputs[0].builder.add(primitive, inputs, shape, dtype, **attributes)


def softmax(x: Value, axes: Sequence[int], *, safe: bool = False) -> Value:
    """With `safe`, a row that is all -inf gives zeros instead of NaN."""
    return _composite("softmax", (x,), x.shape, x.dtype, axes=_axes(x, axes), safe=safe)


def normalize(x: Value, axes: Sequence[int], epsilon: float, *, center: bool = True) -> Value:
    """Layer norm or, without `center`, RMS norm; before any scale and bias."""
    return _composite("normalize", (x,), x.shape, x.dtype, axes=_axes(x, axes), epsilon=epsilon, center=center)


def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    safe: bool = False,
    dtype: DType | None = None,
) -> Value:
    """`softmax(scale * query @ key.T + mask) @ value` on [batch, heads, length, size] tensors of one type.

    Consecutive query heads share a head of key and value where those have fewer. The mask has any float type and
    broadcasts to [batch, heads, queries, keys]. `safe` is softmax's.
    """
    if (
        {query.rank, key.rank, value.rank} != {4}
        or not query.dtype == key.dtype == value.dtype
        or not same_shape(key.shape[:3], value.shape[:3])
        or not same_shape(query.shape[::3], key.shape[::3])
        or not equal(query.shape[1] % key.shape[1], 0)
    ):
        raise InvalidArgument(f"query, key and value do not fit: {[hints(each.shape) for each in (query, key, value)]}")
    shape, dtype = (*query.shape[:3], value.shape[3]), dtype or query.dtype
    if value.size == 0:
        return p.full(query.builder, shape, 0, dtype)
    masks = [] if mask is None else [p.broadcast(mask, (*query.shape[:3], key.shape[2]))]
    return _composite("attention", (query, key, value, *masks), shape, dtype, scale=scale, safe=safe)


def _softmax(x: Value, *, axes: tuple[int, ...], safe: bool) -> Value:
    x = widen(x)
    peak = p.reduce("maximum", x, axes)
    if safe:
        peak = p.apply("maximum", peak, float(np.finfo(x.dtype).min))
    weights = p.apply("exp", x - peak)
    total = p.reduce("add", weights, axes)
    # The peak's own weight is 1, so only a row with no finite element sums to less.
    return weights * (1 / (p.apply("maximum", total, 1) if safe else total))


def _normalize(x: Value, *, axes: tuple[int, ...], epsilon: float, center: bool) -> Value:
    x = widen(x)
    if center:
        # Two passes: the mean of squares minus the squared mean loses everything far from zero.
        x = x - mean(x, axes)
    return x * (1 / p.apply("sqrt", mean(x * x, axes) + epsilon))


def _attention(query: Value, key: Value, value: Value, mask: Value | None = None, *, scale: float, safe: bool) -> Value:
    batch, heads, queries, _ = query.shape
    wide = arithmetic_type(query.dtype)
    # The queries of heads that share a key are rows of one matrix.
    rows = (batch, key.shape[1], heads // key.shape[1] * queries)
    scores = p.matmul(p.reshape(query, (*rows, -1)), p.move_axis(key, 3, 2), dtype=wide) * scale
    scores = p.reshape(scores, (batch, heads, queries, -1))
    if mask is not None:
        scores = scores + p.cast(mask, wide)
    weights = p.cast(_softmax(scores, axes=(3,), safe=safe), value.dtype)
    return p.reshape(p.matmul(p.reshape(weights, (*rows, -1)), value, dtype=wide), (batch, heads, queries, -1))


DECOMPOSITIONS: dict[str, Callable[..., Value]] = {
    "softmax": _softmax,
    "normalize": _normalize,
    "attention": _attention,
}


def decompose(value: Value) -> Value | None:
    """A composite in plain primitives; None for any other value."""
    if value.primitive not in DECOMPOSITIONS:
        return None
    return p.cast(DECOMPOSITIONS[value.primitive](*value.inputs, **value.attributes), value.dtype)
