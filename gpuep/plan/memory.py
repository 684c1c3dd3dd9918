"""Lays a plan's buffers out in an arena, by liveness."""

from dataclasses import dataclass
from functools import lru_cache

from gpuep import debug
from gpuep.ir.sizes import evaluator
from gpuep.plan.steps import Buffer, Plan

ALIGNMENT = 256
MOST_LAYOUTS = 64


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each buffer lies and how large each grid is. One object serves a whole bucket of sizes."""

    places: dict[Buffer, tuple[int, int]]  # Offset and capacity, in bytes. Weights are not in the arena.
    arena_bytes: int
    groups: tuple[int, ...]  # For each launch.
    # Under GPUEP_DEBUG=memory capacities are exact and each buffer is to get its own allocation, for sanitizers.
    separate: bool


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def bucket(number: int) -> int:
    """Round up to one of four steps in each doubling."""
    step = 1 << max(number.bit_length() - 3, 0)
    return -(-number // step) * step


class MemoryPlanner:
    def __init__(self, plan: Plan) -> None:
        end = len(plan.launches)
        spans: dict[Buffer, tuple[int, int]] = dict.fromkeys(plan.inputs, (-1, -1))
        for time, launch in enumerate(plan.launches):
            for buffer in launch.reads_and_writes:
                if buffer.weight is None:
                    spans[buffer] = (spans.get(buffer, (time, time))[0], time)
        # Inputs stay intact, so that launching a plan twice gives the same result as launching it once.
        spans |= {buffer: (spans[buffer][0], end) for buffer in (*plan.inputs, *plan.outputs) if buffer in spans}
        self._spans = spans
        self._groups = [launch.groups for launch in plan.launches]
        self._dynamic = list(
            dict.fromkeys(size for size in (*(b.bytes for b in spans), *self._groups) if not isinstance(size, int))
        )
        self._bytes = [buffer.bytes for buffer in spans]
        self._evaluate = evaluator(self._dynamic, plan.symbols)
        self._separate = debug.enabled("memory")
        self._layouts = lru_cache(maxsize=MOST_LAYOUTS)(self._lay_out)

    def layout(self, sizes: tuple[int, ...]) -> Layout:
        numbers = self._evaluate(*sizes)
        return self._layouts(numbers if self._separate else tuple(map(bucket, numbers)))

    def _lay_out(self, numbers: tuple[int, ...]) -> Layout:
        known = dict(zip(self._dynamic, numbers, strict=True))
        places: dict[Buffer, tuple[int, int]] = {}
        live: list[tuple[int, int, int]] = []  # Start, end and last use, by address.
        top = 0
        for (buffer, (first, last)), size in zip(self._spans.items(), self._bytes, strict=True):
            capacity = size if isinstance(size, int) else known[size]
            room = aligned(capacity)
            live = sorted(entry for entry in live if entry[2] >= first)
            # The lowest gap that fits, since low addresses are the likeliest to be in the cache.
            offset = 0
            for start, end, _ in live:
                if start - offset >= room:
                    break
                offset = end
            live.append((offset, offset + room, last))
            places[buffer] = (offset, capacity)
            top = max(top, offset + room)
        groups = tuple(size if isinstance(size, int) else known[size] for size in self._groups)
        return Layout(places, top, groups, self._separate)
