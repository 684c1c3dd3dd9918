"""Watching runs: how long each step takes, and what each kernel writes.

An executable looks at `current` once a run, and does nothing more if nobody is watching.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gpuep.ir.dtypes import Array
from gpuep.ir.graph import Value
from gpuep.ir.sizes import evaluator
from gpuep.plan.steps import Buffer, Plan
from gpuep.plan.tensor import Tensor, to_host

Phase = Literal["upload", "compute", "download"]


@dataclass(frozen=True)
class Span:
    """One transfer, launch, library call or host kernel."""

    phase: Phase
    provider: str
    name: str
    start: float  # By `time.perf_counter`.
    seconds: float
    nodes: tuple[str, ...] = ()
    # What it computes, the stored result first. Launches that share one result share this very object.
    values: Sequence[Value] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass
class Trace:
    spans: list[Span] = field(default_factory=list)
    # If set, it gets a copy of each input of a plan (with no span) and of each kernel's result, in order.
    inspect: Callable[[Value, Array, Span | None], None] | None = None

    @contextmanager
    def watch(self) -> Iterator["Trace"]:
        """Collect the runs that this thread makes."""
        token = current.set(self)
        try:
            yield self
        finally:
            current.reset(token)

    @contextmanager
    def on_host(
        self,
        provider: str,
        name: str,
        nodes: tuple[str, ...],
        values: Sequence[Value] = (),
        sizes: Mapping[str, int] | None = None,
    ) -> Iterator[None]:
        """Time a step that the calling thread computes itself."""
        start = time.perf_counter()
        yield
        self.spans.append(
            Span("compute", provider, name, start, time.perf_counter() - start, nodes, values, sizes or {})
        )


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Probe:
    """What a run state reports one watched run of a plan to. Durations come from the device's own clock."""

    def __init__(
        self, trace: Trace, provider: str, plan: Plan, inputs: Sequence[Tensor], sizes: tuple[int, ...]
    ) -> None:
        self._trace, self._provider, self._plan = trace, provider, plan
        self._sizes = dict(zip(plan.symbols, sizes, strict=True))
        if trace.inspect is not None:
            for buffer, tensor in zip(plan.inputs, inputs, strict=True):
                assert buffer.value is not None
                trace.inspect(buffer.value, np.array(to_host(tensor)), None)
        self._clock = time.perf_counter()

    def launched(self, index: int, read: Callable[[Buffer, Array], object]) -> None:
        """Call after enqueuing each launch. `read(buffer, bytes)` waits, then copies from the buffer's start."""
        if self._trace.inspect is None:
            return
        launch, *later = self._plan.launches[index : index + 2]
        if launch.group is None or (later and later[0].group is launch.group):
            return
        for buffer in dict.fromkeys(launch.buffers):
            if buffer.value is launch.group.root:
                array = np.empty(evaluator(buffer.shape, self._plan.symbols)(*self._sizes.values()), buffer.dtype)
                if array.size:
                    read(buffer, array.reshape(-1).view(np.uint8))
                self._trace.inspect(buffer.value, array, self._launch_span(index, 0))

    def finished(
        self, upload: float, launches: Sequence[float], download: float, libraries: Mapping[int, str] | None = None
    ) -> None:
        """Call once the device is done, with seconds, and the library that took each launch if one did.

        The spans are laid end to end from the start of the run.
        """
        self._add(Span("upload", self._provider, "upload", self._clock, upload))
        for index, seconds in enumerate(launches):
            self._add(self._launch_span(index, seconds, (libraries or {}).get(index)))
        self._add(Span("download", self._provider, "download", self._clock, download))

    def _add(self, span: Span) -> None:
        self._trace.spans.append(span)
        self._clock += span.seconds

    def _launch_span(self, index: int, seconds: float, library: str | None = None) -> Span:
        launch = self._plan.launches[index]
        values = () if launch.group is None else launch.group.members
        name = library or launch.kernel.name
        return Span("compute", self._provider, name, self._clock, seconds, launch.nodes, values, self._sizes)
