"""The few driver calls that a device supplies. Pools, staging, ordering and exchange are built on them, once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gpuep.errors import InvalidRequest
from gpuep.ir.dtypes import Array
from gpuep.plan.memory import Layout
from gpuep.plan.steps import Buffer

if TYPE_CHECKING:
    from gpuep.plan.array import DeviceArray


@dataclass(eq=False)
class Block:
    """Memory of a device. It is freed when `handle` is dropped, which happens only after all work on it has ended."""

    address: int  # A pointer, or what stands for one in the device's API, such as a cl_mem.
    size: int
    handle: Any
    host: Array | None = None  # Of pinned memory: the same bytes, as uint8. The array keeps the memory alive.
    # The shared layer's record of work that may still be under way.
    written: Event | None = None
    uses: dict[Stream, Event] = field(default_factory=dict)


class Event(ABC):
    """A point in a stream."""

    stream: Stream

    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def seconds_since(self, earlier: Event) -> float:
        """By the device's clock. Both events are done, and were recorded on a stream made with `timed`."""


class Stream(ABC):
    """Runs work in order. Only `synchronize` waits. Host memory is dense uint8, and is left alone meanwhile."""

    device: Device
    handle: int
    lasting: bool = True  # False for a borrowed stream that its owner may destroy while this object lives.

    @abstractmethod
    def upload(self, destination: Block, source: Array) -> None: ...

    @abstractmethod
    def download(self, destination: Array, source: Block) -> None: ...

    @abstractmethod
    def copy(self, destination: Block, source: Block, size: int) -> None:
        """Both blocks belong to this stream's device."""

    def copy_many(self, copies: Sequence[tuple[Block, Block, int]]) -> None:
        """Each is the arguments of `copy`. None reads what another writes."""
        for destination, source, size in copies:
            self.copy(destination, source, size)

    @abstractmethod
    def record(self) -> Event:
        """An event that is done when all earlier work is. That work must start without any further call."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Hold later work back until an event of the same device is done."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def is_capturing(self) -> bool:
        """Whether the owner of a borrowed stream is recording a graph on it."""
        return False


class Device(ABC):
    """One device's memory and streams. There is one such object for each context, and any thread may call it.

    Every method raises `OutOfMemory` or `EPFail` for the driver's errors, as those of streams and launchers do.
    """

    name: str  # As `OrtValue.device_name()` gives it.
    number: int  # The `device_id`.
    dlpack_type: int | None = None  # DLPack's code, if addresses are pointers that other libraries can use.
    unified: bool = False  # Kernels work in pinned memory at full speed, and the host sees it once the stream is idle.
    largest_allocation: int = 2**63

    @abstractmethod
    def allocate(self, size: int, pinned: bool = False) -> Block:
        """Fresh memory from the driver, aligned to 256 bytes. `size` is above 0."""

    @abstractmethod
    def view(self, block: Block, offset: int, size: int) -> Block:
        """A part of an allocated block, which keeps it alive. The offset is a multiple of 256."""

    @abstractmethod
    def borrow(self, address: int, size: int) -> Block:
        """The caller's memory."""

    @abstractmethod
    def new_stream(self, timed: bool = False) -> Stream: ...

    @abstractmethod
    def borrow_stream(self, handle: int) -> Stream:
        """The caller's stream. Its `device` is another object if it belongs to another context."""

    def default_stream(self) -> Stream | None:
        """The stream on which other libraries work unless they say otherwise, if the API has one."""
        return None

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the caller's work on this device, as far as the API can."""

    def native_array(self, array: DeviceArray, stream: Any) -> Any:
        """The same memory as an array of the API's own library, for a device that DLPack does not reach."""
        raise InvalidRequest(f"A tensor on {self.name} is shared through DLPack.")


@dataclass(frozen=True, eq=False)
class Frame:
    """A layout at fixed addresses. It allows weak references, and dies when its arena is replaced."""

    layout: Layout
    blocks: Mapping[Buffer, Block]  # Every buffer of the plan, weights included.
    sizes: Block
    status: Block


class Launcher(ABC):
    """One plan's launches on one stream. One thread uses it at a time. Inputs and sizes are already in the frame."""

    works_in_place = False  # Whether it has `run_in_place`.

    def run_in_place(self, frame: Frame, sizes: tuple[int, ...], arrays: Mapping[Buffer, Array]) -> None:
        """Run the whole plan and wait, with these dense, aligned host arrays in place of the frame's blocks."""
        raise NotImplementedError

    @abstractmethod
    def launch(self, frame: Frame, sizes: tuple[int, ...], index: int) -> str | None:
        """Enqueue one launch, the way that `launch_all` would do it. Returns the library's name if one took it."""

    @abstractmethod
    def launch_all(self, frame: Frame, sizes: tuple[int, ...]) -> None:
        """Enqueue the whole plan. Whatever is kept for a frame, such as a captured graph, is kept under a weak key."""
