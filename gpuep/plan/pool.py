"""Device memory: counted against a limit, used again, and kept for as long as a stream may touch it."""

import math
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal
from weakref import WeakKeyDictionary, finalize, ref

import numpy as np

from gpuep.errors import OutOfMemory
from gpuep.ir.dtypes import Array, DType
from gpuep.plan.device import Block, Device, Event, Stream
from gpuep.plan.memory import ALIGNMENT, bucket

Purpose = Literal["weights", "work", "tensors", "staging"]
# Blocks that no tensor uses are kept up to this much, or as much as the tensors hold if that is more.
_SPARE_BYTES = 64 * 2**20
_RECYCLED_BYTES, _SPARE_HOST_BYTES = 2**18, 2**28


@dataclass(frozen=True)
class MemoryReport:
    """Bytes that one pool holds."""

    device: str
    weights: int
    work: int  # Arenas and the workspace of libraries.
    tensors: int  # Outputs and other values that are still in use.
    spare: int  # Kept for later tensors.
    staging: int  # Pinned host memory, which does not count against the limit.
    limit: int | None
    allocations: int  # How often the driver was asked for memory.

    @property
    def total(self) -> int:
        """On the device."""
        return self.weights + self.work + self.tensors + self.spare


class _InFlight:
    """Keeps objects alive until an event is done, so that the host need not wait before it lets go of them."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Event, object]] = deque()
        self._lock = threading.RLock()

    def keep(self, event: Event, objects: object) -> None:
        self.prune()
        self._entries.append((event, objects))

    def prune(self) -> None:
        entries = self._entries
        with self._lock:
            while entries and entries[0][0].done():
                entries.popleft()

    def drain(self) -> None:
        for event, _ in self._entries.copy():
            event.synchronize()
        self.prune()


@cache
def in_flight(device: Device) -> _InFlight:
    return _InFlight()


class HostPool:
    """Large outputs on the host use memory again, since every page of a fresh allocation costs a fault."""

    def __init__(self) -> None:
        self._spare: dict[int, list[Array]] = {}

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _RECYCLED_BYTES:
            return np.empty(shape, dtype)
        try:
            memory = self._spare[bucket(size)].pop()
        except (KeyError, IndexError):
            if self._spare_bytes() > _SPARE_HOST_BYTES // 2:  # Sizes that have gone out of use make room.
                self.trim()
            memory = np.empty(bucket(size), np.uint8)
        # Behind a memoryview this array is the base of all its views, so it dies with the last of them.
        lease = np.frombuffer(memory.data, np.uint8, size)
        finalize(lease, HostPool._give, ref(self), memory).atexit = False
        return lease.view(dtype).reshape(shape)

    @staticmethod
    def _give(owner: "ref[HostPool]", memory: Array) -> None:
        if (pool := owner()) is not None and pool._spare_bytes() + memory.size <= _SPARE_HOST_BYTES:
            pool._spare.setdefault(memory.size, []).append(memory)

    def _spare_bytes(self) -> int:
        return sum(size * len(arrays) for size, arrays in self._spare.copy().items())

    def trim(self) -> None:
        self._spare = {}


class Pool:
    def __init__(self, device: Device, limit: int | None = None) -> None:
        self.device, self.limit, self.host = device, limit, HostPool()
        self._blocks: WeakKeyDictionary[Block, Purpose] = WeakKeyDictionary()
        # By size: each block, and the streams of other libraries that it was lent to.
        self._spare: dict[int, list[tuple[Block, Iterable[Stream]]]] = {}
        self._allocations = 0
        self._lock = threading.RLock()

    def reserve(self, size: int, purpose: Purpose = "work", pinned: bool = False) -> Block:
        """Fresh memory, which goes back to the driver when the block is dropped."""
        try:
            return self._allocate(size, purpose, pinned)
        except OutOfMemory:
            self.trim()
        return self._allocate(size, purpose, pinned)

    def _allocate(self, size: int, purpose: Purpose, pinned: bool) -> Block:
        with self._lock:
            if self.limit is not None and purpose != "staging" and (held := self.report()).total + size > self.limit:
                raise OutOfMemory(
                    f"{size:,} more bytes on {held.device} would pass the limit of {self.limit:,}: weights take "
                    f"{held.weights:,}, runs {held.work:,} and tensors {held.tensors:,}. "
                    "Raise gpu_mem_limit, feed less at a time, or let go of earlier outputs."
                )
            block = self.device.allocate(max(size, 1), pinned)
            self._blocks[block] = purpose
            self._allocations += 1
            return block

    def take(self, size: int) -> Block:
        """Memory for a tensor. Earlier work on it may be under way, as its `uses` tell."""
        size = bucket(max(size, ALIGNMENT))
        try:
            block, borrowers = self._spare[size].pop()
        except (KeyError, IndexError):
            held = self.report()
            if held.spare > max(_SPARE_BYTES, held.tensors):
                self._spare = {}
            return self.reserve(size, "tensors")
        for stream in borrowers:
            block.uses[stream] = stream.record()
        return block

    def give(self, block: Block, borrowers: Iterable[Stream]) -> None:
        """Take a block back. The garbage collector may call this anywhere, so it takes no lock and calls no driver."""
        self._spare.setdefault(block.size, []).append((block, borrowers))

    def trim(self) -> None:
        """Give the spare blocks back to the driver."""
        in_flight(self.device).drain()
        self._spare = {}
        self.host.trim()

    def report(self) -> MemoryReport:
        held = dict.fromkeys(("weights", "work", "tensors", "staging"), 0)
        with self._lock:
            for block, purpose in self._blocks.items():
                held[purpose] += block.size
            spare = sum(size * len(blocks) for size, blocks in self._spare.copy().items())
        held["tensors"] -= spare
        name = f"{self.device.name}:{self.device.number}"
        return MemoryReport(name, spare=spare, limit=self.limit, allocations=self._allocations, **held)


@cache
def shared_pool(device: Device) -> Pool:
    """Serves values that the application makes, and each InferenceSession that asks for the shared allocator."""
    return Pool(device)
