"""What every kernel of the gpu schedule can use: shared memory, totals across threads, and vector loads and stores."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gpuep.codegen import scalars
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.dtypes import FLOAT16, DType, arithmetic_type, reduction_identity
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint, less
from gpuep.ir.indexing import SIMPLE_VIEWS, Index, every_index, inside_padding, source_index, unflatten
from gpuep.ir.sizes import Shape, Size, product, substitute, symbols
from gpuep.plan.steps import Buffer, Launch

THREADS = 256
WARP = 32
UNROLL = '_Pragma("unroll")'
_VECTOR_BYTES = 16
_LONGEST_SEARCH = 8  # Steps from a value down to its padding. Each view can double the length of an index.
# Drivers count compute units in their own ways, and even a small GPU wants this many work-groups.
_LEAST_GROUPS = 64


def groups_to_fill(target: Target) -> int:
    return max(target.compute_units, _LEAST_GROUPS)


def power_of_two(number: int) -> int:
    """The first one that is not below the number."""
    return 1 << max(number - 1, 0).bit_length()


def reaches(size: Size, needed: int, target: Target) -> bool:
    """Whether a size is about as large as needed, for a choice that affects speed alone."""
    # Beside a library a generated kernel is only a stand-in, and not worth compiling again for another size.
    if isinstance(size, int) or target.libraries:
        return hint(size) >= needed
    # Each answer that changes compiles the model again, so all its kernels ask about the same few powers of 4.
    return not less(size, 4 ** round(math.log(max(needed, 1), 4)))


def longest_run(size: Size, most: int) -> int:
    """The greatest power of two, up to `most`, that is sure to divide the size."""
    return most if most == 1 or size % most == 0 else longest_run(size, most // 2)


@dataclass(frozen=True)
class Footprint:
    """How a value lies in the largest buffer that it is computed from."""

    steps: tuple[float, ...]  # Elements between neighbours along each axis. Infinite where they are the same element.
    itemsize: int


def footprint(assembly: Assembly, group: Group, value: Value) -> Footprint:
    probe, index = Writer(assembly, group), every_index(value)
    probe.read(value, index)
    if not probe.accesses:
        return Footprint((math.inf,) * value.rank, value.dtype.itemsize)
    buffer, offset = max(probe.accesses, key=lambda access: hint(access[0].bytes))
    origin = {symbol.text: 0 for symbol in symbols(offset) if symbol.limit is not None}
    start = hint(substitute(offset, origin))
    # Two places on, since two elements may share a byte.
    distances = (abs(hint(substitute(offset, origin | {str(position): 2})) - start) for position in index)
    return Footprint(tuple(distance / 2 or math.inf for distance in distances), buffer.dtype.itemsize)


class GpuWriter(Writer):
    def __init__(self, assembly: Assembly, group: Group) -> None:
        super().__init__(assembly, group)
        self._run = 1
        self._stores: list[tuple[Buffer, Size, str]] = []

    def shared(self, stem: str, dtype: DType, count: int) -> str:
        """An array that the work-group shares. OpenCL wants those declared outside every block."""
        name = self.name(stem)
        self._lines.insert(0, f"  SHARED {scalars.register_type(dtype)} {name}[{count}];")
        return name

    def task(self, grid: Shape) -> Index:
        """This work-group's place in a grid. Those beyond it end here."""
        self.line(f"if ((index_t)GROUP >= {self.index(product(grid))}) return;")
        return self.worked_out(unflatten(self.define("task", "GROUP", product(grid)), grid))

    @contextmanager
    def thread_each(self, shape: Shape) -> Iterator[Index]:
        """Give each element of a shape a thread."""
        position = self.define("at", f"(index_t)GROUP * {THREADS} + THREAD", product(shape))
        with self.block(f"if ({position} < {self.index(product(shape))})"):
            yield unflatten(position, shape)

    def worked_out(self, index: Index) -> Index:
        """Do an index's divisions here, outside the loops that follow. Unlike `named`, it keeps its form."""
        for position in index:
            self.index(position)
        return index

    def cells(
        self, count: int, value: Value | None = None, index: Callable[[int], Index] = lambda _: ()
    ) -> Iterator[int]:
        """Count through a run of neighbours, whose loads and stores become vectors wherever memory allows.

        Given what the cells read, one test of padding serves them all. They then come once for each of its branches.
        """
        margins = self._margins(value, index(0)) if value and count > 1 else []
        if not value or not margins or any(self._margins(value, index(cell)) != margins for cell in range(1, count)):
            yield from self._cells(count)
            return
        for head, outcome in ((f"if ({self.condition(margins)})", "holds"), ("else", "fails")):
            with self.block(head):
                self._scopes[-1]["margins", *margins] = outcome
                yield from self._cells(count)

    def _cells(self, count: int) -> Iterator[int]:
        self._run = count
        yield from range(count)
        stores, self._stores = self._stores, []
        while stores:
            buffer, offset, _ = stores[0]
            width = self._width(buffer, offset)
            if (
                width > 1
                and offset % width == 0
                and [each[:2] for each in stores[:width]] == [(buffer, offset + cell) for cell in range(width)]
            ):
                self._store_vector(buffer, offset, [element for _, _, element in stores[:width]])
            else:
                width = 1
                super().store(*stores[0])
            del stores[:width]
        self._run = 1

    def _margins(self, value: Value, index: Index) -> list[Size]:
        """Those of the first choice that reading an element meets."""
        for _ in range(_LONGEST_SEARCH):
            if value is not self.group.root and value in self.assembly.buffers:
                break
            if value.primitive == "pad":
                return inside_padding(value, index)
            if value.primitive == "concat" and len(value.inputs) == 2:
                axis = value.attributes["axis"]
                return [value.inputs[0].shape[axis] - 1 - index[axis]]
            if value.primitive in SIMPLE_VIEWS:
                index = source_index(value, index)
            elif value.primitive not in ("cast", "elementwise"):
                break
            value = value.inputs[0]
        return []

    def choose(self, margins: Sequence[Size], first: Callable[[], str], second: Callable[[], str], dtype: DType) -> str:
        if outcome := self._recall(("margins", *margins)):
            return first() if outcome == "holds" else second()
        return super().choose(margins, first, second, dtype)

    def _width(self, buffer: Buffer, offset: Size) -> int:
        """The widest aligned vector that lies within the buffer and has the element at a known place."""
        width = longest_run(product(buffer.shape), min(self._run, _VECTOR_BYTES // buffer.dtype.itemsize))
        while width > 1 and not isinstance(offset % width, int):
            width //= 2
        return width

    def load(self, buffer: Buffer, offset: Size) -> str:
        if (width := self._width(buffer, offset)) == 1:
            return super().load(buffer, offset)
        place = offset % width
        if not (vector := self._recall(key := (buffer, offset - place, width))):
            address = f"{self.pointer(buffer)} + {self.index(offset - place)}"
            vector = self._scopes[-1][key] = self.name("vector")
            self.line(f"LOAD_VECTOR({scalars.STORAGE_TYPES[buffer.dtype]}, {width}, {vector}, {address});")
        if buffer.dtype == FLOAT16:  # `load_half` reads only global memory.
            return self.assign(f"half_to_float({vector}[{place}])", FLOAT16)
        return self.assign(scalars.load(vector, str(place), buffer.dtype), buffer.dtype)

    def store(self, buffer: Buffer, offset: Size, element: str) -> None:
        if self._run == 1:
            super().store(buffer, offset, element)
        else:
            self._stores.append((buffer, offset, element))

    def _store_vector(self, buffer: Buffer, offset: Size, elements: list[str]) -> None:
        vector = self.name("vector")
        declaration = f"{scalars.STORAGE_TYPES[buffer.dtype]}, {len(elements)}, {vector}"
        self.line(f"VECTOR({declaration});")
        for place, element in enumerate(elements):
            if buffer.dtype == FLOAT16:
                self.line(f"{vector}[{place}] = float_to_half({element});")
            else:
                self.line(scalars.store(vector, str(place), element, buffer.dtype))
        self.line(f"STORE_VECTOR({declaration}, {self.pointer(buffer, written=True)} + {self.index(offset)});")

    def join(
        self, function: str, dtype: DType, totals: Sequence[str], lanes: int, spacing: int = 1, memory: str = ""
    ) -> None:
        """Combine each total over `lanes` threads that lie `spacing` apart, and leave the result in them all.

        Every thread of the group must get here, and pass a barrier before it comes again. `memory` is shared memory
        to work in, if some is spare: THREADS elements for each total, and twice that for more than 16 lanes.
        """
        dtype = arithmetic_type(dtype)

        def combine(total: str, element: str) -> None:
            self.line(f"{total} = {scalars.apply(function, [total, self.assign(element, dtype)], dtype)};")

        done, used = 1, 0  # Runs of `done` lanes hold the same total.
        if self.target.dialect == "cuda" and scalars.register_type(dtype) == "float":
            while done < lanes and done * spacing < WARP:
                for total in totals:
                    combine(total, f"__shfl_xor_sync(0xffffffffu, {total}, {done * spacing})")
                done *= 2
        # Each round joins up to 16 runs, and has memory of its own to need just one barrier.
        while done < lanes:
            runs = min(16, lanes // done)
            array = f"({memory} + {used})" if memory else self.shared("partial", dtype, THREADS * len(totals))
            for number, total in enumerate(totals):
                self.line(f"{array}[{number * THREADS} + THREAD] = {total};")
                self.line(f"{total} = {scalars.literal(reduction_identity(function, dtype), dtype)};")
            self.line("BARRIER;")
            first = f"THREAD - THREAD / {spacing} % {done * runs} * {spacing}"
            with self.loop("run", runs, pragma=UNROLL) as run:
                for number, total in enumerate(totals):
                    combine(total, f"{array}[{first} + {run * done * spacing + number * THREADS}]")
            done, used = done * runs, used + THREADS * len(totals)

    def finish(self, kind: str, groups: Size, threads: int) -> Launch:
        launch = super().finish(kind, groups, threads)
        source = launch.kernel.source
        if self.target.dialect != "opencl" or "BARRIER" not in source:
            return launch
        # In a kernel with barriers and an early return, PoCL sends all threads one way at a branch that ends it.
        return replace(launch, kernel=replace(launch.kernel, source=source.removesuffix("}\n") + "  BARRIER;\n}\n"))
