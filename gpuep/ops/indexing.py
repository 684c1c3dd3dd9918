"""Gathers and scatters."""

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import INT64, is_float
from gpuep.ir.graph import Value
from gpuep.ir.simplify import uniform_content
from gpuep.ops.elementwise import floor_remainder
from gpuep.ops.generators import positions
from gpuep.ops.registry import Context, choose, operator
from gpuep.ops.shapes import insert_axes

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


@operator("Gather")
def gather(context: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    if indices.size != 1 or (content := uniform_content(indices)) is None:
        return p.gather(x, [indices], axis)
    # One known index makes a view, which needs no check at run time.
    start = int(content) + (x.shape[p.normalize_axis(axis, x.rank)] if content < 0 else 0)
    return p.reshape(p.narrow(x, axis, start, 1), p.with_size(x.shape, axis, *indices.shape))


def element_indices(x: Value, indices: Value, axis: int) -> list[Value]:
    """An index for every axis: `indices` on one, and each element's own position on the others."""
    axis = p.normalize_axis(axis, x.rank)
    if indices.rank != x.rank or any(
        guards.less(x.shape[other], indices.shape[other]) for other in range(x.rank) if other != axis
    ):
        raise InvalidArgument(f"indices of shape {guards.hints(indices.shape)} do not fit {guards.hints(x.shape)}")
    return [indices if each == axis else positions(indices, each) for each in range(x.rank)]


@operator("GatherElements")
def gather_elements(context: Context, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return p.gather(x, element_indices(x, indices, axis))


def _coordinates(indices: Value) -> list[Value]:
    count = guards.concrete(indices.shape[-1])
    return [p.reshape(p.narrow(indices, -1, each, 1), indices.shape[:-1]) for each in range(count)]


@operator("GatherND")
def gather_nd(context: Context, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not guards.same_shape(x.shape[:batch_dims], indices.shape[:batch_dims]):
        raise InvalidArgument(f"the batch axes of {guards.hints(x.shape)} and {guards.hints(indices.shape)} differ")
    if not (coordinates := _coordinates(indices)):
        raise InvalidArgument("the last axis of the indices is empty")
    return p.gather(x, [*(positions(coordinates[0], axis) for axis in range(batch_dims)), *coordinates])


def _scatter(x: Value, indices: list[Value], updates: Value, reduction: str) -> Value:
    function = choose("reduction", reduction, _REDUCTIONS)
    if updates.dtype != x.dtype:
        raise InvalidArgument(f"cannot write {updates.dtype} updates into {x.dtype} data")
    if reduction != "mean":
        return p.scatter(x, indices, updates, function=function)
    wide = widen(x).dtype if is_float(x.dtype) else INT64
    sums = p.scatter(p.cast(x, wide), indices, p.cast(updates, wide), function=function)
    one = x.builder.constant(1, wide)
    counts = p.scatter(p.broadcast(one, x.shape), indices, one, function=function)
    return p.cast((sums if is_float(wide) else sums - floor_remainder(sums, counts)) / counts, x.dtype)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    context: Context, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, element_indices(x, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(context: Context, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if coordinates := _coordinates(indices):
        return _scatter(x, coordinates, updates, reduction)
    # An empty index addresses the whole tensor.
    zeros = p.full(x.builder, indices.shape[:-1], 0, INT64)
    return p.reshape(_scatter(insert_axes(x, [0]), [zeros], updates, reduction), x.shape)


@operator("TensorScatter")
def tensor_scatter(
    context: Context, cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = p.normalize_axis(axis, cache.rank)
    if axis == 0 or not guards.same_shape(p.with_size(cache.shape, axis), p.with_size(update.shape, axis)):
        raise InvalidArgument(
            f"cannot write {guards.hints(update.shape)} into {guards.hints(cache.shape)} on axis {axis}"
        )
    grid = p.full(cache.builder, update.shape[: axis + 1], 0, INT64)
    places = positions(grid, axis)
    if starts:
        places = places + p.reshape(starts, (update.shape[0], *[1] * axis))
    if choose("mode", mode, {"linear": False, "circular": True}):
        places = p.apply("remainder", places, cache.shape[axis])
    return p.scatter(cache, [*(positions(grid, each) for each in range(axis)), places], update)


@operator("ReverseSequence")
def reverse_sequence(context: Context, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidArgument("batch_axis and time_axis must be 0 and 1, in either order")
    grid = p.full(x.builder, x.shape[:2], 0, INT64)
    lengths = p.reshape(lengths, p.with_size(grid.shape, time_axis, 1))
    times, members = positions(grid, time_axis), positions(grid, batch_axis)
    times = p.apply("where", p.apply("less", times, lengths), lengths - 1 - times, times)
    return p.gather(x, [members, times] if time_axis else [times, members])


@operator("OneHot")
def one_hot(context: Context, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (classes,) = context.sizes(p.cast(depth, INT64))
    indices = insert_axes(p.cast(indices, INT64), [axis])
    if context.node.opset >= 11:
        indices = p.apply("where", p.apply("less", indices, 0), indices + classes, indices)
    indices = p.broadcast(indices, p.with_size(indices.shape, axis, classes))
    off, on = (p.narrow(p.reshape(values, (2,)), 0, position, 1) for position in range(2))
    return p.apply("where", p.apply("equal", indices, positions(indices, axis)), on, off)
