"""The gpu schedule of matmul and conv: a tile of the result for each work-group."""

from dataclasses import dataclass
from functools import partial

from gpuep.codegen import scalars
from gpuep.codegen.gpu_tile import COLUMN_THREAD, ROW_THREAD, SIDE, Side, Source, multiply, patch_for, pitch, results
from gpuep.codegen.gpu_writer import THREADS, GpuWriter, footprint, groups_to_fill, reaches
from gpuep.codegen.product import Product, as_product
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint
from gpuep.ir.indexing import Index, flatten, unflatten
from gpuep.ir.sizes import Size, ceil_divide, product
from gpuep.plan.steps import Buffer, Launch

_LEAST_SPLIT_DEPTH = 1024  # Below it, the second launch costs more than splitting saves.
_LEAST_PART = 256


@dataclass(frozen=True)
class _Tiling:
    height: int
    width: int
    parts: int = 1  # Of the depth. Each has work-groups of its own, and a second kernel adds them up.


def schedule(value: Value, target: Target) -> Schedule:
    problem = as_product(value)
    return Schedule([problem.left, problem.right, *problem.bias], partial(_write, problem))


def _tiling(problem: Product, target: Target) -> _Tiling:
    """The largest patch that still leaves a work-group for every compute unit."""
    rows, batch, depth = product(problem.rows), product(problem.batch), hint(problem.right.shape[-2])

    def fitted(most: int) -> tuple[int, int]:
        height, width = (
            patch_for(count, most) if isinstance(count, int) else most for count in (rows, problem.columns)
        )
        return height, width

    for most in (8, 4)[problem.sum_type.itemsize > 4 :]:
        height, width = fitted(most)
        across = hint(ceil_divide(problem.columns, width * SIDE))
        needed = -(-groups_to_fill(target) // across)
        if reaches(batch * rows, needed * height * SIDE, target):
            return _Tiling(height, width)
    # A library can stand in for one launch only.
    if depth >= _LEAST_SPLIT_DEPTH and not target.libraries:
        tiles = hint(batch * ceil_divide(rows, height * SIDE)) * across
        return _Tiling(height, width, min(-(-groups_to_fill(target) // tiles), depth // _LEAST_PART))
    return _Tiling(*fitted(2))


def _write(problem: Product, assembly: Assembly, group: Group) -> list[Launch]:
    writer, dtype, tiling = GpuWriter(assembly, group), problem.sum_type, _tiling(problem, assembly.target)
    kind, count, depth = scalars.register_type(dtype), product(problem.rows), problem.right.shape[-2]
    depth_axis = len(problem.batch) + len(problem.rows)
    # The depth of a tile. The largest patch leaves few registers for the next tile.
    step = 8 if tiling.height == tiling.width == 8 else 16 if max(tiling.height, tiling.width) > 2 else 32
    tiles = (ceil_divide(count, tiling.height * SIDE), ceil_divide(problem.columns, tiling.width * SIDE))
    grid = (tiling.parts, *problem.batch, *tiles)
    part, *batch, tile_row, tile_column = writer.task(grid)

    def left_index(row: Size, at: Size) -> Index:
        return (*batch, *unflatten(row, problem.rows), *unflatten(at, problem.left.shape[depth_axis:]))

    steps = footprint(assembly, group, problem.left).steps
    left = Source(problem.left, left_index, steps[-1] <= steps[depth_axis - 1])
    steps = footprint(assembly, group, problem.right).steps
    right = Source(problem.right, lambda column, at: (*batch, at, column), steps[-2] < steps[-1])
    rows = Side(
        count, tile_row, tiling.height, ROW_THREAD, writer.shared("rows", dtype, step * pitch(tiling.height)), left
    )
    memory = writer.shared("columns", dtype, step * pitch(tiling.width))
    columns = Side(problem.columns, tile_column, tiling.width, COLUMN_THREAD, memory, right)
    writer.line(f"{kind} sums[{tiling.height}][{tiling.width}] = {{{{0}}}};")
    share = ceil_divide(depth, step * tiling.parts)
    multiply(writer, rows, columns, "sums", kind, depth, step, (part * share, (part + 1) * share))
    partials = Buffer((tiling.parts, *problem.batch, count, problem.columns), dtype)
    for row, column, down, across in results(writer, rows, columns):
        total = f"sums[{down}][{across}]"
        if tiling.parts == 1:
            problem.finish(writer, tuple(batch), unflatten(row, problem.rows), column, total)
        else:
            writer.store(partials, flatten((part, *batch, row, column), partials.shape), total)
    launch = writer.finish(problem.value.primitive, product(grid), THREADS)
    return [launch] if tiling.parts == 1 else [launch, _add_parts(problem, GpuWriter(assembly, group), partials)]


def _add_parts(problem: Product, writer: GpuWriter, partials: Buffer) -> Launch:
    parts, *shape = partials.shape
    with writer.thread_each(tuple(shape)) as index:
        writer.line(f"{scalars.register_type(partials.dtype)} total = 0;")
        with writer.loop("part", parts) as part:
            writer.line(f"total += {writer.load(partials, flatten((part, *index), partials.shape))};")
        problem.finish(writer, index[:-2], unflatten(index[-2], problem.rows), index[-1], "total")
    return writer.finish("add_parts", ceil_divide(product(shape), THREADS), THREADS)
