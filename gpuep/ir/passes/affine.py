"""Folds constant scales and shifts of each feature (batch norm, a bias) into the matmul or convolution before them."""

import numpy as np

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, FLOAT64, Array, is_float
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.graph import Value
from gpuep.ir.rewrite import Readers
from gpuep.ir.simplify import unbroadcast

_LONGEST_CHAIN = 12
# Within these bounds a scale takes no ordinary weight out of float32's range.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-80, 2.0**40


def fold_affine(value: Value, readers: Readers) -> Value | None:
    if not value.rank or not isinstance(value.shape[-1], int) or not is_float(value.dtype):
        return None
    chain: list[Value] = []
    source = value
    while len(chain) < _LONGEST_CHAIN and (operand := _varying_operand(source)) and readers.sole(operand):
        chain.append(source)
        source = operand
    if not chain or source.primitive not in ("matmul", "conv") or any(bias.key is None for bias in source.inputs[2:]):
        return None
    left, weights, *biases = source.inputs
    # A product with one matrix takes its rows in any arrangement, and what follows it then meets no reshape.
    rearranged = source.primitive == "matmul" and weights.rank == 2 and value.rank > 1
    steps = [step for step in reversed(chain) if step.primitive != "reshape"]
    if not steps and not rearranged:
        return None
    if steps:
        if (folded := _fold(steps, weights, biases)) is None:
            return None
        weights, biases = folded
    shape = source.shape
    if rearranged:
        left, shape = p.reshape(left, (*value.shape[:-1], left.shape[-1])), value.shape
    result = value.builder.add(source.primitive, (left, weights, *biases), shape, value.dtype, **source.attributes)
    return p.reshape(result, value.shape)


def _is_per_feature(value: Value) -> bool:
    small = unbroadcast(value)
    return small.key is not None and all(size == 1 for size in small.shape[:-1])


def _varying_operand(value: Value) -> Value | None:
    """The operand of a step that treats all rows alike and keeps features apart."""
    if value.primitive == "reshape":
        return value.inputs[0] if value.inputs[0].shape[-1:] == value.shape[-1:] else None
    if value.operation not in ("add", "subtract", "multiply", "divide"):
        return None
    left, right = value.inputs
    if _is_per_feature(right):
        return left
    return right if value.operation != "divide" and _is_per_feature(left) else None


def _features(value: Value) -> Array:
    return evaluate_constant(unbroadcast(value)).astype(FLOAT64).reshape(-1)


@np.errstate(all="ignore")
def _fold(steps: list[Value], weights: Value, biases: list[Value]) -> tuple[Value, list[Value]] | None:
    scale, shift = np.ones(1), _features(biases[0]) if biases else np.zeros(1)
    for step in steps:
        constant_last = _is_per_feature(step.inputs[1])
        constant = _features(step.inputs[constant_last])
        if step.operation in ("multiply", "divide"):
            factor = constant if step.operation == "multiply" else 1 / constant
            scale, shift = scale * factor, shift * factor
        elif step.operation == "add":
            shift = shift + constant
        else:
            scale, shift = (scale, shift - constant) if constant_last else (-scale, constant - shift)
    builder, result = weights.builder, steps[-1]
    if (scale != 1).any():
        moderate = (scale == 0) | ((abs(scale) >= _SMALLEST_SCALE) & (abs(scale) <= _LARGEST_SCALE))
        # Narrow weights would be rounded a second time.
        if weights.key is None or weights.dtype not in (FLOAT32, FLOAT64) or not moderate.all():
            return None
        weights = weights * builder.constant(scale, weights.dtype)
    bias = (shift + np.zeros(np.array(result.shape[-1:]))).astype(result.dtype)
    if not np.isfinite(bias).all():
        return None
    return weights, [builder.constant(bias)] if bias.any() else []
