"""Runs that the caller does not wait for. Each has its own lane, so their transfers and kernels overlap."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

Task = Callable[[], list[Any]]
Callback = Callable[[list[Any], Any, str], object]
# One run uploads, one computes and one downloads. Each more would only take another arena.
DEPTH = 3


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(DEPTH, thread_name_prefix="gpuep")


def submit(task: Task, callback: Callback | None, user_data: Any) -> Future[list[Any]]:
    def report(done: Future[list[Any]]) -> None:
        assert callback is not None
        error = "The run was cancelled." if done.cancelled() else done.exception()
        callback([] if error else done.result(), user_data, (str(error) or repr(error)) if error else "")

    future = _workers(os.getpid()).submit(task)
    if callback is not None:
        future.add_done_callback(report)
    return future


def in_order(tasks: Iterator[Task], depth: int) -> Iterator[list[Any]]:
    """The results of all tasks before a failure come first, and then the failure."""
    pending: deque[Future[list[Any]]] = deque()
    failure: Exception | None = None
    with ThreadPoolExecutor(depth, thread_name_prefix="gpuep") as workers:
        while True:
            while pending and (len(pending) == depth or pending[0].done()):
                yield pending.popleft().result()
            try:
                pending.append(workers.submit(next(tasks)))
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
        while pending:
            yield pending.popleft().result()
    if failure is not None:
        raise failure
