"""A model together with the providers that run it."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpuep.ir.dtypes import Array
from gpuep.model.inputs import Knowledge
from gpuep.model.lower import SEED
from gpuep.model.model import Model
from gpuep.plan.report import PlanReport
from gpuep.providers.execution import ExecutionProvider
from gpuep.runtime.stages import Setting, Stage, needed_nodes

_generator = random.Random()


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


class Program:
    def __init__(self, model: Model, providers: Sequence[ExecutionProvider], allow_fallback: bool) -> None:
        self.model = model
        self._overridable = [signature.name for signature in model.overridable]
        setting = Setting(providers, model.initializers, allow_fallback)
        self._first_stage: Callable[[tuple[str, ...], tuple[str, ...]], Stage] = lru_cache(maxsize=32)(
            partial(_first_stage, model, setting)
        )

    def _start(
        self, feeds: Mapping[str, Any], outputs: tuple[str, ...], seed: int | None
    ) -> tuple[Stage, dict[str, Any]]:
        overridden = tuple(name for name in self._overridable if name in feeds) if self._overridable else ()
        seeds = np.array(_generator.getrandbits(64) if seed is None else seed % 2**64, np.uint64)
        return self._first_stage(outputs, overridden), {**feeds, SEED: seeds}

    def run(self, feeds: Mapping[str, Any], outputs: tuple[str, ...], seed: int | None = None) -> list[Array]:
        stage: Stage | None
        stage, tensors = self._start(feeds, outputs, seed)
        while stage is not None:
            variant, sizes = stage.select(tensors)
            variant.run(tensors, sizes)
            stage = variant.successor
        return [np.array(feeds[name]) if name in feeds else tensors[name] for name in outputs]

    def explain(self, feeds: Mapping[str, Any]) -> ProgramReport:
        """Compile for these feeds. Only a stage that another one waits for is run."""
        stage: Stage | None
        stage, tensors = self._start(feeds, tuple(signature.name for signature in self.model.outputs), 0)
        placements, plans, host_nodes = {}, [], []
        while stage is not None:
            variant, sizes = stage.select(tensors)
            for node in variant.nodes:
                reason = variant.reasons.get(node)
                provider = variant.provider if reason else stage.setting.providers[0]
                if reason or node not in placements:
                    placements[node] = Placement(
                        node.name, node.op_type, node.domain, provider.name, reason or "the chosen provider runs it"
                    )
                if reason:
                    host_nodes.append(node.name)
            if variant.executable is not None:
                plans.append(variant.executable.report(sizes))
            if (stage := variant.successor) is not None:
                variant.run(tensors, sizes)
        return ProgramReport(list(placements.values()), host_nodes, plans)


def _first_stage(model: Model, setting: Setting, outputs: tuple[str, ...], overridden: tuple[str, ...]) -> Stage:
    inputs = [*model.inputs, *(signature for signature in model.overridable if signature.name in overridden)]
    patterns = {signature.name: signature.shape for signature in inputs if signature.shape is not None}
    return Stage(setting, needed_nodes(model.nodes, outputs, lambda name: False), outputs, Knowledge(patterns))
