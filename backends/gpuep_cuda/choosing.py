"""Chooses a library's routine for each call: by the library's heuristics or, on request, by timing its candidates."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from gpuep import cache
from gpuep.ir.sizes import evaluator
from gpuep.plan.memory import Layout
from gpuep.plan.pool import Pool
from gpuep.plan.steps import LibraryCall
from gpuep.providers.artifacts import Artifacts
from gpuep_cuda.vendor import Declined, Routine, Vendor, View

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice

_MOST_PROBLEMS = 2048
_CANDIDATES, _REPEATS, _ROUNDS = 8, 8, 3


class Call:
    """A library call of a plan, whose sizes are symbolic."""

    def __init__(self, vendor: Vendor, call: LibraryCall, symbols: Sequence[str]) -> None:
        self.vendor, self._call = vendor, call
        self.tensors = (*call.operands, call.result)
        numbers = [size for tensor in self.tensors for size in (*tensor.shape, *tensor.strides, tensor.offset)]
        self.is_dynamic = not all(isinstance(size, int) for size in numbers)
        self._evaluate = evaluator(numbers, symbols)

    def views(self, sizes: tuple[int, ...]) -> list[View]:
        numbers = iter(self._evaluate(*sizes))

        def take(count: int) -> tuple[int, ...]:
            return tuple(islice(numbers, count))

        return [View(t.buffer.dtype, take(len(t.shape)), take(len(t.shape)), next(numbers)) for t in self.tensors]

    def problem(self, views: Sequence[View], bucket: Layout | None) -> Hashable:
        """For exactly these views or, given a bucket, for all of its sizes."""
        problem = self.vendor.describe(self._call, views)
        if bucket is None or not self.is_dynamic:
            return problem
        if (wider := self.vendor.widen(problem, self._call, bucket)) is None:
            raise Declined(f"{self.vendor.name} serves only shapes that come often")
        return wider


class Chooser:
    def __init__(self, device: CudaDevice, pool: Pool, tune: bool) -> None:
        self._device, self._pool, self._tune = device, pool, tune
        self._chosen: dict[tuple[Hashable, bool], Routine | str] = {}  # The least recently used comes first.
        self._lock = threading.Lock()
        self.artifacts = Artifacts()

    def choose(self, call: Call, sizes: tuple[int, ...], bucket: Layout | None = None) -> Routine:
        """Raises Declined if the generated kernel has to do the work."""
        views = call.views(sizes)
        problem = call.problem(views, bucket)
        # A bucket serves new shapes, which must not wait for a stopwatch.
        key = problem, self._tune and (bucket is None or not call.is_dynamic)
        with call.vendor.lock:
            if (answer := self._chosen.get(key)) is None:
                try:
                    answer = self._device.call(self._find, call.vendor, problem, views if key[1] else None)
                except Declined as reason:
                    answer = str(reason)
            with self._lock:
                self._chosen.pop(key, None)
                self._chosen[key] = answer
                if len(self._chosen) > _MOST_PROBLEMS:
                    del self._chosen[next(iter(self._chosen))]
        if isinstance(answer, str):
            raise Declined(answer)
        return answer

    def _find(self, vendor: Vendor, problem: Hashable, timed: Sequence[View] | None) -> Routine:
        routines = vendor.routines(problem, self._device)
        if timed is None:
            candidates = list(islice(routines, 1))
        elif known := self.artifacts.read("tuning", key := cache.key(problem, vendor.version(), self._device.model)):
            candidates = list(islice(routines, int(known) + 1))[-1:]
        elif len(candidates := list(islice(routines, _CANDIDATES))) > 1:
            seconds = self._time(candidates, timed)
            best = seconds.index(min(seconds))
            self.artifacts.write("tuning", key, str(best).encode())
            return candidates[best]
        if not candidates:
            raise Declined(f"{vendor.name} has no routine for this case")
        return candidates[0]

    def _time(self, candidates: Sequence[Routine], views: Sequence[View]) -> list[float]:
        """On memory of its own, so that no tensor of the caller's is touched, and in graphs, as runs are."""
        device, stream = self._device, self._device.new_stream(timed=True)
        blocks = [self._pool.reserve((view.offset + view.extent) * view.dtype.itemsize) for view in views]
        addresses = [b.address + view.offset * view.dtype.itemsize for b, view in zip(blocks, views, strict=True)]
        workspace = self._pool.reserve(max(routine.workspace_bytes for routine in candidates))
        seconds = []
        for routine in candidates:
            step = routine.bind(addresses, workspace.address)
            device.issue([step], stream.handle)  # A library may load code at its first call, which capture forbids.
            graph, marks = device.capture([step] * _REPEATS), [stream.record()]
            for _ in range(_ROUNDS):
                device.issue([graph], stream.handle)
                marks.append(stream.record())
            stream.synchronize()
            seconds.append(min(later.seconds_since(earlier) for earlier, later in pairwise(marks)))
        return seconds
