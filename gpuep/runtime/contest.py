"""MAX_PERFORMANCE and MAX_EFFICIENCY: try the devices on a real feed, and remember the verdict."""

from __future__ import annotations

import json
import math
from functools import partial
from typing import TYPE_CHECKING

from gpuep import cache, debug
from gpuep.errors import EPFail
from gpuep.providers import options
from gpuep.providers.factory import CPU, OrtEpDevice
from gpuep.providers.measure import Entrant, challenger_wins
from gpuep.providers.notice import warn
from gpuep.providers.policy import Policy
from gpuep.providers.registry import registry
from gpuep.providers.selection import Selection, fingerprint
from gpuep.runtime.feeds import Feeds
from gpuep.runtime.runner import Runner

if TYPE_CHECKING:
    from gpuep.model.model import Model

# Handing work to any device and waiting for it takes about this long, so a quicker run stays on numpy.
TINY_MILLISECONDS = 0.025
_SMALL_BYTES = 2**20


def _elements(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_elements, value))
    return len(value) if isinstance(value, dict) else int(getattr(value, "size", 0))


class Contest:
    """The winner so far meets each contender in turn, so at most two hold the model at once."""

    def __init__(self, model: Model, selection: Selection, feeds: Feeds, outputs: tuple[str, ...]) -> None:
        self._model, self._selection, self._feeds, self._outputs = model, selection, feeds, outputs
        self._by_energy = selection.policy == Policy.MAX_EFFICIENCY
        self._costs: dict[OrtEpDevice, float] = {}
        self._failures: dict[OrtEpDevice, str] = {}

    def decide(self) -> Runner:
        contenders, key = self._selection.contenders, self._key()
        runner, source = self._recall(key), "in an earlier run"
        if runner is None:
            with debug.timed("measuring the devices"):
                runner, source = self._measure(), "on the first feed"
            if not self._failures:  # A failure may pass, and must be reported again if it does not.
                costs = [self._costs.get(device) for device in contenders]
                cache.write("verdicts", key, json.dumps([contenders.index(runner.started[0].device), costs]).encode())
        self._report(runner.started[0].device, source)
        return runner

    def _key(self) -> str:
        selection = self._selection
        sizes = sorted((name, _elements(value).bit_length()) for name, value in self._feeds.items())
        devices = [
            (fingerprint(device), sorted(options.requested(device.ep_name, selection.config, {}).items()))
            for device in selection.contenders
        ]
        return cache.key(selection.request, self._model.digest(), sizes, sorted(self._outputs), devices)

    def _recall(self, key: str) -> Runner | None:
        stored = cache.read("verdicts", key)
        if stored is None:
            return None
        winner, costs = json.loads(stored)
        contenders = self._selection.contenders
        try:
            runner = self._runner(contenders[winner])
        except EPFail:
            return None  # Measuring meets the failure again and reports it.
        self._costs = {device: cost for device, cost in zip(contenders, costs, strict=True) if cost is not None}
        return runner

    def _runner(self, device: OrtEpDevice) -> Runner:
        selection = self._selection
        first, fallback = selection.started[0], selection.started[-1]
        if device is fallback.device:
            return Runner(self._model, [fallback], selection.allow_fallback)
        started = first if device is first.device else selection.start(device)
        return Runner(self._model, [started, fallback], selection.allow_fallback)

    def _measure(self) -> Runner:
        size = self._model.weight_bytes + sum(getattr(value, "nbytes", 0) for value in self._feeds.values())
        # A small model meets numpy first, since nothing else may need compiling.
        order = sorted(self._selection.contenders, key=lambda device: size > _SMALL_BYTES or device.ep_name != CPU)
        best: tuple[Runner, Entrant] | None = None
        for device in order:
            best = self._challenge(best, device)
            if best and device.ep_name == CPU and device is order[0]:
                best[1].measure()
                self._costs[device] = best[1].cost
                if best[1].cost < TINY_MILLISECONDS:
                    break
        problems = [f"{device.ep_name} on {device.device} {cause}" for device, cause in self._failures.items()]
        if best is None:
            raise EPFail(" ".join(["No device could run the model.", *problems]))
        if problems:
            winner = best[0].started[0].device
            warn(" ".join([*problems, f"Using {winner.ep_name} on {winner.device}."]))
        return best[0]

    def _challenge(self, best: tuple[Runner, Entrant] | None, device: OrtEpDevice) -> tuple[Runner, Entrant] | None:
        try:
            runner = self._runner(device)
            # A seed of its own leaves the caller's random sequence where it was.
            run = partial(runner.run, self._feeds, self._outputs, 0)
            run()  # Compiles.
        except (EPFail, MemoryError) as error:
            self._failures[device] = f"failed while it was being tried: {str(error).rstrip('.')}."
            return best
        entrant = Entrant(run, registry().machine.energy_meter(device.device) if self._by_energy else None)
        if best is None:
            return runner, entrant
        wins = challenger_wins(best[1], entrant)
        measured = {best[0].started[0].device: best[1].cost, device: entrant.cost}
        self._costs |= {one: cost for one, cost in measured.items() if math.isfinite(cost)}
        return (runner, entrant) if wins else best

    def _report(self, winner: OrtEpDevice, source: str) -> None:
        unit, best = ("J", "least energy") if self._by_energy else ("ms", "fastest")
        lowest = self._costs.get(winner)
        for device in self._selection.contenders:
            cost = self._costs.get(device)
            if device in self._failures:
                reason = f"It {self._failures[device]}"
            elif cost is None:
                tiny = winner.ep_name == CPU and device is not winner
                reason = "Not measured: numpy is done before a launch would be." if tiny else "Nothing to compare."
            else:
                rank = best if device is winner else f"{cost / (lowest or cost):.2f} times the winner's"
                reason = f"Measured {source}: {cost:.3g} {unit} a run, {rank}."
            self._selection.note(device, device is winner, reason, cost)
