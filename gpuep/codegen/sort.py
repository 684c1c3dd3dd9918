"""The first elements of sorted rows: by a heap on the cpu schedule, and by merging ranked runs on the gpu schedule.

Both sort unsigned keys in ascending order, and the earlier of two equal keys comes first.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpuep.codegen import scalars
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.tasks import for_each
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import INT64, DType, arithmetic_type, is_float
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import less
from gpuep.ir.indexing import Index, flatten
from gpuep.ir.sizes import Size, ceil_divide, minimum, product
from gpuep.plan.steps import Buffer, Launch

_FIRST_SPAN = 128  # Elements that are ranked by comparing each with all the others.
_WAYS = 16  # Runs that one launch merges into one.


def schedule(value: Value, target: Target) -> Schedule:
    rows, length = product(value.shape[:-1]), value.inputs[0].shape[-1]
    sort = _Sort(value, p.reshape(value.inputs[0], (rows, length)), rows, length, value.shape[-1])
    return Schedule([sort.source], sort.by_heap if target.schedule == "cpu" else sort.by_merging)


@dataclass(frozen=True)
class _Runs:
    """Each row cut into spans, and the first elements of each span in order: [rows, runs, kept]."""

    span: int
    keys: Buffer | None  # The last launch has no use for them.
    positions: Buffer
    shape: tuple[Size, Size, Size]


@dataclass(frozen=True)
class _Sort:
    value: Value
    source: Value  # [rows, length]
    rows: Size
    length: Size
    count: Size

    @property
    def key_type(self) -> DType:
        return np.dtype(np.uint64 if self.source.dtype.itemsize == 8 else np.uint32)

    def _key(self, writer: Writer, row: Size, at: Size) -> str:
        element, dtype = writer.read(self.source, (row, at)), arithmetic_type(self.source.dtype)
        sign = scalars.literal(1 << (8 * self.key_type.itemsize - 1), self.key_type)
        if is_float(dtype):
            bits = writer.assign(scalars.reinterpret(element, dtype, self.key_type), self.key_type)
            size = writer.assign(f"{bits} & ~{sign}", self.key_type)
            key = f"{element} != {element} ? {sign} | ~{sign} : {bits} & {sign} ? {sign} - {size} : {sign} + {size}"
        else:
            key = f"({scalars.register_type(self.key_type)}){element}" + f" ^ {sign}" * (dtype.kind == "i")
        return writer.assign(f"~({key})" if self.value.attributes["descending"] else key, self.key_type)

    def by_heap(self, assembly: Assembly, group: Group) -> list[Launch]:
        heaps, kind = Buffer((self.rows, self.count), self.key_type), scalars.register_type(self.key_type)

        def sort_row(writer: Writer, task: Index) -> None:
            """The root of the heap is the last of the elements that are kept so far."""
            count, start = writer.index(self.count), writer.index(task[0] * self.count)
            writer.line(f"GLOBAL {kind}* keys = {writer.pointer(heaps, written=True)} + {start};")
            writer.line(f"GLOBAL i64* order = {writer.pointer(assembly.buffers[self.value], written=True)} + {start};")
            with writer.loop("turn", self.count) as turn:
                at = writer.define("at", f"{count} - 1 - {turn}", self.count)
                _sink(writer, self._key(writer, task[0], at), str(at), str(at), count)
            with writer.loop("at", self.length, count) as at:
                key = self._key(writer, task[0], at)
                with writer.block(f"if ({key} < keys[0])"):
                    _sink(writer, key, str(at), "0", count)
            with writer.block(f"for (index_t last = {count} - 1; last > 0; last--)"):
                key, position = writer.assign("keys[last]", self.key_type), writer.assign("order[last]", INT64)
                writer.line("order[last] = order[0];")
                _sink(writer, key, position, "0", "last")

        return [for_each(assembly, group, "sort", (self.rows,), sort_row, 4 * self.length)]

    def by_merging(self, assembly: Assembly, group: Group) -> list[Launch]:
        runs = self._runs(assembly, _FIRST_SPAN)
        launches = [for_each(assembly, group, "rank", self.source.shape, partial(self._rank, runs))]
        while runs.keys:
            merged = self._runs(assembly, runs.span * _WAYS)
            launches.append(for_each(assembly, group, "merge", runs.shape, partial(self._merge, runs, merged)))
            runs = merged
        return launches

    def _runs(self, assembly: Assembly, span: int) -> _Runs:
        if not less(span, self.length):
            return _Runs(span, None, assembly.buffers[self.value], (self.rows, 1, self.count))
        shape = (self.rows, ceil_divide(self.length, span), minimum(self.count, span))
        return _Runs(span, Buffer(shape, self.key_type), Buffer(shape, INT64), shape)

    def _rank(self, runs: _Runs, writer: Writer, index: Index) -> None:
        row, at = index
        key, run = self._key(writer, row, at), at // runs.span if runs.keys else 0
        start = writer.index(run * runs.span)
        writer.line("index_t rank = 0;")
        with writer.loop(
            "other", self.length, start, f"least({start} + {runs.span}, {writer.index(self.length)})"
        ) as other:
            its_key = self._key(writer, row, other)
            writer.line(f"rank += {other} < {writer.index(at)} ? {its_key} <= {key} : {its_key} < {key};")
        _keep(writer, runs, row, run, key, writer.index(at))

    def _merge(self, runs: _Runs, merged: _Runs, writer: Writer, index: Index) -> None:
        """An element's rank is the sum of its ranks in all the runs that are merged with its own."""
        assert runs.keys is not None
        row, run, slot = index
        _, run_count, kept = runs.shape
        with writer.block(f"if ({writer.index(run * runs.span + slot)} < {writer.index(self.length)})"):
            key = writer.load(runs.keys, flatten(index, runs.shape))
            first = writer.index(run // _WAYS * _WAYS)
            writer.line(f"index_t rank = {writer.index(slot)};")
            with writer.loop(
                "other", run_count, first, f"least({first} + {_WAYS}, {writer.index(run_count)})"
            ) as other:
                writer.line(f"if ({other} == {writer.index(run)}) continue;")
                writer.line(f"if (rank >= {writer.index(self.count)}) break;")
                filled = f"least({writer.index(kept)}, {writer.index(self.length - other * runs.span)})"
                writer.line("index_t low = 0;")
                with writer.block(f"for (index_t high = {filled}; low < high;)"):
                    middle = writer.define("middle", "low + (high - low) / 2", kept)
                    its_key = writer.load(runs.keys, flatten((row, other, middle), runs.shape))
                    comes_first = f"{other} < {writer.index(run)} ? {its_key} <= {key} : {its_key} < {key}"
                    writer.line(f"if ({comes_first}) low = {middle} + 1; else high = {middle};")
                writer.line("rank += low;")
            position = writer.load(runs.positions, flatten(index, runs.shape))
            _keep(writer, merged, row, run // _WAYS if merged.keys else 0, key, position)


def _keep(writer: Writer, runs: _Runs, row: Size, run: Size, key: str, position: str) -> None:
    """Put an element at `rank` in its run, if that many are kept."""
    with writer.block(f"if (rank < {writer.index(runs.shape[2])})"):
        offset = flatten((row, run, writer.define("slot", "rank", runs.shape[2])), runs.shape)
        writer.store(runs.positions, offset, position)
        if runs.keys:
            writer.store(runs.keys, offset, key)


def _sink(writer: Writer, key: str, position: str, start: str, size: str) -> None:
    """Put an element into the heap at `start`, or as far below it as it belongs."""

    def follows(place: str, other_key: str, other_position: str) -> str:
        return (
            f"((keys[{place}] > {other_key}) | ((keys[{place}] == {other_key}) & (order[{place}] > {other_position})))"
        )

    writer.line(f"i64 hole = {start};")
    with writer.block(f"for (i64 child; (child = 2 * hole + 1) < {size}; hole = child)"):
        writer.line(f"if (child + 1 < {size}) child += {follows('child + 1', 'keys[child]', 'order[child]')};")
        writer.line(f"if (!{follows('child', key, position)}) break;")
        writer.line("keys[hole] = keys[child], order[hole] = order[child];")
    writer.line(f"keys[hole] = {key}, order[hole] = {position};")
