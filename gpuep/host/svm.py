"""Support vector machines, in libsvm's layout."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuep.host import scores
from gpuep.host.lookup import choose, texts_or_integers
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel

_BLOCK_ELEMENTS = 2**16


class _Machine:
    """Computes `kernel(x, vectors) @ weights + bias`, in double precision since the terms largely cancel."""

    def __init__(self, vectors: Array, weights: Array, bias: Array, kind: str, parameters: Sequence[float]) -> None:
        choose("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
        self._kind, self._vectors, self._weights, self._bias = kind, vectors.T, weights, bias
        self._gamma, self._offset, self._degree = map(float, parameters or [0.0] * 3)
        self._squares = (vectors * vectors).sum(axis=1)
        if kind == "LINEAR":
            self._vectors = self._vectors @ weights

    def __call__(self, x: Array) -> Array:
        x = scores.as_rows(x, len(self._vectors)).astype(np.float32, copy=False)
        result = np.empty((len(x), self._weights.shape[1]), np.float32)
        step = max(_BLOCK_ELEMENTS // self._vectors.shape[1], 16)
        with np.errstate(all="ignore"):
            for start in range(0, len(x), step):
                result[start : start + step] = self._decide(x[start : start + step].astype(np.float64)) + self._bias
        return result

    def _decide(self, x: Array) -> Array:
        products: Array = x @ self._vectors
        if self._kind == "LINEAR":
            return products
        if self._kind == "RBF":
            products *= 2
            products -= self._squares
            products -= (x * x).sum(axis=1, keepdims=True)
            products *= self._gamma
            np.exp(products, out=products)
        else:
            products *= self._gamma
            products += self._offset
            products = np.tanh(products) if self._kind == "SIGMOID" else _power(products, self._degree)
        return products @ self._weights


def _power(base: Array, exponent: float) -> Array:
    return base * base * base if exponent == 3 else base**exponent  # numpy is quick only for squares.


def _linear(coefficients: Sequence[float], count: int, rho: Sequence[float]) -> _Machine:
    return _Machine(np.reshape(coefficients, (count, -1)), np.eye(count), np.array(rho[0]), "LINEAR", ())


def svm_regressor(
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Kernel:
    if n_supports:
        vectors, weights = np.reshape(support_vectors, (n_supports, -1)), np.reshape(coefficients, (n_supports, 1))
        machine = _Machine(vectors, weights, np.array(rho[0]), kernel_type, kernel_params)
    else:
        machine = _linear(coefficients, 1, rho)
    finish = scores.transform(post_transform)
    return lambda x: np.where(machine(x) > 0, np.float32(1), np.float32(-1)) if one_class else finish(machine(x))


class SvmClassifier:
    """One machine for each pair of classes, which votes for one of the two."""

    def __init__(
        self,
        coefficients: Sequence[float],
        rho: Sequence[float],
        classlabels_ints: Sequence[int] = (),
        classlabels_strings: Sequence[str] = (),
        kernel_params: Sequence[float] = (),
        kernel_type: str = "LINEAR",
        post_transform: str = "NONE",
        prob_a: Sequence[float] = (),
        prob_b: Sequence[float] = (),
        support_vectors: Sequence[float] = (),
        vectors_per_class: Sequence[int] = (),
    ) -> None:
        self._labels = texts_or_integers(classlabels_strings, classlabels_ints)
        self._finish = scores.transform(post_transform)
        classes, count = self._labels.size, sum(vectors_per_class)
        self._has_pairs = count > 0
        if not self._has_pairs:
            self._machine = _linear(coefficients, classes, rho)
            return
        if len(vectors_per_class) != classes or len(rho) != classes * (classes - 1) // 2:
            raise ValueError(f"vectors_per_class or rho does not suit {classes} classes")
        self._first, self._second = np.triu_indices(classes, 1)
        self._sigmoid = np.array([prob_a, prob_b], np.float32).reshape(2, len(rho)) if prob_a else None
        duals, owners = np.reshape(coefficients, (classes - 1, count)), np.repeat(range(classes), vectors_per_class)
        weights = duals[self._second - 1] * (owners == self._first[:, None])
        weights += duals[self._first] * (owners == self._second[:, None])
        vectors = np.reshape(support_vectors, (count, -1))
        self._machine = _Machine(vectors, weights.T, np.array(rho), kernel_type, kernel_params)
        winners, losers = np.eye(classes, dtype=np.float32)[[self._first, self._second]]
        self._swing, self._base_votes = winners - losers, losers.sum(axis=0)
        if classes == 2 and not prob_a:
            self._finish = partial(
                scores.two_classes, post_transform=post_transform, is_probability=post_transform != "NONE"
            )

    def __call__(self, x: Array) -> tuple[Array, Array]:
        votes = decisions = self._machine(x)
        if self._has_pairs:
            votes = (decisions > 0).astype(np.float32) @ self._swing + self._base_votes
            if self._sigmoid is not None:
                decisions = self._couple(scores.logistic(-(decisions * self._sigmoid[0] + self._sigmoid[1])))
        return self._labels[votes.argmax(axis=1)], self._finish(decisions)

    def _couple(self, pairwise: Array) -> Array:
        """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004)."""
        classes, rows = self._labels.size, len(pairwise)
        wins = np.zeros((classes, classes, rows), np.float32)  # Rows are last, so that each operation is long.
        wins[self._first, self._second] = np.clip(pairwise.T, 1e-7, 1 - 1e-7)
        wins[self._second, self._first] = 1 - wins[self._first, self._second]
        matrix = -wins * wins.transpose(1, 0, 2)
        matrix[np.diag_indices(classes)] = (wins * wins).sum(axis=0)
        result, active = np.full((classes, rows), 1 / classes, np.float32), np.arange(rows)
        for _ in range(100):
            estimate = result[:, active]
            gradient = np.einsum("ijr,jr->ir", matrix, estimate)
            unsettled = np.abs(gradient - (estimate * gradient).sum(axis=0)).max(axis=0) >= 0.005 / classes
            if not unsettled.any():
                break
            active, matrix, estimate, gradient = (
                each.compress(unsettled, -1) for each in (active, matrix, estimate, gradient)
            )
            for index in range(classes):
                change = ((estimate * gradient).sum(axis=0) - gradient[index]) / matrix[index, index]
                estimate[index] += change
                estimate /= 1 + change
                gradient = (gradient + change * matrix[index]) / (1 + change)
            result[:, active] = estimate
        return np.ascontiguousarray(result.T)
