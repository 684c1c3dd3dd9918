"""The gpu schedule of reducing kernels. Threads share a row, and so do work-groups if rows are few and long."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gpuep.codegen.gpu_writer import (
    THREADS,
    UNROLL,
    WARP,
    GpuWriter,
    footprint,
    groups_to_fill,
    longest_run,
    power_of_two,
)
from gpuep.codegen.rows import Rows, combine, identity
from gpuep.codegen.scalars import register_type
from gpuep.codegen.writer import Assembly
from gpuep.ir.dtypes import arithmetic_type
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint, less
from gpuep.ir.indexing import Index, unflatten
from gpuep.ir.sizes import Size, ceil_divide, product
from gpuep.plan.steps import Buffer, Launch

_USUAL_SHARE = 16  # Elements of a row for one thread.
_MOST_KEPT = 32  # Elements of a row that one thread keeps in registers.
_LONG_SHARE = 128  # Elements for one thread at which more launches are worth their cost.


@dataclass(frozen=True)
class _Layout:
    """It follows the sizes at hand, and is right for all others."""

    along_row: bool  # Whether neighbouring threads are in one row, and not in neighbouring rows.
    run: int  # Neighbours in a row that one thread reads together.
    lanes: int  # Threads of a work-group that share a row.
    parts: int  # Work-groups that share a row.
    order: tuple[int, ...]  # Of the kept axes, from slowest to fastest.
    neighbours: int  # Rows that one thread has, if they lie side by side in memory and there are threads to spare.


def _layout(assembly: Assembly, rows: Rows) -> _Layout:
    source = footprint(assembly, rows.group, rows.group.reductions[0].inputs[0])
    step = source.steps[rows.axes[-1]]
    kept_steps = [each for axis, each in enumerate(source.steps) if axis not in rows.axes]
    moving = [each for each, size in zip(kept_steps, rows.kept, strict=True) if size != 1]
    along_row = not moving or step <= moving[-1]
    length, count = hint(product(rows.reduced)), hint(product(rows.kept))
    to_fill = power_of_two(-(-assembly.target.compute_units * 4 * THREADS // count))
    run, order = 1, list(range(len(rows.kept)))
    if along_row:
        run = longest_run(rows.reduced[-1], 4 if source.itemsize > 2 else 8) if step <= 1 else 1
        lanes = min(
            THREADS, power_of_two(length // max(run, 4)), max(WARP, to_fill, power_of_two(length // _USUAL_SHARE))
        )
        # Rows that read the same memory, as a few vectors do with one matrix, go side by side and share the cache.
        order.sort(key=lambda axis: kept_steps[axis] == math.inf)
    else:
        lanes = min(THREADS // 8, power_of_two(length // 8), to_fill) if length > 32 else 1
    parts = 1
    room = groups_to_fill(assembly.target) // -(-count * lanes // THREADS)
    if room > 1 and not less(product(rows.reduced), _LONG_SHARE * (THREADS if along_row else THREADS // 8)):
        parts = min(2 * room, length // (lanes * _USUAL_SHARE))
    neighbours = 1
    if not along_row and moving[-1] == 1 and to_fill == 1 and len(rows.group.reductions) == 1 and not rows.spreads:
        neighbours = longest_run(rows.kept[-1], 4)
    return _Layout(along_row, run, lanes, parts, tuple(order), neighbours)


def write(assembly: Assembly, group: Group) -> list[Launch]:
    rows = Rows(group)
    layout = _layout(assembly, rows)
    if layout.neighbours > 1:
        return [_side_by_side(GpuWriter(assembly, group), rows, layout.neighbours)]
    if layout.parts == 1:
        kernel = _Kernel(assembly, rows, layout, 1)
        for value in group.reductions:
            kernel.reduce(value)
        return [kernel.store_root()]
    # A launch for each reduction leaves a total for each part, and all later launches start by joining those.
    partials: dict[Value, Buffer] = {}
    launches = []
    for value in group.reductions:
        kernel = _Kernel(assembly, rows, layout, layout.parts)
        kernel.join_parts(partials)
        partials[value] = Buffer((product(rows.kept), layout.parts), arithmetic_type(value.dtype))
        launches.append(kernel.store_part(partials[value], kernel.reduce(value)))
    kernel = _Kernel(assembly, rows, layout, layout.parts if rows.spreads else 1)
    kernel.join_parts(partials)
    return [*launches, kernel.store_root()]


def _side_by_side(writer: GpuWriter, rows: Rows, run: int) -> Launch:
    """Pools and depthwise convolutions: a thread reads a vector of channels at each tap."""
    (value,), count, length = rows.group.reductions, product(rows.kept) // run, product(rows.reduced)
    with writer.thread_each((count,)) as (position,):
        kept = [writer.worked_out(unflatten(position * run + cell, rows.kept)) for cell in range(run)]
        totals = [_start(writer, value) for _ in kept]
        with writer.loops(
            "tap", rows.reduced, UNROLL if isinstance(length, int) and length <= _MOST_KEPT else ""
        ) as tap:
            indices = [rows.index(row, tap) for row in kept]
            for cell in writer.cells(run, value.inputs[0], indices.__getitem__):
                writer.line(combine(value, totals[cell], writer.read(value.inputs[0], indices[cell])))
        for cell in writer.cells(run):
            writer.bind(value, totals[cell])
            writer.store_root(rows.index(kept[cell]))
    return writer.finish("reduce_vectors", ceil_divide(count, THREADS), THREADS)


def _start(writer: GpuWriter, reduction: Value) -> str:
    total = writer.name("total")
    writer.line(f"{register_type(reduction.dtype)} {total} = {identity(reduction)};")
    return total


class _Kernel:
    def __init__(self, assembly: Assembly, rows: Rows, layout: _Layout, parts: int) -> None:
        self.rows, self.layout, self.parts = rows, layout, parts
        self.writer = writer = GpuWriter(assembly, rows.group)
        count, lanes = product(rows.kept), layout.lanes
        rows_per_group = THREADS // lanes
        self.spacing = 1 if layout.along_row else rows_per_group  # Between the threads of one row.
        self.grid = (ceil_divide(count, rows_per_group), parts)
        block, self.part = writer.task(self.grid)
        slot = f"THREAD / {lanes}" if layout.along_row else f"THREAD % {rows_per_group}"
        self.lane = writer.define("lane", f"THREAD / {self.spacing} % {lanes}", lanes)
        writer.line(f"const index_t row = {writer.index(block * rows_per_group)} + {slot};")
        self.is_real = f"row < {writer.index(count)}"
        # Threads past the last row repeat it, since all must reach the barriers.
        self.row = writer.define("row", f"least(row, {writer.index(count - 1)})", count)
        ordered = unflatten(self.row, [rows.kept[axis] for axis in layout.order])
        self.kept = writer.worked_out(tuple(ordered[layout.order.index(axis)] for axis in range(len(ordered))))
        self.turns = ceil_divide(product(rows.reduced), layout.run * lanes * parts)
        self.unrolled = isinstance(self.turns, int) and self.turns * layout.run <= _MOST_KEPT
        self.registers: dict[Value, str] = {}  # The arrays that hold what a later pass over the row reads again.

    def _sweep(self) -> Iterator[tuple[Index, Size]]:
        """The index of each of this thread's elements, and its number among them."""
        writer, run, stride = self.writer, self.layout.run, self.layout.lanes * self.parts
        limit = product(self.rows.reduced) // run
        with writer.loop("turn", self.turns, pragma=UNROLL if self.unrolled else '_Pragma("unroll 4")') as turn:
            position = writer.define(
                "at", writer.index(turn * stride + self.part * self.layout.lanes + self.lane), limit
            )
            with writer.block("" if limit % stride == 0 else f"if ({position} < {writer.index(limit)})"):
                for cell in writer.cells(run):
                    for value, array in self.registers.items():
                        writer.bind(value, f"{array}[{turn * run + cell}]")
                    reduced = unflatten(position * run + cell, self.rows.reduced)
                    yield self.rows.index(self.kept, reduced), turn * run + cell

    def _join_lanes(self, value: Value, total: str) -> None:
        self.writer.join(value.attributes["function"], value.dtype, [total], self.layout.lanes, self.spacing)
        self.writer.bind(value, total)

    def reduce(self, value: Value) -> str:
        writer, total = self.writer, _start(self.writer, value)
        if keeps := self.unrolled and self.parts == 1 and self.rows.is_read_again(value):
            writer.line(f"{register_type(value.dtype)} {total}_row[{self.turns * self.layout.run}];")
        for index, number in self._sweep():
            element = writer.read(value.inputs[0], index)
            if keeps:
                writer.line(f"{total}_row[{number}] = {element};")
            writer.line(combine(value, total, element))
        if keeps:
            self.registers[value.inputs[0]] = f"{total}_row"
        self._join_lanes(value, total)
        return total

    def join_parts(self, partials: dict[Value, Buffer]) -> None:
        writer, parts = self.writer, self.layout.parts
        for value, buffer in partials.items():
            total = _start(self.writer, value)
            with writer.loop("part", parts, writer.index(self.lane), step=self.layout.lanes) as part:
                writer.line(combine(value, total, writer.load(buffer, self.row * parts + part)))
            self._join_lanes(value, total)

    def store_part(self, buffer: Buffer, total: str) -> Launch:
        with self.writer.block(f"if ({self.is_real} && {self.lane} == 0)"):
            self.writer.store(buffer, self.row * self.parts + self.part, total)
        return self.writer.finish("reduce_part", product(self.grid), THREADS)

    def store_root(self) -> Launch:
        writer = self.writer
        if self.rows.spreads:
            with writer.block(f"if ({self.is_real})"):
                for index, _ in self._sweep():
                    writer.store_root(index)
        else:
            with writer.block(f"if ({self.is_real} && {self.lane} == 0)"):
                writer.store_root(self.rows.index(self.kept))
        return writer.finish("reduce", product(self.grid), THREADS)
