"""Tensors in a device's memory, and the order of the work that touches them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from gpuep.errors import GpuepError, InvalidRequest
from gpuep.ir.dtypes import Array, DType
from gpuep.plan.device import Block, Device, Event, Stream
from gpuep.plan.pool import Pool, in_flight
from gpuep.plan.tensor import DeviceTensor, Tensor, to_host


class Verdict:
    """Whether a run that nobody waited for found a fault in its data."""

    def __init__(self, event: Event, status: Array, faults: Sequence[tuple[type[GpuepError], str]]) -> None:
        self._event, self._status, self._faults = event, status, faults
        self.code: int | None = None

    def settle(self) -> None:
        """Afterwards the memory of `status` may serve another run."""
        self._event.synchronize()
        code = int(self._status[0])
        if self.code is None:
            self.code = code

    def check(self) -> None:
        self.settle()
        if self.code:
            error, message = self._faults[self.code - 1]
            raise error(message)


class DeviceArray(DeviceTensor):
    """Whoever enqueues work on it calls `acquire` before and `release` after."""

    def __init__(
        self,
        device: Device,
        block: Block,
        shape: tuple[int, ...],
        dtype: DType,
        owner: object = None,
        owners_stream: Callable[[], Stream | None] | None = None,
    ) -> None:
        """`owner` keeps borrowed memory alive, and `owners_stream` tells where its library works at the moment."""
        self._pool: Pool | None = None
        self.device, self.block, self.shape, self.dtype, self.owner = device, block, shape, dtype, owner
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.verdicts: tuple[Verdict, ...] = ()  # Of the runs that its content comes from.
        self._owners_stream = owners_stream
        self._borrowers: dict[int, Stream] = {}

    @classmethod
    def empty(cls, pool: Pool, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        array = cls(pool.device, pool.take(math.prod(shape) * dtype.itemsize), shape, dtype)
        array._pool = pool
        return array

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.give(self.block, self._borrowers.values())

    def _neighbours(self, own: Stream | None) -> list[Stream]:
        """The streams on which other libraries may touch this memory."""
        if not self._borrowers and self._owners_stream is None:
            return []
        streams = [*self._borrowers.values(), self._owners_stream() if self._owners_stream else None]
        return [stream for stream in streams if stream and not (own and own.handle == stream.handle)]

    def acquire(self, stream: Stream | None, write: bool) -> None:
        """Make a stream, or for None the host, wait until it may read or write."""
        block = self.block
        events = [*block.uses.values()] if write else [block.written] if block.written else []
        for neighbour in self._neighbours(stream):
            refuse_capture(neighbour)
            events.append(neighbour.record())
        for event in events:
            if stream is None:
                event.synchronize()
            elif event.stream is not stream:
                stream.wait(event)

    def release(self, event: Event, write: bool) -> None:
        """The work ends at `event`. The caller keeps `block` and `owner` alive until then."""
        if write:
            self.block.written, self.block.uses = event, {event.stream: event}
        else:
            self.block.uses[event.stream] = event
        for neighbour in self._neighbours(event.stream):
            neighbour.wait(event)

    def lend(self, stream: Stream | None, tracked: bool = True) -> None:
        """Another library is about to use the memory on its stream; for None, on streams that it orders itself.

        With `tracked`, that library keeps this object alive for as long as it has the memory.
        """
        self.check()
        written, followed = self.block.written, False
        if stream is not None:
            self.acquire(stream, write=True)
            # A stream that gpuep was given to compute on outlives what was computed on it.
            if followed := stream.lasting or (written is not None and written.stream.handle == stream.handle):
                self._borrowers[stream.handle] = stream
        if not (followed and tracked):
            self._pool = None  # Only the driver can tell when such memory is free again.

    def check(self) -> None:
        for verdict in self.verdicts:
            verdict.check()

    def synchronize(self) -> None:
        self.acquire(None, write=False)
        self.check()

    def numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        copy(array, self)
        return array


def refuse_capture(stream: Stream) -> None:
    if stream.is_capturing():
        raise InvalidRequest(
            "The caller's stream is capturing a graph, and gpuep cannot be recorded into one. "
            "Call it outside the capture: it replays graphs of its own."
        )


def as_bytes(array: Array) -> Array:
    """A dense array's memory. Python's buffer protocol knows no bfloat16."""
    return array.reshape(-1).view(np.uint8)


@cache
def transfer_stream(device: Device) -> Stream:
    return device.new_stream()


def copy(destination: Array | DeviceArray, source: Tensor, stream: Stream | None = None) -> Event | None:
    """Copy between any two tensors of one shape and type.

    A stream of their device takes the copy if one is given, and the event says when it is done. Else this waits.
    """
    if not isinstance(destination, DeviceArray):
        if not (isinstance(source, DeviceArray) and destination.flags.c_contiguous):
            np.copyto(destination, to_host(source))
            return None
        device = source.device
    else:
        device = destination.device
        if not (isinstance(source, DeviceArray) and source.device is device):
            source = np.asarray(to_host(source), order="C")
    if stream is not None and stream.device is not device:
        stream = None
    if stream is not None:
        refuse_capture(stream)
    ends = [(end, write) for end, write in ((source, False), (destination, True)) if isinstance(end, DeviceArray)]
    for end, write in ends:
        end.acquire(stream, write)
    if isinstance(source, DeviceArray) and not isinstance(destination, DeviceArray):
        source.check()
    carrier = stream or transfer_stream(device)
    if destination.nbytes:
        _enqueue(carrier, destination, source)
    if isinstance(destination, DeviceArray):
        destination.verdicts = source.verdicts if isinstance(source, DeviceArray) else ()
    if stream is None:
        carrier.synchronize()
        return None
    event = stream.record()
    for end, write in ends:
        end.release(event, write)
    in_flight(device).keep(event, (source, destination))
    return event


def on_device(tensor: Tensor, pool: Pool) -> DeviceArray:
    """The tensor on the pool's device, copied only if it is elsewhere."""
    if isinstance(tensor, DeviceArray) and tensor.device is pool.device:
        return tensor
    moved = DeviceArray.empty(pool, tensor.shape, tensor.dtype)
    copy(moved, tensor)
    return moved


def _enqueue(stream: Stream, destination: Array | DeviceArray, source: Tensor) -> None:
    if isinstance(source, np.ndarray):
        assert isinstance(destination, DeviceArray)
        stream.upload(destination.block, as_bytes(source))
        return
    assert isinstance(source, DeviceArray)
    if not isinstance(destination, DeviceArray):
        stream.download(as_bytes(destination), source.block)
    elif destination.block.address != source.block.address:
        stream.copy(destination.block, source.block, source.nbytes)
