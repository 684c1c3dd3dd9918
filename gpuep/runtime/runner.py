"""A model on started providers."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpuep.errors import EPFail, OutOfMemory, OutOfRange
from gpuep.providers.factory import CPU
from gpuep.providers.notice import warn
from gpuep.providers.selection import FORK_ADVICE, Started, start
from gpuep.runtime.compatibility import artifacts_for
from gpuep.runtime.feeds import Feeds

if TYPE_CHECKING:
    from gpuep.model.model import Model
    from gpuep.plan.run import Run
    from gpuep.runtime.program import Program


class Runner:
    """Owns the program, and moves it from fp16 to fp32 if an activation overflows."""

    def __init__(self, model: Model, started: Sequence[Started], allow_fallback: bool) -> None:
        self._model, self._allow_fallback = model, allow_fallback
        self._lock = threading.Lock()
        self._build(started)

    def _build(self, started: Sequence[Started]) -> None:
        from gpuep.runtime.program import Program

        # What is listed after numpy gets only custom operators, so it seldom touches its device.
        used = started[: [one.device.ep_name for one in started].index(CPU) + 1]
        self._process = None if all(one.device.factory.survives_fork for one in used) else os.getpid()
        self.started = started
        for one in started:
            one.provider.artifacts = artifacts_for(self._model, one)
        self.program: Program = Program(self._model, [one.provider for one in started], self._allow_fallback)

    def is_usable(self) -> bool:
        """False in a forked child, if a driver is involved."""
        return self._process is None or self._process == os.getpid()

    def run(self, feeds: Feeds, outputs: tuple[str, ...], seed: int | None = None, run: Run | None = None) -> list[Any]:
        if self._process is not None and not self.is_usable():
            raise EPFail(FORK_ADVICE)
        program = self.program
        try:
            return program.run(feeds, outputs, seed, run)
        except OutOfRange as error:
            with self._lock:
                if self.program is program:  # Otherwise another thread has already widened it.
                    self._widen(error)
        except OutOfMemory:
            raise
        except MemoryError as error:
            raise OutOfMemory(f"The host has no room for this run. {error}") from error
        return self.run(feeds, outputs, seed, run)

    def _widen(self, error: OutOfRange) -> None:
        narrow = [one for one in self.started if one.options["precision"] == "fp16"]
        if not narrow:
            raise error
        warn(
            f"{str(error).rstrip('.')}. {narrow[0].device.ep_name} runs this model at precision=fp32 from now on. "
            "precision=bf16 has float32's range at half its size."
        )
        self._build(
            [start(one.device, {**one.options, "precision": "fp32"}) if one in narrow else one for one in self.started]
        )
