"""What every provider of generated kernels shares: planning, resident weights, and a pool of run states."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gpuep import debug
from gpuep.codegen.planner import build_plan, type_refusal
from gpuep.codegen.target import Target
from gpuep.ir.dtypes import Array
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.graph import Graph, Value
from gpuep.ir.guards import hint
from gpuep.ir.sizes import evaluator
from gpuep.plan.memory import Layout, MemoryPlanner
from gpuep.plan.report import LaunchReport, PlanReport
from gpuep.plan.steps import Plan
from gpuep.plan.tensor import Tensor
from gpuep.providers.execution import Executable, ExecutionProvider


class RunState(ABC):
    """All that one run changes: its queue, arena and staging memory. One thread uses it at a time."""

    @abstractmethod
    def run(
        self, layout: Layout, inputs: Sequence[Tensor], sizes: tuple[int, ...], output_shapes: Sequence[tuple[int, ...]]
    ) -> tuple[list[Tensor], int]:
        """Upload, launch and download. Returns the outputs and the status, which starts each run as 0."""


class LoadedPlan(ABC):
    """A plan with its kernels compiled for one device."""

    @abstractmethod
    def new_state(self) -> RunState: ...

    @abstractmethod
    def launches(self, sizes: tuple[int, ...]) -> Sequence[LaunchReport]: ...


class CompilingProvider(ExecutionProvider):
    def __init__(self, name: str, options: Mapping[str, str], target: Target) -> None:
        super().__init__(name, options)
        self.target = target
        # Variants of a model share their weights for as long as one of them lives.
        self._weights: WeakValueDictionary[str, Any] = WeakValueDictionary()

    @abstractmethod
    def upload_weight(self, array: Array) -> Any:
        """Resident memory with a copy of a dense array. The object must allow weak references."""

    @abstractmethod
    def load(self, plan: Plan, weights: Mapping[str, Any]) -> LoadedPlan:
        """Compile the plan's source. `weights` has what `upload_weight` gave for each `Buffer.weight`."""

    def refusal(self, value: Value) -> str | None:
        return type_refusal(value, self.target)

    def compile(self, graph: Graph) -> Executable:
        with debug.timed("planning"):
            plan, constants = build_plan(graph, self.target)
        debug.report("source", lambda: plan.source)
        weights = {}
        with debug.timed("packing weights"):
            for key, value in constants.items():
                if (weight := self._weights.get(key)) is None:
                    weight = self._weights[key] = self.upload_weight(np.asarray(evaluate_constant(value), order="C"))
                weights[key] = weight
        with debug.timed(f"compiling {len(plan.kernels)} kernels"):
            loaded = self.load(plan, weights)
        return PlanExecutable(
            plan, loaded, sum(hint(value.size) * value.dtype.itemsize for value in constants.values())
        )


class PlanExecutable(Executable):
    def __init__(self, plan: Plan, loaded: LoadedPlan, weight_bytes: int) -> None:
        self._faults, self._loaded, self._weight_bytes = plan.faults, loaded, weight_bytes
        self._idle: list[RunState] = []
        memory = MemoryPlanner(plan)
        shapes = [evaluator(shape, plan.symbols) for shape in plan.output_shapes]
        self._geometry = lru_cache(maxsize=64)(
            lambda sizes: (memory.layout(sizes), [shape(*sizes) for shape in shapes])
        )

    def run(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        layout, shapes = self._geometry(sizes)
        try:
            state = self._idle.pop()
        except IndexError:
            state = self._loaded.new_state()
        # A state that raises may be half-way through a run, so it is not used again.
        outputs, status = state.run(layout, inputs, sizes, shapes)
        self._idle.append(state)
        if status:
            error, message = self._faults[status - 1]
            raise error(message)
        return outputs

    def report(self, sizes: tuple[int, ...]) -> PlanReport:
        return PlanReport(tuple(self._loaded.launches(sizes)), self._weight_bytes, self._geometry(sizes)[0].arena_bytes)
