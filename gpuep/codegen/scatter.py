"""Scatters. Updates to one place take effect in their order on both schedules, so results never vary."""

from dataclasses import dataclass
from functools import partial

from gpuep.codegen import scalars
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.tasks import for_each
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import INT32, arithmetic_type
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.indexing import Index, flatten, unflatten
from gpuep.ir.sizes import Shape, Size, ceil_divide, minimum, product
from gpuep.plan.steps import Buffer, Launch

_LANES = 256  # Elements of a slice that one task of the cpu schedule updates.


def schedule(value: Value, target: Target) -> Schedule:
    x, updates, *indices = value.inputs
    axis, function = value.attributes["axis"], value.attributes["function"]
    indexed = x.shape[axis : axis + len(indices)]
    outer, inner = product(x.shape[:axis]), product(x.shape[axis + len(indices) :])
    x, updates = p.reshape(x, (outer, product(indexed), inner)), p.reshape(updates, (outer, indices[0].size, inner))
    scatter = _Scatter(value, x, updates, indexed)
    if target.schedule == "cpu" and function and arithmetic_type(x.dtype) != x.dtype:
        # Totals that are kept in the result would be rounded at every update.
        return _sorted(scatter)
    if target.schedule == "cpu":
        return Schedule([x, updates, *indices], scatter.in_order)
    return _sorted(scatter) if function else Schedule([x, updates, *indices], scatter.by_last_writer)


def _sorted(scatter: "_Scatter") -> Schedule:
    value = scatter.value
    numbered = p.reshape(p.iota(value.builder, product(scatter.indexed)), scatter.indexed)
    places = p.reshape(p.gather(numbered, value.inputs[2:]), (-1,))
    order = p.sort_order(places, places.size, descending=False)

    def write(assembly: Assembly, group: Group) -> list[Launch]:
        return [for_each(assembly, group, "scatter", scatter.x.shape, partial(scatter.collect, places, order))]

    return Schedule([scatter.x, scatter.updates, places, order], write)


@dataclass(frozen=True)
class _Scatter:
    value: Value
    x: Value  # [outer, places, inner]
    updates: Value  # [outer, count, inner]
    indexed: Shape  # The axes that make up the places.

    def _place(self, writer: Writer, number: Size) -> Size:
        """Where an update goes."""
        axis, indices = self.value.attributes["axis"], self.value.inputs[2:]
        index = writer.indexed(self.value, indices, (*(0,) * axis, *unflatten(number, indices[0].shape)))
        return flatten(index[axis:], self.indexed)

    def _store(self, writer: Writer, index: Index, element: str) -> None:
        writer.store(writer.assembly.buffers[self.value], flatten(index, self.x.shape), element)

    def _combined(self, left: str, right: str) -> str:
        return scalars.apply(self.value.attributes["function"], [left, right], self.value.dtype)

    def in_order(self, assembly: Assembly, group: Group) -> list[Launch]:
        """Copy, and then let each task apply every update to its own part of the slices."""
        outer, count, inner = self.updates.shape
        lanes = minimum(inner, _LANES)

        def copy(writer: Writer, task: Index) -> None:
            start = writer.index(task[0] * _LANES)
            stop = f"least({start} + {_LANES}, {writer.index(self.x.size)})"
            with writer.loop("at", self.x.size, start, stop, pragma="VECTORIZE") as at:
                index = unflatten(at, self.x.shape)
                self._store(writer, index, writer.read(self.x, index))

        def update(writer: Writer, task: Index) -> None:
            start = writer.index(task[1] * _LANES)
            stop = f"least({start} + {_LANES}, {writer.index(inner)})"
            with writer.loop("number", count) as number:
                place = self._place(writer, number)
                with writer.loop("lane", inner, start, stop, pragma="VECTORIZE") as lane:
                    element, index = writer.read(self.updates, (task[0], number, lane)), (task[0], place, lane)
                    if self.value.attributes["function"]:
                        present = writer.load(assembly.buffers[self.value], flatten(index, self.x.shape))
                        element = writer.assign(self._combined(present, element), self.value.dtype)
                    self._store(writer, index, element)

        return [
            for_each(assembly, group, "copy", (ceil_divide(self.x.size, _LANES),), copy, _LANES),
            for_each(assembly, group, "scatter", (outer, ceil_divide(inner, _LANES)), update, count * lanes),
        ]

    def by_last_writer(self, assembly: Assembly, group: Group) -> list[Launch]:
        """Find the last update of each place, and then let each element of the result fetch its own."""
        count = self.updates.shape[1]
        writers = Buffer((self.x.shape[1],), INT32)
        atomic_maximum = "atomicMax" if assembly.target.dialect == "cuda" else "atomic_max"

        def clear(writer: Writer, index: Index) -> None:
            writer.store(writers, index[0], "-1")

        def claim(writer: Writer, index: Index) -> None:
            address = f"{writer.pointer(writers, written=True)} + {writer.index(self._place(writer, index[0]))}"
            writer.line(f"{atomic_maximum}({address}, (int){writer.index(index[0])});")

        def fetch(writer: Writer, index: Index) -> None:
            last = writer.load(writers, index[1])
            with writer.block(f"if ({last} < 0)"):
                self._store(writer, index, writer.read(self.x, index))
            with writer.block("else"):
                number = writer.define("number", last, count)
                self._store(writer, index, writer.read(self.updates, (index[0], number, index[2])))

        return [
            for_each(assembly, group, "clear", writers.shape, clear),
            for_each(assembly, group, "claim", (count,), claim),
            for_each(assembly, group, "scatter", self.x.shape, fetch),
        ]

    def collect(self, places: Value, order: Value, writer: Writer, index: Index) -> None:
        """Combine one element with its updates, which are neighbours once they are sorted by place."""
        count, place = places.size, writer.index(index[1])

        def look_up(rank: Size) -> tuple[Size, str]:
            number = writer.define("number", writer.read(order, (rank,)), count)
            return number, writer.read(places, (number,))

        writer.line("index_t low = 0;")
        with writer.block(f"for (index_t high = {writer.index(count)}; low < high;)"):
            middle = writer.define("middle", "low + (high - low) / 2", count)
            writer.line(f"if ({look_up(middle)[1]} < {place}) low = {middle} + 1; else high = {middle};")
        writer.line(f"{scalars.register_type(self.value.dtype)} total = {writer.read(self.x, index)};")
        with writer.loop("rank", count, "low") as rank:
            number, its_place = look_up(rank)
            writer.line(f"if ({its_place} != {place}) break;")
            writer.line(f"total = {self._combined('total', writer.read(self.updates, (index[0], number, index[2])))};")
        self._store(writer, index, "total")
