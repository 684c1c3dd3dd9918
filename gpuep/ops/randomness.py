"""Random operators. Each number is a hash of a key and the element's position, so every provider draws the same ones.

The key is the node's `seed` attribute if it has one, and otherwise comes from the run's seed.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.composites import softmax, widen
from gpuep.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, DType
from gpuep.ir.graph import Value
from gpuep.ir.simplify import uniform_content
from gpuep.ir.sizes import Size, product
from gpuep.ops.casts import element_type
from gpuep.ops.registry import Context, operator

_UINT64 = np.dtype(np.uint64)
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def _mix(x: Value) -> Value:
    """SplitMix64's output function."""
    x = p.apply("xor", x, p.apply("right_shift", x, 30)) * 0xBF58476D1CE4E5B9
    x = p.apply("xor", x, p.apply("right_shift", x, 27)) * 0x94D049BB133111EB
    return p.apply("xor", x, p.apply("right_shift", x, 31))


def _uniform(context: Context, shape: Sequence[Size], dtype: DType, seed: float | None, stream: int = 0) -> Value:
    """Numbers in [0, 1), in the type that arithmetic on `dtype` uses."""
    identity = repr((context.node.outputs if seed is None else seed, stream))
    salt = int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=8).digest())
    key = _mix(context.seed() + salt) if seed is None else salt
    bits = _mix(p.cast(p.iota(context.builder, product(shape)), _UINT64) * _GOLDEN_RATIO + key)
    wide, digits = (FLOAT64, 53) if dtype == FLOAT64 else (FLOAT32, 24)
    return p.reshape(p.cast(p.apply("right_shift", bits, 64 - digits), wide) * 2.0**-digits, shape)


def _result_type(code: int | None, default: DType) -> DType:
    return default if code is None else element_type(code)


def _shape_and_type(like: Value | None, shape: Sequence[Size], code: int | None) -> tuple[Sequence[Size], DType]:
    return (like.shape, _result_type(code, like.dtype)) if like else (shape, _result_type(code, FLOAT32))


@operator("RandomUniform")
@operator("RandomUniformLike")
def random_uniform(
    context: Context,
    like: Value | None = None,
    *,
    shape: Sequence[Size] = (),
    dtype: int | None = None,
    seed: float | None = None,
    low: float = 0.0,
    high: float = 1.0,
) -> Value:
    shape, result = _shape_and_type(like, shape, dtype)
    return p.cast(_uniform(context, shape, result, seed) * (high - low) + low, result)


@operator("RandomNormal")
@operator("RandomNormalLike")
def random_normal(
    context: Context,
    like: Value | None = None,
    *,
    shape: Sequence[Size] = (),
    dtype: int | None = None,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Value:
    shape, result = _shape_and_type(like, shape, dtype)
    first, second = (_uniform(context, shape, result, seed, stream) for stream in range(2))
    radius = p.apply("sqrt", p.apply("log", 1 - first) * -2)  # The Box-Muller transform.
    return p.cast(radius * p.apply("cos", second * math.tau) * scale + mean, result)


@operator("Bernoulli")
def bernoulli(context: Context, x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return p.cast(p.apply("less", _uniform(context, x.shape, x.dtype, seed), widen(x)), _result_type(dtype, x.dtype))


@operator("Multinomial")
def multinomial(
    context: Context, x: Value, *, dtype: int | None = None, sample_size: int = 1, seed: float | None = None
) -> Value:
    if x.rank != 2 or x.shape[1] == 0:
        raise InvalidArgument("the input must hold a row of log-probabilities for each member of the batch")
    batch, classes = x.shape
    bounds = p.reshape(p.scan("add", softmax(widen(x), [1]), 1), (batch, 1, classes))
    draws = _uniform(context, (batch, sample_size, 1), x.dtype, seed) * p.narrow(bounds, 2, classes - 1, 1)
    passed = p.cast(p.apply("less_equal", bounds, draws), _result_type(dtype, INT32))
    return p.reshape(p.apply("minimum", p.reduce("add", passed, [2]), classes - 1), (batch, sample_size))


@operator("Dropout")
def inference_dropout(context: Context, x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, p.full(context.builder, x.shape, 1, BOOL if context.node.opset >= 10 else x.dtype)


@operator("Dropout", since=12)
def dropout(
    context: Context, x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if not training or not context.array(training).any() or (ratio and uniform_content(ratio) == 0):
        return inference_dropout(context, x)
    draws = _uniform(context, x.shape, x.dtype, seed)
    share = p.cast(p.reshape(ratio, ()), draws.dtype) if ratio else 0.5
    kept = p.apply("less_equal", share, draws)
    return p.cast(p.apply("where", kept, widen(x) / (1 - share), 0), x.dtype), kept
