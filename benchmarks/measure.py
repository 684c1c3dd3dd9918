"""The harness's checks and timers in the form that these scripts use, and their tables."""

import statistics
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gpuep.bench import timing
from gpuep.bench.accuracy import relative_error
from gpuep.bench.timing import milliseconds as milliseconds

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}  # Stricter than the harness's, which must suit any model.


def check(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], precision: str = "fp32") -> float:
    """The worst relative error among the outputs. Raises if it is too large, since a wrong answer has no speed."""
    error = relative_error(list(outputs), list(expected))
    if not error <= TOLERANCES[precision]:
        raise ValueError(f"the relative error is {error:.1e}; {precision} allows {TOLERANCES[precision]:.0e}")
    return error


def repeat(run: Callable[[], object], seconds: float, at_least: int = 3) -> float:
    """The median milliseconds of calls made back to back."""
    return statistics.median(timing.sample(run, seconds, at_least))


def interleave(runs: dict, rounds: int, seconds: float) -> dict:
    """Median milliseconds for each of `runs`, which take turns."""
    samples = timing.interleave(runs, rounds, seconds)
    return {name: statistics.median(map(statistics.median, turns)) for name, turns in samples.items()}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also reads well in a terminal."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
