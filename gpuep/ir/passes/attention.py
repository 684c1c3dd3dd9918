"""Finds attention: a matmul, scales and masks, softmax, and another matmul."""

import math

import numpy as np

from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import HALVES, arithmetic_type
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import is_half_cast, number, scaled
from gpuep.ir.passes.transposes import reshape_first
from gpuep.ir.rewrite import Readers
from gpuep.ir.simplify import unbroadcast
from gpuep.ir.sizes import Shape, product

_MOST_STEPS = 8
_ABSORBING = -1e20  # Adding a score to anything lower leaves it as it is.
_EXCLUDING = -6e4  # Beside any real score, anything lower gets a weight of exactly 0.

Step = tuple[Value, Value]  # A value between the two products, and its operand that holds the scores.


def find_attention(value: Value, readers: Readers) -> Value | None:
    if not _is_product_of_activations(value):
        return None
    softmax, safe = _softmax_of(value.inputs[0], readers, value.dtype in HALVES)
    if softmax is None or (steps := _steps(softmax, readers, value.dtype in HALVES, _MOST_STEPS)) is None:
        return None
    scores = steps[0][1]
    query, transposed_key = scores.inputs
    if query.dtype != value.inputs[1].dtype:
        return None
    batch = _batch_and_heads([query, *query.inputs[: query.primitive == "reshape"], *(step for step, _ in steps)])
    if (masking := _scale_and_mask(steps[:-1], batch)) is None:
        return None
    query, query_scale = _unscaled(query, readers)
    transposed_key, outer_scale = _unscaled(transposed_key, readers)
    key, inner_scale = _unscaled(p.move_axis(reshape_first(transposed_key), -1, -2), readers)
    scale = masking[0] * query_scale * outer_scale * inner_scale
    if not 1e-12 < abs(scale) < 1e12:
        return None
    query, key, values = (p.reshape(each, (*batch, *each.shape[-2:])) for each in (query, key, value.inputs[1]))
    if _distinct_heads(key).shape[1] == _distinct_heads(values).shape[1]:
        key, values = _distinct_heads(key), _distinct_heads(values)
    mask = None if masking[1] and number(masking[1]) == 0 else masking[1]
    safe = safe and not _is_finite(mask)
    result = composites.attention(query, key, values, mask, scale=scale, safe=safe, dtype=value.dtype)
    return p.reshape(result, value.shape)


def _is_product_of_activations(value: Value) -> bool:
    if value.primitive != "matmul" or len(value.inputs) > 2 or value.inputs[1].key is not None:
        return False
    return value.inputs[1].rank > 2 or product(value.shape[:-2]) == 1


def _only_converts(value: Value, half: bool) -> bool:
    """Whether the value regroups the batch axes, or switches between half and float32 in attention on halves."""
    if value.primitive == "reshape":
        return value.shape[-2:] == value.inputs[0].shape[-2:]
    return half and is_half_cast(value)


def _softmax_of(weights: Value, readers: Readers, half: bool) -> tuple[Value | None, bool]:
    """The softmax along the keys that the weights come from, and whether a row with no key gives zeros."""
    guard = None
    while readers.sole(weights) or (guard is not None and set(readers.users[weights]) == {guard, guard.inputs[0]}):
        if weights.primitive == "softmax" and weights.attributes["axes"] == (weights.rank - 1,):
            return weights, guard is not None or weights.attributes["safe"]
        if _only_converts(weights, half):
            weights = weights.inputs[0]
        elif weights.operation == "where" and _replaces_nan(weights) and readers.sole(weights.inputs[0]):
            guard, weights = weights, weights.inputs[2]
        else:
            break
    return None, False


def _replaces_nan(value: Value) -> bool:
    test, replacement, x = value.inputs
    return test.operation == "isnan" and test.inputs[0] is x and number(replacement) == 0


def _steps(value: Value, readers: Readers, half: bool, budget: int) -> list[Step] | None:
    """The way from a product of queries and keys to the value, if nothing else reads what lies on it."""
    if (value.primitive == "softmax" and budget == _MOST_STEPS) or _only_converts(value, half):
        candidates = [value.inputs[0]]
    elif scaling := scaled(value):
        candidates = [scaling[0]] if 1e-6 < scaling[1] < 1e6 else []
    elif value.operation in ("add", "maximum", "where"):
        candidates = list(value.inputs[-2:]) if value.inputs[-1] is not value.inputs[-2] else []
    else:
        return None
    for operand in filter(readers.sole, candidates):
        if _is_product_of_activations(operand):
            return [(value, operand)]
        if budget and (steps := _steps(operand, readers, half, budget - 1)):
            return [*steps, (value, operand)]
    return None


def _batch_and_heads(values: list[Value]) -> Shape:
    """Two axes for however many batch axes there are. Where a model merged batch and heads, they come apart again."""
    leading = values[0].shape[:-2]
    for value in values:
        if value.rank == 4 and product(value.shape[:2]) == product(leading):
            return value.shape[:2]
    return (product(leading[:-1]), leading[-1]) if len(leading) > 2 else (product(leading), 1)


def _scale_and_mask(steps: list[Step], batch: Shape) -> tuple[float, Value | None] | None:
    """The steps as `scale * scores + mask`. The mask is built from the small tensors that the model broadcasts."""
    scale, mask = 1.0, None
    arithmetic = [(step, scores) for step, scores in steps if step.primitive == "elementwise"]
    alone = sum(not scaled(step) for step, _ in arithmetic) == 1
    for position, (step, scores) in enumerate(arithmetic):
        wide = arithmetic_type(step.dtype)
        if scaling := scaled(step):
            scale *= scaling[1]
            mask = mask and p.cast(mask, wide) * scaling[1]
            continue
        other = next(operand for operand in step.inputs[-2:] if operand is not scores)
        if step.operation == "add":
            term = _small(other, batch)
            mask = term if mask is None else p.cast(mask, wide) + p.cast(term, wide)
            continue
        if (fill := number(other)) is None:
            return None
        later = math.prod(each[1] for step, _ in arithmetic[position:] if (each := scaled(step)))
        if not fill * later <= _ABSORBING:
            if not (alone and step.operation == "where" and fill * later <= _EXCLUDING):
                return None
            # A row that is masked throughout has equal weights. Added to scores, only a far lower number keeps that.
            fill = float(np.finfo(np.float32).min) / max(2 * later, 1)
        kept = step.builder.constant(0, wide) if mask is None else p.cast(mask, wide)
        if step.operation == "maximum":
            mask = p.apply("maximum", kept, fill)
        else:
            branches = (kept, fill) if step.inputs[1] is scores else (fill, kept)
            mask = p.apply("where", _small(step.inputs[0], batch), *branches)
    return scale, mask


def _is_finite(mask: Value | None) -> bool:
    if mask is None:
        return True
    choices = map(number, mask.inputs[1:]) if mask.operation == "where" else [None]
    return all(choice is not None and math.isfinite(choice) for choice in choices)


def _small(value: Value, batch: Shape) -> Value:
    """An operand of the scores' shape, with four axes and without its broadcast."""
    small = unbroadcast(value)
    if product(small.shape[:-2]) == 1:
        return p.reshape(small, (1, 1, *small.shape[-2:]))
    if value.shape[:-2] == batch:
        return small
    return unbroadcast(
        p.reshape(p.broadcast(small, (*value.shape[:-2], *small.shape[-2:])), (*batch, *small.shape[-2:]))
    )


def _unscaled(value: Value, readers: Readers) -> tuple[Value, float]:
    scaling = scaled(value)
    # An operand that has just been transposed back is read through the transpose, or is not in the graph yet.
    return scaling if scaling and len(readers.users.get(value, ())) <= 1 else (value, 1.0)


def _distinct_heads(value: Value) -> Value:
    """Keys or values without the repetition of each head for the consecutive query heads that share it."""
    batch, heads, *rest = value.shape
    repeated = value.inputs[0] if value.primitive == "reshape" else value
    if repeated.primitive != "broadcast" or repeated.rank < 4:
        return value
    small = repeated.inputs[0]
    if small.shape != p.with_size(repeated.shape, -3, 1) or list(small.shape[-2:]) != rest:
        return value
    group = repeated.shape[-3]
    return p.reshape(small, (batch, heads // group, *rest)) if heads % group == 0 else value
