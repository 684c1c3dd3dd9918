"""A plan: the launches of one graph, in order, over buffers whose sizes are symbolic. It is immutable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpuep.errors import GpuepError
from gpuep.ir.dtypes import DType
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Shape, Size, product


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense row-major memory for one tensor."""

    shape: Shape
    dtype: DType
    weight: str | None = None  # The key of a constant that stays resident.
    value: Value | None = None  # What it holds.

    @property
    def bytes(self) -> Size:
        return product(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Kernel:
    """Its parameters are one pointer for each buffer, then `sizes` (int64, read) and `status` (int32, written).

    It reads every dynamic size from `sizes`, and work-groups beyond those it needs do nothing. So a launch that is
    prepared for a larger grid and larger buffers also serves smaller sizes.
    """

    name: str
    source: str
    threads: int  # In a work-group. Grids have one dimension.


@dataclass(frozen=True)
class Strided:
    """A tensor inside a buffer. The offset and strides count elements."""

    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Claim:
    """A library's offer to compute `result` from `operands`, which covers every value between them."""

    library: str
    result: Value
    operands: tuple[Value, ...]
    details: Any  # The library's own description of the call.


class Library(ABC):
    """A vendor library. Each call that it claims also gets a generated kernel, which runs whenever it declines."""

    @abstractmethod
    def claim(self, value: Value, sole_reader: Callable[[Value], Value | None]) -> Claim | str | None:
        """Offer to compute a matmul, conv or attention and perhaps the chain of sole readers after it.

        A string says why this one is left to the generated kernel; None means that it is no business of this library.
        """


@dataclass(frozen=True)
class LibraryCall:
    claim: Claim
    operands: tuple[Strided, ...]  # Those that are no strided view of memory are computed by an earlier launch.
    result: Strided


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    buffers: tuple[Buffer, ...]
    groups: Size
    nodes: tuple[str, ...]
    call: LibraryCall | None = None  # The preferred way to do the same work.
    note: str | None = None
    group: Group | None = None  # What it computes.

    @property
    def reads_and_writes(self) -> tuple[Buffer, ...]:
        return (*self.buffers, *(operand.buffer for operand in (self.call.operands if self.call else ())))


@dataclass(frozen=True)
class Plan:
    symbols: Sequence[str]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]  # An output may be the buffer of an input or of another output.
    output_shapes: tuple[Shape, ...]
    resident: frozenset[int]
    launches: tuple[Launch, ...]
    prelude: str  # Source that every kernel needs.
    faults: tuple[tuple[type[GpuepError], str], ...]  # A status of n > 0 raises the n-th.

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.launches))

    @property
    def source(self) -> str:
        return "\n".join([self.prelude, *(kernel.source for kernel in self.kernels)])
