"""Attention and rotary embeddings. Heads are laid out as [batch, heads, length, size]."""

from collections.abc import Sequence
from functools import partial, reduce
from math import inf

import numpy as np
import onnx

from gpuep.errors import InvalidArgument
from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.builder import Builder
from gpuep.ir.dtypes import BOOL, FLOAT32, INT64, arithmetic_type
from gpuep.ir.graph import Operand, Value
from gpuep.ir.guards import concrete, equal, hint, hints, less
from gpuep.ir.sizes import Size
from gpuep.ops.node import Node, Subgraph
from gpuep.ops.registry import Context, Expansion, operator
from gpuep.ops.spatial import ramp


def split_heads(x: Value, heads: int) -> Value:
    """From [batch, length, heads * size]. A tensor of rank 4 is split already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads < 1 or not equal(x.shape[2] % heads, 0):
        raise InvalidArgument(f"shape {hints(x.shape)} does not split into {heads} heads")
    return p.move_axis(p.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(x: Value) -> Value:
    return p.reshape(p.move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def extend_cache(key: Value, value: Value, past_key: Value | None, past_value: Value | None) -> tuple[Value, Value]:
    if past_key and past_value:
        return p.concat([past_key, key], 2), p.concat([past_value, value], 2)
    if past_key or past_value:
        raise InvalidArgument("past_key and past_value go together")
    return key, value


def per_member(vector: Value) -> Value:
    """An integer for each member of the batch, ready to broadcast against scores."""
    return p.reshape(p.cast(vector, INT64), (vector.size, 1, 1, 1))


def within_band(builder: Builder, queries: Size, keys: Size, offset: Operand, left: int, right: int) -> list[Value]:
    """The conditions for a key to lie at most so far from a query's place, `offset` on. A negative reach is endless."""
    distance = ramp(builder, keys, 3, 4) - (ramp(builder, queries, 2, 4) + offset)
    return [p.apply("less_equal", side, reach) for side, reach in ((-distance, left), (distance, right)) if reach >= 0]


def as_bias(allowed: Value, penalty: float = -inf) -> Value:
    return p.apply("where", allowed, allowed.builder.constant(0, FLOAT32), penalty)


def combine_masks(masks: Sequence[Value | None]) -> Value | None:
    """One bias from boolean masks, which say what takes part, and from other biases."""
    conditions = [mask for mask in masks if mask and mask.dtype == BOOL]
    biases = [mask for mask in masks if mask and mask.dtype != BOOL]
    if conditions:
        biases.append(as_bias(reduce(partial(p.apply, "and"), conditions)))
    if len(biases) > 1:
        dtype = np.result_type(FLOAT32, *(arithmetic_type(bias.dtype) for bias in biases))
        return reduce(partial(p.apply, "add"), [p.cast(bias, dtype) for bias in biases])
    return biases[0] if biases else None


def _scale(query: Value, scale: float | None) -> float:
    return float(max(concrete(query.shape[3]), 1) ** -0.5) if scale is None else scale


def _by_group(left: Value, right: Value) -> Value:
    """A product in which consecutive heads on the left share one on the right."""
    batch, heads, length, size = left.shape
    if not equal(heads % right.shape[1], 0):
        raise InvalidArgument(f"{hint(heads)} query heads cannot share {hint(right.shape[1])} heads of key and value")
    rows = p.reshape(left, (batch, right.shape[1], heads // right.shape[1] * length, size))
    return p.reshape(p.matmul(rows, right, dtype=arithmetic_type(left.dtype)), (batch, heads, length, right.shape[3]))


def score_stages(query: Value, key: Value, bias: Value | None, scale: float | None, softcap: float) -> list[Value]:
    """The scores when scaled, when capped, with the bias, and after softmax."""
    scaled = _by_group(query, p.move_axis(key, 3, 2)) * _scale(query, scale)
    capped = p.apply("tanh", scaled / softcap) * softcap if softcap > 0 else scaled
    biased = capped + p.broadcast(p.cast(bias, capped.dtype), capped.shape) if bias else capped
    return [scaled, capped, biased, composites.softmax(biased, [3], safe=True)]


def attend(
    query: Value, key: Value, value: Value, bias: Value | None, scale: float | None, softcap: float = 0
) -> Value:
    """A query that may see no key gives zeros."""
    if softcap > 0 or value.dtype != query.dtype:
        weights = score_stages(query, key, bias, scale, softcap)[-1]
        return p.cast(_by_group(p.cast(weights, value.dtype), value), query.dtype)
    return composites.attention(query, key, value, bias, scale=_scale(query, scale), safe=bias is not None)


@operator("Attention")
def attention(
    context: Context,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> list[Value]:
    if key_counts and past_key:
        raise InvalidArgument("nonpad_kv_seqlen cannot be combined with past_key")
    is_merged, query = query.rank == 3, split_heads(query, q_num_heads)
    key, value = extend_cache(split_heads(key, kv_num_heads), split_heads(value, kv_num_heads), past_key, past_value)
    queries, keys = query.shape[2], key.shape[2]
    offset = per_member(key_counts) - queries if key_counts else past_key.shape[2] if past_key else 0
    masks = within_band(context.builder, queries, keys, offset, left_window_size, 0 if is_causal else right_window_size)
    if key_counts:
        masks.append(p.apply("less", ramp(context.builder, keys, 3, 4), per_member(key_counts)))
    if mask:
        mask = mask if mask.dtype == BOOL else p.cast(mask, query.dtype)
        if mask.rank and less(mask.shape[-1], keys):  # The keys past its end are padding.
            after = p.with_size((0,) * mask.rank, -1, keys - mask.shape[-1])
            mask = p.pad(mask, (0,) * mask.rank, after, 0 if mask.dtype == BOOL else -inf)
        masks.append(mask)
    bias = combine_masks(masks)
    result = attend(query, key, value, bias, scale, softcap)
    outputs = [merge_heads(result) if is_merged else result, key, value]
    if context.wants(3):
        outputs.append(p.cast(score_stages(query, key, bias, scale, softcap)[qk_matmul_output_mode], query.dtype))
    return outputs


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    context: Context,
    query: Value,
    key: Value,
    value: Value,
    *,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    softmax_precision: int = 0,
) -> Value | Expansion:
    if not score_mod and not prob_mod:
        return attend(query, key, value, None, scale)
    node = context.node
    nodes: list[Node] = []

    def add(op_type: str, *inputs: str, skipped: int = 0, output: str = "", **attributes: object) -> str:
        output = output or f"\0{node.outputs[0]} {len(nodes)}"
        nodes.append(Node(node.name, op_type, "", 23, inputs, (*[""] * skipped, output), attributes))
        return output

    def modify(name: str, body: Subgraph | None) -> str:
        if body is None:
            return name
        add("Identity", name, output=body.inputs[0])
        nodes.extend(body.nodes)
        return body.outputs[0]

    precision = softmax_precision or onnx.helper.np_dtype_to_tensor_dtype(arithmetic_type(query.dtype))
    operands = [add("Cast", name, to=precision) for name in node.inputs]
    scores = modify(add("Attention", *operands, skipped=3, scale=scale), score_mod)
    weights = modify(add("Softmax", scores), prob_mod)
    heads = concrete(query.shape[1])
    shared = add(
        "Gather", operands[2], add("Constant", value=np.arange(heads) * concrete(key.shape[1]) // heads), axis=1
    )
    add("CastLike", add("MatMul", weights, shared), node.inputs[0], output=node.outputs[0])
    return Expansion(tuple(nodes))


def rotate(x: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """Turn the leading pairs of each head by angles of [batch, length, pairs]."""
    pairs, size = cosines.shape[-1], x.shape[3]
    if less(size, 2 * pairs):
        raise InvalidArgument(f"heads of size {hint(size)} do not have {hint(pairs)} pairs to rotate")
    # Each element is one expression of itself and its partner, so this fuses into whatever reads it.
    axis, paired, spread = (4, (pairs, 2), (pairs, 1)) if interleaved else (3, (2, pairs), (1, pairs))
    own = p.reshape(composites.widen(p.narrow(x, 3, 0, 2 * pairs)), (*x.shape[:3], *paired))
    cosines, sines = (
        p.reshape(p.cast(each, own.dtype), (each.shape[0], 1, each.shape[1], *spread)) for each in (cosines, sines)
    )
    partner = p.narrow(own, axis, 1, 2, -1) * (ramp(x.builder, 2, axis, 5, own.dtype) * 2 - 1)
    turned = p.reshape(p.cast(own * cosines + partner * sines, x.dtype), (*x.shape[:3], 2 * pairs))
    return p.concat([turned, p.narrow(x, 3, 2 * pairs, size - 2 * pairs)], 3)


@operator("RotaryEmbedding")
def rotary_embedding(
    context: Context,
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if not equal(cosines.shape[-1], pairs):
        raise InvalidArgument(f"cos_cache has shape {hints(cosines.shape)}, but {hint(pairs)} pairs are to be rotated")
    if positions:
        cosines, sines = p.gather(cosines, [positions]), p.gather(sines, [positions])
    result = rotate(heads, cosines, sines, interleaved)
    return merge_heads(result) if x.rank == 3 else result
