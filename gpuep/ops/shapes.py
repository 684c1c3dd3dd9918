"""Operators that read or rearrange a shape."""

from collections.abc import Sequence

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.builder import broadcast_shapes
from gpuep.ir.graph import Value
from gpuep.ir.sizes import product
from gpuep.ops.registry import Context, choose, operator


@operator("Shape")
def shape_of(context: Context, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return context.builder.sizes(x.shape[start:end])


@operator("Size")
def size_of(context: Context, x: Value) -> Value:
    return context.builder.sizes(x.size)


@operator("Reshape")
def reshape(context: Context, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = context.sizes(shape)
    if not allowzero:
        sizes = [x.shape[axis] if guards.equal(size, 0) else size for axis, size in enumerate(sizes)]
    return p.reshape(x, sizes)


@operator("Flatten")
def flatten(context: Context, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else p.normalize_axis(axis, x.rank)
    return p.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def drop_axes(x: Value, axes: Sequence[int]) -> Value:
    dropped = {p.normalize_axis(axis, x.rank) for axis in axes}
    if not all(guards.equal(x.shape[axis], 1) for axis in dropped):
        raise InvalidArgument(f"axes {list(axes)} of shape {guards.hints(x.shape)} do not all have size 1")
    return p.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def insert_axes(x: Value, axes: Sequence[int]) -> Value:
    """The axes are positions in the result."""
    rank = x.rank + len(axes)
    added = {p.normalize_axis(axis, rank) for axis in axes}
    if len(added) < len(axes):
        raise InvalidArgument(f"axes {list(axes)} name one axis twice")
    sizes = iter(x.shape)
    return p.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@operator("Squeeze")
def squeeze(context: Context, x: Value, axes_input: Value | None = None, *, axes: Sequence[int] = ()) -> Value:
    axes = context.integers(axes_input) if axes_input else axes
    return drop_axes(x, axes or [axis for axis, size in enumerate(x.shape) if guards.equal(size, 1)])


@operator("Unsqueeze")
def unsqueeze(context: Context, x: Value, axes_input: Value | None = None, *, axes: Sequence[int] = ()) -> Value:
    return insert_axes(x, context.integers(axes_input) if axes_input else axes)


@operator("Transpose")
def transpose(context: Context, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return p.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(context: Context, x: Value, shape: Value) -> Value:
    return context.builder.broadcast(x, broadcast_shapes(x.shape, context.sizes(shape)))


@operator("Concat")
def concat(context: Context, *parts: Value, axis: int) -> Value:
    return p.concat(parts, axis)


@operator("Tile")
def tile(context: Context, x: Value, repeats: Value) -> Value:
    counts = context.sizes(repeats)
    if len(counts) != x.rank:
        raise InvalidArgument(f"{len(counts)} repeats do not fit a tensor of rank {x.rank}")
    pairs = list(zip(counts, x.shape, strict=True))
    repeated = p.broadcast(insert_axes(x, range(0, 2 * x.rank, 2)), [size for pair in pairs for size in pair])
    return p.reshape(repeated, [count * size for count, size in pairs])


@operator("DepthToSpace")
def depth_to_space(context: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    blocks = (blocksize, blocksize, depth) if mode == "DCR" else (depth, blocksize, blocksize)
    order = choose("mode", mode, {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)})
    moved = p.transpose(p.reshape(x, (batch, *blocks, height, width)), order)
    return p.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(context: Context, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    moved = p.transpose(p.reshape(x, (batch, channels, rows, blocksize, columns, blocksize)), order)
    return p.reshape(moved, (batch, channels * blocksize**2, rows, columns))
