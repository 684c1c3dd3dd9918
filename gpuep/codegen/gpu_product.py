"""The gpu schedule of matmul and conv: tiles of both sides in shared memory, and a patch of sums in each thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from gpuep.codegen import scalars
from gpuep.codegen.gpu_loops import THREADS, UNROLL
from gpuep.codegen.product import Product, as_product
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint, less
from gpuep.ir.indexing import every_index, locate, stride, unflatten
from gpuep.ir.sizes import Size, ceil_divide, product
from gpuep.plan.steps import Launch

_SIDE = 16  # Threads along each side of a tile.


@dataclass(frozen=True)
class _Side:
    """The rows of the left operand or the columns of the right one."""

    name: str
    count: Size
    patch: int  # How many of them one thread sums for.
    first: Size
    thread: str
    along_depth: bool  # Whether neighbours in memory are neighbours in depth.
    read: Callable[[Size, Size], str]

    def place(self, cell: Size) -> str:
        """Where in the tile a thread's cell lies: in runs of up to 4, which are one load from shared memory."""
        run = min(self.patch, 4)
        return f"{cell} / {run} * {run * _SIDE} + {self.thread} * {run} + {cell} % {run}"


def schedule(value: Value, target: Target) -> Schedule:
    problem = as_product(value)
    return Schedule([problem.left, problem.right, *problem.bias], partial(_write, problem))


def _patch(problem: Product, target: Target) -> tuple[int, int]:
    """The largest patch that still leaves a tile for every compute unit."""
    rows, batch = product(problem.rows), product(problem.batch)
    # Beside a library this kernel is only a stand-in, and not worth compiling again for another size.
    is_less = (lambda a, b: hint(a) < hint(b)) if target.libraries else less
    for size in (8, 4)[problem.sum_type.itemsize > 4 :]:
        height, width = (
            min(size, max(1, 1 << (hint(count) // _SIDE).bit_length() >> 1)) if isinstance(count, int) else size
            for count in (rows, problem.columns)
        )
        tiles = batch * ceil_divide(rows, height * _SIDE) * ceil_divide(problem.columns, width * _SIDE)
        if not is_less(tiles, max(target.compute_units, 64)):
            return height, width
    return 2, 2


def _runs_along(value: Value, axis: int) -> bool:
    while value.primitive in ("elementwise", "cast") and value.key is None:
        value = value.inputs[0]
    index = every_index(value)
    return stride(locate(value, index).offset, index[axis]) == 1


def _write(problem: Product, assembly: Assembly, group: Group) -> list[Launch]:
    writer, sum_type = Writer(assembly, group), problem.sum_type
    kind = scalars.register_type(sum_type)
    rows, depth = product(problem.rows), problem.right.shape[-2]
    depth_shape = problem.left.shape[len(problem.batch) + len(problem.rows) :]
    height, width = _patch(problem, assembly.target)
    step = 16 if max(height, width) > 2 else 32  # Depth of a tile.
    grid = (*problem.batch, ceil_divide(rows, height * _SIDE), ceil_divide(problem.columns, width * _SIDE))
    writer.line(f"if ((index_t)GROUP >= {writer.index(product(grid))}) return;")
    *batch, tile_row, tile_column = unflatten(writer.define("tile", "GROUP", product(grid)), grid)

    def read_left(row: Size, at: Size) -> str:
        return writer.read(problem.left, (*batch, *unflatten(row, problem.rows), *unflatten(at, depth_shape)))

    def read_right(column: Size, at: Size) -> str:
        return writer.read(problem.right, (*batch, at, column))

    left = _Side(
        "left",
        rows,
        height,
        tile_row * height * _SIDE,
        f"THREAD / {_SIDE}",
        not _runs_along(problem.left, -2) or len(depth_shape) > 1,
        read_left,
    )
    right = _Side(
        "right",
        problem.columns,
        width,
        tile_column * width * _SIDE,
        f"THREAD % {_SIDE}",
        not _runs_along(problem.right, -1),
        read_right,
    )

    @contextmanager
    def portion(side: _Side) -> Iterator[Size]:
        """The elements of a tile that this thread carries from global to shared memory."""
        extent = side.patch * _SIDE
        with writer.loop("turn", extent * step // THREADS, pragma=UNROLL) as turn:
            writer.line(f"const int slot = {turn} * {THREADS} + THREAD;")
            across, deep = (
                (f"slot / {step}", f"slot % {step}") if side.along_depth else (f"slot % {extent}", f"slot / {extent}")
            )
            writer.line(f"const int across = {across}, deep = {deep};")
            yield turn

    def fetch(start: str) -> None:
        for side in (left, right):
            with portion(side) as turn:
                # Rows and columns past the end repeat the last one. Their sums are never stored.
                last = writer.index(side.count - 1)
                position = writer.define("at", f"least({writer.index(side.first)} + across, {last})", side.count)
                at = writer.define("depth", f"{start} + deep", depth)
                writer.line(f"{side.name}_next[{turn}] = 0;")
                with writer.block("" if depth % step == 0 else f"if ({at} < {writer.index(depth)})"):
                    writer.line(f"{side.name}_next[{turn}] = {side.read(position, at)};")

    for side in (left, right):
        # The 4 spare elements spread a column over the banks of shared memory.
        writer.line(f"SHARED {kind} {side.name}_tile[{step}][{side.patch * _SIDE + 4}];")
        writer.line(f"{kind} {side.name}_next[{side.patch * _SIDE * step // THREADS}];")
    writer.line(f"{kind} sums[{height}][{width}] = {{{{0}}}};")
    fetch("0")
    with writer.block(f"for (index_t next = {step}; next < {writer.index(depth + step)}; next += {step})"):
        for side in (left, right):
            with portion(side) as turn:
                writer.line(f"{side.name}_tile[deep][across] = {side.name}_next[{turn}];")
        writer.line("BARRIER;")
        # The next tile travels from global memory while this one is multiplied.
        with writer.block(f"if (next < {writer.index(depth)})"):
            fetch("next")
        with writer.loop("deep", step, pragma=UNROLL) as deep:
            for side in (left, right):
                writer.line(f"{kind} {side.name}[{side.patch}];")
                with writer.loop("cell", side.patch, pragma=UNROLL) as cell:
                    writer.line(f"{side.name}[{cell}] = {side.name}_tile[{deep}][{side.place(cell)}];")
            with writer.loops("cell", (height, width), UNROLL) as (row, column):
                writer.line(f"sums[{row}][{column}] += left[{row}] * right[{column}];")
        writer.line("BARRIER;")
    with writer.loops("cell", (height, width), UNROLL) as cells:
        row, column = (
            writer.define(side.name, f"{writer.index(side.first)} + {side.place(cell)}", side.count)
            for side, cell in zip((left, right), cells, strict=True)
        )
        with writer.block(f"if ({row} < {writer.index(rows)} && {column} < {writer.index(problem.columns)})"):
            problem.finish(writer, tuple(batch), unflatten(row, problem.rows), column, f"sums[{cells[0]}][{cells[1]}]")
    return [writer.finish(problem.value.primitive, product(grid), THREADS)]
