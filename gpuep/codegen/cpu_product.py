"""The cpu schedule of matmul and conv. A task is a block of rows against one panel of the packed right side."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.cpu_tile import NO_UNROLL, Tile
from gpuep.codegen.product import Product, as_product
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
_MOST_PLACES = 2048


def schedule(value: Value, target: Target) -> Schedule:
    sum_type = as_product(value).sum_type
    # The left side is read one element at a time, too often to convert each on the way.
    widened = replace(value, inputs=(p.cast(value.inputs[0], sum_type), *value.inputs[1:]))
    problem = as_product(widened)
    source, left = widened.inputs[0], problem.left
    is_scattered = value.primitive == "conv" and not problem.batch and _has_short_runs(value)
    if is_scattered:
        source, left = _padded_windows(widened)
    else:
        index = every_index(source)
        location = locate(source, index)
        if not location.margins and (source.shape[-1] == 1 or stride(location.offset, index[-1]) == 1):
            source = location.base
    source = without_reshape(source)
    tile = Tile.fit(target, sum_type, problem.columns)
    if is_scattered:  # LLVM then loads all of a step's left elements ahead, which takes the registers of a row.
        tile = replace(tile, rows=tile.rows - 1)
    packed = pack(problem.right, tile)
    is_padded = locate(left, every_index(left), {source}).margins
    zeros = [value.builder.constant(np.zeros(concrete(left.shape[-1]), sum_type))] if is_padded else []
    kernel = Kernel(replace(problem, value=value, left=left), tile, source, packed, zeros, is_scattered)
    return Schedule([source, packed, *zeros, *problem.bias], kernel.write, [source, packed])


def _has_short_runs(conv: Value) -> bool:
    *kernel, channels, _ = conv.inputs[1].shape
    depth = product(kernel) * channels
    return isinstance(depth, int) and depth != channels and depth <= _MOST_PLACES and hint(channels) < _FEW_CHANNELS


def _padded_windows(conv: Value) -> tuple[Value, Value]:
    """A conv's input with its padding, in the order in which it is stored, and the windows over that."""
    x, settings = conv.inputs[0], conv.attributes
    x, order = (x.inputs[0], x.attributes["order"]) if x.primitive == "transpose" else (x, tuple(range(x.rank)))
    before, after = (
        [(0, *settings[side], 0)[order.index(axis)] for axis in range(x.rank)] for side in ("before", "after")
    )
    padded = p.pad(x, before, after)
    kernel = conv.inputs[1].shape[:-2]
    return padded, p.window(p.transpose(padded, order), kernel, settings["strides"], settings["dilations"])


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
    is_scattered: bool  # Whether a window is read through a table of places, and not as a run of memory for each tap.

    block_rows: ClassVar[int] = 96  # Rows that share one pass over a panel.
    sums_each_tap: ClassVar[bool] = False  # Whether the taps are kept apart, and not added up.

    @property
    def window(self) -> Shape:
        """The taps and the depth."""
        return self.problem.left.shape[len(self.problem.batch) + len(self.problem.rows) :]

    def write(self, assembly: Assembly, group: Group) -> list[Launch]:
        writer, problem, tile = Writer(assembly, group), self.problem, self.tile
        row_count, depth = product(problem.rows), problem.right.shape[-2]
        panels = ceil_divide(problem.columns, tile.columns)
        # Blocks of whole tiles, as even as can be, and enough of them to occupy every core.
        tiles = ceil_divide(row_count, tile.rows)
        wanted = ceil_divide(2 * assembly.target.compute_units, panels * product(problem.batch))
        blocks = maximum(ceil_divide(tiles, self.block_rows // tile.rows), minimum(wanted, ceil_divide(tiles, 2)))
        groups = group_count(writer, problem.value.size * depth // 64)
        layers = product(self.window[:-1]) if self.sums_each_tap else 1
        writer.line(f"{tile.vector} sums[{layers * self.block_rows * tile.vectors}];")
        writer.line(f"index_t coordinates[{len(problem.rows)}][{self.block_rows}];")
        writer.line(f"GLOBAL const {tile.scalar}* runs[{self.block_rows + _TAIL_ROWS}];")
        if self.is_scattered:
            self._find_places(writer)
        with share(writer, product(problem.batch) * blocks * panels, groups) as task:
            *outer, block, panel = unflatten(task, (*problem.batch, blocks, panels))
            batch = writer.named(outer, problem.batch)
            first, end = (
                f"(index_t)((i64){writer.index(tiles)} * {writer.index(at)} / {writer.index(blocks)}) * {tile.rows}"
                for at in (block, block + 1)
            )
            writer.line(f"const index_t first = {first}, count = least({end}, {writer.index(row_count)}) - first;")
            self._find_coordinates(writer)
            self._sum(
                writer,
                batch,
                flatten((*batch, panel), (*problem.batch, panels)) * depth * tile.columns,
                panel * tile.columns,
            )
            self.finish(writer, batch, panel * tile.columns)
        return [writer.finish(problem.value.primitive, groups, 1)]

    def _find_coordinates(self, writer: Writer) -> None:
        """Counting is cheaper than a division for each row."""
        shape = self.problem.rows
        first = unflatten(writer.define("row", "first", product(shape)), shape)
        counters = {axis: writer.name("counter") for axis, size in enumerate(shape) if size != 1}
        step = ""
        for axis, name in counters.items():
            writer.line(f"index_t {name} = {writer.index(first[axis])};")
            step = f"if (++{name} == {writer.index(shape[axis])}) {{ {name} = 0; {step} }}"
        writer.line(NO_UNROLL)
        with writer.block("for (int row = 0; row < count; row++)"):
            writer.line("".join(f"coordinates[{axis}][row] = {name}; " for axis, name in counters.items()) + step)

    def row(self, writer: Writer, row: str) -> Index:
        axes = enumerate(self.problem.rows)
        return tuple(0 if size == 1 else writer.define("at", f"coordinates[{n}][{row}]", size) for n, size in axes)

    def _sum(self, writer: Writer, batch: Index, panel_offset: Size, first_column: Size) -> None:
        tile, dtype = self.tile, self.packed.dtype
        taps, depth = ((), product(self.window)) if self.is_scattered else (self.window[:-1], self.window[-1])
        block_depth = _BLOCK_BYTES // (tile.columns * dtype.itemsize)
        pointer = f"GLOBAL const {STORAGE_TYPES[dtype]}*"
        weights = writer.pointer(writer.assembly.buffers[self.packed])
        writer.line(f"{pointer} panel = {weights} + {writer.index(panel_offset)};")
        with writer.loops("tap", taps, NO_UNROLL) as tap:
            self._find_runs(writer, batch, (*tap, *(0,) * (len(self.window) - len(tap))))
            with writer.loop("from", depth, step=block_depth, pragma=NO_UNROLL) as start:
                writer.line(f"const index_t span = least({block_depth}, {writer.index(depth - start)});")
                writer.line("int row = 0, turn = 0;")
                number = flatten(tap, taps)
                first_sum, earlier = (number * self.block_rows, start) if self.sums_each_tap else (0, start + number)
                sums, resume = f"sums + (row + {writer.index(first_sum)}) * {tile.vectors}", writer.index(earlier)
                shift, place = ("0", f"places[{start} + k]") if self.is_scattered else (writer.index(start), "k")
                for height, spare in ((tile.rows, tile.rows - _TAIL_ROWS), (_TAIL_ROWS, 0)):
                    with writer.block(f"for (; row + {spare} < count; row += {height}, turn++)"):
                        for row in range(height):
                            writer.line(f"GLOBAL const {tile.scalar}* left{row} = runs[row + {row}] + {shift};")
                        if height == tile.rows and not self.is_scattered:
                            self._prefetch_rows(writer, first_column, shift)
                        writer.line(f"{pointer} right = panel;")
                        # Weights come from far away, so the first two tiles each fetch half of the next block.
                        writer.line(
                            f"{pointer} ahead = panel + span * (turn < 2 ? 2 + turn : 0) * {tile.columns // 2};"
                        )
                        lefts = [f"left{row}[{place}]" for row in range(height)]
                        tile.multiply(writer, lefts, dtype, "span", sums, resume, prefetch=True)
                writer.line(f"panel += span * {tile.columns};")

    def _prefetch_rows(self, writer: Writer, first_column: Size, shift: str) -> None:
        """The next tile's runs, which are too short for the processor to foresee. Later panels find them cached."""
        rows = self.tile.rows
        with writer.block(f"if ({writer.index(first_column)} == 0 && row + {2 * rows} <= count)"):
            writer.line(NO_UNROLL)
            with writer.block(f"for (int k = 0; k < span; k += {self.tile.width})"):
                for row in range(rows, 2 * rows):
                    writer.line(f"PREFETCH(runs[row + {row}] + {shift} + k);")

    def _find_runs(self, writer: Writer, batch: Index, tap: Index) -> None:
        """Point at each row's run of the left side, or at zeros where that is padding."""
        buffers = writer.assembly.buffers
        with writer.loop("row", self.block_rows, stop="count", pragma=NO_UNROLL) as row:
            location = locate(self.problem.left, (*batch, *self.row(writer, str(row)), *tap), {self.source})
            address = f"{writer.pointer(buffers[self.source])} + {writer.index(location.offset)}"
            if location.margins:
                address = f"{writer.condition(location.margins)} ? {address} : {writer.pointer(buffers[self.zeros[0]])}"
            writer.line(f"runs[{row}] = {address};")
        # Rows past the end repeat the last one. Their sums are never stored.
        writer.line(" = ".join(f"runs[count + {row}]" for row in range(_TAIL_ROWS - 1)) + " = runs[count - 1];")

    def _find_places(self, writer: Writer) -> None:
        """Where each element of a window lies, from its first."""
        depth = product(self.window)
        writer.line(f"i64 places[{depth}];")
        with writer.loop("k", depth, pragma=NO_UNROLL) as k:
            index = (*(0,) * len(self.problem.rows), *unflatten(k, self.window))
            writer.line(f"places[{k}] = {writer.index(locate(self.problem.left, index, {self.source}).offset)};")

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
