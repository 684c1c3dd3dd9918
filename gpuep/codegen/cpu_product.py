"""The cpu schedule of matmul and conv. A task is a block of rows against one panel of the packed right side."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np

from gpuep.codegen.cpu_functions import vectorize
from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.cpu_tile import NO_UNROLL, Tile
from gpuep.codegen.cpu_weights import in_words, is_encoded, pack, store_in_panels
from gpuep.codegen.product import Product, as_product
from gpuep.codegen.scalars import STORAGE_TYPES
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import INT32
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value, is_weight
from gpuep.ir.guards import concrete, hint
from gpuep.ir.indexing import Index, every_index, flatten, locate, stride, unflatten, without_reshape
from gpuep.ir.sizes import Shape, Size, ceil_divide, maximum, minimum, product
from gpuep.plan.steps import Launch

_BLOCK_BYTES = 32768  # Of a panel, worked on while they are in the first-level cache.
_TAIL_ROWS = 2
_FEW_CHANNELS = 16
_MOST_PLACES = 2048
INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


def schedule(value: Value, target: Target) -> Schedule:
    problem = as_product(value)
    x, right, sum_type = value.inputs[0], problem.right, problem.sum_type
    is_bytewise = x.dtype == INT8 and is_weight(right) and problem.left.shape[-1] % 4 == 0
    excess = []
    if is_bytewise:  # The processor multiplies unsigned bytes by signed ones, so 128 is added to the left side.
        x = p.apply("xor", p.bitcast(x, UINT8), 128)
        excess = [p.reshape(p.reduce("add", p.cast(right, INT32), [-2]) * 128, (*problem.batch, -1))]
        right = in_words(right)
    else:  # The left side is read one element at a time, too often to convert each on the way.
        x = p.cast(x, sum_type)
    widened = replace(value, inputs=(x, *value.inputs[1:]))
    is_scattered = value.primitive == "conv" and not (problem.batch or is_bytewise) and _has_short_runs(value)
    source, left = _padded_windows(widened) if is_scattered else (_with_dense_runs(x), as_product(widened).left)
    source = without_reshape(source)
    tile = Tile.fit(target, sum_type, problem.columns)
    if is_scattered:  # LLVM then loads all of a step's left elements ahead, which takes the registers of a row.
        tile = replace(tile, rows=tile.rows - 1)
    decodes = is_encoded(right)
    packed = pack(store_in_panels(right, right.rank - 1, tile.columns) if decodes else right, tile)
    is_padded = locate(left, every_index(left), {source}).margins
    zeros = [value.builder.constant(np.full(concrete(left.shape[-1]), 128 * is_bytewise, x.dtype))] if is_padded else []
    problem, tile = replace(problem, left=left, right=right), replace(tile, is_bytewise=is_bytewise)
    kernel = Kernel(
        problem, tile, source, packed, zeros=zeros, excess=excess, is_scattered=is_scattered, decodes=decodes
    )
    stored = [source] if decodes else [source, packed]
    return Schedule([source, packed, *zeros, *excess, *problem.bias], kernel.write, stored)


def _with_dense_runs(x: Value) -> Value:
    """What has to be in memory for the last axis to be contiguous."""
    index = every_index(x)
    location = locate(x, index)
    is_dense = not location.margins and (x.shape[-1] == 1 or stride(location.offset, index[-1]) == 1)
    return location.base if is_dense and x.dtype != UINT8 else x  # Bytes are read as words, which must be aligned.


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


@dataclass(frozen=True)
class Kernel:
    problem: Product
    tile: Tile
    source: Value  # The memory under the left side.
    packed: Value  # [*batch, panels, depth, a tile's columns]
    _: KW_ONLY
    zeros: Sequence[Value] = ()  # What a row reads where it is padding.
    excess: Sequence[Value] = ()  # What each column's sums are too large by.
    is_scattered: bool = False  # A window is read through a table of places, not as a run of memory for each tap.
    decodes: bool = False  # The right side is computed block by block, from quantised weights.

    block_rows: ClassVar[int] = 96  # Rows that share one pass over a panel.
    sums_each_tap: ClassVar[bool] = False  # Whether the taps are kept apart, and not added up.

    @property
    def window(self) -> Shape:
        """The taps and the depth, which counts words where four bytes make one."""
        *taps, depth = self.problem.left.shape[len(self.problem.batch) + len(self.problem.rows) :]
        return (*taps, depth // 4 if self.tile.is_bytewise else depth)

    @property
    def panels(self) -> Size:
        return ceil_divide(self.problem.columns, self.tile.columns)

    @property
    def stages_rows(self) -> bool:
        """Whether a task computes its left side, in `stage`, and then takes every panel."""
        return False

    def stage(self, writer: Writer) -> None:
        raise NotImplementedError

    def write(self, assembly: Assembly, group: Group) -> list[Launch]:
        writer, problem, tile = Writer(assembly, group), self.problem, self.tile
        row_count, depth = product(problem.rows), problem.right.shape[-2]
        across, within = (1, self.panels) if self.stages_rows else (self.panels, 1)
        # Blocks of whole tiles, as even as can be, and enough of them to occupy every core.
        tiles = ceil_divide(row_count, tile.rows)
        wanted = ceil_divide(2 * assembly.target.compute_units, across * product(problem.batch))
        blocks = maximum(ceil_divide(tiles, self.block_rows // tile.rows), minimum(wanted, ceil_divide(tiles, 2)))
        groups = group_count(writer, problem.value.size * depth // 64)
        layers = product(self.window[:-1]) if self.sums_each_tap else 1
        writer.line(f"{tile.vector} sums[{layers * self.block_rows * tile.vectors}];")
        writer.line(f"index_t coordinates[{len(problem.rows)}][{self.block_rows}];")
        writer.line(f"{self._left_pointer} runs[{self.block_rows + 1}];")
        if self.is_scattered:
            self._find_places(writer)
        with share(writer, product(problem.batch) * blocks * across, groups) as task:
            *outer, block, panel = unflatten(task, (*problem.batch, blocks, across))
            batch = writer.named(outer, problem.batch)
            first, end = (
                f"(index_t)((i64){writer.index(tiles)} * {writer.index(at)} / {writer.index(blocks)}) * {tile.rows}"
                for at in (block, block + 1)
            )
            writer.line(f"const index_t first = {first}, count = least({end}, {writer.index(row_count)}) - first;")
            self._find_coordinates(writer)
            if self.stages_rows:
                self.stage(writer)
            with writer.loops("panel", [within], NO_UNROLL) as (further,):
                self._sum(writer, batch, panel + further)
                self.finish(writer, batch, (panel + further) * tile.columns)
        return [writer.finish(problem.value.primitive, groups, 1)]

    @property
    def _left_pointer(self) -> str:
        return f"{'' if self.stages_rows else 'GLOBAL '}const {self.tile.scalar}*"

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

    def _sum(self, writer: Writer, batch: Index, panel: Size) -> None:
        tile = self.tile
        taps, depth = ((), product(self.window)) if self.is_scattered else (self.window[:-1], self.window[-1])
        dtype = tile.dtype if self.decodes else self.packed.dtype
        block_depth = _BLOCK_BYTES // (tile.columns * dtype.itemsize)
        with writer.loops("tap", taps, NO_UNROLL) as tap:
            self._find_runs(writer, batch, (*tap, *(0,) * (len(self.window) - len(tap))))
            with writer.loop("from", depth, step=block_depth, pragma=NO_UNROLL) as start:
                writer.line(f"const index_t span = least({block_depth}, {writer.index(depth - start)});")
                number = flatten(tap, taps)
                pointer = self._find_block(writer, (*batch, panel), number * depth + start, block_depth)
                writer.line("int row = 0, turn = 0;")
                first_sum, earlier = (number * self.block_rows, start) if self.sums_each_tap else (0, start + number)
                sums, resume = f"sums + (row + {writer.index(first_sum)}) * {tile.vectors}", writer.index(earlier)
                shift, place = ("0", f"places[{start} + k]") if self.is_scattered else (writer.index(start), "k")
                for height, spare in ((tile.rows, tile.rows - _TAIL_ROWS), (_TAIL_ROWS, 0)):
                    with writer.block(f"for (; row + {spare} < count; row += {height}, turn++)"):
                        for row in range(height):
                            writer.line(f"{self._left_pointer} left{row} = runs[row + {row}] + {shift};")
                        if height == tile.rows and not (self.is_scattered or self.stages_rows):
                            self._prefetch_rows(writer, panel, shift)
                        # Weights come from far away, so the first two tiles each fetch half of the next block.
                        ahead = f"block + span * (turn < 2 ? 2 + turn : 0) * {tile.columns // 2}"
                        writer.line(f"{pointer} right = block; {pointer} ahead = {ahead};")
                        lefts = [f"left{row}[{place}]" for row in range(height)]
                        tile.multiply(writer, lefts, dtype, "span", sums, resume, prefetch=not self.decodes)

    def _find_block(self, writer: Writer, panel: Index, start: Size, block_depth: int) -> str:
        """Point `block` at `span` rows of a panel, and return the pointer's type."""
        packed, tile = self.packed, self.tile
        if not self.decodes:
            pointer = f"GLOBAL const {STORAGE_TYPES[packed.dtype]}*"
            weights = writer.pointer(writer.assembly.buffers[without_reshape(packed)])
            writer.line(f"{pointer} block = {weights} + {writer.index(flatten((*panel, start, 0), packed.shape))};")
            return pointer
        writer.line(f"{tile.scalar} block[{block_depth * tile.columns}] __attribute__((aligned(64)));")
        with writer.loop("k", block_depth, stop="span", pragma=NO_UNROLL) as k:
            (at,) = writer.named([start + k], [packed.shape[-2]])
            with writer.loop("lane", tile.columns, pragma="VECTORIZE_WHOLE") as lane:
                writer.line(f"block[{k * tile.columns + lane}] = {writer.read(packed, (*panel, at, lane))};")
        return f"const {tile.scalar}*"

    def _prefetch_rows(self, writer: Writer, panel: Size, shift: str) -> None:
        """The next tile's runs, which are too short for the processor to foresee. Later panels find them cached."""
        rows = self.tile.rows
        with writer.block(f"if ({writer.index(panel)} == 0 && row + {2 * rows} <= count)"):
            writer.line(NO_UNROLL)
            with writer.block(f"for (int k = 0; k < span; k += {self.tile.width})"):
                for row in range(rows, 2 * rows):
                    writer.line(f"PREFETCH(runs[row + {row}] + {shift} + k);")

    def _find_runs(self, writer: Writer, batch: Index, tap: Index) -> None:
        with writer.loop("row", self.block_rows, stop="count", pragma=NO_UNROLL) as row:
            writer.line(f"runs[{row}] = ({self._left_pointer})({self.run(writer, batch, row, tap)});")
        writer.line("runs[count] = runs[count - 1];")  # The last tile may have a row too many, which is not stored.

    def run(self, writer: Writer, batch: Index, row: Size, tap: Index) -> str:
        """A pointer to a row's run of the left side, or to zeros where that is padding."""
        buffers = writer.assembly.buffers
        location = locate(self.problem.left, (*batch, *self.row(writer, str(row)), *tap), {self.source})
        address = f"{writer.pointer(buffers[self.source])} + {writer.index(location.offset)}"
        if location.margins:
            return f"{writer.condition(location.margins)} ? {address} : {writer.pointer(buffers[self.zeros[0]])}"
        return address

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
        # Every panel is whole but the last.
        last = (columns - 1) % width + 1 if isinstance(columns, int) else width - 1
        length = last if self.panels == 1 or last == width else width - 1
        return writer.loop("lane", width, stop=stop, pragma=vectorize(length, self.tile.width))

    def finish(self, writer: Writer, batch: Index, first_column: Size) -> None:
        tile = self.tile
        with writer.block("for (int row = 0; row < count; row++)"):
            row = self.row(writer, "row")
            writer.line(f"const {tile.scalar}* totals = (const {tile.scalar}*)(sums + row * {tile.vectors});")
            with self.lanes(writer, first_column) as lane:
                column = first_column + lane
                excess = "".join(f" - (u32){writer.read(each, (*batch, column))}" for each in self.excess)
                self.problem.finish(writer, batch, row, column, f"totals[{lane}]{excess}")
