"""The gpu schedule of attention: an online softmax over blocks of keys, with no score ever reaching global memory.

A work-group has a tile of queries. For each block it multiplies them by the keys, leaves the weights in shared memory,
and multiplies those by the values.
"""

from functools import partial

import numpy as np

from gpuep.codegen import gpu_decoding, scalars
from gpuep.codegen.gpu_tile import COLUMN_THREAD, ROW_THREAD, SIDE, Side, Source, multiply, patch_for, pitch, results
from gpuep.codegen.gpu_writer import THREADS, UNROLL, GpuWriter, footprint, groups_to_fill, reaches
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly
from gpuep.ir.composites import FEW_QUERIES
from gpuep.ir.dtypes import arithmetic_type
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint, less
from gpuep.ir.indexing import Index
from gpuep.ir.sizes import Size, ceil_divide, product
from gpuep.plan.steps import Launch

_KEY_PATCH = 4
_KEYS = _KEY_PATCH * SIDE  # In a block.
_STEP = 16
_MANY_BLOCKS = 4  # With more, it pays to look first for the last one that the mask leaves open.
_EXCLUDED = -1e30  # Beside a key that is not masked as low as this, one that is gets a weight of exactly 0.


def schedule(value: Value, target: Target) -> Schedule:
    write = _write if less(FEW_QUERIES, value.shape[2]) else gpu_decoding.write
    return Schedule(value.inputs, partial(write, value))


def _write(attention: Value, assembly: Assembly, group: Group) -> list[Launch]:
    return [_Kernel(attention, GpuWriter(assembly, group)).write()]


class _Kernel:
    def __init__(self, attention: Value, writer: GpuWriter) -> None:
        self.attention, self.writer = attention, writer
        query, key, value, *self.masks = attention.inputs
        batches, heads, queries, width = attention.shape
        self.dtype = dtype = arithmetic_type(query.dtype)
        self.kind = scalars.register_type(dtype)
        # These patches keep shared memory within 32 KiB.
        most = 16 // dtype.itemsize
        across, down = patch_for(hint(width), 2 * most), patch_for(queries, most) if isinstance(queries, int) else most
        if not reaches(batches * queries, groups_to_fill(writer.target) * down * SIDE // hint(heads), writer.target):
            down = min(down, 2 if isinstance(queries, int) else 1)
        self.grid = (batches, heads, ceil_divide(queries, down * SIDE), ceil_divide(width, across * SIDE))
        self.batch, self.head, tile_row, tile_column = writer.task(self.grid)
        (shared_head,) = writer.worked_out((self.head // (heads // key.shape[1]),))
        self.key_count, self.blocks = key.shape[2], ceil_divide(key.shape[2], _KEYS)

        def source(operand: Value, head: Size, depth_axis: int) -> Source:
            def index(position: Size, at: Size) -> Index:
                return (self.batch, head, position, at) if depth_axis == 3 else (self.batch, head, at, position)

            steps = footprint(writer.assembly, writer.group, operand).steps
            return Source(operand, index, steps[depth_axis] == min(steps[2:]))

        query_memory = writer.shared("queries", dtype, _STEP * pitch(down))
        # Keys and values take turns in one array.
        self.memory = writer.shared("keys", dtype, _STEP * pitch(max(across, _KEY_PATCH)))
        self.key_source = source(key, shared_head, 3)
        self.queries = Side(queries, tile_row, down, ROW_THREAD, query_memory, source(query, self.head, 3))
        self.weights = Side(queries, tile_row, down, ROW_THREAD, writer.shared("weights", dtype, _KEYS * pitch(down)))
        self.values = Side(width, tile_column, across, COLUMN_THREAD, self.memory, source(value, shared_head, 2))
        self.rows = [self.queries.clamped(writer, cell) for cell in range(down)]

    def write(self) -> Launch:
        writer, attention, down = self.writer, self.attention, self.queries.patch
        # Starting above -inf, a row that is masked throughout sums to 0 and not to NaN.
        self._declare("peak", scalars.literal(np.finfo(self.dtype).min, self.dtype))
        totals = self._declare("total", "0")
        writer.line(f"{self.kind} sums[{down}][{self.values.patch}] = {{{{0}}}};")
        with writer.loop("block", self.blocks, stop=self._blocks_needed()) as block:
            keys, depth = self._keys(block), attention.inputs[0].shape[3]
            writer.line(f"{self.kind} scores[{down}][{_KEY_PATCH}] = {{{{0}}}};")
            multiply(writer, self.queries, keys, "scores", self.kind, depth, _STEP, (0, ceil_divide(depth, _STEP)))
            self._weigh(keys)
            span = (block * (_KEYS // _STEP), (block + 1) * (_KEYS // _STEP))
            multiply(writer, self.weights, self.values, "sums", self.kind, self.key_count, _STEP, span)
        writer.join("add", self.dtype, totals, SIDE, memory=self.queries.memory)
        for total in totals:
            writer.line(f"{total} = {gpu_decoding.share_of_each(attention, total)};")
        for row, column, cell, across in results(writer, self.queries, self.values):
            writer.bind(attention, writer.assign(f"sums[{cell}][{across}] * total[{cell}]", attention.dtype))
            writer.store_root((self.batch, self.head, row, column))
        return writer.finish("attention", product(self.grid), THREADS)

    def _declare(self, name: str, start: str) -> list[str]:
        """A number for each of this thread's queries."""
        cells = range(len(self.rows))
        starts = ", ".join(start.format(cell=cell) for cell in cells)
        self.writer.line(f"{self.kind} {name}[{len(cells)}] = {{{starts}}};")
        return [f"{name}[{cell}]" for cell in cells]

    def _keys(self, block: Size) -> Side:
        return Side(self.key_count, block, _KEY_PATCH, COLUMN_THREAD, self.memory, self.key_source)

    def _mask(self, row: Size, key: Size) -> str | None:
        return self.writer.read(self.masks[0], (self.batch, self.head, row, key)) if self.masks else None

    def _weigh(self, keys: Side) -> None:
        """Turn a block's scores into weights, and fade what the earlier blocks gave to match the new peak."""
        writer, dtype = self.writer, self.dtype
        peaks = self._declare("new_peak", "peak[{cell}]")
        with writer.loop("cell", _KEY_PATCH, pragma=UNROLL) as across:
            position, key = keys.position(writer, across), keys.clamped(writer, across)
            for cell, (row, peak) in enumerate(zip(self.rows, peaks, strict=True)):
                score = f"scores[{cell}][{across}]"
                real = gpu_decoding.masked_score(self.attention, score, self._mask(row, key))
                writer.line(f"{score} = {position} == {key} ? {real} : {scalars.literal(-np.inf, dtype)};")
                writer.line(f"{peak} = fmax({peak}, {score});")
        writer.join("maximum", dtype, peaks, SIDE, memory=self.queries.memory)
        with writer.loop("cell", len(self.rows), pragma=UNROLL) as down:
            fade = writer.assign(scalars.apply("exp", [f"peak[{down}] - new_peak[{down}]"], dtype), dtype)
            writer.line(f"peak[{down}] = new_peak[{down}];")
            writer.line(f"total[{down}] *= {fade};")
            with writer.loop("cell", self.values.patch, pragma=UNROLL) as across:
                writer.line(f"sums[{down}][{across}] *= {fade};")
            with writer.loop("cell", _KEY_PATCH, pragma=UNROLL) as across:
                weight = writer.assign(scalars.apply("exp", [f"scores[{down}][{across}] - peak[{down}]"], dtype), dtype)
                place = f"({keys.place(across)}) * {pitch(self.weights.patch)} + {self.weights.place(down)}"
                writer.line(f"{self.weights.memory}[{place}] = {weight};")
                writer.line(f"total[{down}] += {weight};")

    def _blocks_needed(self) -> str:
        """Leave out the last blocks where a causal or padding mask excludes them for every query of the tile."""
        writer, blocks, memory = self.writer, self.writer.index(self.blocks), self.weights.memory
        if not self.masks or (isinstance(self.blocks, int) and self.blocks <= _MANY_BLOCKS):
            return blocks
        ends, stop = self._declare("end", "0"), f"({blocks} > {_MANY_BLOCKS} ? {blocks} : 0)"
        with (
            writer.loop("block", self.blocks, stop=stop) as block,
            writer.loop("cell", _KEY_PATCH, pragma=UNROLL) as cell,
        ):
            key = self._keys(block).clamped(writer, cell)
            for row, end in zip(self.rows, ends, strict=True):
                writer.line(f"{end} = {self._mask(row, key)} <= {_EXCLUDED}f ? {end} : {block} + 1;")
        writer.join("maximum", self.dtype, ends, SIDE, memory=memory)
        writer.line(f"{self.kind} needed = 0;")
        for end in ends:  # A query for which every key is masked weighs them all.
            writer.line(f"needed = fmax(needed, {end} == 0 ? {blocks} : {end});")
        writer.join("maximum", self.dtype, ["needed"], SIDE, SIDE, f"{memory} + {len(ends) * THREADS}")
        return "(index_t)needed"
