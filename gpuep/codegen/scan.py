"""Running totals along one axis, on both schedules."""

from dataclasses import dataclass

import numpy as np

from gpuep.codegen import scalars
from gpuep.codegen.gpu_writer import THREADS, GpuWriter
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.tasks import for_each
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType, arithmetic_type, reduction_identity
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint
from gpuep.ir.indexing import Index, flatten
from gpuep.ir.sizes import Size, ceil_divide, minimum, product
from gpuep.plan.steps import Buffer, Launch

_LANES = 256  # Neighbouring lines that one task of the cpu schedule advances together.
_SHORT = 64  # On a GPU, one thread takes a whole line up to this length.
_RUN = 4  # Neighbouring elements that one thread of a work-group takes.
_TILE = _RUN * THREADS


def schedule(value: Value, target: Target) -> Schedule:
    axis = value.attributes["axis"]
    shape = (product(value.shape[:axis]), value.shape[axis], product(value.shape[axis + 1 :]))
    scan = _Scan(value, p.reshape(value.inputs[0], shape), *shape)
    return Schedule([scan.source], scan.write)


@dataclass(frozen=True)
class _Scan:
    value: Value
    source: Value  # [outer, length, inner]
    outer: Size
    length: Size
    inner: Size

    @property
    def dtype(self) -> DType:
        return arithmetic_type(self.value.dtype)

    @property
    def identity(self) -> str:
        function = self.value.attributes["function"]
        start = -np.inf if function == "logaddexp" else reduction_identity(function, self.dtype)
        return scalars.literal(start, self.dtype)

    def write(self, assembly: Assembly, group: Group) -> list[Launch]:
        target, lines = assembly.target, hint(self.outer * self.inner)
        if target.schedule == "cpu" and self.inner != 1:
            grid = (self.outer, ceil_divide(self.inner, _LANES))
            return [
                for_each(assembly, group, "scan", grid, self._neighbours, self.length * minimum(self.inner, _LANES))
            ]
        coalesced = hint(self.inner) >= 32 and lines >= 32 * target.compute_units
        if target.schedule == "cpu" or hint(self.length) <= _SHORT or coalesced:
            return [for_each(assembly, group, "scan", (self.outer, self.inner), self._line, self.length)]
        # A few long lines are cut into segments, whose totals a first launch finds.
        segments = min(THREADS, 4 * target.compute_units // lines, hint(self.length) // (2 * _TILE))
        if segments < 2:
            return [self._segments(assembly, group, 1, None, final=True)]
        totals = Buffer((self.outer, self.inner, segments), self.dtype)
        return [self._segments(assembly, group, segments, totals, final=final) for final in (False, True)]

    def _declare(self, writer: Writer, stem: str, start: str) -> str:
        name = writer.name(stem)
        writer.line(f"{scalars.register_type(self.dtype)} {name} = {start};")
        return name

    def _combined(self, left: str, right: str) -> str:
        return scalars.apply(self.value.attributes["function"], [left, right], self.dtype)

    def _store(self, writer: Writer, index: Index, element: str) -> None:
        writer.store(writer.assembly.buffers[self.value], flatten(index, self.source.shape), element)

    def _advance(self, writer: Writer, total: str, index: Index) -> None:
        writer.line(f"{total} = {self._combined(total, writer.read(self.source, index))};")
        self._store(writer, index, total)

    def _line(self, writer: Writer, line: Index) -> None:
        total = self._declare(writer, "total", self.identity)
        with writer.loop("at", self.length) as at:
            self._advance(writer, total, (line[0], at, line[1]))

    def _neighbours(self, writer: Writer, task: Index) -> None:
        start = writer.index(task[1] * _LANES)
        stop = f"least({start} + {_LANES}, {writer.index(self.inner)})"
        writer.line(f"{scalars.register_type(self.dtype)} totals[{_LANES}];")
        writer.line(f"for (int lane = 0; lane < {_LANES}; lane++) totals[lane] = {self.identity};")
        with (
            writer.loop("at", self.length) as at,
            writer.loop("lane", self.inner, start, stop, pragma="VECTORIZE") as lane,
        ):
            self._advance(writer, f"totals[{lane} - {start}]", (task[0], at, lane))

    def _segments(
        self, assembly: Assembly, group: Group, segments: int, totals: Buffer | None, *, final: bool
    ) -> Launch:
        """A work-group takes one segment of a line, a tile at a time."""
        writer, grid = GpuWriter(assembly, group), (self.outer, self.inner, segments)
        writer.line(f"SHARED {scalars.register_type(self.dtype)} running[{THREADS}];")
        outer, inner, segment = writer.named(writer.task(grid), grid)
        task = flatten((outer, inner, segment), grid)
        carry = self._declare(writer, "carry", self.identity)
        if totals and final:
            earlier = f"{writer.pointer(totals)}[{writer.index(task - segment)} + THREAD]"
            self._across_threads(writer, f"(index_t)THREAD < {writer.index(segment)} ? {earlier} : {self.identity}")
            writer.line(f"{carry} = running[{THREADS - 1}];")
            writer.line("BARRIER;")
        tiles = ceil_divide(ceil_divide(self.length, _TILE), segments)
        with writer.loop("tile", tiles) as tile:
            first = f"{writer.index((segment * tiles + tile) * _TILE)} + (index_t)THREAD * {_RUN}"
            places = [writer.define("at", f"{first} + {offset}", self.length) for offset in range(_RUN)]
            sums = [self.identity]
            for at in places:
                sums.append(self._declare(writer, "sum", sums[-1]))
                with writer.block(f"if ({at} < {writer.index(self.length)})"):
                    writer.line(
                        f"{sums[-1]} = {self._combined(sums[-1], writer.read(self.source, (outer, at, inner)))};"
                    )
            self._across_threads(writer, sums[-1])
            if final:
                before = writer.assign(f"THREAD ? running[THREAD - 1] : {self.identity}", self.dtype)
                before = writer.assign(self._combined(carry, before), self.dtype)
                for at, own in zip(places, sums[1:], strict=True):
                    with writer.block(f"if ({at} < {writer.index(self.length)})"):
                        self._store(writer, (outer, at, inner), writer.assign(self._combined(before, own), self.dtype))
            writer.line(f"{carry} = {self._combined(carry, f'running[{THREADS - 1}]')};")
            writer.line("BARRIER;")
        if totals and not final:
            with writer.block("if (THREAD == 0)"):
                writer.store(totals, task, carry)
        return writer.finish("scan", product(grid), THREADS)

    def _across_threads(self, writer: Writer, element: str) -> None:
        """Leave in `running` the running totals of one element from each thread. A barrier must follow their use."""
        own = self._declare(writer, "own", element)
        writer.line(f"running[THREAD] = {own};")
        writer.line("BARRIER;")
        with writer.block(f"for (int reach = 1; reach < {THREADS}; reach *= 2)"):
            other = writer.assign(f"(int)THREAD >= reach ? running[THREAD - reach] : {self.identity}", self.dtype)
            writer.line("BARRIER;")
            writer.line(f"running[THREAD] = {own} = {self._combined(other, own)};")
            writer.line("BARRIER;")
