"""All that an InferenceSession lets go of when it is closed."""

from __future__ import annotations

import operator
import random
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuep.errors import GpuepError
from gpuep.plan.array import DeviceArray
from gpuep.plan.run import Destination, Run
from gpuep.plan.tensor import DeviceTensor
from gpuep.providers.artifacts import NO_COMPILING
from gpuep.providers.notice import warn
from gpuep.providers.selection import NO_FALLBACK, Selection
from gpuep.runtime import examples
from gpuep.runtime.contest import Contest
from gpuep.runtime.feeds import Feeds, Gate
from gpuep.runtime.options import RunOptions
from gpuep.runtime.runner import Runner

if TYPE_CHECKING:
    from gpuep.model.model import Model
    from gpuep.plan.device import Device, Stream
    from gpuep.plan.lanes import Lanes
    from gpuep.runtime.profiling import Profiler

_seeds: random.Random | None = None


def set_seed(seed: int) -> None:
    """Make the random operators of all later runs in this process repeatable."""
    global _seeds
    _seeds = random.Random(operator.index(seed))


def next_seed(options: RunOptions | None) -> int | None:
    if options is not None and options.seed is not None:
        return operator.index(options.seed)
    return None if _seeds is None else _seeds.getrandbits(31)


class Opened:
    def __init__(self, model: Model, selection: Selection, profiler: Profiler | None) -> None:
        self.model, self.selection, self.profiler = model, selection, profiler
        self.gate = Gate(model)
        self.runner = Runner(model, selection.started, selection.allow_fallback)
        self.first_shapes: dict[str, tuple[int, ...]] | None = None
        self.first_small_feeds: Feeds = {}
        self._lock = threading.Lock()
        for started in self.runner.started:
            started.provider.artifacts.may_compile = selection.config.get(NO_COMPILING) != "1"
        if not selection.allow_fallback:
            self._refuse_host_nodes()

    def _refuse_host_nodes(self) -> None:
        """Fail while the InferenceSession is being built, as ONNX Runtime does, if made-up inputs can show it."""
        try:
            self.runner.program.check_placement(examples.generate(self.model.inputs, {}, {}))
        except GpuepError as error:
            if NO_FALLBACK in str(error):  # Any other error may be the made-up inputs' fault.
                raise

    @property
    def device(self) -> Device | None:
        return self.runner.started[0].provider.device

    @property
    def lanes(self) -> dict[str, Lanes]:
        """Of each provider that has memory of its own."""
        every = {one.device.ep_name: getattr(one.provider, "lanes", None) for one in self.runner.started}
        return {name: lanes for name, lanes in every.items() if lanes}

    @property
    def stream(self) -> Stream | None:
        """The caller's, if runs go there."""
        return next((lanes.stream for lanes in self.lanes.values()), None)

    def run(
        self,
        feeds: Feeds,
        outputs: tuple[str, ...],
        options: RunOptions | None,
        destinations: Mapping[str, Destination] | None = None,
        seed: int | None = None,
    ) -> list[Any]:
        """With no `destinations` every result is on the host."""
        if seed is None and (options is not None or _seeds is not None):
            seed = next_seed(options)
        if options is None and destinations is None and self.first_shapes is not None and self.profiler is None:
            results = self.runner.run(feeds, outputs, seed, None)
        else:
            results = self._run_fully(feeds, outputs, options, destinations or {}, seed)
        if destinations is None:
            for result in results:
                if type(result) is not np.ndarray:
                    return [one.numpy() if isinstance(one, DeviceTensor) else one for one in results]
        return results

    def _run_fully(
        self,
        feeds: Feeds,
        outputs: tuple[str, ...],
        options: RunOptions | None,
        destinations: Mapping[str, Destination],
        seed: int | None,
    ) -> list[Any]:
        run = Run(destinations)
        if options is not None:
            run.defer_errors, run.terminated = options.defers(), lambda: options.terminate
            run.check()
        if first := self.first_shapes is None:
            self.settle(feeds, outputs)
            self._warn_of_detours(feeds)
        with self.profiler.run() if self.profiler else nullcontext():
            results = self.runner.run(feeds, outputs, seed, run)
        if first:
            self._remember(feeds)
        if options is not None and options.shrinks():
            self.release_memory()
        return results

    def settle(self, feeds: Feeds, outputs: tuple[str, ...]) -> None:
        """Let a policy that measures decide, once."""
        if self.selection.contenders:
            with self._lock:
                if self.selection.contenders:
                    self.runner = Contest(self.model, self.selection, feeds, outputs).decide()
                    self.selection.started, self.selection.contenders = list(self.runner.started), []

    def _warn_of_detours(self, feeds: Feeds) -> None:
        own = self.device
        for name, value in feeds.items():
            if own and isinstance(value, DeviceArray) and value.device is not own:
                warn(
                    f"Input {name!r} is on another device or in another context than the InferenceSession, so it "
                    "travels through the host. Set the provider options device_id and user_compute_stream to match."
                )
                return

    def _remember(self, feeds: Feeds) -> None:
        """Keep enough of a good feed for `explain`: shapes, and values small enough to be shapes themselves."""
        self.first_small_feeds = {
            name: value.copy() for name, value in feeds.items() if isinstance(value, np.ndarray) and value.size <= 64
        }
        names = [signature.name for signature in self.model.inputs]
        self.first_shapes = {name: feeds[name].shape for name in names if hasattr(feeds.get(name), "shape")}

    def release_memory(self) -> None:
        if self.runner.is_usable():
            for lanes in self.lanes.values():
                lanes.trim()
