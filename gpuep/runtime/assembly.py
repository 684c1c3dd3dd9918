"""Turns a lowered stage into steps: compiles each part on its provider, and settles where tensors live and how long."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from gpuep import debug
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.graph import Graph, Value
from gpuep.model.lower import SEED, Lowering, Task, is_free, part_name
from gpuep.model.partition import Part
from gpuep.model.placement import blame
from gpuep.ops.registry import Lowered, Opaque, TensorList
from gpuep.plan.report import PlanReport
from gpuep.plan.tensor import Tensor
from gpuep.providers.execution import Executable, ExecutionProvider, NodeGroup
from gpuep.providers.factory import CPU
from gpuep.providers.kernels import Kernel
from gpuep.providers.memory import OrtMemType
from gpuep.runtime import steps
from gpuep.runtime.steps import CallKernel, RunPlan, Step


class _Deferred(Executable):
    """Compiles only if it comes to be used."""

    def __init__(self, provider: ExecutionProvider, graph: Graph) -> None:
        self._executable = cache(partial(provider.compile, graph))

    def run(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        return self._executable().run(inputs, sizes)

    def report(self, sizes: tuple[int, ...]) -> PlanReport:
        return self._executable().report(sizes)


class Assembler:
    def __init__(
        self,
        lowering: Lowering,
        kept: Collection[str],
        on_host: Collection[str],
        kernels: dict[Hashable, Any],
        steer: Callable[[Task], steps.Steer],
        rehearsal: bool,
    ) -> None:
        """`kept` is what must be there after the last step. `kernels` holds what all variants of a model share."""
        self._lowering, self._kept, self._on_host, self._kernels, self._steer = lowering, kept, on_host, kernels, steer
        self._rehearsal = rehearsal
        self._providers = lowering.placer.providers
        self._symbols = list(lowering.builder.guards.hints)
        self._present = set(lowering.tensors)
        self._steps: list[Step] = []

    def assemble(self, parts: Sequence[Part]) -> list[Step]:
        lowering = self._lowering
        readers: dict[str, list[tuple[Part, Task]]] = {}
        for part in parts:
            for task in part:
                for name in task.inputs:
                    readers.setdefault(name, []).append((part, task))
        # The first lowering stands unless a plan would reach into work that lies outside it.
        stands = all(
            task.place.rank == lowering.placer.home if task.is_primitive else not any(task.results.values())
            for part in parts
            for task in part
        )
        for part in parts:
            outputs = [
                name
                for task in part
                for name, result in task.results.items()
                if not is_free(result)
                and (name in self._kept or any(other is not part for other, _ in readers.get(name, ())))
            ]
            if part[0].is_primitive:
                for task in part:
                    if not stands:
                        lowering.repeat(task)
                    elif task.is_question:
                        lowering.values |= {name: result for name, result in task.results.items() if result}
                resident = {name for name in outputs if self._stays(name, [task for _, task in readers.get(name, ())])}
                self._export(outputs, self._providers[part[0].place.rank], resident)
            elif part[0].steered:
                step = self._steer(part[0])
                self._export(step.inputs)
                self._add(step)
            else:
                self._add(self._call_kernel(part[0]) if part[0].place.kernel else self._call_group(part, outputs))
            for name in outputs:
                if name in lowering.values:
                    lowering.seal(name)
        self._export(self._kept)
        return self._steps

    def _stays(self, name: str, readers: Sequence[Task]) -> bool:
        """Whether a plan's output may be read on a device next."""

        def reads_on_device(task: Task) -> bool:
            if kernel := task.place.kernel:
                kinds = [kernel.input_mem_type(at) for at, each in enumerate(task.node.inputs) if each == name]
                if OrtMemType.DEFAULT not in kinds:
                    return False
            return self._providers[task.place.rank].device is not None

        return name not in self._on_host and (name in self._kept or any(map(reads_on_device, readers)))

    def _add(self, step: Step) -> None:
        self._steps.append(step)
        self._present.update(step.outputs)

    def _export(
        self, names: Collection[str], provider: ExecutionProvider | None = None, resident: Collection[str] = ()
    ) -> None:
        """Add the steps that put these into the run's tensors."""
        flat: dict[str, tuple[Lowered, bool]] = {}
        sequences = []
        for name in names:
            if name in self._present:
                continue
            lowered = self._lowering.value(name)
            if isinstance(lowered, TensorList):
                parts = {part_name(name, at): (each, name in resident) for at, each in enumerate(lowered.elements)}
                sequences.append(steps.MakeSequence(list(parts), [name]))
                flat |= parts
            else:
                flat[name] = lowered, name in resident
        computed = {}
        for name, (lowered, stays) in flat.items():
            if step := self._without_plan(name, lowered):
                self._add(step)
            else:
                assert isinstance(lowered, Value)
                computed[name] = lowered, stays
        if computed:
            assert provider is not None
            self._compile(computed, provider)
        for sequence in sequences:
            self._add(sequence)

    def _without_plan(self, name: str, lowered: Lowered) -> Step | None:
        if isinstance(lowered, Opaque):
            return steps.PutConstant((), [name], None) if lowered.absent else steps.Rename([lowered.name], [name])
        assert isinstance(lowered, Value)
        if lowered.primitive == "input":
            return steps.Rename([self._lowering.inputs.names[lowered]], [name])
        if lowered.primitive == "sizes" or 0 in lowered.shape:
            entries = lowered.attributes.get("entries", ())
            return steps.PutSizes((), [name], self._symbols, lowered.shape, lowered.dtype, entries)
        return None if lowered.key is None else steps.PutConstant((), [name], _constant(lowered))

    def _compile(self, computed: Mapping[str, tuple[Value, bool]], provider: ExecutionProvider) -> None:
        builder, outputs = self._lowering.builder, tuple(value for value, _ in computed.values())
        resident = frozenset(position for position, (_, stays) in enumerate(computed.values()) if stays)
        inputs = tuple(value for value in Graph(builder, (), outputs).values() if value.primitive == "input")
        graph = Graph(builder, inputs, outputs, resident)
        debug.report("graph", lambda: f"# lowered\n{graph}\n")
        names = [self._lowering.inputs.names[value] for value in inputs]
        if SEED in names:
            self._add(steps.MakeSeed((), [SEED]))
        with blame(provider, "compile"):
            executable = _Deferred(provider, graph) if self._rehearsal else provider.compile(graph)
        plan = RunPlan(names, list(computed), provider, executable)
        if self._rehearsal or provider.is_virtual:
            plan.understudy = _Deferred(next(each for each in self._providers if each.name == CPU), graph)
        self._add(plan)

    def _constant_value(self, name: str) -> Value | None:
        lowered = self._lowering.values.get(name)
        is_constant = isinstance(lowered, Value) and lowered.key is not None and name not in self._lowering.tensors
        return lowered if is_constant and isinstance(lowered, Value) else None

    def _call_kernel(self, task: Task) -> CallKernel:
        node, rank, definition = task.node, task.place.rank, task.place.kernel
        provider, registry = self._providers[rank], self._lowering.placer.registries[rank]
        assert registry is not None and definition is not None
        if (key := (node, rank, id(definition))) not in self._kernels:
            info = self._lowering.describe(node, task.results)
            with blame(provider, f"creating the kernel for {node}"):
                kernel = registry.create(definition, info)
                prepack = getattr(kernel, "prepack", lambda position, weight: False)
                packed = {at for at, weight in info.constants.items() if prepack(at, steps.read_only(weight))}
            self._kernels[key] = kernel, packed
        kernel, packed = self._kernels[key]
        inputs = ["" if position in packed else name for position, name in enumerate(node.inputs)]
        while inputs and not node.inputs[len(inputs) - 1]:
            inputs.pop()
        constants = {
            position: self._resident(value, steps.memory_for(provider, definition.input_mem_type(position)))
            for position, name in enumerate(inputs)
            if (value := self._constant_value(name))
        }
        self._export([name for position, name in enumerate(inputs) if name and position not in constants])
        return self._kernel_step([task], inputs, node.outputs, kernel, constants)

    def _resident(self, constant: Value, provider: ExecutionProvider | None) -> Any:
        if (key := (constant.key, provider and provider.device)) not in self._kernels:
            self._kernels[key] = steps.move(_constant(constant), provider)
        return self._kernels[key]

    def _call_group(self, part: Part, outputs: Sequence[str]) -> CallKernel:
        provider = self._providers[part[0].place.rank]
        inside = {name for task in part for name in task.results}
        read = dict.fromkeys(name for task in part for name in task.inputs if name not in inside)
        constants = {name: value for name in read if (value := self._constant_value(name))}
        inputs = tuple(name for name in read if name not in constants)
        key = (provider, *(task.node for task in part), inputs, tuple(outputs), *(c.key for c in constants.values()))
        if key not in self._kernels:
            nodes = tuple(self._lowering.describe(task.node, task.results) for task in part)
            arrays = {name: _constant(value) for name, value in constants.items()}
            group = NodeGroup(nodes, inputs, tuple(outputs), arrays, tuple(each.key for each in constants.values()))
            with blame(provider, "compile_group"):
                self._kernels[key] = provider.compile_group(group)
        self._export(inputs)
        return self._kernel_step(part, inputs, outputs, self._kernels[key], {})

    def _kernel_step(
        self, part: Part, inputs: Sequence[str], outputs: Sequence[str], kernel: Kernel, constants: Mapping[int, Any]
    ) -> CallKernel:
        expected = {
            name: (result.shape, result.dtype)
            for task in part
            for name, result in task.results.items()
            if name in outputs and isinstance(result, Value)
        }
        place, nodes = part[0].place, [task.node for task in part]
        provider = self._providers[place.rank]
        return CallKernel(inputs, outputs, provider, nodes, kernel, place.kernel, constants, self._symbols, expected)


def _constant(value: Value) -> Any:
    return steps.read_only(np.asarray(evaluate_constant(value)))


def settle_lifetimes(sequence: Sequence[Step], present: Collection[str], kept: Collection[str]) -> None:
    """Free each tensor after its last reader, and let that reader overwrite it if nothing else can see that."""
    last = dict.fromkeys(present, 0)
    for position, step in enumerate(sequence):
        last |= dict.fromkeys((*step.inputs, *step.outputs), position)
    dead: dict[int, list[str]] = {}
    for name, position in last.items():
        if name not in kept:
            dead.setdefault(position, []).append(name)
    private: set[str] = set()
    for position, step in enumerate(sequence):
        step.dead = dead.get(position, ())
        if isinstance(step, RunPlan):
            private.update(step.outputs)
            continue
        if isinstance(step, CallKernel):
            unseen = private.intersection(step.dead)
            step.disposable = {
                at for at, name in enumerate(step.inputs) if name in unseen and step.inputs.count(name) == 1
            }
            if step.definition is not None:
                aliased = {output for _, output in step.definition.aliases}
                private.update(name for at, name in enumerate(step.outputs) if at not in aliased)
        # Any step but a plan may have handed an input's memory on.
        private.difference_update(step.inputs)
