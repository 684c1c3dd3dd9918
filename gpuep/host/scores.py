"""What the classical models share: rows of features in, transformed scores out."""

from collections.abc import Callable

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.host.lookup import choose
from gpuep.ir.dtypes import Array

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(x: Array, columns: int | None = None) -> Array:
    if x.ndim not in (1, 2) or columns not in (None, x.shape[-1]):
        raise InvalidArgument(f"it takes shape [rows, {columns or 'features'}], not {list(x.shape)}")
    return np.atleast_2d(x)


def logistic(scores: Array) -> Array:
    with np.errstate(over="ignore"):
        result: Array = 1 / (1 + np.exp(-scores))
    return result


def _softmax(scores: Array, *, keep_zeros: bool = False) -> Array:
    if scores.shape[1] == 1:
        return scores
    powers: Array = np.exp(scores - scores.max(axis=1, keepdims=True))
    if keep_zeros:
        powers *= np.abs(scores) > 1e-7
    with np.errstate(invalid="ignore"):
        powers /= powers.sum(axis=1, keepdims=True)
    return powers


def _probit(scores: Array) -> Array:
    """By Winitzki's inverse error function, as in ONNX's reference."""
    x = 2 * scores - 1
    with np.errstate(all="ignore"):
        logarithm = np.log(1 - x * x)
        middle = 2 / (np.pi * 0.147) + logarithm / 2
        result: Array = np.sign(x) * np.sqrt(2 * (np.sqrt(middle * middle - logarithm / 0.147) - middle))
    return result


def transform(name: str) -> Callable[[Array], Array]:
    functions = (np.asarray, _softmax, logistic, lambda scores: _softmax(scores, keep_zeros=True), _probit)
    return functions[choose("post_transform", name, TRANSFORMS)]


def two_classes(score: Array, post_transform: str, *, is_probability: bool) -> Array:
    """Both classes' columns, from a column with the second one's score."""
    if post_transform in ("LOGISTIC", "PROBIT"):
        is_probability = post_transform == "PROBIT"
        return transform(post_transform)(two_classes(score, "NONE", is_probability=is_probability))
    return np.concatenate([1 - score if is_probability else -score, score], axis=1)
