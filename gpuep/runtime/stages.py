"""A model runs as a chain of stages, nearly always one. A stage ends where the host must look at data to go on.

Each stage keeps compiled variants, and a run takes the first whose assumptions hold.
"""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gpuep import debug, errors
from gpuep.ir import guards
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size
from gpuep.model.inputs import Assumptions, Knowledge, Pattern, Tensors
from gpuep.model.lower import Lowering, Task, Weights
from gpuep.model.partition import needed_tasks, offer_groups, partition
from gpuep.model.placement import Place, Placer
from gpuep.ops.node import Node, Subgraph
from gpuep.providers.factory import CPU
from gpuep.runtime import steering
from gpuep.runtime.assembly import Assembler, settle_lifetimes
from gpuep.runtime.steps import Deliver, Execution, RunPlan, Sizes, Steer, Step, Table

MOST_VARIANTS = 32


@dataclass(frozen=True)
class Setting:
    """What all the stages of a program share."""

    placer: Placer
    weights: Weights
    allow_fallback: bool
    rehearsal: bool = False  # Nodes are only placed. What has to run on the way does so on numpy.
    kernels: dict[Hashable, Any] = field(default_factory=dict)  # Whatever providers make once for a node.
    steerings: "WeakValueDictionary[Hashable, Any]" = field(default_factory=WeakValueDictionary)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def is_fallback(self, place: Place) -> bool:
        return bool(place.refusals) and self.placer.providers[place.rank].name == CPU


@dataclass(frozen=True)
class Goal:
    """What a chain of stages is for: the outputs of a run, or those of one turn of a loop."""

    wanted: Sequence[str]
    on_host: Collection[str]
    for_caller: bool
    # Variants that leave the same work to do share the stage that does it.
    stages: "WeakValueDictionary[Hashable, Stage]" = field(default_factory=WeakValueDictionary)


@dataclass(eq=False)
class Variant:
    assumptions: Assumptions
    steps: Sequence[Step]
    places: Mapping[Node, Place | None]  # None for a node that costs a run nothing.
    successor: "Stage | None"

    def __post_init__(self) -> None:
        self.match = self.assumptions.matcher()
        self.sole_plan: RunPlan | None = None  # Set if it alone gives the caller's outputs, in order.

    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        for step in self.steps:
            step.run(tensors, sizes, execution)
            for name in step.dead:
                tensors.pop(name, None)


def needed_nodes(
    nodes: Sequence[Node], wanted: Iterable[str], present: Callable[[str], bool]
) -> tuple[list[Node], dict[str, None]]:
    """The nodes that the wanted names need, and every name that they or the caller read."""
    read, kept = dict.fromkeys(wanted), []
    for node in reversed(nodes):
        if any(name in read and not present(name) for name in node.outputs):
            kept.append(node)
            read |= dict.fromkeys(filter(None, (*node.inputs, *node.captures)))
    return kept[::-1], read


class Stage:
    def __init__(
        self, setting: Setting, goal: Goal, nodes: Sequence[Node], knowledge: Knowledge, depth: int = 0
    ) -> None:
        self.setting, self.goal, self.nodes, self.knowledge, self.depth = setting, goal, nodes, knowledge, depth
        self.variants: list[Variant] = []

    @classmethod
    def first(cls, setting: Setting, goal: Goal, nodes: Sequence[Node], knowledge: Knowledge) -> "Stage":
        return cls(setting, goal, needed_nodes(nodes, goal.wanted, setting.weights.arrays.__contains__)[0], knowledge)

    def select(self, tensors: Tensors) -> tuple[Variant, Sizes]:
        variants = self.variants
        for variant in variants:
            if (sizes := variant.match(tensors)) is not None:
                return variant, sizes
        with self.setting.lock:
            if self.variants is variants:
                variant = self._compile(tensors)
                assert variant.match(tensors) is not None
                self.variants = [variant, *variants[: MOST_VARIANTS - 1]]
        return self.select(tensors)

    def run(self, tensors: Table, execution: Execution) -> list[Any]:
        """Run this stage and those after it. `tensors` is used up."""
        stage: Stage | None = self
        while stage is not None:
            if execution.run is not None:
                execution.run.check()
            variant, sizes = stage.select(tensors)
            if execution.observe is not None:
                execution.observe(variant, sizes)
            variant.run(tensors, sizes, execution)
            stage = variant.successor
        return [tensors[name] for name in self.goal.wanted]

    def foresee(self, tensors: Tensors) -> list[tuple[list[int], np.dtype[Any]] | None]:
        """The shape and type that each wanted tensor would have, where that is known without running anything."""
        with self.setting.lock:
            lowering = self._lower(tensors)
        values = [lowering.value(name) if lowering.has(name) else None for name in self.goal.wanted]
        return [(guards.hints(each.shape), each.dtype) if isinstance(each, Value) else None for each in values]

    def _lower(self, tensors: Tensors) -> Lowering:
        solved: Mapping[str, Size] = {}
        while True:
            lowering = Lowering(tensors, self.setting.weights, self.knowledge, self.setting.placer, solved)
            lowering.lower(self.nodes)
            if lowering.outdated:
                solved = {}
            elif solved or not lowering.builder.guards.solved:
                return lowering
            else:
                solved = lowering.builder.guards.solved

    def _compile(self, tensors: Tensors) -> Variant:
        with debug.timed("lowering"):
            lowering = self._lower(tensors)
        goal = self.goal
        results = {name for task in lowering.tasks for name in task.results}
        waiting, read = needed_nodes(lowering.waiting, goal.wanted, lambda name: False)
        answers = [
            name for node in waiting for name in lowering.answers.get(node, ()) if name in results or name in tensors
        ]
        live = [name for name in (*read, *answers) if name in results or lowering.has(name)]
        constants = {name: value for name in live if waiting and (value := self._constant(lowering, name)) is not None}
        # Weights are at hand in every stage, and constants are handed to the next one as it is made.
        kept = dict.fromkeys(
            name
            for name in live
            if not waiting or name in tensors or (name not in constants and name not in self.setting.weights.arrays)
        )
        for name in kept:
            if name not in tensors and name not in results:
                lowering.value(name)
        successor = self._successor(lowering, waiting, kept, constants, answers) if waiting else None
        tasks = needed_tasks(lowering.tasks, kept)
        offer_groups(lowering, tasks)
        self._check_places(tasks)
        steps = self._assemble(lowering, tasks, kept, answers)
        places: dict[Node, Place | None] = dict.fromkeys([*lowering.settled, *(task.node for task in lowering.tasks)])
        places |= {task.node: task.place for task in tasks}
        variant = Variant(lowering.inputs.assumptions, steps, places, successor)
        if not waiting and len(steps) == 1 and isinstance(steps[0], RunPlan) and steps[0].outputs == list(goal.wanted):
            variant.sole_plan = steps[0]
        return variant

    def _assemble(
        self, lowering: Lowering, tasks: Sequence[Task], kept: Collection[str], answers: Sequence[str]
    ) -> list[Step]:
        setting, goal, steer = self.setting, self.goal, partial(self._steer, lowering)
        assembler = Assembler(lowering, kept, {*goal.on_host, *answers}, setting.kernels, steer, setting.rehearsal)
        steps = assembler.assemble(partition(tasks))
        if goal.for_caller:
            # A plan's outputs are the caller's own, and so are those that an earlier stage has delivered.
            own = {name for step in steps if isinstance(step, RunPlan) for name in step.outputs}
            own.update(lowering.tensors if self.depth else ())
            if borrowed := [name for name in dict.fromkeys(goal.wanted) if name in kept and name not in own]:
                steps.append(Deliver(borrowed, borrowed))
        settle_lifetimes(steps, lowering.tensors, kept)
        return steps

    def _constant(self, lowering: Lowering, name: str) -> Value | None:
        """What a name stands for, if it is a constant that the model's weights do not hold as it is."""
        if name in lowering.tensors or name in self.setting.weights.arrays:
            return None
        value = lowering.values.get(name) or self.knowledge.constants.get(name)
        return value if isinstance(value, Value) and value.key is not None else None

    def _check_places(self, tasks: Sequence[Task]) -> None:
        def listing(tasks: Iterable[Task]) -> str:
            return "; ".join(dict.fromkeys(f"{task.node}: {', '.join(task.place.refusals)}" for task in tasks))

        if homeless := [task for task in tasks if task.place.rank == len(self.setting.placer.providers)]:
            raise errors.NotImplemented(f"No provider runs {listing(homeless)}.")
        host = [task for task in tasks if self.setting.is_fallback(task.place)]
        if host and not self.setting.allow_fallback:
            raise errors.Fail(
                "some nodes cannot run on the chosen provider, and session.disable_cpu_ep_fallback is set: "
                + listing(host)
            )

    def _pattern(self, sizes: Sequence[Size]) -> Pattern:
        # Equal labels stand for equal sizes, so those of two stages must not meet by accident.
        return tuple(size if isinstance(size, int) else f"\0{id(self)} {size}" for size in sizes)

    def _inherited(self, lowering: Lowering, names: Iterable[str], constants: dict[str, Value]) -> Knowledge:
        """What this stage can tell another about some tensors."""
        knowledge = Knowledge(constants=constants)
        for name in names:
            value = lowering.values.get(name)
            if isinstance(value, Value):
                knowledge.patterns[name] = self._pattern(value.shape)
                if value.primitive == "sizes":
                    knowledge.reads[name] = self._pattern(value.attributes["entries"])
                continue
            if name in self.knowledge.patterns:
                knowledge.patterns[name] = self.knowledge.patterns[name]
            if name in self.knowledge.reads:
                knowledge.reads[name] = self.knowledge.reads[name]
        return knowledge

    def _successor(
        self,
        lowering: Lowering,
        nodes: Sequence[Node],
        present: Collection[str],
        constants: dict[str, Value],
        answers: Sequence[str],
    ) -> "Stage":
        key = (tuple(nodes), frozenset(present), frozenset((name, value.key) for name, value in constants.items()))
        if (stage := self.goal.stages.get(key)) is None:
            knowledge = self._inherited(lowering, present, constants)
            knowledge.reads |= dict.fromkeys(answers)
            stage = self.goal.stages[key] = Stage(self.setting, self.goal, nodes, knowledge, self.depth + 1)
        return stage

    def _steer(self, lowering: Lowering, task: Task) -> Steer:
        node, setting = task.node, self.setting
        constants = {name: value for name in node.captures if (value := self._constant(lowering, name)) is not None}
        captures = [
            name
            for name in dict.fromkeys(node.captures)
            if name in lowering.tensors or (name not in constants and name not in setting.weights.arrays)
        ]
        key = (node, *captures, *((name, value.key) for name, value in constants.items()))
        if (function := setting.steerings.get(key)) is None:
            outer = self._inherited(lowering, [*captures, *filter(None, node.inputs)], constants)

            def make_body(graph: Subgraph, like: Mapping[str, str], on_host: Collection[str]) -> Stage:
                patterns = {name: outer.patterns[source] for name, source in like.items() if source in outer.patterns}
                reads = {name: pattern for name, pattern in outer.reads.items() if name in captures}
                knowledge = replace(outer, patterns=outer.patterns | patterns, reads=reads)
                return Stage.first(setting, Goal(graph.outputs, on_host, for_caller=False), graph.nodes, knowledge)

            home = setting.placer.providers[setting.placer.home]
            function = setting.steerings[key] = steering.create(node, make_body, home)
        inputs = [*filter(None, node.inputs), *captures]
        return Steer(inputs, node.outputs, node, captures, function)
