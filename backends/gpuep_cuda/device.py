"""Every call that gpuep makes to CUDA: memory, streams, events, modules and graphs, through CuPy's bindings."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
from cupy.cuda import driver, runtime

from gpuep.errors import EPFail, InvalidArgument, OutOfMemory
from gpuep.ir.dtypes import Array
from gpuep.plan.device import Block, Device, Event, Stream
from gpuep_cuda import compiler, copier

Result = TypeVar("Result")
Step: TypeAlias = Callable[[int], object]  # Enqueues work on the stream with this handle, inside `CudaDevice.call`.

_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_devices: dict[int, CudaDevice] = {}
_opening = threading.Lock()


def open_device(ordinal: int) -> CudaDevice:
    with _opening:
        if ordinal not in _devices:
            # Choosing a device changes the thread's current one for good, which the caller's own code would notice.
            with ThreadPoolExecutor(1) as thread:
                _devices[ordinal] = thread.submit(CudaDevice, ordinal).result()
        return _devices[ordinal]


def _failure(error: Any) -> EPFail:
    if error.status == _OUT_OF_MEMORY:
        return OutOfMemory(f"the CUDA device is out of memory: {error}")
    return EPFail(f"the CUDA driver failed: {error}")


class Owned:
    """A driver object that is destroyed with this one."""

    def __init__(self, device: CudaDevice, pointer: int, destroy: Callable[[int], object]) -> None:
        self.device, self.pointer, self._destroy = device, pointer, destroy

    def __del__(self, getpid: Callable[[], int] = os.getpid, suppress: type[suppress] = suppress) -> None:
        # A forked child must not touch the driver, and after a fault or at exit there is nothing left to destroy.
        if getpid() == self.device.process:
            with suppress(Exception):
                self.device.call(self._destroy, self.pointer)


class _Pinned(Owned):
    __array_interface__: dict[str, Any]


class CudaDevice(Device):
    """A card's primary context, which CuPy, torch and JAX use too."""

    name, dlpack_type = "cuda", 2

    def __init__(self, ordinal: int) -> None:
        self.number, self.process = ordinal, os.getpid()
        try:
            runtime.setDevice(ordinal)
            runtime.memGetInfo()  # Like any call that needs the context, it starts it.
            self._context = driver.ctxGetCurrent()
            properties = runtime.getDeviceProperties(ordinal)
        except _ERRORS as error:
            raise _failure(error) from error
        self.model: str = properties["name"].decode()
        self.architecture: int = properties["major"] * 10 + properties["minor"]
        self.compute_units: int = properties["multiProcessorCount"]
        self._legacy = CudaStream(self, runtime.streamLegacy)
        self._capturing = threading.RLock()  # Waiting for the whole device would spoil a capture.

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call with this device current, and leave the thread's own device as it was."""
        try:
            previous = driver.ctxGetCurrent()
            if previous == self._context:
                return function(*arguments)
            driver.ctxSetCurrent(self._context)
            try:
                return function(*arguments)
            finally:
                driver.ctxSetCurrent(previous)
        except _ERRORS as error:
            raise _failure(error) from error

    def allocate(self, size: int, pinned: bool = False) -> Block:
        if not pinned:
            memory = Owned(self, self.call(runtime.malloc, size), runtime.free)
            return Block(memory.pointer, size, memory)
        pages = _Pinned(self, self.call(runtime.hostAlloc, size, runtime.hostAllocPortable), runtime.freeHost)
        pages.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (pages.pointer, False)}
        return Block(pages.pointer, size, pages, np.asarray(pages))

    def view(self, block: Block, offset: int, size: int) -> Block:
        host = None if block.host is None else block.host[offset : offset + size]
        return Block(block.address + offset, size, block.handle, host)

    def borrow(self, address: int, size: int) -> Block:
        # A kernel that meets a foreign address ruins the context for the whole process.
        if size:
            found = self.call(runtime.pointerGetAttributes, address)
            if found.type == runtime.memoryTypeUnregistered:
                raise InvalidArgument(f"The address {address:#x} is not in memory that CUDA allocated.")
            if found.type == runtime.memoryTypeDevice and found.device != self.number:
                raise InvalidArgument(f"The address {address:#x} is on CUDA device {found.device}, not {self.number}.")
        return Block(address, size, None)

    def new_stream(self, timed: bool = False) -> CudaStream:
        # Non-blocking: a stream that waits for the legacy one would tie every library in the process to it.
        owned = Owned(self, self.call(runtime.streamCreateWithFlags, runtime.streamNonBlocking), runtime.streamDestroy)
        return CudaStream(self, owned.pointer, owned, timed)

    def borrow_stream(self, handle: int) -> CudaStream:
        if handle in (0, runtime.streamLegacy):
            return self._legacy
        stream = CudaStream(self, handle)
        stream.lasting = False
        return stream

    def default_stream(self) -> CudaStream:
        return self._legacy

    def synchronize(self) -> None:
        with self._capturing:
            self.call(runtime.deviceSynchronize)

    def load(self, cubin: bytes) -> Module:
        return Module(self, self.call(driver.moduleLoadData, cubin), driver.moduleUnload)

    def issue(self, steps: Sequence[Step], stream: int) -> None:
        self.call(_issue, steps, stream)

    def capture(self, steps: Sequence[Step]) -> Step:
        """One step that does the work of all these. Capturing runs none of it."""
        stream = self.new_stream()  # The caller's might be the legacy stream, which cannot be captured.
        with self._capturing:
            executable = Owned(self, self.call(_capture, steps, stream.handle), runtime.graphExecDestroy)
        return lambda handle: runtime.graphLaunch(executable.pointer, handle)

    @cached_property
    def copy_module(self) -> Module:
        return self.load(compiler.compile_source(copier.SOURCE, self.architecture).cubin)


def _issue(steps: Sequence[Step], stream: int) -> None:
    for step in steps:
        step(stream)


def _capture(steps: Sequence[Step], stream: int) -> int:
    # In the stricter modes an allocation by another thread, or a free by the garbage collector, would be an error.
    runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
    try:
        _issue(steps, stream)
    except BaseException:
        with suppress(*_ERRORS):
            runtime.graphDestroy(runtime.streamEndCapture(stream))
        raise
    graph = runtime.streamEndCapture(stream)
    try:
        executable: int = runtime.graphInstantiate(graph)
        return executable
    finally:
        runtime.graphDestroy(graph)


class Module(Owned):
    def step(self, kernel: str, grid: tuple[int, int], threads: int, arguments: Sequence[bytes]) -> Step:
        """A launch. Nothing checks the arguments: each must have the bytes of its parameter."""
        function = self.device.call(driver.moduleGetFunction, self.pointer, kernel)
        values = [ctypes.create_string_buffer(argument, len(argument)) for argument in arguments]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        address = ctypes.addressof(table)

        def launch(stream: int, _alive: object = (self, values, table)) -> None:
            driver.launchKernel(function, *grid, 1, threads, 1, 1, 0, stream, address, 0)

        return launch


class CudaEvent(Owned, Event):
    def done(self) -> bool:
        return self.device.call(self._query)

    def _query(self) -> bool:
        if (status := runtime.eventQuery(self.pointer)) == _NOT_READY:
            return False
        runtime.check_status(status)
        return True

    def synchronize(self) -> None:
        self.device.call(runtime.eventSynchronize, self.pointer)

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, CudaEvent)
        return float(self.device.call(runtime.eventElapsedTime, earlier.pointer, self.pointer)) / 1000


class CudaStream(Stream):
    device: CudaDevice

    def __init__(self, device: CudaDevice, handle: int, owned: Owned | None = None, timed: bool = False) -> None:
        self.device, self.handle, self._owned = device, handle, owned
        self._event_flags = runtime.eventDefault if timed else runtime.eventDisableTiming

    def _copy(self, destination: int, source: int, size: int) -> None:
        self.device.call(runtime.memcpyAsync, destination, source, size, runtime.memcpyDefault, self.handle)

    def upload(self, destination: Block, source: Array) -> None:
        self._copy(destination.address, source.ctypes.data, source.nbytes)

    def download(self, destination: Array, source: Block) -> None:
        self._copy(destination.ctypes.data, source.address, destination.nbytes)

    def copy(self, destination: Block, source: Block, size: int) -> None:
        self._copy(destination.address, source.address, size)

    def copy_many(self, copies: Sequence[tuple[Block, Block, int]]) -> None:
        if len(copies) < copier.FEWEST:
            for move in copies:
                self.copy(*move)
            return
        module = self.device.copy_module
        steps = [module.step(copier.NAME, grid, copier.THREADS, [table]) for grid, table in copier.tables(copies)]
        self.device.issue(steps, self.handle)

    def record(self) -> CudaEvent:
        pointer = self.device.call(runtime.eventCreateWithFlags, self._event_flags)
        event = CudaEvent(self.device, pointer, runtime.eventDestroy)
        event.stream = self
        self.device.call(runtime.eventRecord, pointer, self.handle)
        return event

    def wait(self, event: Event) -> None:
        assert isinstance(event, CudaEvent)
        self.device.call(runtime.streamWaitEvent, self.handle, event.pointer)

    def synchronize(self) -> None:
        self.device.call(runtime.streamSynchronize, self.handle)

    def is_capturing(self) -> bool:
        return not self.lasting and bool(self.device.call(runtime.streamIsCapturing, self.handle))
