"""Runs primitives with numpy, as a flat list of prepared calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from weakref import WeakValueDictionary

import numpy as np

from gpuep.ir.composites import decompose
from gpuep.ir.dtypes import Array
from gpuep.ir.evaluate import evaluate_constant, prepare
from gpuep.ir.graph import Graph, Value, is_weight
from gpuep.ir.optimize import optimize
from gpuep.ir.rewrite import rewrite
from gpuep.ir.sizes import Size, substitute
from gpuep.plan.report import LaunchReport, PlanReport
from gpuep.plan.tensor import Tensor, to_host
from gpuep.providers.execution import Executable, ExecutionProvider


class NumpyProvider(ExecutionProvider):
    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__("CPUExecutionProvider", options)
        self._weights: WeakValueDictionary[str | None, Array] = WeakValueDictionary()

    def compile(self, graph: Graph) -> Executable:
        graph = rewrite(optimize(graph, "fp32"), lambda value, _: decompose(value))
        return NumpyExecutable(graph, self._weight)

    def _weight(self, value: Value) -> Array:
        if (array := self._weights.get(value.key)) is None:
            array = self._weights[value.key] = np.asarray(evaluate_constant(value), order="C")
        return array


class NumpyExecutable(Executable):
    def __init__(self, graph: Graph, load_weight: Callable[[Value], Array]) -> None:
        values = list(dict.fromkeys([*graph.inputs, *graph.values()]))
        slots = {value: slot for slot, value in enumerate(values)}
        self._initial = [load_weight(value) if is_weight(value) else None for value in values]
        self._steps = [value for value in values if value.primitive != "input" and not is_weight(value)]
        last_reader = {operand: value for value in self._steps for operand in value.inputs}
        self._wiring = [
            (
                slots[value],
                [slots[operand] for operand in value.inputs],
                [slots[each] for each in value.inputs if last_reader[each] is value and each not in graph.outputs],
            )
            for value in self._steps
        ]
        self._outputs = [slots[value] for value in graph.outputs]
        self._calls = lru_cache(maxsize=16)(partial(_prepare_all, self._steps, graph.symbols))

    def run(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        arrays = self._initial.copy()
        arrays[: len(inputs)] = map(to_host, inputs)
        with np.errstate(all="ignore"):
            for call, (result, operands, dead) in zip(self._calls(sizes), self._wiring, strict=True):
                arrays[result] = call(*[arrays[slot] for slot in operands])
                for slot in dead:
                    arrays[slot] = None
        # A result may be a view of a feed, a weight or another result.
        return [np.array(arrays[slot], order="C") for slot in self._outputs]

    def report(self, sizes: tuple[int, ...]) -> PlanReport:
        launches = tuple(LaunchReport(value.operation, value.origins, library="numpy") for value in self._steps)
        return PlanReport(launches, sum(array.nbytes for array in self._initial if array is not None), 0)


def _prepare_all(steps: list[Value], symbols: list[str], sizes: tuple[int, ...]) -> list[Callable[..., Array]]:
    known = dict(zip(symbols, sizes, strict=True))

    @cache
    def resolve(size: Size) -> int:
        number = substitute(size, known)
        assert isinstance(number, int)
        return number

    return [prepare(value, resolve) for value in steps]
