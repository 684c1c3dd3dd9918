"""Checking, timing and tables, for every benchmark."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def check(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], precision: str = "fp32") -> float:
    """The worst relative error among the outputs. Raises if it is too large, since a wrong answer has no speed."""
    errors = []
    for actual, wanted in zip(outputs, expected, strict=True):
        if actual.shape != wanted.shape:
            raise ValueError(f"an output has shape {actual.shape}, not {wanted.shape}")
        wanted = wanted.astype(np.float64)
        errors.append(np.linalg.norm(actual - wanted) / np.linalg.norm(wanted))
    worst = float(np.max(errors))
    if not worst <= TOLERANCES[precision]:  # Also true of NaN.
        raise ValueError(f"the relative error is {worst:.1e}; {precision} allows {TOLERANCES[precision]:.0e}")
    return worst


def milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def repeat(run: Callable[[], object], seconds: float, at_least: int = 3) -> float:
    """The median milliseconds of calls made back to back."""
    samples, end = [], time.perf_counter() + seconds
    while len(samples) < at_least or time.perf_counter() < end:
        samples.append(milliseconds(run))
    return statistics.median(samples)


def interleave(runs: dict, rounds: int, seconds: float) -> dict:
    """Median milliseconds for each of `runs`. They take turns, so a change in the machine's speed reaches them all."""
    names = list(runs)
    medians = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            _wait_until_idle()
            repeat(runs[name], seconds / 4, at_least=1)  # Wakes its threads and refills the caches.
            medians[name].append(repeat(runs[name], seconds))
    return {name: statistics.median(values) for name, values in medians.items()}


def _wait_until_idle() -> None:
    """A runtime's worker threads spin for a while after a run, and would take cores from the next runtime."""
    pause = 0.02
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
    raise RuntimeError("threads of this process stay busy between runs, so no timing would be fair")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
