"""Runs primitives with numpy, as a flat list of prepared calls."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gpuep.ir import primitives as p
from gpuep.ir.composites import decompose
from gpuep.ir.dtypes import FLOAT32, Array
from gpuep.ir.evaluate import evaluate_constant, prepare
from gpuep.ir.graph import Graph, Value, is_weight
from gpuep.ir.indexing import without_reshape
from gpuep.ir.optimize import optimize
from gpuep.ir.rewrite import Readers, rewrite
from gpuep.ir.sizes import Size, product, substitute
from gpuep.plan import trace
from gpuep.plan.report import LaunchReport, PlanReport
from gpuep.plan.tensor import Tensor, to_host
from gpuep.providers.execution import Executable, ExecutionProvider
from gpuep_numpy.blocks import BLOCK, Blocked, ufunc
from gpuep_numpy.steps import Step, is_fresh, operands, order_steps

_NAME = "CPUExecutionProvider"
_EXACT_DEPTH = 1024  # float32 holds every sum of this many products of int8.
# A function, the slots of its arguments, that of its result or those of several, and the slots to clear.
_Call = tuple[Callable[..., Any], list[int], int | list[int], list[int]]


class NumpyProvider(ExecutionProvider):
    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(_NAME, options)
        self._weights: WeakValueDictionary[str | None, Array] = WeakValueDictionary()

    def compile(self, graph: Graph) -> Executable:
        return NumpyExecutable(rewrite(optimize(graph, "fp32"), _for_numpy), self._weight)

    def _weight(self, value: Value) -> Array:
        if (array := self._weights.get(value.key)) is None:
            array = self._weights[value.key] = np.asarray(evaluate_constant(value), order="C")
        return array


def _for_numpy(value: Value, _: Readers) -> Value | None:
    if value.primitive not in ("matmul", "conv"):
        return decompose(value)
    left, right, *bias = value.inputs
    if bias and value.dtype == FLOAT32:  # Apart, it joins the work that follows.
        return value.builder.add(value.primitive, (left, right), value.shape, FLOAT32, **value.attributes) + bias[0]
    depth = left.shape[-1]
    if value.primitive == "conv" or left.dtype != np.int8 or not isinstance(depth, int):
        return None
    for start in range(0, depth, _EXACT_DEPTH):
        count = min(_EXACT_DEPTH, depth - start)
        rows = p.cast(p.narrow(left, -1, start, count), FLOAT32)
        columns = p.cast(p.narrow(right, -2, start, count), FLOAT32, at_run_time=True)
        bias.append(p.cast(p.matmul(rows, columns), value.dtype))
    return sum(bias[1:], bias[0])


class NumpyExecutable(Executable):
    def __init__(self, graph: Graph, load_weight: Callable[[Value], Array]) -> None:
        self._steps, self._symbols = order_steps(graph), graph.symbols
        used = [value for step in self._steps for value in (*step.inputs, *step.values)]
        self._slots = {value: slot for slot, value in enumerate(dict.fromkeys([*graph.inputs, *used, *graph.outputs]))}
        self._initial = [load_weight(value) if is_weight(value) else None for value in self._slots][len(graph.inputs) :]
        # A result that may be a view of a feed, a weight or another result is copied.
        bases = [without_reshape(value) for value in graph.outputs]
        self._outputs = [
            (self._slots[value], None if is_fresh(base) and base not in bases[:position] else True)
            for position, (value, base) in enumerate(zip(graph.outputs, bases, strict=True))
        ]
        self._calls = lru_cache(maxsize=16)(_Preparer(self._steps, self._slots, self._symbols))

    def run(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        arrays: list[Any] = [*map(to_host, inputs), *self._initial]
        calls, all_calls = self._calls(sizes)
        if (watcher := trace.current.get()) is None:
            _run(all_calls, arrays)
        else:
            known = dict(zip(self._symbols, sizes, strict=True))
            for step, its_calls in zip(self._steps, calls, strict=True):
                with watcher.on_host(_NAME, *_describe(step), step.values[::-1], known):
                    _run(its_calls, arrays)
        return [np.array(arrays[slot], order="C", copy=copy) for slot, copy in self._outputs]

    def report(self, sizes: tuple[int, ...]) -> PlanReport:
        launches = tuple(LaunchReport(*_describe(step), library="numpy") for step in self._steps)
        return PlanReport(launches, sum(array.nbytes for array in self._initial if array is not None), 0)


def _describe(step: Step) -> tuple[str, tuple[str, ...]]:
    nodes = dict.fromkeys(origin for value in step.values for origin in value.origins)
    return step.values[-1].operation, tuple(nodes)


@np.errstate(all="ignore")
def _run(calls: Sequence[_Call], arrays: list[Any]) -> None:
    for function, arguments, results, spent in calls:
        computed = function(*[arrays[slot] for slot in arguments])
        if isinstance(results, int):
            arrays[results] = computed
        else:
            for slot, array in zip(results, computed, strict=True):
                arrays[slot] = array
        for slot in spent:
            arrays[slot] = None


class _Preparer:
    """Gives each step's calls at some sizes, and all of them in one list."""

    def __init__(self, steps: Sequence[Step], slots: Mapping[Value, int], symbols: Sequence[str]) -> None:
        self._steps, self._slots, self._symbols = steps, slots, symbols

    def __call__(self, sizes: tuple[int, ...]) -> tuple[list[list[_Call]], list[_Call]]:
        known = dict(zip(self._symbols, sizes, strict=True))

        @cache
        def resolve(size: Size) -> int:
            number = substitute(size, known)
            assert isinstance(number, int)
            return number

        calls = [self._prepare(step, resolve) for step in self._steps]
        return calls, [call for its_calls in calls for call in its_calls]

    def _prepare(self, step: Step, resolve: Callable[[Size], int]) -> list[_Call]:
        def slots(values: Sequence[Value]) -> list[int]:
            return [self._slots[value] for value in values]

        is_one_pass = len(step.values) == 1 and (ufunc(step.values[0]) or step.values[0].primitive != "elementwise")
        if step.leading and not is_one_pass and resolve(product(step.domain)) > BLOCK:
            return [(Blocked(step, resolve), slots(step.inputs), slots(step.outputs), slots(step.spent))]
        calls: list[_Call] = [
            (ufunc(value) or prepare(value, resolve), slots(operands(value)), self._slots[value], [])
            for value in step.values
        ]
        calls[-1][3].extend(slots([*step.spent, *(value for value in step.values if value not in step.outputs)]))
        return calls
