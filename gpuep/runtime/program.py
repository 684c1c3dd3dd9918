"""A model together with the providers that run it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

from gpuep.model.inputs import Knowledge
from gpuep.model.lower import Weights, function_of
from gpuep.model.model import Model
from gpuep.model.placement import Place, Placer
from gpuep.ops.node import Node, Subgraph
from gpuep.ops.registry import GLUE
from gpuep.plan.report import LaunchReport, PlanReport
from gpuep.plan.run import Run
from gpuep.providers.execution import ExecutionProvider
from gpuep.runtime.stages import Goal, Setting, Stage, Variant
from gpuep.runtime.steps import CallKernel, Execution, RunPlan, Sizes, Steer

_MOST_EXPLAINED_TURNS = 256  # Made-up inputs may keep a loop going for ever.


@dataclass(frozen=True)
class Placement:
    node: str
    op_type: str
    domain: str
    provider: str
    reason: str


@dataclass(frozen=True)
class ProgramReport:
    placements: list[Placement]
    host_nodes: list[str]
    plans: list[PlanReport]


def _all_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for graph in node.attributes.values():
            if isinstance(graph, Subgraph):
                yield from _all_nodes(graph.nodes)


class Program:
    def __init__(self, model: Model, providers: Sequence[ExecutionProvider], allow_fallback: bool) -> None:
        self.model = model
        self._overridable = [signature.name for signature in model.overridable]
        self._optional = dict.fromkeys(each.name for each in model.inputs if each.type.startswith("optional"))
        placer, arrays = Placer(providers), dict(model.initializers)
        for node in _all_nodes(model.nodes):
            if (node.domain, node.op_type, len(node.outputs)) == ("", "Constant", 1) and "value" in node.attributes:
                arrays[node.outputs[0]] = node.attributes["value"]
            # What a provider claims shows only once the types are known.
            elif not (function_of(node) or placer.has_kernel(node) or placer.claimants):
                from gpuep.model.context import foreign_context
                from gpuep.model.schemas import unknown_operator

                raise foreign_context(node) if node.op_type == "EPContext" else unknown_operator(node)
        self._setting = Setting(placer, Weights(arrays, self._overridable), allow_fallback)
        self._first_stage: Callable[..., Stage] = lru_cache(maxsize=32)(partial(_first_stage, model, self._setting))

    def _start(self, feeds: Mapping[str, Any], outputs: tuple[str, ...]) -> tuple[Stage, Mapping[str, Any]]:
        overridden = [name for name in self._overridable if name in feeds]
        return self._first_stage(outputs, *overridden), {**self._optional, **feeds}

    def run(
        self, feeds: Mapping[str, Any], outputs: tuple[str, ...], seed: int | None = None, run: Run | None = None
    ) -> list[Any]:
        if self._overridable or self._optional:
            stage, feeds = self._start(feeds, outputs)
        else:
            stage = self._first_stage(outputs)
        variant, sizes = stage.select(feeds)
        if (plan := variant.sole_plan) is None:
            return stage.run(dict(feeds), Execution(seed, run))
        inputs = [feeds[name] for name in plan.inputs]
        if run is None:
            return plan.executable.run(inputs, sizes)
        run.check()
        return plan.executable.run_with(inputs, sizes, [run.destinations.get(name) for name in outputs], run)

    def check_placement(self, feeds: Mapping[str, Any]) -> None:
        """Raise if a node may not run where it would have to. Nothing is compiled for a device, and nothing is kept."""
        setting = replace(self._setting, rehearsal=True, steerings=WeakValueDictionary())
        outputs = tuple(signature.name for signature in self.model.outputs)
        _visit(_first_stage(self.model, setting, outputs), {**self._optional, **feeds})

    def explain(self, feeds: Mapping[str, Any]) -> ProgramReport:
        seen = _visit(*self._start(feeds, tuple(signature.name for signature in self.model.outputs)))
        places: dict[Node, Place | None] = {}
        for variant in seen:
            # A node that asks about data appears twice, and the place further down the list is the one to report.
            for node, place in variant.places.items():
                if (earlier := places.get(node)) is None or (place is not None and place.rank >= earlier.rank):
                    places[node] = place
        host = [node for node, place in places.items() if place and self._setting.is_fallback(place)]
        return ProgramReport(
            [self._placement(node, place) for node, place in places.items() if node.domain != GLUE],
            list(dict.fromkeys(node.name for node in host)),
            [report for variant, sizes in seen.items() for report in _reports(variant, sizes)],
        )

    def _placement(self, node: Node, place: Place | None) -> Placement:
        placer = self._setting.placer
        place = place or Place(placer.home)
        reason = "; ".join(place.refusals) or ("it needs no kernel" if place.rank else "the chosen provider runs it")
        return Placement(node.name, node.op_type, node.domain, placer.providers[place.rank].name, reason)


def _visit(first: Stage, feeds: Mapping[str, Any]) -> dict[Variant, Sizes]:
    """The variants for these feeds. One is run only if another stage waits for it, or if it has a loop."""
    seen: dict[Variant, Sizes] = {}
    tensors, execution = dict(feeds), Execution(0, most_turns=_MOST_EXPLAINED_TURNS, observe=seen.setdefault)
    stage: Stage | None = first
    while stage is not None:
        variant, sizes = stage.select(tensors)
        seen[variant] = sizes
        if (stage := variant.successor) or any(isinstance(step, Steer) for step in variant.steps):
            variant.run(tensors, sizes, execution)
    return seen


def _reports(variant: Variant, sizes: Sizes) -> Iterator[PlanReport]:
    for step in variant.steps:
        if isinstance(step, RunPlan):
            yield step.executable.report(sizes)
        elif isinstance(step, CallKernel):
            launch = LaunchReport(step.name, tuple(node.name for node in step.nodes), library=step.provider.name)
            yield PlanReport((launch,), 0, 0)


def _first_stage(model: Model, setting: Setting, outputs: tuple[str, ...], *overridden: str) -> Stage:
    inputs = [*model.inputs, *(signature for signature in model.overridable if signature.name in overridden)]
    patterns = {signature.name: signature.shape for signature in inputs if signature.shape is not None}
    knowledge = Knowledge(patterns, typed={signature.name for signature in inputs if signature.dtype is not None})
    return Stage.first(setting, Goal(outputs, outputs, for_caller=True), model.nodes, knowledge)
