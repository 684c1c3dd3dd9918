"""Stored plans and packed weights.

A plan is filed under the graph of primitives that it computes, with the guards that it relies on. Lowering is quick and
always happens, so stages, loops and host kernels need no stored form, and a plan cannot outlive its graph.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from gpuep import cache, debug
from gpuep.ir.custom import Implementation
from gpuep.ir.dtypes import Array
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.graph import Graph, Value, topological
from gpuep.ir.guards import Guards, hint
from gpuep.ir.sizes import Shape
from gpuep.plan import codec
from gpuep.plan.steps import Plan
from gpuep.providers.artifacts import Artifacts
from gpuep.providers.notice import warn

Planned = tuple[Plan, Mapping[str, Value]]  # With the constants that it keeps resident.
_MOST_CACHED = 32  # For one graph, each under other guards.


def obtain_plan(graph: Graph, artifacts: Artifacts, records: Sequence[type], build: Callable[[], Planned]) -> Planned:
    is_recording = artifacts.recorded is not None
    # A new compiled model is planned for its own example shapes, and whoever debugs wants to see the passes run.
    is_fresh = is_recording or debug.enabled("graph") or debug.enabled("replan") or debug.enabled("verbatim")
    uses_cache = artifacts.may_compile and not is_fresh and cache.limit_bytes() > 0
    shelf = None
    if artifacts.scope and (uses_cache or is_recording or artifacts.packed):
        shelf = _Shelf.of(graph, artifacts, records)
    if shelf and (found := shelf.find(shelf.packed()) or (uses_cache and shelf.find(shelf.cached()))):
        return found
    artifacts.check_allowed()
    planned = build()
    if shelf and (is_recording or uses_cache):
        shelf.store(planned)
    return planned


@dataclass
class _Shelf:
    """The stored plans of one graph. Each is two lines: its guards, which are quick to check, and itself."""

    graph: Graph
    artifacts: Artifacts
    records: Sequence[type]
    at_hand: list[object]
    name: str
    free_slot: int = 0

    @classmethod
    def of(cls, graph: Graph, artifacts: Artifacts, records: Sequence[type]) -> "_Shelf":
        assert artifacts.scope is not None
        values = topological([*graph.inputs, *graph.outputs])
        numbers = {value: number for number, value in enumerate(values)}
        forms = [
            (value.primitive, [numbers[each] for each in value.inputs], value.origins, value.key or _form(value))
            for value in values
        ]
        ends = [numbers[value] for value in (*graph.inputs, *graph.outputs)]
        settings = {key: each for key, each in vars(graph).items() if key not in ("builder", "inputs", "outputs")}
        name = cache.key(artifacts.scope(), forms, ends, len(graph.inputs), graph.symbols, settings)
        custom = [value.attributes["implementation"] for value in values if value.primitive == "custom"]
        return cls(graph, artifacts, records, [*values, *custom], name)

    def packed(self) -> Iterator[bytes | None]:
        return (self.artifacts.read_packed("plans", f"{self.name}.{slot}") for slot in count())

    def cached(self) -> Iterator[bytes | None]:
        for slot in range(_MOST_CACHED):
            self.free_slot = slot
            yield cache.read("plans", self._cache_name())

    def _cache_name(self) -> str:
        return cache.key(self.name, self.artifacts.device, self.free_slot)

    def find(self, entries: Iterator[bytes | None]) -> Planned | None:
        for entry in entries:
            if entry is None:
                return None
            try:
                if planned := self._open(*entry.split(b"\n")):
                    return planned
            except (codec.Unreadable, TypeError):
                return None  # The new plan takes its place.
        return None

    def _open(self, conditions: bytes, body: bytes) -> Planned | None:
        builder, assumed = self.graph.builder, Guards()
        own, assumed.hints = builder.guards, builder.guards.hints
        nonnegative, nonzero = codec.checked(codec.decode(conditions, builder), tuple[Shape, Shape])
        assumed.nonnegative, assumed.nonzero = dict.fromkeys(nonnegative), dict.fromkeys(nonzero)
        if not assumed.checker()(list(own.hints.values())):
            return None
        content = codec.decode(body, builder, self.at_hand, self.records)
        plan, constants = codec.checked(content, tuple[Plan, tuple[Value, ...]])
        if plan.symbols != self.graph.symbols:
            raise codec.Unreadable("the symbols are not the graph's")
        own.nonnegative |= assumed.nonnegative
        own.nonzero |= assumed.nonzero
        return plan, {str(value.key): value for value in constants}

    def store(self, planned: Planned) -> None:
        # All of the graph's guards, since planning takes those of lowering for granted.
        guards, recorded = self.graph.builder.guards, self.artifacts.recorded
        try:
            conditions = codec.encode((tuple(guards.nonnegative), tuple(guards.nonzero)))
            body = codec.encode((planned[0], tuple(planned[1].values())), self.at_hand, self.records)
        except codec.Unstorable as reason:
            if recorded is not None:
                warn(f"A plan is left out of the compiled model, and will be made at its first run: {reason}.")
            return
        entry = conditions + b"\n" + body
        if recorded is None:
            cache.write("plans", self._cache_name(), entry)
        else:
            slot = next(slot for slot in count() if f"plans/{self.name}.{slot}" not in recorded)
            self.artifacts.record("plans", f"{self.name}.{slot}", lambda: entry)


def _form(value: Value) -> tuple[Any, ...]:
    """The builder tells computations apart by the same text."""
    settings = {
        name: (setting.title, setting.sources) if isinstance(setting, Implementation) else setting
        for name, setting in value.attributes.items()
    }
    return value.shape, value.dtype.type, settings


def packed_weight(value: Value, artifacts: Artifacts) -> Array:
    """A constant as kernels read it."""
    content = artifacts.read_packed("weights", _weight_name(value, artifacts)) if artifacts.packed else None
    if content is None or len(content) != hint(value.size) * value.dtype.itemsize:
        return np.asarray(evaluate_constant(value), order="C")
    return np.frombuffer(content, value.dtype).reshape([hint(size) for size in value.shape])


def record_weights(constants: Mapping[str, Value], artifacts: Artifacts) -> None:
    def produce(value: Value) -> memoryview:
        return packed_weight(value, artifacts).reshape(-1).view(np.uint8).data

    for value in constants.values() if artifacts.recorded is not None else ():
        # What kernels read just as the model has it is not stored a second time.
        if any(each.primitive not in ("constant", "reshape") for each in topological([value])):
            artifacts.record("weights", _weight_name(value, artifacts), partial(produce, value))


def _weight_name(value: Value, artifacts: Artifacts) -> str:
    return cache.key(artifacts.scope and artifacts.scope(), value.key)
