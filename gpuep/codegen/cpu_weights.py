"""The right side of a product as the cpu schedule reads it: in panels of one tile's columns."""

from gpuep.codegen.cpu_tile import Tile
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import INT32
from gpuep.ir.graph import Value, is_weight, topological
from gpuep.ir.indexing import without_reshape
from gpuep.ir.rewrite import with_inputs
from gpuep.ir.sizes import ceil_divide, product

_KEEP_AXES = frozenset({"elementwise", "cast", "bitcast", "broadcast", "slice", "pad"})


def _split_columns(right: Value, columns: int) -> Value:
    panels = ceil_divide(right.shape[-1], columns)
    right = p.pad(right, (0,) * right.rank, (*(0,) * (right.rank - 1), panels * columns - right.shape[-1]))
    return p.reshape(right, (*right.shape[:-1], panels, columns))


def pack(right: Value, tile: Tile) -> Value:
    """[*batch, depth, any columns] as [*batch, panels, depth, a tile's columns]."""
    return p.move_axis(_split_columns(right, tile.columns), -2, -3)


def is_encoded(right: Value) -> bool:
    """Whether these are quantised weights, which stay small in memory and are widened as they are read."""
    values = topological([right], lambda value: value.key is not None)
    allowed = _KEEP_AXES | {"reshape", "transpose"}
    return right.key is None and all(value.key is not None or value.primitive in allowed for value in values)


def store_in_panels(value: Value, axis: int, columns: int) -> Value:
    """The same encoded weights, from constants that are stored in panels along this axis."""
    if value.shape[axis] == 1:
        return value
    if is_weight(value):
        stored = without_reshape(p.move_axis(_split_columns(p.move_axis(value, axis, -1), columns), -2, 0))
        order = (*range(1, stored.rank - 1), 0, stored.rank - 1)
        shape = tuple(stored.shape[each] for each in order)
        view = value.builder.add("transpose", (stored,), shape, value.dtype, order=order, at_run_time=True)
        view = p.reshape(view, (*shape[:-2], -1))
        return p.move_axis(p.narrow(view, -1, 0, value.shape[axis]), -1, axis)
    if value.primitive == "transpose":
        axis = value.attributes["order"][axis]
    elif value.primitive == "reshape":
        shape, place = value.inputs[0].shape, (product(value.shape[:axis]), value.shape[axis])
        found = [each for each, size in enumerate(shape) if (product(shape[:each]), size) == place]
        if not found:
            return value
        axis = found[0]
    return with_inputs(value, [store_in_panels(operand, axis, columns) for operand in value.inputs])


def in_words(right: Value) -> Value:
    """int8 weights [*batch, depth, columns] with each four along the depth in one little-endian int32."""
    quads = p.reshape(p.cast(right, INT32), (*right.shape[:-2], -1, 4, right.shape[-1]))
    shifted = p.apply("left_shift", p.apply("and", quads, 255), right.builder.constant([[0], [8], [16], [24]], INT32))
    return p.reshape(p.reduce("add", shifted, [-2]), (*right.shape[:-2], -1, right.shape[-1]))
