"""Multiplies tiles on a GPU: both sides pass through shared memory, and each thread keeps a patch of sums."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpuep.codegen.gpu_writer import THREADS, UNROLL, GpuWriter, longest_run
from gpuep.ir.graph import Value
from gpuep.ir.indexing import Index
from gpuep.ir.sizes import Size, ceil_divide

SIDE = 16  # Threads along each side of a tile.
ROW_THREAD, COLUMN_THREAD = f"THREAD / {SIDE}", f"THREAD % {SIDE}"
_RUN = 4  # Neighbours that one thread takes, since they are one load from shared memory.


def patch_for(count: int, most: int) -> int:
    """The least patch, up to `most`, whose tile covers so many rows or columns."""
    return most if most == 1 or count > most // 2 * SIDE else patch_for(count, most // 2)


def pitch(patch: int) -> int:
    """Elements of shared memory for each place in depth. The spare ones spread a column over the banks."""
    return patch * SIDE + 4


@dataclass(frozen=True)
class Source:
    """Where a side's tiles come from."""

    value: Value
    index: Callable[[Size, Size], Index]  # Of the element in a row or column, at a depth.
    along_depth: bool  # Whether neighbours in memory are neighbours in depth.


@dataclass(frozen=True)
class Side:
    """The rows of the left operand or the columns of the right one."""

    count: Size
    tile: Size  # Which tile of them the work-group has.
    patch: int  # How many of them one thread sums for.
    thread: str
    memory: str  # Shared: [depth][pitch].
    source: Source | None = None  # With none, the whole depth is in `memory` already.

    def place(self, cell: Size) -> str:
        """Where in the tile a thread's cell lies."""
        run = min(self.patch, _RUN)
        return f"({cell}) / {run} * {run * SIDE} + {self.thread} * {run} + ({cell}) % {run}"

    def position(self, writer: GpuWriter, cell: Size) -> Size:
        """The row or column of a thread's cell, which may be past the last."""
        return writer.define("at", f"{writer.index(self.tile * self.patch * SIDE)} + {self.place(cell)}", self.count)

    def clamped(self, writer: GpuWriter, cell: Size) -> Size:
        return writer.define("at", f"least({self.position(writer, cell)}, {writer.index(self.count - 1)})", self.count)


def results(writer: GpuWriter, rows: Side, columns: Side) -> Iterator[tuple[Size, Size, Size, Size]]:
    """The row and column of each of this thread's sums that is within bounds, and its two places in the patch."""
    run = longest_run(columns.count, min(columns.patch, _RUN))
    with writer.loops("cell", (rows.patch, columns.patch // run), UNROLL) as (down, across):
        row = rows.position(writer, down)
        column = writer.define("at", f"{columns.position(writer, across * run)} / {run}", columns.count // run) * run
        with writer.block(f"if ({row} < {writer.index(rows.count)} && {column} < {writer.index(columns.count)})"):
            for cell in writer.cells(run):
                yield row, column + cell, down, across * run + cell


class _Carrier:
    """One thread's share of bringing a side's tiles from global memory, through registers, to shared memory."""

    def __init__(self, writer: GpuWriter, side: Side, source: Source, kind: str, depth: Size, step: int) -> None:
        self.writer, self.side, self.source, self.depth, self.step = writer, side, source, depth, step
        extent, self.registers = side.patch * SIDE, writer.name("carried")
        share = extent * step // THREADS
        self.run = longest_run(depth if source.along_depth else side.count, min(share, _RUN))
        # The sides of the block that one load takes.
        self.wide, self.deep = (1, self.run) if source.along_depth else (self.run, 1)
        writer.line(f"{kind} {self.registers}[{share}];")
        self.loads: list[tuple[Size, Size, Size]] = []
        wide_count, deep_count = extent // self.wide, step // self.deep
        for turn in range(share // self.run):
            slot = f"(THREAD + {turn * THREADS})"
            texts = (
                (f"{slot} / {deep_count}", f"{slot} % {deep_count}")
                if source.along_depth
                else (f"{slot} % {wide_count}", f"{slot} / {wide_count}")
            )
            across, down = writer.define("across", texts[0], wide_count), writer.define("down", texts[1], deep_count)
            # Rows and columns past the end repeat the last ones. Their sums are never stored.
            limit = side.count // self.wide
            text = f"least({writer.index(side.tile * wide_count + across)}, {writer.index(limit - 1)})"
            position = writer.define("at", text, limit) * self.wide
            writer.worked_out(source.index(position, 0))
            self.loads.append((across, down, position))

    def _offsets(self, cell: int) -> tuple[int, int]:
        return (0, cell) if self.source.along_depth else (cell, 0)

    def fetch(self, number: Size) -> None:
        """Read the tile with this number. With no branch, the loads can overlap the arithmetic after them."""
        writer, limit = self.writer, self.depth // self.deep
        for turn, (_, down, position) in enumerate(self.loads):
            wanted = writer.index(number * (self.step // self.deep) + down)
            ragged = self.depth % self.step != 0
            at = writer.define("depth", f"least({wanted}, {writer.index(limit - 1)})" if ragged else wanted, limit)
            indices = [
                self.source.index(position + across, at * self.deep + deeper)
                for across, deeper in map(self._offsets, range(self.run))
            ]
            for cell in writer.cells(self.run, self.source.value, indices.__getitem__):
                element = writer.read(self.source.value, indices[cell])
                element = f"{wanted} == {at} ? {element} : 0" if ragged else element
                writer.line(f"{self.registers}[{turn * self.run + cell}] = {element};")

    def deliver(self) -> None:
        for turn, (across, down, _) in enumerate(self.loads):
            for cell in range(self.run):
                aside, deeper = self._offsets(cell)
                place = (down * self.deep + deeper) * pitch(self.side.patch) + across * self.wide + aside
                self.writer.line(f"{self.side.memory}[{place}] = {self.registers}[{turn * self.run + cell}];")


def multiply(
    writer: GpuWriter, rows: Side, columns: Side, sums: str, kind: str, depth: Size, step: int, span: tuple[Size, Size]
) -> None:
    """Add to `sums[rows.patch][columns.patch]` the products of a span of tiles, each `step` deep.

    It passes a barrier before it reads shared memory, and another after, unless the span is empty.
    """
    with writer.block():
        sides = (rows, columns)
        carriers = [_Carrier(writer, side, side.source, kind, depth, step) for side in sides if side.source]
        tiles = ceil_divide(depth, step)

        def fetch(number: Size) -> None:
            clamped = writer.define("tile", f"least({writer.index(number)}, {writer.index(tiles - 1)})", tiles)
            for carrier in carriers:
                carrier.fetch(clamped)

        fetch(span[0])
        stop = f"least({writer.index(span[1])}, {writer.index(tiles)})"
        with writer.loop("tile", tiles, writer.index(span[0]), stop, pragma='_Pragma("unroll 1")') as number:
            for carrier in carriers:
                carrier.deliver()
            writer.line("BARRIER;")
            fetch(number + 1)  # The next tile travels from global memory while this one is multiplied.
            with writer.loop("deep", step, pragma='_Pragma("unroll 8")') as deep:
                for name, side in zip(("left", "right"), sides, strict=True):
                    start = writer.index(
                        (deep if side.source else (number - span[0]) * step + deep) * pitch(side.patch)
                    )
                    writer.line(f"{kind} {name}[{side.patch}];")
                    with writer.loop("cell", side.patch, pragma=UNROLL) as cell:
                        writer.line(f"{name}[{cell}] = {side.memory}[{start} + {side.place(cell)}];")
                with writer.loops("cell", (rows.patch, columns.patch), UNROLL) as (row, column):
                    writer.line(f"{sums}[{row}][{column}] += left[{row}] * right[{column}];")
            writer.line("BARRIER;")
