"""Decides which shapes of a plan are hot: worth library plans and a graph of their own."""

import threading
from collections import Counter

MOST_HOT = 16
RUNS_IN_A_ROW, RUNS_IN_ALL = 3, 32
# A hot shape gives up its place only after this many runs without it, so a wide mix of shapes cannot keep building.
IDLE_RUNS = 1024
_MOST_COUNTED = 4096

Sizes = tuple[int, ...]


class Heat:
    def __init__(self) -> None:
        self._last_runs: dict[Sizes, int] = {}  # Of the hot shapes.
        self._counts: Counter[Sizes] = Counter()  # Of the others.
        self._previous: Sizes | None = None
        self._runs = self._streak = 0
        self._lock = threading.Lock()

    def count(self, sizes: Sizes) -> bool:
        """Note one run, and tell whether its shape is hot."""
        with self._lock:
            self._runs += 1
            self._streak = self._streak + 1 if sizes == self._previous else 1
            self._previous = sizes
            if hot := sizes in self._last_runs or (self._deserves(sizes) and self._make_room()):
                self._last_runs[sizes] = self._runs
            return hot

    def _deserves(self, sizes: Sizes) -> bool:
        if len(self._counts) > _MOST_COUNTED:
            self._counts.clear()
        self._counts[sizes] += 1
        # The first run has waited for the compiler anyway, and many programs only ever have one shape.
        return self._runs == 1 or self._streak >= RUNS_IN_A_ROW or self._counts[sizes] >= RUNS_IN_ALL

    def _make_room(self) -> bool:
        if len(self._last_runs) >= MOST_HOT:
            coldest = min(self._last_runs, key=self._last_runs.__getitem__)
            if self._runs - self._last_runs[coldest] < IDLE_RUNS:
                return False
            del self._last_runs[coldest]
            self._counts.pop(coldest, None)
        return True
