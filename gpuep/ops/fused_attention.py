"""The attention operators of com.microsoft."""

from collections.abc import Sequence
from typing import Any

from gpuep import errors
from gpuep.errors import InvalidArgument
from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, INT64
from gpuep.ir.graph import Operand, Value
from gpuep.ir.guards import concrete, equal, hints, less
from gpuep.ir.sizes import Size, maximum, total
from gpuep.ops.attention import (
    as_bias,
    attend,
    combine_masks,
    extend_cache,
    merge_heads,
    per_member,
    rotate,
    score_stages,
    split_heads,
    within_band,
)
from gpuep.ops.elementwise import clamp
from gpuep.ops.fused import MICROSOFT, plus
from gpuep.ops.normalization import affine
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import ramp


def _refuse(**features: object) -> None:
    if used := [name for name, setting in features.items() if setting]:
        raise errors.NotImplemented(f"gpuep does not support {' or '.join(used)} here")


def _parts(x: Value, widths: Sequence[Size]) -> list[Value]:
    if not equal(total(widths), x.shape[-1]):
        raise InvalidArgument(f"shape {hints(x.shape)} does not hold a query, key and value of widths {hints(widths)}")
    return [p.narrow(x, -1, total(widths[:place]), width) for place, width in enumerate(widths)]


def _unstack(x: Value, axis: int) -> list[Value]:
    return [p.reshape(p.narrow(x, axis, n, 1), p.with_size(x.shape, axis)) for n in range(concrete(x.shape[axis]))]


def _unpadded_keys(mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """Which keys take part, from lengths, from ends and then starts, or from a mask of ones and zeros."""
    if mask.rank == 1:
        places = ramp(mask.builder, keys, 3, 4)
        allowed = p.apply("less", places, per_member(p.narrow(mask, 0, 0, batch)))
        if equal(mask.size, batch) or not equal(mask.size, 2 * batch):
            return allowed
        return p.apply("and", allowed, p.apply("less_equal", per_member(p.narrow(mask, 0, batch, batch)), places))
    if mask.rank == 4:  # Made for the longest sequence.
        mask = p.narrow(p.narrow(mask, 2, keys - queries, queries), 3, 0, keys)
    rows = mask.shape[-2] if mask.rank > 2 else 1
    return p.apply("less", 0, p.reshape(mask, (mask.shape[0], 1, rows, mask.shape[-1])))


def _attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    offset: Size,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> Value:
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    padding = mask and as_bias(_unpadded_keys(mask, batch, queries, keys), mask_filter_value)
    causal = within_band(query.builder, queries, keys, offset, -1, 0) if unidirectional and less(1, queries) else []
    return merge_heads(attend(query, key, value, combine_masks([padding, bias, *causal]), scale or None))


def self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[Size] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> list[Value | None]:
    """Attention on a query, a key and a value that lie side by side."""
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = _parts(projected, qkv_hidden_sizes or [projected.shape[-1] // 3] * 3)
    query, key, value = (split_heads(part, num_heads) for part in parts)
    if past:
        key, value = extend_cache(key, value, *_unstack(past, 0))
    result = _attend(query, key, value, mask, bias, key.shape[2] - query.shape[2], **attributes)
    if key.shape != value.shape:
        return [result, None]
    return [result, p.concat([p.reshape(each, (1, *each.shape)) for each in (key, value)], 0)]


@operator("Attention", domain=MICROSOFT)
def attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    **attributes: Any,
) -> list[Value | None]:
    return self_attention(p.matmul(x, weights, bias), mask, past, attention_bias, **attributes)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    context: Context,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Value]:
    _refuse(past_sequence_length=past_length, cache_indirection=cache_indirection, qk=context.wants(3))
    parts: list[Value] = []
    for given in filter(None, (query, key, value)):  # One of rank 5 is packed: [batch, length, heads, parts, size].
        parts += [p.reshape(each, (*each.shape[:2], -1)) for each in _unstack(given, 3)] if given.rank == 5 else [given]
    if bias:
        # A key and a value that come split into heads are a cache, which has its bias already.
        shifts = _parts(bias, [part.shape[-1] * (num_heads if part.rank == 4 else 1) for part in parts])
        parts = [plus(part, shift if part.rank == 3 else None) for part, shift in zip(parts, shifts, strict=True)]
    query, key, value = (split_heads(part, num_heads) for part in parts)
    key, value = extend_cache(key, value, past_key, past_value)
    offset = past_key.shape[2] if past_key else 0
    return [_attend(query, key, value, mask, attention_bias, offset, **attributes), key, value]


def _count_from(start: Operand, x: Value) -> Value:
    """The place of each token of [batch, heads, length, size], as [batch or 1, length]."""
    return ramp(x.builder, x.shape[2], 1, 2) + (p.reshape(start, (-1, 1)) if isinstance(start, Value) else start)


def _rotate_at(x: Value, positions: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    return rotate(x, p.gather(cosines, [positions]), p.gather(sines, [positions]), interleaved)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    context: Context,
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    heads = split_heads(x, num_heads or concrete(x.shape[-1] // (2 * cosines.shape[1])))
    if rotary_embedding_dim:
        cosines, sines = (p.narrow(each, 1, 0, rotary_embedding_dim // 2) for each in (cosines, sines))
    positions = positions if positions.rank == 2 else _count_from(positions, heads)
    result = _rotate_at(heads, positions, cosines, sines, interleaved)
    return merge_heads(result) if x.rank == 3 else result


def _write_cache(past: Value | None, new: Value, starts: Value, ends: Value, capacity: Size) -> Value:
    """The cache, with each member's new tokens from its start up to its end."""
    builder, (batch, heads, length, _) = new.builder, new.shape
    places = ramp(builder, capacity, 2, 4)
    rows = p.reshape(clamp(places - starts, 0, length - 1), (batch, 1, capacity))
    fresh = p.gather(new, [ramp(builder, batch, 0, 3), ramp(builder, heads, 1, 3), rows])
    old = p.pad(past, (0, 0, 0, 0), (0, 0, capacity - past.shape[2], 0)) if past else 0
    return p.apply(
        "where", p.apply("less", places, starts), old, p.apply("where", p.apply("less", places, ends), fresh, 0)
    )


def _with_sink(key: Value, value: Value, bias: Value, sinks: Value) -> tuple[Value, Value, Value]:
    """One more key, which takes a share of the softmax and adds nothing."""
    key, value = (p.pad(each, (0, 0, 0, 0), (0, 0, 1, 0)) for each in (key, value))
    is_sink = p.apply("equal", ramp(key.builder, key.shape[2], 3, 4), key.shape[2] - 1)
    sinks = p.reshape(p.cast(sinks, bias.dtype), (-1, 1, 1))
    return key, value, p.apply("where", is_sink, sinks, p.pad(bias, (0, 0, 0, 0), (0, 0, 0, 1)))


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    context: Context,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    longest: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_counts: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Value]:
    _refuse(k_scale=key_scale, v_scale=value_scale, sliding_window_cache=sliding_window_cache)
    builder = context.builder
    if not key or not value:
        size = query.shape[2] // (num_heads + 2 * kv_num_heads)
        query, key, value = _parts(query, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    query, key, value = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if query_norm and key_norm:
        query, key = (
            affine(composites.normalize(x, [3], qk_norm_epsilon if own is None else own, center=False), weight)
            for x, weight, own in ((query, query_norm, q_norm_epsilon), (key, key_norm, k_norm_epsilon))
        )
    queries, (keys,) = query.shape[2], context.sizes(p.cast(longest, INT64))
    ends = per_member(last_places) + 1
    starts = p.apply("maximum", ends - (per_member(query_counts) if query_counts else queries), 0)
    if do_rotary:
        if not cosines or not sines:
            raise InvalidArgument("do_rotary needs cos_cache and sin_cache")
        positions = positions or _count_from(starts, query)
        query, key = (_rotate_at(x, positions, cosines, sines, rotary_interleaved) for x in (query, key))
    capacity = maximum(keys, past_key.shape[2] if past_key else 0)
    present = [_write_cache(*pair, starts, ends, capacity) for pair in ((past_key, key), (past_value, value))]
    key, value = (p.narrow(each, 2, 0, keys) for each in present)
    masks = within_band(builder, queries, keys, starts, local_window_size - 1, 0 if causal else -1)
    masks.append(p.apply("less", ramp(builder, keys, 3, 4), ends))
    bias = combine_masks([*masks, attention_bias and p.narrow(attention_bias, 3, 0, keys)])
    assert bias is not None
    if sinks or smooth_softmax == 1:
        key, value, bias = _with_sink(key, value, bias, sinks or builder.constant(0, FLOAT32))
    outputs = [merge_heads(attend(query, key, value, bias, scale or None, softcap)), *present]
    if context.wants(3):
        _refuse(**{f"qk_output={qk_output}": qk_output != 2})
        weights = score_stages(query, key, bias, scale or None, softcap)[-1]
        outputs.append(p.cast(p.narrow(weights, 3, 0, keys), query.dtype))
    return outputs
