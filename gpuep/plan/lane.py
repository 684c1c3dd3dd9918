"""All that a run changes: a stream, an arena and staging memory. The plans of one provider take turns in it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from gpuep.ir.dtypes import INT32, INT64, Array
from gpuep.plan.array import DeviceArray, Verdict, as_bytes
from gpuep.plan.device import Block, Event, Frame, Launcher, Stream
from gpuep.plan.memory import ALIGNMENT, MOST_LAYOUTS, Layout, aligned, bucket
from gpuep.plan.pool import Pool, in_flight
from gpuep.plan.run import Destination
from gpuep.plan.steps import Buffer, Plan
from gpuep.plan.tensor import Tensor, to_host
from gpuep.plan.trace import Probe

Shapes = Sequence[tuple[int, ...]]
# Up to this size a transfer costs what the call costs, so it goes through pinned memory and joins its neighbours.
_SMALL_BYTES = 2**18
# Below this size a copy costs less than telling the launcher of another address.
_IN_PLACE_BYTES = 2**16
# The host may be this many runs with unread statuses ahead of the device.
_STATUS_SLOTS = 63


@dataclass(frozen=True, eq=False)
class Job:
    """A plan as lanes run it."""

    plan: Plan
    weights: Mapping[Buffer, Block]
    new_launcher: Callable[[Stream], Launcher]


@dataclass(eq=False)
class _Seat:
    """A job in this lane at one layout. The arena starts with the status, then the sizes, then the layout."""

    frame: Frame
    launcher: Launcher
    input_offsets: list[int]  # From the sizes.
    head: Block | None  # The sizes and the inputs, if one small upload can carry them.
    direct: bool  # The host can read and write every input and output where it lies.
    in_place: Collection[Buffer]  # Inputs and outputs that a direct run need not copy.
    # For direct runs: the inputs and outputs as arrays, at the sizes of the last one.
    sizes: tuple[int, ...] | None = None
    inputs: list[Array] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)


class Lane:
    """One thread uses it at a time."""

    def __init__(self, pool: Pool, stream: Stream, unified: bool) -> None:
        self.stream, self._pool, self._unified = stream, pool, unified
        self._jobs: WeakKeyDictionary[Job, tuple[Launcher, dict[Layout, _Seat]]] = WeakKeyDictionary()
        self._arena: Block | None = None
        self._staging: Block | None = None
        self._staged: Event | None = None  # When the last upload has left the staging memory.
        self._sizes: tuple[int, ...] | None = None  # What the arena holds.
        self._busy = False  # Whether work that nobody waited for may be on the stream.
        self._status_block = pool.reserve(4 * (_STATUS_SLOTS + 1), "staging", pinned=True)
        statuses = _host(self._status_block)[: 4 * (_STATUS_SLOTS + 1)].view(INT32).reshape(-1, 1)
        statuses[...] = 0
        self._zero, *self._statuses = statuses
        self._verdicts: list[Verdict | None] = [None] * _STATUS_SLOTS
        self._slot = 0

    def run(
        self,
        job: Job,
        layout: Layout,
        inputs: Sequence[Tensor],
        sizes: tuple[int, ...],
        shapes: Shapes,
        destinations: Sequence[Destination] = (),
        defer_errors: bool = False,
        probe: Probe | None = None,
    ) -> tuple[list[Tensor], int]:
        """The outputs and the status. It waits only for outputs that go to the host, and for the status."""
        try:
            seat = self._jobs[job][1][layout]
        except KeyError:
            seat = self._seat(job, layout)
        if seat.direct and not (self._busy or probe or any(destinations)):
            for tensor in inputs:
                if not isinstance(tensor, np.ndarray):
                    break
            else:
                return self._run_directly(job.plan, seat, inputs, sizes, shapes)
        return self._run_queued(job.plan, seat, inputs, sizes, shapes, destinations, defer_errors, probe)

    def abandon(self) -> None:
        """Let go of the memory now, since a traceback may keep this object for long."""
        if self._arena is not None:
            self.stream.synchronize()
        self._jobs.clear()
        self._arena = self._staging = None

    def _run_directly(
        self, plan: Plan, seat: _Seat, inputs: Sequence[Tensor], sizes: tuple[int, ...], shapes: Shapes
    ) -> tuple[list[Tensor], int]:
        """With memory in common, the kernels are the only commands."""
        frame = seat.frame
        if sizes != seat.sizes:
            blocks = frame.blocks
            seat.inputs = [_typed(blocks[b], t.shape, b) for b, t in zip(plan.inputs, inputs, strict=True)]
            seat.outputs = [_typed(blocks[b], shape, b) for b, shape in zip(plan.outputs, shapes, strict=True)]
            seat.sizes = sizes
        if sizes != self._sizes:
            _host(frame.sizes).view(INT64)[: len(sizes)] = self._sizes = sizes
        if seat.in_place:
            outputs = self._run_in_place(plan, seat, inputs, sizes)
        else:
            for place, tensor in zip(seat.inputs, inputs, strict=True):
                place[...] = tensor
            seat.launcher.launch_all(frame, sizes)
            self.stream.synchronize()
            outputs = [place.copy() for place in seat.outputs]
        status = 0
        if plan.faults and (status := (word := _host(frame.status).view(INT32)).item(0)):
            word[0] = 0
        return outputs, status

    def _run_in_place(self, plan: Plan, seat: _Seat, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        """Large inputs are read where they are, and large outputs are written where they will stay."""
        arrays: dict[Buffer, Array] = {}
        for buffer, place, tensor in zip(plan.inputs, seat.inputs, inputs, strict=True):
            assert isinstance(tensor, np.ndarray)
            if buffer in seat.in_place and tensor.flags.c_contiguous and tensor.flags.aligned:
                arrays[buffer] = tensor
            else:
                place[...] = tensor
        places = list(zip(plan.outputs, seat.outputs, strict=True))
        empty = self._pool.host.empty
        arrays |= {buffer: empty(place.shape, place.dtype) for buffer, place in places if buffer in seat.in_place}
        seat.launcher.run_in_place(seat.frame, sizes, arrays)
        return [arrays[buffer] if buffer in seat.in_place else place.copy() for buffer, place in places]

    def _run_queued(
        self,
        plan: Plan,
        seat: _Seat,
        inputs: Sequence[Tensor],
        sizes: tuple[int, ...],
        shapes: Shapes,
        destinations: Sequence[Destination],
        defer_errors: bool,
        probe: Probe | None,
    ) -> tuple[list[Tensor], int]:
        stream, frame = self.stream, seat.frame
        device = stream.device
        feeds = [t if isinstance(t, DeviceArray) and t.device is device else to_host(t) for t in inputs]
        outputs = self._place(plan, shapes, destinations)
        waits = bool(probe or (plan.faults and not defer_errors)) or any(type(t) is np.ndarray for t in outputs)
        # Everything is allocated before anything is enqueued, so that a run without room can be tried again.
        staged = [t for t in (*feeds, *outputs) if isinstance(t, np.ndarray) and (not waits or t.nbytes < _SMALL_BYTES)]
        room = (seat.head or frame.sizes).size + sum([aligned(array.nbytes) for array in staged])
        staging = self._stage(room, bool(staged) or sizes != self._sizes)

        self._busy = True
        marks = [stream.record()] if probe else []
        used = self._upload(plan, seat, feeds, sizes, staging, waits)
        read = [(t, frame.blocks[b]) for b, t in zip(plan.inputs, feeds, strict=True) if isinstance(t, DeviceArray)]
        written = [tensor for tensor in outputs if isinstance(tensor, DeviceArray)]
        for tensor, _ in read:
            tensor.acquire(stream, write=False)
        for tensor in written:
            tensor.acquire(stream, write=True)
        if read:
            stream.copy_many([(block, tensor.block, tensor.nbytes) for tensor, block in read])
        if probe:
            libraries = self._launch_each(plan, seat, sizes, probe, marks)
        else:
            seat.launcher.launch_all(frame, sizes)
        arrivals = self._download(plan, frame, outputs, staging[used:])
        status = self._fetch_status(frame) if plan.faults else self._zero

        verdicts = {verdict: None for tensor, _ in read for verdict in tensor.verdicts if verdict.code != 0}
        if not waits:
            event = stream.record()
            if plan.faults:
                self._verdicts[self._slot] = verdict = Verdict(event, status, plan.faults)
                verdicts[verdict] = None
                stream.upload(frame.status, as_bytes(self._zero))
                event = stream.record()
            for tensor, _ in read:
                tensor.release(event, write=False)
            for tensor in written:
                tensor.release(event, write=True)
                tensor.verdicts = tuple(verdicts)
            touched = [(tensor.block, tensor.owner) for tensor in (*feeds, *written) if isinstance(tensor, DeviceArray)]
            in_flight(device).keep(event, (touched, seat, self._arena, self._staging, self._status_block))
            return list(outputs), 0

        if probe:
            marks.append(stream.record())
        stream.synchronize()
        self._busy, self._staged = False, None
        for array, place in arrivals:
            array[...] = place
        for tensor in written:
            tensor.verdicts = ()
        if probe:
            upload, *launches, download = [later.seconds_since(earlier) for earlier, later in pairwise(marks)]
            probe.finished(upload, launches, download, libraries)
        if status[0]:
            self._clear_status(frame.status)
        for verdict in verdicts:
            verdict.check()
        return list(outputs), int(status[0])

    def _place(self, plan: Plan, shapes: Shapes, destinations: Sequence[Destination]) -> list[Array | DeviceArray]:
        outputs: list[Array | DeviceArray] = []
        for position, (buffer, shape) in enumerate(zip(plan.outputs, shapes, strict=True)):
            wish = destinations[position] if destinations else None
            wanted = self.stream.device, shape, buffer.dtype
            if isinstance(wish, DeviceArray) and (wish.device, wish.shape, wish.dtype) == wanted:
                outputs.append(wish)
            elif wish or (position in plan.resident and not self._unified):
                outputs.append(DeviceArray.empty(self._pool, shape, buffer.dtype))
            else:
                outputs.append(self._pool.host.empty(shape, buffer.dtype))
        return outputs

    def _stage(self, room: int, needed: bool) -> Array:
        if self._staging is None or self._staging.size < room:
            self._staging = self._staged = None
            self._staging = self._pool.reserve(bucket(room), "staging", pinned=True)
        if needed and self._staged is not None:
            self._staged.synchronize()
        return _host(self._staging)

    def _upload(
        self,
        plan: Plan,
        seat: _Seat,
        feeds: Sequence[Array | DeviceArray],
        sizes: tuple[int, ...],
        staging: Array,
        waits: bool,
    ) -> int:
        """Send the sizes and the inputs that are on the host. Returns how much of the staging memory that took."""
        stream, frame = self.stream, seat.frame
        used, changed = frame.sizes.size, sizes != self._sizes
        arrays = [(position, feed) for position, feed in enumerate(feeds) if isinstance(feed, np.ndarray)]
        if not (arrays or changed):
            return used
        staging[:used].view(INT64)[: len(sizes)] = self._sizes = sizes
        if seat.head is not None:
            for position, array in arrays:
                np.ndarray(array.shape, array.dtype, staging, seat.input_offsets[position])[...] = array
                used = max(used, seat.input_offsets[position] + array.nbytes)
            stream.upload(seat.head, staging[:used])
        else:
            if changed:
                stream.upload(frame.sizes, staging[:used])
            for position, array in arrays:
                if waits and array.nbytes >= _SMALL_BYTES:
                    source = as_bytes(np.ascontiguousarray(array))
                    if not array.flags.c_contiguous:
                        stream.upload(frame.blocks[plan.inputs[position]], source)
                        stream.synchronize()  # The dense copy is about to be dropped.
                        continue
                else:
                    np.ndarray(array.shape, array.dtype, staging, used)[...] = array
                    source = staging[used : used + array.nbytes]
                    used += aligned(array.nbytes)
                stream.upload(frame.blocks[plan.inputs[position]], source)
        if not waits:
            self._staged = stream.record()
        return aligned(used)

    def _download(
        self, plan: Plan, frame: Frame, outputs: Sequence[Array | DeviceArray], staging: Array
    ) -> list[tuple[Array, Array]]:
        """Returns the outputs that still have to be taken from the staging memory, and where each lies."""
        stream, used, arrivals, copies = self.stream, 0, [], []
        for buffer, output in zip(plan.outputs, outputs, strict=True):
            block, size = frame.blocks[buffer], output.nbytes
            if isinstance(output, DeviceArray):
                copies.append((output.block, block, size))
            elif size >= _SMALL_BYTES:
                stream.download(as_bytes(output), block)
            else:
                stream.download(staging[used : used + size], block)
                arrivals.append((output, np.ndarray(output.shape, output.dtype, staging, used)))
                used += aligned(size)
        if copies:
            stream.copy_many(copies)
        return arrivals

    def _fetch_status(self, frame: Frame) -> Array:
        slot = self._slot = (self._slot + 1) % _STATUS_SLOTS
        if (earlier := self._verdicts[slot]) is not None:
            earlier.settle()
            self._verdicts[slot] = None
        self.stream.download(as_bytes(self._statuses[slot]), frame.status)
        status: Array = self._statuses[slot]
        return status

    def _clear_status(self, block: Block) -> None:
        if self._unified:
            _host(block)[:4] = 0
        else:
            self.stream.upload(block, as_bytes(self._zero))
            in_flight(self.stream.device).keep(self.stream.record(), (block, self._status_block))

    def _launch_each(
        self, plan: Plan, seat: _Seat, sizes: tuple[int, ...], probe: Probe, marks: list[Event]
    ) -> dict[int, str]:
        stream, libraries = self.stream, {}

        def read(buffer: Buffer, memory: Array) -> None:
            stream.download(memory, seat.frame.blocks[buffer])
            stream.synchronize()

        marks.append(stream.record())
        for index in range(len(plan.launches)):
            if library := seat.launcher.launch(seat.frame, sizes, index):
                libraries[index] = library
            marks.append(stream.record())
            probe.launched(index, read)
        return libraries

    def _seat(self, job: Job, layout: Layout) -> _Seat:
        plan, device = job.plan, self.stream.device
        if job not in self._jobs:
            self._jobs[job] = job.new_launcher(self.stream), {}
        launcher, seats = self._jobs[job]
        sizes_bytes = aligned(8 * max(1, len(plan.symbols)))
        start = ALIGNMENT + sizes_bytes
        scattered = layout.separate or bucket(start + layout.arena_bytes) > device.largest_allocation
        if scattered:
            self._forget_seats()
        elif len(seats) >= MOST_LAYOUTS:
            del seats[next(iter(seats))]
        arena = self._grow(start + (0 if scattered else layout.arena_bytes))
        views: dict[tuple[int, int], Block] = {}
        blocks = dict(job.weights)
        for buffer, (offset, size) in layout.places.items():
            if scattered:
                blocks[buffer] = self._pool.reserve(size, pinned=self._unified)
            else:
                if (offset, size) not in views:
                    views[offset, size] = device.view(arena, start + offset, size)
                blocks[buffer] = views[offset, size]
        frame = Frame(layout, blocks, device.view(arena, ALIGNMENT, sizes_bytes), device.view(arena, 0, 4))
        places = [layout.places[buffer] for buffer in plan.inputs]
        head_bytes = aligned(sizes_bytes + max((offset + size for offset, size in places), default=0))
        head = None if scattered or head_bytes > _SMALL_BYTES else device.view(arena, ALIGNMENT, head_bytes)
        direct = self._unified and not scattered and all(buffer.weight is None for buffer in plan.outputs)
        roles = Counter((*plan.inputs, *plan.outputs) if direct and launcher.works_in_place else ())
        in_place = {buffer for buffer in roles if roles[buffer] == 1 and layout.places[buffer][1] >= _IN_PLACE_BYTES}
        seats[layout] = _Seat(frame, launcher, [sizes_bytes + offset for offset, _ in places], head, direct, in_place)
        return seats[layout]

    def _grow(self, size: int) -> Block:
        if self._arena is None or self._arena.size < size:
            self._forget_seats()
            self._arena = self._sizes = None  # Freed first, so that the two never have to fit together.
            in_flight(self.stream.device).prune()
            self._arena = self._pool.reserve(bucket(size), pinned=self._unified)
            self._clear_status(self._arena)
        return self._arena

    def _forget_seats(self) -> None:
        for _, seats in self._jobs.values():
            seats.clear()


def _host(block: Block) -> Array:
    assert block.host is not None
    return block.host


def _typed(block: Block, shape: tuple[int, ...], buffer: Buffer) -> Array:
    return _host(block)[: math.prod(shape) * buffer.dtype.itemsize].view(buffer.dtype).reshape(shape)
