"""Operators whose size depends on data. The device counts, and the host reads just that number."""

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import BOOL, INT64
from gpuep.ir.graph import Value
from gpuep.ir.sizes import minimum, product
from gpuep.ops.registry import Context, operator


def _true_positions(context: Context, x: Value) -> Value:
    """The flat positions of the elements that are not zero, in order."""
    mask = p.reshape(p.cast(x, BOOL), (x.size,))
    ones = p.cast(mask, INT64)
    (count,) = context.sizes(p.reduce("add", ones, [0]))
    places, seen = p.iota(context.builder, x.size), p.scan("add", ones, 0)
    # A permutation that moves the others to the back, so that no two elements are written to one place.
    targets = p.apply("where", mask, seen - 1, places - seen + count)
    return p.narrow(p.scatter(places, [targets], places), 0, 0, count)


@operator("NonZero")
def nonzero(context: Context, x: Value) -> Value:
    flat = _true_positions(context, x)
    if x.rank == 0:
        return p.full(context.builder, (0, flat.size), 0, INT64)
    rows = [p.apply("remainder", flat / product(x.shape[axis + 1 :]), size) for axis, size in enumerate(x.shape)]
    return p.concat([p.reshape(row, (1, flat.size)) for row in rows], 0)


@operator("Compress")
def compress(context: Context, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (p.reshape(x, (x.size,)), 0) if axis is None else (x, axis)
    condition = p.narrow(condition, 0, 0, minimum(condition.size, x.shape[p.normalize_axis(axis, x.rank)]))
    return p.gather(x, [_true_positions(context, condition)], axis)
