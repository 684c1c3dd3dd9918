"""Gives each concurrent run a lane, and takes it back."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from gpuep.errors import EPFail, InvalidArgument, OutOfMemory
from gpuep.plan.array import refuse_capture
from gpuep.plan.device import Stream
from gpuep.plan.lane import Job, Lane, Shapes
from gpuep.plan.memory import Layout
from gpuep.plan.pool import Pool
from gpuep.plan.run import Destination
from gpuep.plan.tensor import Tensor
from gpuep.plan.trace import Probe


class Lanes:
    """There are as many as there were runs at one time, however many plans and shapes there are."""

    def __init__(self, pool: Pool, unified: bool, stream: Stream | None) -> None:
        """Given the caller's `stream`, all runs go there, one after another."""
        self.pool, self._unified, self.stream = pool, unified, stream
        self._idle: list[Lane] = []
        self._idle_timed: list[Lane] = []
        self._turn = threading.Lock() if stream else None

    def run(
        self,
        job: Job,
        layout: Layout,
        inputs: Sequence[Tensor],
        sizes: tuple[int, ...],
        shapes: Shapes,
        destinations: Sequence[Destination],
        defer_errors: bool,
        probe: Probe | None,
    ) -> tuple[list[Tensor], int]:
        idle = self._idle_timed if probe else self._idle
        if self._turn:
            self.refuse_capture()
            self._turn.acquire()
        lane = None
        try:
            try:
                lane = idle.pop()
            except IndexError:
                lane = self._new(timed=probe is not None)
            if probe and self.stream:
                self.stream.synchronize()  # The caller's stream may have no clock, so this run leaves it.
            try:
                result = lane.run(job, layout, inputs, sizes, shapes, destinations, defer_errors, probe)
            except OutOfMemory:
                lane.abandon()
                self.trim()
                lane = self._new(timed=probe is not None)
                result = lane.run(job, layout, inputs, sizes, shapes, destinations, defer_errors, probe)
        except InvalidArgument:  # It comes before the launches or after their end, so the lane is in order.
            idle.extend([lane] if lane else ())
            raise
        except BaseException:
            if lane is not None:  # It may be half-way through a run, so it is not used again.
                with suppress(EPFail):
                    lane.abandon()
            raise
        else:
            idle.append(lane)
            return result
        finally:
            if self._turn:
                self._turn.release()

    def _new(self, timed: bool) -> Lane:
        stream = self.stream if self.stream and not timed else self.pool.device.new_stream(timed)
        return Lane(self.pool, stream, self._unified)

    def refuse_capture(self) -> None:
        """Call before allocating or freeing, either of which would spoil the caller's capture."""
        if self.stream:
            refuse_capture(self.stream)

    def trim(self) -> None:
        """Give the idle lanes' memory, and the pool's spare blocks, back to the driver."""
        self._idle.clear()
        self._idle_timed.clear()
        self.pool.trim()
