"""The operators of ai.onnx.ml that are plain tensor arithmetic. The others are kernels in gpuep.host."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.composites import softmax
from gpuep.ir.dtypes import FLOAT32, FLOAT64, INT64, is_float
from gpuep.ir.graph import Value
from gpuep.ops.reductions import find_extreme
from gpuep.ops.registry import Context, choose, operator

_ML = "ai.onnx.ml"


def _as_rows(x: Value) -> Value:
    if x.rank not in (1, 2):
        raise InvalidArgument(f"it takes shape [rows, features], not {list(guards.hints(x.shape))}")
    return p.reshape(p.cast(x, FLOAT32), (1, *x.shape)[-2:])


def _by_feature(x: Value, numbers: Sequence[float]) -> Value:
    """One number for all features, or one for each."""
    return p.broadcast(x.builder.constant(numbers, x.dtype), x.shape[-1:] or (1,))


@operator("Scaler", domain=_ML)
def scaler(context: Context, x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    x = p.cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    return p.cast((x - _by_feature(x, offset)) * _by_feature(x, scale), FLOAT32)


@operator("Normalizer", domain=_ML)
def normalizer(context: Context, x: Value, *, norm: str = "MAX") -> Value:
    x = p.cast(x, FLOAT32)
    sizes = {
        "MAX": lambda: p.reduce("maximum", x, [-1]),
        "L1": lambda: p.reduce("add", p.apply("abs", x), [-1]),
        "L2": lambda: p.apply("sqrt", p.reduce("add", x * x, [-1])),
    }
    size = choose("norm", norm, sizes)()
    return x / p.apply("where", p.apply("equal", size, 0), 1, size)


@operator("Binarizer", domain=_ML)
def binarizer(context: Context, x: Value, *, threshold: float = 0) -> Value:
    return p.cast(p.apply("less", threshold if is_float(x.dtype) else math.floor(threshold), x), x.dtype)


@operator("Imputer", domain=_ML)
def imputer(
    context: Context,
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    missing = p.apply("isnan", x) if math.isnan(replaced) else p.apply("equal", x, replaced)
    return p.apply("where", missing, _by_feature(x, imputed_value_floats or imputed_value_int64s), x)


@operator("FeatureVectorizer", domain=_ML)
def feature_vectorizer(context: Context, *inputs: Value, inputdimensions: Sequence[int]) -> Value:
    rows = (_as_rows(p.reshape(x, (x.shape[0], -1)) if x.rank > 2 else x) for x in inputs)
    return p.concat(
        [p.pad(x, (0, 0), (0, width - x.shape[1])) for x, width in zip(rows, inputdimensions, strict=True)], 1
    )


@operator("ArrayFeatureExtractor", domain=_ML)
def array_feature_extractor(context: Context, x: Value, indices: Value) -> Value:
    return p.gather(p.reshape(x, (1, *x.shape)) if x.rank == 1 else x, [p.reshape(indices, (indices.size,))], -1)


def _softmax_of_nonzero(scores: Value) -> Value:
    return softmax(p.apply("where", p.apply("less", 1e-7, p.apply("abs", scores)), scores, -np.inf), [1])


def _probit(scores: Value) -> Value:
    """By Winitzki's inverse error function, as in ONNX's reference."""
    x = scores * 2 - 1
    logarithm = p.apply("log", 1 - x * x)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    size = p.apply("sqrt", p.apply("abs", p.apply("sqrt", middle * middle - logarithm / 0.147) - middle) * 2)
    return p.apply("where", p.apply("less", x, 0), -size, size)


def _transform(scores: Value, name: str) -> Value:
    functions: dict[str, Any] = {
        "NONE": lambda x: x,
        "SOFTMAX": lambda x: x if x.shape[1] == 1 else softmax(x, [1]),
        "SOFTMAX_ZERO": lambda x: x if x.shape[1] == 1 else _softmax_of_nonzero(x),
        "LOGISTIC": lambda x: p.apply("sigmoid", x),
        "PROBIT": _probit,
    }
    result: Value = choose("post_transform", name, functions)(scores)
    return result


def _affine(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Value:
    weights = x.builder.constant(np.reshape(coefficients, (count, -1)).T, FLOAT32)
    return p.matmul(_as_rows(x), weights, x.builder.constant(intercepts, FLOAT32) if intercepts else None)


@operator("LinearRegressor", domain=_ML)
def linear_regressor(
    context: Context,
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return _transform(_affine(x, coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=_ML)
def linear_classifier(
    context: Context,
    x: Value,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = np.array(classlabels_strings, object) if classlabels_strings else np.array(classlabels_ints, np.int64)
    count = len(intercepts) or len(coefficients) // guards.concrete(x.shape[-1])
    scores = _affine(x, coefficients, intercepts, count)
    winners = find_extreme("maximum", scores, 1) if count > 1 else p.cast(p.apply("less", 0, scores), INT64)
    if count == 1 and labels.size == 2:  # The one score is the second class's.
        scores = p.concat([-scores if post_transform == "LOGISTIC" else 1 - scores, scores], 1)
        post_transform = "NONE" if post_transform.startswith("SOFTMAX") else post_transform
    elif count == 1:
        labels = np.array(["0", "1"] if classlabels_strings else [0, 1], labels.dtype)
    chosen = p.gather(context.builder.constant(labels), [p.reshape(winners, scores.shape[:1])])
    return chosen, _transform(scores, post_transform)
