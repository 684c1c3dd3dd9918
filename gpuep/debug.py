"""GPUEP_DEBUG: a comma-separated list of topics to report on stderr."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

Topic = Literal["graph", "source", "time", "memory", "replan", "verbatim"]


def enabled(topic: Topic) -> bool:
    topics = os.environ.get("GPUEP_DEBUG", "").split(",")
    # The others change what is done, so they must be asked for by name.
    return topic in topics or ("1" in topics and topic in ("graph", "source", "time"))


def report(topic: Topic, text: Callable[[], str]) -> None:
    if enabled(topic):
        print(text(), file=sys.stderr)


@contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    report("time", lambda: f"gpuep: {label} took {(time.perf_counter() - start) * 1e3:.1f} ms")
