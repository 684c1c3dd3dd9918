"""The cpu schedule of matmul and conv. A task is a block of rows against one panel of the packed right side."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.cpu_tile import NO_UNROLL, Tile
from gpuep.codegen.product import Product, as_product, padded_input
from gpuep.codegen.scalars import STORAGE_TYPES
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import concrete, hint
from gpuep.ir.indexing import Index, every_index, flatten, locate, stride, unflatten, without_reshape
from gpuep.ir.sizes import Shape, Size, ceil_divide, maximum, minimum, product
from gpuep.plan.steps import Launch

_BLOCK_BYTES = 32768  # Of a panel, worked on while they are in the first-level cache.
_TAIL_ROWS = 2
_FEW_CHANNELS = 16


def schedule(value: Value, target: Target) -> Schedule:
    sum_type = as_product(value).sum_type
    # The left side is read one element at a time, too often to convert each on the way.
    widened = replace(value, inputs=(p.cast(value.inputs[0], sum_type), *value.inputs[1:]))
    problem = as_product(widened)
    source, left = widened.inputs[0], problem.left
    is_plain_conv = value.primitive == "conv" and not problem.batch and value.attributes["dilations"][-1] == 1
    if is_plain_conv and hint(left.shape[-1]) < _FEW_CHANNELS:
        # A whole row of the kernel is one run of memory, once the padding is there.
        source, left = padded_input(widened), p.reshape(left, (*left.shape[:-2], -1))
    else:
        index = every_index(source)
        location = locate(source, index)
        if not location.margins and (source.shape[-1] == 1 or stride(location.offset, index[-1]) == 1):
            source = location.base
    source = without_reshape(source)
    tile = Tile.fit(target, sum_type, problem.columns)
    packed = pack(problem.right, tile)
    is_padded = locate(left, every_index(left), {source}).margins
    zeros = [value.builder.constant(np.zeros(concrete(left.shape[-1]), sum_type))] if is_padded else []
    kernel = Kernel(replace(problem, value=value, left=left), tile, source, packed, zeros)
    return Schedule([source, packed, *zeros, *problem.bias], kernel.write, [source, packed])


def pack(right: Value, tile: Tile) -> Value:
    panels = ceil_divide(right.shape[-1], tile.columns)
    right = p.pad(right, (0,) * right.rank, (*(0,) * (right.rank - 1), panels * tile.columns - right.shape[-1]))
    return without_reshape(p.move_axis(p.reshape(right, (*right.shape[:-1], panels, tile.columns)), -2, -3))


@dataclass(frozen=True)
class Kernel:
    problem: Product
    tile: Tile
    source: Value  # The memory under the left side.
    packed: Value  # [*batch, panels, depth, a tile's columns]
    zeros: list[Value]  # What a row reads where it is padding.

    block_rows: ClassVar[int] = 96  # Rows that share one pass over a panel.
    sums_each_tap: ClassVar[bool] = False  # Whether the taps are kept apart, and not added up.

    @property
    def taps(self) -> Shape:
        return self.problem.left.shape[len(self.problem.batch) + len(self.problem.rows) : -1]

    def write(self, assembly: Assembly, group: Group) -> list[Launch]:
        writer, problem, tile = Writer(assembly, group), self.problem, self.tile
        row_count, depth = product(problem.rows), problem.right.shape[-2]
        panels = ceil_divide(problem.columns, tile.columns)
        # Blocks of whole tiles, as even as can be, and enough of them to occupy every core.
        tiles = ceil_divide(row_count, tile.rows)
        wanted = ceil_divide(2 * assembly.target.compute_units, panels * product(problem.batch))
        blocks = maximum(ceil_divide(tiles, self.block_rows // tile.rows), minimum(wanted, ceil_divide(tiles, 2)))
        groups = group_count(writer, problem.value.size * depth // 64)
        writer.line(
            f"{tile.vector} sums[{self.block_rows * tile.vectors * (product(self.taps) if self.sums_each_tap else 1)}];"
        )
        writer.line(f"index_t coordinates[{self.block_rows}][{len(problem.rows)}];")
        with share(writer, product(problem.batch) * blocks * panels, groups) as task:
            *outer, block, panel = unflatten(task, (*problem.batch, blocks, panels))
            batch = writer.named(outer, problem.batch)
            first, end = (
                f"(index_t)((i64){writer.index(tiles)} * {writer.index(at)} / {writer.index(blocks)}) * {tile.rows}"
                for at in (block, block + 1)
            )
            writer.line(f"const index_t first = {first}, count = least({end}, {writer.index(row_count)}) - first;")
            with writer.block("for (int row = 0; row < count; row++)"):
                for axis, at in enumerate(unflatten(writer.define("row", "first + row", row_count), problem.rows)):
                    writer.line(f"coordinates[row][{axis}] = {writer.index(at)};")
            self._sum(writer, batch, flatten((*batch, panel), (*problem.batch, panels)) * depth * tile.columns)
            self.finish(writer, batch, panel * tile.columns)
        return [writer.finish(problem.value.primitive, groups, 1)]

    def row(self, writer: Writer, row: str) -> Index:
        axes = enumerate(self.problem.rows)
        return tuple(0 if size == 1 else writer.define("at", f"coordinates[{row}][{n}]", size) for n, size in axes)

    def _sum(self, writer: Writer, batch: Index, panel_offset: Size) -> None:
        problem, tile, dtype = self.problem, self.tile, self.packed.dtype
        depth = problem.left.shape[-1]
        block_depth = _BLOCK_BYTES // (tile.columns * dtype.itemsize)
        pointer = f"GLOBAL const {STORAGE_TYPES[dtype]}*"
        weights = writer.pointer(writer.assembly.buffers[self.packed])
        writer.line(f"{pointer} panel = {weights} + {writer.index(panel_offset)};")
        with (
            writer.loops("tap", self.taps, NO_UNROLL) as tap,
            writer.loop("from", depth, step=block_depth, pragma=NO_UNROLL) as start,
        ):
            writer.line(f"const index_t span = least({block_depth}, {writer.index(depth - start)});")
            writer.line("int row = 0, turn = 0;")
            number = flatten(tap, self.taps)
            first_sum, earlier = (number * self.block_rows, start) if self.sums_each_tap else (0, start + number)
            sums, resume = f"sums + (row + {writer.index(first_sum)}) * {tile.vectors}", writer.index(earlier)
            for height, spare in ((tile.rows, tile.rows - _TAIL_ROWS), (_TAIL_ROWS, 0)):
                with writer.block(f"for (; row + {spare} < count; row += {height}, turn++)"):
                    # Rows past the end repeat the last one. Their sums are never stored.
                    rows = [self.row(writer, f"least(row + {row}, count - 1)") for row in range(height)]
                    lefts = [f"{self._run(writer, (*batch, *row, *tap, start))}[k]" for row in rows]
                    writer.line(f"{pointer} right = panel;")
                    # Weights come from far away, so the first two tiles each fetch half of the next block.
                    writer.line(f"{pointer} ahead = panel + span * (turn < 2 ? 2 + turn : 0) * {tile.columns // 2};")
                    tile.multiply(writer, lefts, dtype, "span", sums, resume, prefetch=True)
            writer.line(f"panel += span * {tile.columns};")

    def _run(self, writer: Writer, index: Index) -> str:
        """A pointer to a run of the left side, or to zeros where that is padding."""
        buffers = writer.assembly.buffers
        location = locate(self.problem.left, index, {self.source})
        address = f"{writer.pointer(buffers[self.source])} + {writer.index(location.offset)}"
        if location.margins:
            address = f"{writer.condition(location.margins)} ? {address} : {writer.pointer(buffers[self.zeros[0]])}"
        name = writer.name("left")
        writer.line(f"GLOBAL const {self.tile.scalar}* {name} = {address};")
        return name

    def lanes(self, writer: Writer, first_column: Size) -> AbstractContextManager[Size]:
        """A loop over the columns of a panel that exist."""
        width, columns = self.tile.columns, self.problem.columns
        stop = None if columns % width == 0 else f"least({width}, {writer.index(columns - first_column)})"
        return writer.loop("lane", width, stop=stop, pragma="VECTORIZE")

    def finish(self, writer: Writer, batch: Index, first_column: Size) -> None:
        tile = self.tile
        with writer.block("for (int row = 0; row < count; row++)"):
            row = self.row(writer, "row")
            writer.line(f"const {tile.scalar}* totals = (const {tile.scalar}*)(sums + row * {tile.vectors});")
            with self.lanes(writer, first_column) as lane:
                self.problem.finish(writer, batch, row, first_column + lane, f"totals[{lane}]")
