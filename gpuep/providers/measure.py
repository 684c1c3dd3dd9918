"""Compare two ways to run one feed, by time or by energy."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

TIME_BLOCK_SECONDS = 0.08  # Outlasts the other side's worker threads, which spin for a while after their last job.
ENERGY_BLOCK_SECONDS = 0.5  # NVML's counter advances only every 20 to 100 ms.
# The ratio that settles a duel after each round. Other work on a machine easily doubles one block's time.
_DECISIVE = (4.0, 2.0, 1.5, 1.25, 1.15, 1.1, 1.0)


@dataclass
class Entrant:
    """`cost` is milliseconds a run, or joules a run if there is a meter."""

    run: Callable[[], object]
    meter: Callable[[], float | None] | None = None
    cost: float = float("inf")
    _joules: float = 0.0
    _runs: int = 0

    def measure(self) -> None:
        if self.meter is None:
            # Noise only adds time, so the best block is the truest.
            self.cost = min(self.cost, statistics.median(self._block(TIME_BLOCK_SECONDS)) * 1e3)
            return
        before, runs, after = self.meter(), len(self._block(ENERGY_BLOCK_SECONDS)), self.meter()
        if before is not None and after is not None and after > before:
            # The counter's steps err both ways, so blocks are pooled.
            self._joules, self._runs = self._joules + after - before, self._runs + runs
            self.cost = self._joules / self._runs

    def _block(self, seconds: float) -> list[float]:
        durations: list[float] = []
        begin = last = time.perf_counter()
        # Three runs give a median, unless each is so long that one will do.
        while last - begin < seconds or (len(durations) < 3 and last - begin < 1):
            self.run()
            now = time.perf_counter()
            durations.append(now - last)
            last = now
        return durations


def challenger_wins(champion: Entrant, challenger: Entrant) -> bool:
    """Measure both in turns, so that they meet the same load, until one is clearly ahead."""
    for decisive in _DECISIVE if champion.meter is None else _DECISIVE[3::3]:
        challenger.measure()
        champion.measure()
        low, high = sorted((champion.cost, challenger.cost))
        if high >= low * decisive:
            break
    return challenger.cost < champion.cost
