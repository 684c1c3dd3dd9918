"""LinearAttention, a chunk of tokens at a time: only the state between chunks is sequential."""

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.graph import Value
from gpuep.ir.guards import concrete, equal, less
from gpuep.ir.sizes import Size, ceil_divide
from gpuep.ops.attention import merge_heads, split_heads
from gpuep.ops.registry import Context, choose, operator
from gpuep.ops.spatial import ramp, repeat

_CHUNK = 64
_LEAST_DECAY = -100.0  # Its exponential is 0 in effect, and unlike -inf it can be subtracted again.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


def _transposed(x: Value) -> Value:
    return p.move_axis(x, -1, -2)


def _affinities(left: Value, key: Value, decays: Value) -> Value:
    """The product of each token with each key up to its own, which has decayed in between."""
    *outer, chunk, _ = key.shape

    def as_rows(x: Value) -> Value:
        return p.reshape(x, (*outer, chunk, 1, x.shape[-1]))

    def as_columns(x: Value) -> Value:
        return p.reshape(x, (*outer, 1, chunk, x.shape[-1]))

    is_past = p.apply("less_equal", ramp(key.builder, chunk, 1, 3), ramp(key.builder, chunk, 0, 3))
    kept = p.apply("where", is_past, p.apply("exp", as_rows(decays) - as_columns(decays)), 0)
    if decays.shape[-1] == 1:
        return p.matmul(left, _transposed(key)) * p.reshape(kept, kept.shape[:-1])
    return p.reshape(p.reduce("add", as_rows(left) * as_columns(key) * kept, [-1]), kept.shape[:-1])


def _invert(lower: Value, size: int) -> Value:
    """The inverse of the identity plus the part below the diagonal, by doubling the diagonal blocks."""
    rows, columns = ramp(lower.builder, size, 0, 2), ramp(lower.builder, size, 1, 2)
    inverse = p.broadcast(p.cast(p.apply("equal", rows, columns), lower.dtype), lower.shape)
    for level in range(size.bit_length() - 1):
        row, column = rows / 2**level, columns / 2**level
        joins = p.apply("and", p.apply("equal", row / 2, column / 2), p.apply("less", column, row))
        inverse = inverse - p.matmul(p.matmul(inverse, p.apply("where", joins, lower, 0)), inverse)
    return inverse


def _recur(
    query: Value, key: Value, value: Value, decay: Value, beta: Value | None, state: Value, chunk: int
) -> tuple[Value, list[Value]]:
    """The outputs, and the state after each chunk. Each number of chunks compiles anew."""
    batch, heads, length, _ = key.shape
    count = concrete(ceil_divide(length, chunk))

    def in_chunks(x: Value) -> Value:
        # A token of zeros leaves the state as it is.
        padded = p.pad(x, (0, 0, 0, 0), (0, 0, count * chunk - length, 0))
        return p.reshape(padded, (*x.shape[:2], count, chunk, x.shape[3]))

    def piece(x: Value, number: int) -> Value:
        return p.reshape(p.narrow(x, 2, number, 1), p.with_size(x.shape, 2))

    query, key, value = in_chunks(query), in_chunks(key), in_chunks(value)
    decays = p.scan("add", in_chunks(p.apply("maximum", decay, _LEAST_DECAY)), 3) if chunk > 1 else in_chunks(decay)
    whole = p.narrow(decays, 3, chunk - 1, 1)
    writers = _transposed(key * p.apply("exp", whole - decays) if chunk > 1 else key)
    kept, readers = _transposed(p.apply("exp", whole)), None
    if beta:
        beta = in_chunks(beta)
        inverse = _invert(_affinities(key, key, decays) * beta, chunk)
        value, readers = p.matmul(inverse, value * beta), p.matmul(inverse, key * p.apply("exp", decays) * beta)
    states, updates = [state], []
    for number in range(count):
        update = piece(value, number)
        updates.append(update - p.matmul(piece(readers, number), states[-1]) if readers else update)
        states.append(states[-1] * piece(kept, number) + p.matmul(piece(writers, number), updates[-1]))

    def by_query(x: Value) -> Value:
        return repeat(x, 1, query.shape[1] // heads)

    if chunk == 1:
        outputs = p.matmul(query, by_query(_stack(states[1:])))
    else:
        outputs = p.matmul(query * p.apply("exp", by_query(decays)), by_query(_stack(states[:-1])))
        outputs += p.matmul(_affinities(query, by_query(key), by_query(decays)), by_query(_stack(updates)))
    outputs = p.reshape(outputs, (batch, query.shape[1], count * chunk, value.shape[-1]))
    return p.narrow(outputs, 2, 0, length), states[1:]


def _stack(parts: list[Value], axis: int = 2) -> Value:
    return p.concat([p.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def _chunk_size(length: Size) -> int:
    return next((size for size in (1, 8) if not less(size, length)), _CHUNK)


@operator("LinearAttention")
@operator("LinearAttention", domain="com.microsoft")
def linear_attention(
    context: Context,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 0,
) -> list[Value]:
    if choose("update_rule", update_rule, _RULES) != (decay is not None, beta is not None):
        raise InvalidArgument("the gated rules need decay, the delta rules need beta, and the others take neither")
    builder, dtype, state_type, heads = context.builder, query.dtype, (past or query).dtype, v_num_heads or kv_num_heads
    if heads % kv_num_heads or q_num_heads % kv_num_heads or (v_num_heads and q_num_heads != kv_num_heads):
        raise InvalidArgument(f"{q_num_heads} query, {kv_num_heads} key and {heads} value heads do not fit together")
    query = repeat(split_heads(widen(query), q_num_heads), 1, heads // kv_num_heads)
    key = repeat(split_heads(widen(key), kv_num_heads), 1, heads // kv_num_heads)
    value = split_heads(widen(value), heads)
    batch, _, length, size = key.shape
    shape = (batch, heads, size, value.shape[3])
    state = p.broadcast(p.cast(past, key.dtype), shape) if past else p.full(builder, shape, 0, key.dtype)
    if equal(length, 0):
        output = p.full(builder, (batch, 0, query.shape[1] * value.shape[3]), 0, dtype)
        return [output, p.cast(state, state_type), p.full(builder, (batch, 0, *shape[1:]), 0, state_type)]
    decay = split_heads(widen(decay), heads) if decay else p.full(builder, (batch, heads, length, 1), 0, key.dtype)
    beta = beta and split_heads(widen(beta), concrete(beta.shape[2]))
    outputs, states = _recur(query, key, value, decay, beta, state, 1 if context.wants(2) else _chunk_size(length))
    output = p.cast(merge_heads(outputs * (scale or concrete(size) ** -0.5)), dtype)
    return [output, p.cast(states[-1], state_type), p.cast(_stack(states, 1), state_type)]
