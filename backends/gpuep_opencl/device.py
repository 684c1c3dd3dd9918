"""An OpenCL context's memory, queues and events."""

from __future__ import annotations

import atexit
import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pyopencl as cl

from gpuep.errors import EPFail, InvalidRequest, OutOfMemory
from gpuep.ir.dtypes import Array, DType
from gpuep.plan.array import DeviceArray
from gpuep.plan.device import Block, Device, Event, Stream
from gpuep.plan.memory import ALIGNMENT
from gpuep.plan.pool import in_flight

_P = ParamSpec("_P")
_T = TypeVar("_T")
_BYTE: DType = np.dtype(np.uint8)
_HUGE_PAGE = 2**21
_NO_ROOM = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


def driver_call(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Turns the driver's errors into gpuep's."""

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        try:
            return function(*arguments, **keywords)
        except cl.Error as error:
            if isinstance(error, cl.MemoryError) or error.code in _NO_ROOM:
                raise OutOfMemory(f"The OpenCL device has no room: {error}") from error
            raise EPFail(f"The OpenCL driver failed: {error}") from error

    return call


@dataclass(eq=False)
class OpenCLBlock(Block):
    """A caller's array may start anywhere in its buffer, and a sub-buffer may not."""

    offset: int = 0


@dataclass(eq=False, kw_only=True)
class _Part(Block):
    """A sub-buffer. It can have none of its own, so its parts are cut from the whole."""

    whole: cl.Buffer
    start: int


def _offset(block: Block) -> int:
    return block.offset if isinstance(block, OpenCLBlock) else 0


class OpenCLEvent(Event):
    def __init__(self, stream: Stream, event: cl.Event) -> None:
        self.stream, self.event = stream, event

    def done(self) -> bool:
        return _is_done(self.event)

    @driver_call
    def synchronize(self) -> None:
        self.event.wait()

    @driver_call
    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, OpenCLEvent)
        return max(self.event.profile.end - earlier.event.profile.end, 0) / 1e9


@driver_call
def _is_done(event: cl.Event) -> bool:
    return event.command_execution_status <= cl.command_execution_status.COMPLETE  # A failure is below that.


class OpenCLStream(Stream):
    def __init__(self, device: OpenCLDevice, queue: cl.CommandQueue) -> None:
        self.device, self.queue, self.handle = device, queue, queue.int_ptr
        self._transfers: list[cl.Event] = []  # PyOpenCL waits for a transfer when its event is dropped.

    @driver_call
    def upload(self, destination: Block, source: Array) -> None:
        offset = _offset(destination)
        event = cl.enqueue_copy(self.queue, destination.handle, source, dst_offset=offset, is_blocking=False)
        self._transfers.append(event)

    @driver_call
    def download(self, destination: Array, source: Block) -> None:
        event = cl.enqueue_copy(self.queue, destination, source.handle, src_offset=_offset(source), is_blocking=False)
        self._transfers.append(event)

    @driver_call
    def copy(self, destination: Block, source: Block, size: int) -> None:
        cl.enqueue_copy(
            self.queue,
            destination.handle,
            source.handle,
            byte_count=size,
            src_offset=_offset(source),
            dst_offset=_offset(destination),
        )

    @driver_call
    def record(self) -> Event:
        event = cl.enqueue_marker(self.queue)
        self.queue.flush()
        if self._transfers:
            self._transfers = [transfer for transfer in self._transfers if not _is_done(transfer)]
        return OpenCLEvent(self, event)

    @driver_call
    def wait(self, event: Event) -> None:
        assert isinstance(event, OpenCLEvent)
        cl.enqueue_barrier(self.queue, [event.event])

    @driver_call
    def synchronize(self) -> None:
        self.queue.finish()
        if self._transfers:
            self._transfers = []


class OpenCLDevice(Device):
    name = "opencl"

    def __init__(self, context: cl.Context, device: cl.Device, number: int) -> None:
        self.context, self.hardware, self.number = context, device, number
        self.largest_allocation = device.max_mem_alloc_size
        try:
            coherent = bool(device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_BUFFER)
        except (cl.Error, AttributeError):  # OpenCL 1.2 does not know the question.
            coherent = False
        self.unified = coherent and bool(device.type & cl.device_type.CPU)
        self._mapping_queue = cl.CommandQueue(context, device)
        atexit.register(self._finish, os.getpid())

    def _finish(self, process: int) -> None:
        """Otherwise the interpreter would free memory under kernels that nobody has waited for."""
        if process == os.getpid():
            with suppress(EPFail):
                in_flight(self).drain()

    @driver_call
    def allocate(self, size: int, pinned: bool = False) -> Block:
        flags, host = cl.mem_flags.READ_WRITE, None
        if size > self.largest_allocation:
            raise OutOfMemory(f"The OpenCL device allocates at most {self.largest_allocation:,} bytes, not {size:,}.")
        if pinned and self.unified:
            return self._common_memory(size)
        if pinned:
            buffer = cl.Buffer(self.context, flags | cl.mem_flags.ALLOC_HOST_PTR, size)
            access: Any = cl.map_flags.READ | cl.map_flags.WRITE
            host = cl.enqueue_map_buffer(self._mapping_queue, buffer, access, 0, (size,), _BYTE)[0]
        else:
            buffer = cl.Buffer(self.context, flags, size)
        return Block(buffer.int_ptr, size, buffer, host)

    def _common_memory(self, size: int) -> Block:
        huge = size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
        alignment = self.hardware.mem_base_addr_align // 8
        memory: Array = cl.fsvm_empty(self.context, size + _HUGE_PAGE * huge, _BYTE, alignment=alignment)
        # Intel's driver misplaces the parts of a buffer that starts in the middle of shared memory.
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        block = Block(buffer.int_ptr, memory.size, buffer, memory)
        if not huge:
            return block
        # Small pages cost a matmul over large weights many misses in the TLB.
        start = -memory.ctypes.data % _HUGE_PAGE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
        )
        return self.view(block, start, size)

    @driver_call
    def view(self, block: Block, offset: int, size: int) -> Block:
        whole, start = (block.whole, block.start + offset) if isinstance(block, _Part) else (block.handle, offset)
        part, host = whole.get_sub_region(start, size), None if block.host is None else block.host[offset:][:size]
        return _Part(part.int_ptr, size, part, host, whole=whole, start=start)

    @driver_call
    def borrow(self, address: int, size: int) -> Block:
        buffer: Any = cl.Buffer.from_int_ptr(address)
        if buffer.context != self.context:
            raise InvalidRequest("This cl_mem belongs to another context. Pass its queue as user_compute_stream.")
        if buffer.size < size:
            raise InvalidRequest(f"This cl_mem has {buffer.size} bytes, and the tensor needs {size}.")
        return Block(address, size, buffer)

    @driver_call
    def new_stream(self, timed: bool = False) -> OpenCLStream:
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if timed else 0
        return OpenCLStream(self, cl.CommandQueue(self.context, self.hardware, properties))

    @driver_call
    def borrow_stream(self, handle: int) -> OpenCLStream:
        queue = cl.CommandQueue.from_int_ptr(handle)
        if queue.device != self.hardware:
            raise InvalidRequest(f"This queue is on {queue.device.name}, not {self.hardware.name}. Set device_id.")
        if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise InvalidRequest("gpuep needs a queue that runs its commands in order.")
        return OpenCLStream(open_device(self.hardware, self.number, queue.context), queue)

    def synchronize(self) -> None:
        """OpenCL cannot wait for queues that it is not told of."""

    def native_array(self, array: DeviceArray, stream: Any) -> Any:
        import pyopencl.array

        if stream is None:
            stream = cl.CommandQueue(self.context, self.hardware)
        if stream.context != self.context:
            raise InvalidRequest("This queue belongs to another context. Pass it as user_compute_stream.")
        array.lend(OpenCLStream(self, stream), tracked=False)
        block = array.block
        return pyopencl.array.Array(stream, array.shape, array.dtype, data=block.handle, offset=_offset(block))


_devices: dict[tuple[cl.Device, cl.Context | None], OpenCLDevice] = {}
_lock = threading.Lock()


@driver_call
def open_device(device: cl.Device, number: int, context: cl.Context | None = None) -> OpenCLDevice:
    """In the caller's context, or in gpuep's own."""
    with _lock:
        if (device, context) not in _devices:
            opened = OpenCLDevice(context or cl.Context([device]), device, number)
            _devices[device, context] = _devices[device, opened.context] = opened
        return _devices[device, context]


def adopt(array: Any, number: int) -> DeviceArray:
    """A view of a `pyopencl.array.Array`. Work on it is ordered against the array's queue."""
    if not array.flags.c_contiguous:
        raise InvalidRequest("A pyopencl array must be C-contiguous.")
    queue, buffer = array.queue, array.base_data
    device = open_device(queue.device, number, queue.context)
    dtype: DType = array.dtype
    if buffer is None:
        return DeviceArray(device, device.allocate(ALIGNMENT), array.shape, dtype)
    if not isinstance(buffer, cl.MemoryObjectHolder):
        raise InvalidRequest("A pyopencl array must lie in a Buffer, not in shared virtual memory.")
    stream = OpenCLStream(device, queue)

    @driver_call
    def owners_stream() -> Stream:
        if pending := [event for event in array.events if not _is_done(event)]:  # Other queues may be writing it.
            cl.enqueue_barrier(queue, pending)
        return stream

    block = OpenCLBlock(buffer.int_ptr + array.offset, array.nbytes, buffer, offset=array.offset)
    return DeviceArray(device, block, array.shape, dtype, array, owners_stream)
