"""Binds a plan's launches to addresses, and replays them as one graph from their second run on."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuep.errors import EPFail
from gpuep.plan.device import Block, Frame, Launcher, Stream
from gpuep.plan.memory import bucket
from gpuep.providers.notice import warn
from gpuep_cuda.heat import Sizes
from gpuep_cuda.vendor import Declined, Routine, Vendor

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice, Step
    from gpuep_cuda.provider import RunnablePlan

MOST_RECORDINGS = 64
_CAPTURE_ATTEMPTS = 3


@dataclass(eq=False)
class _Recording:
    """A frame's launches, for one hot shape or for all the sizes of its layout."""

    steps: list[Step]
    vendors: list[Vendor | None]  # Of each step.
    workspace: Block | None
    warm: bool = False  # It has run, so the libraries have loaded and allocated all that it needs.
    graph: Step | None = None
    failed_captures: int = 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for vendor in filter(None, set(self.vendors)):
                stack.enter_context(vendor.lock)
            yield


class CudaLauncher(Launcher):
    def __init__(self, loaded: RunnablePlan, device: CudaDevice, stream: Stream) -> None:
        self._loaded, self._device, self._stream = loaded, device, stream
        # The least recently used comes first.
        self._recordings: dict[tuple[weakref.ref[Frame], Sizes | None], _Recording] = {}
        self._workspace: Block | None = None
        self._watched: _Recording | None = None

    def launch(self, frame: Frame, sizes: Sizes, index: int) -> str | None:
        if index == 0 or self._watched is None:
            self._watched = self._recording(frame, sizes)
        recording = self._watched
        with recording.locked():
            self._device.issue(recording.steps[index : index + 1], self._stream.handle)
        vendor = recording.vendors[index]
        return vendor.name if vendor else None

    def launch_all(self, frame: Frame, sizes: Sizes) -> None:
        recording = self._recording(frame, sizes)
        if recording.graph is None:
            with recording.locked():
                # The run before this one was the warm-up, so nothing is ever computed twice.
                if recording.warm and self._loaded.captures and recording.failed_captures < _CAPTURE_ATTEMPTS:
                    self._capture(recording)
                if recording.graph is None:
                    self._device.issue(recording.steps, self._stream.handle)
                    recording.warm = True
                    return
        self._device.call(recording.graph, self._stream.handle)

    def _capture(self, recording: _Recording) -> None:
        try:
            recording.graph = self._device.capture(recording.steps)
        except EPFail as error:  # Another thread spoils a capture merely by waiting for the device.
            recording.failed_captures += 1
            if recording.failed_captures == _CAPTURE_ATTEMPTS:
                warn(f"A CUDA graph could not be captured, so its kernels are launched one by one: {error}")

    def _recording(self, frame: Frame, sizes: Sizes) -> _Recording:
        heat, recordings = self._loaded.heat, self._recordings
        hot = heat is not None and heat.count(sizes)
        key = weakref.ref(frame), sizes if hot else None
        if (recording := recordings.pop(key, None)) is None:
            for stale in [each for each in recordings if each[0]() is None]:
                del recordings[stale]
            if len(recordings) >= MOST_RECORDINGS:
                del recordings[next(iter(recordings))]
            recording = self._bind(frame, sizes, hot)
        recordings[key] = recording
        return recording

    def _bind(self, frame: Frame, sizes: Sizes, hot: bool) -> _Recording:
        loaded = self._loaded
        routines: dict[int, Routine] = {}
        for index, call in loaded.calls.items():
            with suppress(Declined):
                routines[index] = loaded.chooser.choose(call, sizes, None if hot else frame.layout)
        needed = max((routine.workspace_bytes for routine in routines.values()), default=0)
        if needed > (self._workspace.size if self._workspace else 0):
            self._workspace = loaded.pool.reserve(bucket(needed))
        recording = _Recording([], [], self._workspace)
        for index, (launch, groups) in enumerate(zip(loaded.plan.launches, frame.layout.groups, strict=True)):
            if index in routines:
                call = loaded.calls[index]
                places = zip(call.tensors, call.views(sizes), strict=True)
                addresses = [frame.blocks[t.buffer].address + view.offset * view.dtype.itemsize for t, view in places]
                step = routines[index].bind(addresses, self._workspace.address if self._workspace else 0)
            else:
                blocks = [*(frame.blocks[buffer] for buffer in launch.buffers), frame.sizes, frame.status]
                arguments = [struct.pack("Q", block.address) for block in blocks]
                step = loaded.module.step(launch.kernel.name, (max(groups, 1), 1), launch.kernel.threads, arguments)
            recording.steps.append(step)
            recording.vendors.append(call.vendor if index in routines else None)
        return recording
