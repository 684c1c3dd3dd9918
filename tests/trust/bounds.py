"""The oracle: `onnx.reference` gives each value, in float64, and a rule here bounds how far a right answer may be.

The bound is carried element by element through the graph, and holds for any order of summation and any extra
precision. Where rounding could decide a comparison, overflow or cross a pole, it is infinite: nothing is asked there.

A rule takes an operator's reference function and its result's type, and gives a function on `Bounded` tensors.
"""

import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float16), BFLOAT16, np.dtype(np.float64)]


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray


def exact(array):
    return Bounded(widened(array), np.zeros(array.shape))


def widened(array):
    return np.asarray(array, np.float64 if array.dtype in FLOATS else None)


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def _arithmetic_epsilon(dtype):
    return min(epsilon(dtype), epsilon(np.float32))


def _underflow(dtype):
    """Devices may flush denormals to zero, but not those of float16."""
    limits = ml_dtypes.finfo(dtype)
    return float(limits.smallest_subnormal if dtype == np.float16 else limits.smallest_normal)


def _finite(value):
    return np.where(np.isfinite(value), np.abs(value), 0)


def _settle(value, error, dtype, unknown=False):
    if dtype in FLOATS:
        unknown = unknown | (_finite(value) + error > float(ml_dtypes.finfo(dtype).max))
    error = np.where(unknown | np.isnan(error), np.inf, error)
    return Bounded(np.asarray(value), np.broadcast_to(error, np.shape(value)))


def distance(left, right):
    same = (left == right) | ((left != left) & (right != right))
    if left.dtype.kind != "f":
        return np.where(same, 0, np.inf)
    return np.where(same, 0, np.nan_to_num(np.abs(left - right), nan=np.inf, posinf=np.inf))


def _spread(function, inputs, value):
    """How far a function moves within its inputs' bounds, if its extremes lie at their corners."""
    ends = [
        (x.value - x.error, x.value + x.error) if x.value.dtype.kind == "f" and x.error.any() else (x.value,)
        for x in inputs
    ]
    error = np.zeros(value.shape)
    if any(len(each) > 1 for each in ends):
        for corner in itertools.product(*ends):
            error = np.maximum(error, distance(widened(function(*map(np.asarray, corner))), value))
    return error


def _any_unknown(inputs):
    return np.isinf(sum(x.error for x in inputs))


def touches_zero(x):
    return np.abs(x.value) <= x.error


def pointwise(roundings=0, *, slope=None, scale=None, undefined=None, keeps_exact=False, coarsest=np.float64):
    """For a function that is monotonic in each input, or else no steeper than `slope`.

    Rounding is relative to the result, and to `scale(x)` if there is cancellation on the way.
    `keeps_exact` promises a result that its type can hold to the last bit.
    """

    def rule(function, dtype):
        def apply(*inputs):
            value = widened(function(*(x.value for x in inputs)))
            unknown = _any_unknown(inputs) | (undefined(*inputs) if undefined else False)
            error = inputs[0].error * slope if slope else _spread(function, inputs, value)
            if roundings and dtype in FLOATS:
                unit = roundings * max(_arithmetic_epsilon(dtype), epsilon(coarsest))
                unit += min(roundings, 4) * epsilon(dtype) * (dtype.itemsize == 2)
                size = _finite(value) + error + (_finite(scale(inputs[0].value)) if scale else 0)
                rounding = unit * size + roundings * _underflow(dtype)
                if keeps_exact:
                    held = value.astype(dtype if dtype.itemsize < 8 else np.float32) == value
                    is_normal = (value == 0) | (np.abs(value) >= _underflow(dtype))
                    rounding = np.where(held & is_normal & (error == 0), 0, rounding)
                error = error + np.where(np.isfinite(value), rounding, 0)
            return _settle(value, error, dtype, unknown)

        return apply

    return rule


def cast(function, dtype):
    def undefined(x):
        if x.value.dtype.kind != "f" or dtype in FLOATS:
            return False
        if dtype.kind == "b":
            return touches_zero(x) & (x.error > 0)
        limits = np.iinfo(dtype)
        return ~((x.value - x.error > limits.min - 1) & (x.value + x.error < min(limits.max, 2**62)))

    def apply(x):
        # From float32 there is one right result. A wider number may be rounded twice on its way to a half.
        is_single = (x.value.astype(np.float32) == x.value) & (np.abs(x.value.astype(np.float64)) > 1e-30)
        once, twice = (pointwise(n, undefined=undefined, keeps_exact=False)(function, dtype)(x) for n in (0, 1))
        return Bounded(once.value, np.where((is_single | (x.value == 0)) & (x.error == 0), once.error, twice.error))

    return apply


def moved(*data):
    """For an operator that only copies elements of these inputs, or of all if none is named."""

    def rule(function, dtype):
        def apply(*inputs):
            carried = data or range(len(inputs))
            values = function(*(x.value for x in inputs))
            errors = function(*(x.error if at in carried else x.value for at, x in enumerate(inputs)))
            # What steers the copying has to be certain.
            lost = np.inf if any(x.error.any() for at, x in enumerate(inputs) if at not in carried) else 0
            if isinstance(values, list):
                return [Bounded(value, error + lost) for value, error in zip(values, errors, strict=True)]
            return Bounded(values, np.asarray(errors + lost))

        return apply

    return rule


def choice(function, dtype):
    return lambda condition, left, right: Bounded(
        function(condition.value, left.value, right.value),
        np.asarray(function(condition.value, left.error, right.error) + condition.error),
    )


def of_shape(function, dtype):
    return lambda *inputs: exact(function(*(x.value for x in inputs)))


def summed(terms, *data, patches=False, averages=False):
    """For sums of at most `terms` products of these inputs' elements, with positive coefficients.

    With `patches` a result may be worked out together with its neighbours, as in Winograd's convolution. Its rounding
    then follows their size too, and one that is not finite may spoil them. With `averages` the sum is divided
    at the end, and may overflow before that.
    """

    def rule(function, dtype):
        def apply(*inputs):
            def on(change):
                return function(*(change(x) if at in data else x.value for at, x in enumerate(inputs)))

            value = widened(on(lambda x: x.value))
            lost = any(x.error.any() for at, x in enumerate(inputs) if at not in data or dtype not in FLOATS)
            if dtype not in FLOATS:
                return _settle(value, np.zeros(value.shape), dtype, lost)
            size = on(lambda x: np.asarray(_finite(x.value) + x.error))
            error = size - on(lambda x: _finite(x.value)) if any(x.error.any() for x in inputs) else 0
            if patches:
                x = inputs[0]
                lost |= not (np.isfinite(x.value).all() and np.isfinite(x.error).all())
                size = (
                    on(
                        lambda each: (
                            np.full_like(x.value, _finite(x.value).max(initial=0)) if each is x else abs(each.value)
                        )
                    )
                    + size
                )
            unit = (terms + 4) * _arithmetic_epsilon(dtype) + 3 * epsilon(dtype) * (dtype.itemsize == 2)
            error = error + unit * size + (terms + 1) * _underflow(dtype)
            # An infinity takes the sign of what it is multiplied by.
            signs_unsure = any((touches_zero(x) & (x.error > 0)).any() for x in inputs)
            unknown = lost | ~(size * (1 + unit) <= float(ml_dtypes.finfo(dtype).max))
            unknown = unknown | (averages & (size * terms > (1e308 if dtype == np.float64 else 3.4e38)))
            unknown = unknown | (signs_unsure & ~np.isfinite(value))
            return _settle(value, np.where(np.isfinite(value), error, 0), dtype, unknown)

        return apply

    return rule


def extreme(function, dtype):
    """For the greatest or least of some elements."""

    def apply(x, *settings):
        def on(array):
            return widened(function(array, *(each.value for each in settings)))

        value = on(x.value)
        unknown = np.where(np.isinf(x.error), np.nan, 0)  # NaN reaches every result that it takes part in.
        error = _spread(on, [Bounded(x.value, np.where(np.isinf(x.error), 0, x.error))], value)
        return _settle(value, error, dtype, np.isnan(on(unknown)) if np.isinf(x.error).any() else False)

    return apply


def certain(function, dtype):
    """For an operator that is asked for nothing unless its inputs are exact and hold no NaN."""

    def apply(*inputs):
        lost = any(x.error.any() or (x.value != x.value).any() for x in inputs)
        values = function(*(x.value for x in inputs))
        results = [
            Bounded(widened(value), np.full(value.shape, np.inf if lost else 0.0))
            for value in (values if isinstance(values, list) else [values])
        ]
        return results if isinstance(values, list) else results[0]

    return apply


def disagreement(actual, expected, dtype):
    """What is wrong with a result, or None."""
    if (actual.dtype, actual.shape) != (dtype, expected.value.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {dtype}{list(expected.value.shape)}"
    with np.errstate(all="ignore"):
        wrong = distance(widened(actual), expected.value) > expected.error
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"has {wrong.sum()} of {wrong.size} elements wrong: at {list(at)} it is {actual[at]}, "
        f"not {expected.value[at]} within {expected.error[at]:.3g}"
    )
