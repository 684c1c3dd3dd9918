"""What the launcher asks of a vendor library. A claim becomes a problem at some sizes, and a problem a routine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType
from gpuep.ir.graph import Value
from gpuep.ir.guards import hints
from gpuep.ir.indexing import as_strided
from gpuep.ir.sizes import Shape, Size, product
from gpuep.plan.memory import ALIGNMENT, Layout
from gpuep.plan.steps import Library, LibraryCall

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice, Step


class Declined(Exception):
    """The library leaves a case to the generated kernel. The message says why."""


@dataclass(frozen=True)
class View:
    """A tensor at known sizes. Strides count elements, and mean nothing along an axis of size 1."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def alignment(self) -> int:
        """Of the first element, in bytes."""
        start = self.offset * self.dtype.itemsize | ALIGNMENT
        return start & -start

    @property
    def extent(self) -> int:
        """The number of elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def dense_strides(shape: Sequence[Size]) -> Any:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(shape: Shape, strides: Shape) -> bool:
    wanted = dense_strides(shape)
    return all(size == 1 or stride == dense for size, stride, dense in zip(shape, strides, wanted, strict=True))


def view_of(value: Value) -> View:
    """How the planner will lay an operand out, at the sizes that it plans for."""
    _, offset, strides = as_strided(value) or (value, 0, dense_strides(value.shape))
    return View(value.dtype, tuple(hints(value.shape)), tuple(hints(strides)), *hints([offset]))


def laid_out(value: Value, fits: Callable[[View], object]) -> Value:
    """The operand, or a dense copy if the library cannot address it. A copy costs less than doing without."""
    # The larger of a number and itself is the number, in memory of its own.
    return value if fits(view_of(value)) else p.apply("maximum", value, value)


class Routine(ABC):
    """One of a library's ways to solve a problem."""

    workspace_bytes: int

    @abstractmethod
    def bind(self, addresses: Sequence[int], workspace: int) -> Step:
        """The addresses are those of the first element of each operand, then of the result."""


class Vendor(Library):
    name: str
    detail_types: tuple[type, ...]  # The dataclasses in its claims, which a stored plan may hold.
    # Held while its routines are found, enqueued or captured.
    lock: AbstractContextManager[Any] = nullcontext()

    @abstractmethod
    def describe(self, call: LibraryCall, views: Sequence[View]) -> Hashable:
        """All that decides which routines fit, from the views of the operands and the result. May raise Declined."""

    def widen(self, problem: Any, call: LibraryCall, layout: Layout) -> Hashable | None:
        """A problem that gives the right result at all the sizes of a layout, if there is one."""
        return None

    @abstractmethod
    def routines(self, problem: Any, device: CudaDevice) -> Iterator[Routine]:
        """The likeliest to be fastest comes first. Runs with the device current, and may raise Declined."""

    @abstractmethod
    def version(self) -> int: ...
