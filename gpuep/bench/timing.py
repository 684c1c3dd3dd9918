"""Timing calls fairly."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Name = TypeVar("Name")
Call = Callable[[], object]


def milliseconds(run: Call) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def sample(run: Call, seconds: float, at_least: int = 3) -> list[float]:
    """The milliseconds of each of a series of calls made back to back."""
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < at_least or time.perf_counter() < end:
        samples.append(milliseconds(run))
    return samples


def interleave(runs: Mapping[Name, Call], rounds: int, seconds: float) -> dict[Name, list[list[float]]]:
    """Each run's samples, round by round. They take turns, so a change in the machine's speed reaches them all."""
    names = list(runs)
    samples: dict[Name, list[list[float]]] = {name: [] for name in names}
    for turn in range(rounds if names else 0):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            wait_until_idle()
            sample(runs[name], seconds / 4, at_least=1)  # Wakes its threads and refills the caches.
            samples[name].append(sample(runs[name], seconds))
    return samples


def wait_until_idle() -> None:
    """A runtime's worker threads spin for a while after a run, and would take cores from the next runtime."""
    pause = 0.02
    for _ in range(50):  # A program's own threads may never rest.
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return


def runs_per_second(run: Call, threads: int, seconds: float) -> float:
    """With this many threads calling at once."""
    starts: list[float] = []
    barrier = threading.Barrier(threads, lambda: starts.append(time.perf_counter()))

    def work(_: int) -> tuple[int, float]:
        barrier.wait()
        try:
            run()  # Concurrent runs each get their own memory the first time.
        finally:
            barrier.wait()
        return len(sample(run, seconds, at_least=1)), time.perf_counter()

    wait_until_idle()
    with ThreadPoolExecutor(threads) as pool:
        counts, ends = zip(*pool.map(work, range(threads)), strict=True)
    return float(sum(counts) / (max(ends) - starts[-1]))
