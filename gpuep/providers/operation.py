"""Work that runs in a thread of its own and reports progress."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from gpuep.providers.notice import warn

Result = TypeVar("Result")
Report = Callable[[float], None]


class AsyncOperation(Generic[Result]):
    """It starts at once. Take its result with `get()` or `await`."""

    def __init__(self, work: Callable[[Report], Result]) -> None:
        from concurrent.futures import Future

        self._future: Future[Result] = Future()
        self._future.set_running_or_notify_cancel()  # An install that is stopped halfway leaves a broken environment.
        self._listener: Callable[[Any, float], object] | None = None
        self._percent = 0.0
        self._lock = threading.RLock()
        threading.Thread(target=self._run, args=(work,), name="gpuep catalog").start()

    @property
    def progress(self) -> Callable[[Any, float], object] | None:
        """`function(operation, percent)`. It hears the present figure when it is set, and each later one."""
        return self._listener

    @progress.setter
    def progress(self, listener: Callable[[Any, float], object] | None) -> None:
        with self._lock:
            self._listener = listener
            self._report(self._percent)

    def get(self, timeout: float | None = None) -> Result:
        return self._future.result(timeout)

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio

        return asyncio.wrap_future(self._future).__await__()

    def _run(self, work: Callable[[Report], Result]) -> None:
        try:
            result = work(self._report)
            self._report(100)
        except BaseException as error:
            self._future.set_exception(error)
        else:
            self._future.set_result(result)

    def _report(self, percent: float) -> None:
        with self._lock:
            self._percent = float(percent)
            try:
                if self._listener:
                    self._listener(self, self._percent)
            except Exception as error:
                self._listener = None
                warn(f"The progress function raised {type(error).__name__}: {error}. It is not called again.")
