"""A test double of the CUDA calls that gpuep makes through CuPy. It is no GPU, and tells nothing about speed.

It is as unforgiving as the rules allow. Work runs only when something waits for it, so a missing wait reads stale
data. Fresh memory is NaN, each allocation lies between guard bytes, and a capture refuses what a real one refuses.
"""

import bisect
import ctypes
import functools
import itertools
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from cupy.cuda import runtime

from tests.cuda import emulator

INVALID_VALUE, NO_MEMORY, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY, ILLEGAL_ADDRESS = 1, 2, 201, 400, 600, 700
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901
CONTEXT, LEGACY = 0xC0DE, runtime.streamLegacy
_GUARD, _POISON = 256, 0xFF


def fail(status):
    raise runtime.CUDARuntimeError(status)


@dataclass
class _Stream:
    queue: deque = field(default_factory=deque)
    lagging: bool = False
    capture: list | None = None
    spoiled: bool = False


@dataclass
class _Mark:
    stream: _Stream
    clock: int | None = None  # Set when the stream reaches it.


@dataclass
class _Allocation:
    storage: np.ndarray
    address: int
    size: int
    pinned: bool

    def is_intact(self):
        start = self.address - self.storage.ctypes.data
        return (self.storage[:start] == _POISON).all() and (self.storage[start + self.size :] == _POISON).all()


def _api(function):
    @functools.wraps(function)
    def call(self, *arguments):
        if getattr(self._thread, "context", 0) != CONTEXT:
            fail(INVALID_CONTEXT)
        with self.lock:
            self.counts["calls"] += 1
            return function(self, *arguments)

    return call


class Card:
    """Stands for both `cupy.cuda.runtime` and `cupy.cuda.driver`.

    `counts` has: allocations, pinned_allocations, uploads, downloads, device_copies, kernels (launched one by one),
    library_calls (likewise), captures, graph_launches, host_waits, device_waits (for the whole device), and calls.
    """

    def __init__(self, architecture=90, memory=2**31):
        self.architecture, self.memory, self.counts = architecture, memory, Counter()
        self.executed = Counter()  # Kernels and library calls that ran, by name, in graphs too.
        self.lock, self.clock = threading.RLock(), 0
        self._thread, self._handles = threading.local(), itertools.count(0x1000, 0x10)
        self._streams = {LEGACY: _Stream()}
        self._allocations, self._addresses = {}, []
        self._events, self._graphs, self._executables, self._modules, self._functions = {}, {}, {}, {}, {}

    def __getattr__(self, name):
        constant = getattr(runtime, name)
        if not isinstance(constant, int):
            raise AttributeError(f"the double has no {name}")
        return constant

    # For tests, which play another library on the same card.

    def new_stream(self):
        return self._add(self._streams, _Stream())

    def lag(self, stream):
        """From now on the stream's events are done only after something has waited for them."""
        self._stream(stream).lagging = True

    def enqueue(self, stream, work, name=None):
        """`work()` runs when the stream gets to it."""

        def counted():
            self.executed[name] += 1
            work()

        with self.lock:
            stream = self._stream(stream)
            if stream.spoiled:
                fail(CAPTURE_INVALIDATED)
            (stream.queue if stream.capture is None else stream.capture).append(counted if name else work)

    def array(self, address, shape, dtype, strides=None):
        """Device memory as it is right now. Strides count elements."""
        itemsize = np.dtype(dtype).itemsize
        extent = np.prod(shape) if strides is None else 1 + np.dot(np.subtract(shape, 1), strides)
        if (allocation := self._find(address, int(extent) * itemsize)) is None:
            fail(ILLEGAL_ADDRESS)
        steps = None if strides is None else [stride * itemsize for stride in strides]
        return np.ndarray(shape, dtype, allocation.storage, address - allocation.storage.ctypes.data, steps)

    def allocate(self, size, pinned=False):
        if not pinned and self.bytes_in_use + size > self.memory:
            fail(NO_MEMORY)
        storage = np.full(size + 3 * _GUARD, _POISON, np.uint8)
        address = (storage.ctypes.data + 2 * _GUARD) // _GUARD * _GUARD
        self._allocations[address] = _Allocation(storage, address, size, pinned)
        bisect.insort(self._addresses, address)
        return address

    def finish(self):
        """Run all that is queued, and check that nothing wrote outside its allocation."""
        with self.lock:
            for stream in list(self._streams.values()):
                self._drain(stream)
            assert all(each.is_intact() for each in list(self._allocations.values())), "a write went out of bounds"

    def is_capturing(self, stream):
        return self._stream(stream).capture is not None

    def is_idle(self, stream):
        return not self._stream(stream).queue

    @property
    def bytes_in_use(self):
        return sum(each.size for each in list(self._allocations.values()) if not each.pinned)

    @property
    def live_graphs(self):
        return len(self._executables)

    # Context.

    def setDevice(self, device):
        self._thread.context = CONTEXT

    @_api
    def memGetInfo(self):
        return self.memory - self.bytes_in_use, self.memory

    def ctxGetCurrent(self):
        return getattr(self._thread, "context", 0)

    def ctxSetCurrent(self, ctx):
        self._thread.context = ctx

    def getDeviceProperties(self, device):
        major, minor = divmod(self.architecture, 10)
        return {"name": b"test double", "major": major, "minor": minor, "multiProcessorCount": 132}

    def check_status(self, status):
        runtime.check_status(status)

    @_api
    def deviceSynchronize(self):
        self.counts["device_waits"] += 1
        capturing = [stream for stream in self._streams.values() if stream.capture is not None]
        for stream in capturing:
            stream.spoiled = True
        if capturing:
            fail(CAPTURE_UNSUPPORTED)
        self.finish()

    # Memory.

    @_api
    def malloc(self, size):
        self.counts["allocations"] += 1
        return self.allocate(size)

    @_api
    def hostAlloc(self, size, flags):
        self.counts["pinned_allocations"] += 1
        return self.allocate(size, pinned=True)

    @_api
    def free(self, ptr):
        for stream in list(self._streams.values()):  # As the real one does.
            self._drain(stream)
        self._addresses.remove(ptr)
        if not (allocation := self._allocations.pop(ptr)).is_intact():
            self._allocations[ptr] = allocation  # For `finish` to report, since a destructor cannot.

    freeHost = free

    @_api
    def pointerGetAttributes(self, ptr):
        if (found := self._find(ptr, 1)) is None:
            return SimpleNamespace(type=runtime.memoryTypeUnregistered, device=-2)
        return SimpleNamespace(type=runtime.memoryTypeHost if found.pinned else runtime.memoryTypeDevice, device=0)

    @_api
    def memcpyAsync(self, dst, src, size, kind, stream):
        to, source = self._find(dst, size), self._find(src, size)
        ends = tuple(end is not None and not end.pinned for end in (source, to))
        self.counts[{(False, True): "uploads", (True, False): "downloads"}.get(ends, "device_copies")] += 1
        if to and source:
            self.enqueue(stream, lambda: ctypes.memmove(dst, src, size))
            return
        self._refuse_in_capture(stream)
        if to:  # Pageable memory is read before the call returns, and written before it returns.
            content = ctypes.string_at(src, size)
            self.enqueue(stream, lambda: ctypes.memmove(dst, content, size))
        else:
            self.streamSynchronize(stream)
            ctypes.memmove(dst, src, size)

    def _find(self, address, size):
        """None for pageable memory."""
        position = bisect.bisect(self._addresses, address)
        allocation = self._allocations[self._addresses[position - 1]] if position else None
        if allocation is None or address >= allocation.address + allocation.size + _GUARD:
            return None
        if address + size > allocation.address + allocation.size:
            fail(INVALID_VALUE)
        return allocation

    # Streams and events.

    @_api
    def streamCreateWithFlags(self, flags):
        assert flags == runtime.streamNonBlocking, "the double has no streams that wait for the legacy one"
        return self.new_stream()

    @_api
    def streamDestroy(self, stream):
        self._drain(self._streams.pop(stream))

    @_api
    def streamSynchronize(self, stream):
        self._refuse_in_capture(stream)
        self.counts["host_waits"] += 1
        self._drain(self._stream(stream))

    @_api
    def eventCreateWithFlags(self, flags):
        return self._add(self._events, SimpleNamespace(timed=not flags & runtime.eventDisableTiming, mark=None))

    @_api
    def eventDestroy(self, event):
        del self._events[event]

    @_api
    def eventRecord(self, event, stream):
        self._refuse_in_capture(stream)  # CUDA allows it, but nothing outside the capture may then use the event.
        mark = self._events[event].mark = _Mark(self._stream(stream))
        self.enqueue(stream, lambda: setattr(mark, "clock", self.clock))

    @_api
    def streamWaitEvent(self, stream, event):
        self._refuse_in_capture(stream)
        self.enqueue(stream, functools.partial(self._reach, self._events[event].mark))

    @_api
    def eventQuery(self, event):
        return NOT_READY if not self._is_reached(self._events[event].mark) else 0

    @_api
    def eventSynchronize(self, event):
        mark = self._events[event].mark
        self.counts["host_waits"] += not self._is_reached(mark)
        self._reach(mark)

    @_api
    def eventElapsedTime(self, start, end):
        first, last = self._events[start], self._events[end]
        if not (first.timed and last.timed):
            fail(INVALID_HANDLE)
        if None in (first.mark.clock, last.mark.clock):
            fail(NOT_READY)
        return (last.mark.clock - first.mark.clock) / 1000

    def _is_reached(self, mark):
        """Asking lets a stream advance, unless it lags or comes to wait for one that does."""
        queue = mark.stream.queue
        while mark.clock is None and queue and not mark.stream.lagging:
            if getattr(queue[0], "func", None) == self._reach and not self._is_reached(*queue[0].args):
                break
            self._advance(mark.stream)
        return mark.clock is not None

    def _reach(self, mark):
        while mark.clock is None:
            self._advance(mark.stream)

    def _drain(self, stream):
        while stream.queue:
            self._advance(stream)

    def _advance(self, stream):
        self.clock += 1
        stream.queue.popleft()()

    def _stream(self, handle):
        return self._streams.get(handle or LEGACY) or fail(INVALID_HANDLE)

    def _add(self, table, item):
        table[handle := next(self._handles)] = item
        return handle

    # Graphs.

    @_api
    def streamBeginCapture(self, stream, mode):
        if stream in (0, LEGACY) or self.is_capturing(stream):
            fail(CAPTURE_UNSUPPORTED)
        self._stream(stream).capture = []

    @_api
    def streamIsCapturing(self, stream):
        return self.is_capturing(stream)

    @_api
    def streamEndCapture(self, stream):
        stream = self._stream(stream)
        work, spoiled, stream.capture, stream.spoiled = stream.capture, stream.spoiled, None, False
        if spoiled:
            fail(CAPTURE_INVALIDATED)
        self.counts["captures"] += 1
        return self._add(self._graphs, work)

    def _refuse_in_capture(self, stream):
        if self.is_capturing(stream):
            self._stream(stream).spoiled = True
            fail(CAPTURE_UNSUPPORTED)

    @_api
    def graphInstantiate(self, graph):
        return self._add(self._executables, self._graphs[graph])

    @_api
    def graphDestroy(self, graph):
        del self._graphs[graph]

    @_api
    def graphExecDestroy(self, graphExec):
        del self._executables[graphExec]

    @_api
    def graphLaunch(self, graphExec, stream):
        self._refuse_in_capture(stream)
        self.counts["graph_launches"] += 1
        for work in self._executables[graphExec]:
            self.enqueue(stream, work)

    # Kernels. A "cubin" is its source.

    @_api
    def moduleLoadData(self, image):
        return self._add(self._modules, emulator.build(image.decode()))

    @_api
    def moduleUnload(self, module):
        del self._modules[module]

    @_api
    def moduleGetFunction(self, module, funcname):
        kernel = self._modules[module][funcname]
        self._functions[id(kernel) + module] = module, kernel
        return id(kernel) + module

    @_api
    def launchKernel(self, f, gx, gy, gz, bx, by, bz, shared_mem_bytes, stream, kernel_params, extra):
        module, kernel = self._functions[f]
        shape, sizes = (gx, gy, gz, bx, by, bz), kernel.parameter_bytes
        if min(shape) < 1 or bx * by * bz > 1024 or max(gy, gz) > 65535 or sum(sizes) > 4096:
            fail(INVALID_VALUE)
        table = (ctypes.c_void_p * len(sizes)).from_address(kernel_params)
        arguments = [ctypes.string_at(address, size) for address, size in zip(table, sizes, strict=True)]
        self.counts["kernels"] += not self.is_capturing(stream)

        def run():
            assert module in self._modules, f"the module of {kernel.name} was unloaded before it ran"
            kernel.run(shape, arguments)

        self.enqueue(stream, run, kernel.name)
