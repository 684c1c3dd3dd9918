"""Gathers and scatters."""

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.simplify import uniform_content
from gpuep.ops.generators import positions
from gpuep.ops.registry import Context, operator

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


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
    coordinates = _coordinates(indices)
    return p.gather(x, [*(positions(coordinates[0], axis) for axis in range(batch_dims)), *coordinates])
