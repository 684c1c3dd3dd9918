"""Reductions, running totals, and the positions of extremes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.composites import mean, widen
from gpuep.ir.dtypes import FLOAT64, is_float, reduction_identity
from gpuep.ir.graph import Value
from gpuep.ir.sizes import product
from gpuep.ops.generators import positions
from gpuep.ops.indexing import element_indices
from gpuep.ops.registry import Context, operator
from gpuep.ops.shapes import drop_axes
from gpuep.ops.slices import reverse_axis

Reduction = Callable[[Value, Sequence[int]], Value]


def _real(x: Value) -> Value:
    return x if is_float(x.dtype) else p.cast(x, FLOAT64)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return p.reduce("add", x * x, axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _real(x)
    peak = p.reduce("maximum", x, axes)
    shift = p.apply("where", p.apply("less", p.apply("abs", peak), np.inf), peak, 0)
    return p.apply("log", p.reduce("add", p.apply("exp", x - shift), axes)) + shift


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": partial(p.reduce, "add"),
    "ReduceProd": partial(p.reduce, "multiply"),
    "ReduceMax": partial(p.reduce, "maximum"),
    "ReduceMin": partial(p.reduce, "minimum"),
    "ReduceMean": lambda x, axes: p.reduce("add", x, axes) if x.size == 0 else mean(x, axes),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: p.reduce("add", p.apply("abs", x), axes),
    "ReduceL2": lambda x, axes: p.apply("sqrt", _sum_of_squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: p.apply("log", p.reduce("add", _real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    reduction: Reduction,
    context: Context,
    x: Value,
    axes_input: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    axes = context.integers(axes_input) if axes_input else axes
    axes = axes if axes or noop_with_empty_axes else range(x.rank)
    result = p.cast(reduction(widen(x), axes), x.dtype)
    return result if keepdims else drop_axes(result, axes)


for _op_type, _reduction in _REDUCTIONS.items():
    operator(_op_type)(partial(_reduce, _reduction))


def find_extreme(function: str, x: Value, axis: int, *, last: bool = False) -> Value:
    """The position of the first or last maximum or minimum. NaN counts as both. The axis stays, with size 1."""
    size = x.shape[p.normalize_axis(axis, x.rank)]
    if size == 0 and product(p.with_size(x.shape, axis)) != 0:
        raise InvalidArgument(f"axis {axis} of {guards.hints(x.shape)} is empty, so it has no {function}")
    found = p.apply("equal", x, p.reduce(function, x, [axis]))
    if is_float(x.dtype):
        found = p.apply("or", found, p.apply("isnan", x))
    places = p.apply("where", found, positions(x, axis), 0 if last else size - 1)
    return p.reduce("maximum" if last else "minimum", places, [axis])


def _argument(
    function: str, context: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    result = find_extreme(function, x, axis, last=bool(select_last_index))
    return result if keepdims else drop_axes(result, [axis])


operator("ArgMax")(partial(_argument, "maximum"))
operator("ArgMin")(partial(_argument, "minimum"))


@operator("Hardmax", since=13)
def hardmax(context: Context, x: Value, *, axis: int = -1) -> Value:
    if x.size == 0:
        return x
    return p.cast(p.apply("equal", positions(x, axis), find_extreme("maximum", x, axis)), x.dtype)


@operator("Hardmax")
def hardmax_of_trailing_axes(context: Context, x: Value, *, axis: int = 1) -> Value:
    axis = p.normalize_axis(axis, x.rank)
    return p.reshape(hardmax(context, p.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))), x.shape)


def _accumulate(
    function: str, context: Context, x: Value, axis_input: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    (axis,) = context.integers(axis_input)
    x = reverse_axis(x, axis) if reverse else x
    if exclusive and x.size != 0:
        shift = [int(each == p.normalize_axis(axis, x.rank)) for each in range(x.rank)]
        x = p.pad(x, shift, [-each for each in shift], reduction_identity(function, x.dtype))
    x = p.scan(function, x, axis)
    return reverse_axis(x, axis) if reverse else x


operator("CumSum")(partial(_accumulate, "add"))
operator("CumProd")(partial(_accumulate, "multiply"))


@operator("LogCumSumExp")
def log_cumulative_sum_exp(context: Context, x: Value, *, axis: int = 0) -> Value:
    return p.scan("logaddexp", x, axis)


@operator("TopK")
def top_k(
    context: Context,
    x: Value,
    count: Value | None = None,
    *,
    axis: int = -1,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Value, Value]:
    (kept,) = context.sizes(count) if count else (k,)
    order = p.move_axis(p.sort_order(p.move_axis(x, axis, -1), kept, descending=bool(largest)), -1, axis)
    return p.gather(x, element_indices(x, order, axis)), order
