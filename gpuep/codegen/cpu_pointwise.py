"""The cpu schedule of pointwise kernels: plain inner loops, which the driver's compiler vectorises."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuep.codegen.cpu_axes import FAR, access_costs, best_axis, first_linear_axis
from gpuep.codegen.cpu_loops import chunks, group_count, share
from gpuep.codegen.cpu_tile import NO_UNROLL, Tile, vector_width
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.dtypes import FLOAT32, arithmetic_type
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint
from gpuep.ir.indexing import Index, flatten, unflatten
from gpuep.ir.sizes import Shape, Size, ceil_divide, minimum, product
from gpuep.plan.steps import Launch

_CHUNK = 1024
_TILE = 32


@dataclass(frozen=True)
class _Copy:
    """A value that goes into the root's memory."""

    source: Value
    shape: Shape  # Of the loops.
    index: Callable[[Index], Index]  # From the loops' to the source's.
    corner: Index  # Where the source starts in the root.

    def read(self, writer: Writer, index: Index) -> str:
        return writer.read(self.source, self.index(index))

    def store(self, writer: Writer, index: Index, element: str = "0") -> None:
        root, place = writer.group.root, tuple(a + b for a, b in zip(self.index(index), self.corner, strict=True))
        writer.store(writer.assembly.buffers[root], flatten(place, root.shape), element)

    def __call__(self, writer: Writer, index: Index) -> None:
        self.store(writer, index, self.read(writer, index))

    def merged_from(self, axis: int) -> "_Copy":
        def split(index: Index) -> Index:
            return self.index((*index[:axis], *unflatten(index[axis], self.shape[axis:])))

        return _Copy(self.source, (*self.shape[:axis], product(self.shape[axis:])), split, self.corner)


def write(assembly: Assembly, group: Group) -> Launch:
    writer, root = Writer(assembly, group), group.root
    groups = group_count(writer, root.size)
    corner: list[Size] = [0] * root.rank
    if root.primitive != "concat":
        _each_element(writer, _Copy(root, group.domain, writer.root_index, tuple(corner)), groups)
        return writer.finish("pointwise", groups, 1)
    # Each part has loops of its own, which spares every element the choice.
    axis = root.attributes["axis"]
    for part in root.inputs:
        with writer.block():
            _each_element(writer, _Copy(part, part.shape, tuple, tuple(corner)), groups)
        corner[axis] += part.shape[axis]
    return writer.finish("concat", groups, 1)


def _each_element(writer: Writer, copy: _Copy, groups: int) -> None:
    copy = copy.merged_from(axis := first_linear_axis(writer, copy.shape, copy))
    shape = copy.shape
    costs = access_costs(writer, shape, copy) if axis else {}
    if costs and (axes := _transposition(writer, copy)):
        _transpose(writer, copy, *axes, groups)
        return
    inner = best_axis(writer, costs, shape) if costs else axis
    # Where some tensor is stored along another axis, a task is a tile, so that each cache line is used whole.
    partner = min((each for each in costs if each != inner), key=costs.__getitem__, default=None)
    if partner is not None and costs[inner] > 2 and costs[partner] < FAR:
        with _tiles(writer, shape, (partner, inner), groups) as sweep, sweep(partner, inner) as (index, _):
            copy(writer, index)
        return
    outer = (*shape[:inner], 1, *shape[inner + 1 :])
    with (
        chunks(writer, outer, shape[inner], _CHUNK, groups) as (task, start, stop),
        writer.loop("inner", shape[inner], start, stop, pragma="VECTORIZE") as at,
    ):
        copy(writer, (*task[:inner], at, *task[inner + 1 :]))


@contextmanager
def _tiles(writer: Writer, shape: Shape, axes: tuple[int, int], groups: int) -> Iterator[Callable[..., Any]]:
    """A loop over square tiles. It yields a function that opens the loops within one, the outer axis first."""
    counts = tuple(ceil_divide(size, _TILE) if axis in axes else size for axis, size in enumerate(shape))

    @contextmanager
    def sweep(task: Index, outer: int, inner: int) -> Iterator[tuple[Index, Size]]:
        """Yields the index, and its place in the tile."""

        def loop(axis: int, pragma: str) -> AbstractContextManager[Size]:
            left = minimum(_TILE, shape[axis] - task[axis] * _TILE)
            return writer.loop("within", _TILE, stop=writer.index(left), pragma=pragma)

        with loop(outer, NO_UNROLL) as row, loop(inner, "VECTORIZE") as column:
            steps = {outer: row, inner: column}
            index = tuple(at * _TILE + steps[axis] if axis in steps else at for axis, at in enumerate(task))
            yield writer.named(index, shape), row * _TILE + column

    with share(writer, product(counts), groups) as task:
        yield partial(sweep, writer.named(unflatten(task, counts), counts))


def _transposition(writer: Writer, copy: _Copy) -> tuple[int, int] | None:
    """The axis along which everything is read and the one along which it is stored, if these differ and are long."""
    reading, storing = (access_costs(writer, copy.shape, body) for body in (copy.read, copy.store))
    read, stored = (min(reversed(costs), key=costs.__getitem__) for costs in (reading, storing))
    is_long = min(hint(copy.shape[read]), hint(copy.shape[stored])) >= _TILE // 2
    is_worthwhile = is_long and reading[read] < 2 and reading[stored] > FAR / 2
    return (read, stored) if is_worthwhile and arithmetic_type(copy.source.dtype) == FLOAT32 else None


def _transpose(writer: Writer, copy: _Copy, read: int, stored: int, groups: int) -> None:
    tile = Tile(1, 1, vector_width(writer.target, FLOAT32), FLOAT32)
    writer.line(f"{tile.vector} before[{_TILE**2 // tile.width}], after[{_TILE**2 // tile.width}];")
    with _tiles(writer, copy.shape, (read, stored), groups) as sweep:
        with sweep(stored, read) as (index, place):
            writer.line(f"((float*)before)[{place}] = {copy.read(writer, index)};")
        tile.transpose(writer, "after", "before", _TILE, _TILE)
        with sweep(read, stored) as (index, place):
            copy.store(writer, index, f"((float*)after)[{place}]")
