"""Evaluates a step in blocks that stay in the cache, in place where an operand is spent."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuep.ir.dtypes import Array, arithmetic_type
from gpuep.ir.evaluate import prepare
from gpuep.ir.functions import FUNCTIONS
from gpuep.ir.graph import Value
from gpuep.ir.simplify import unbroadcast, uniform_content
from gpuep.ir.sizes import Size
from gpuep_numpy.steps import Step, operands

BLOCK = 2**15  # Elements.
Resolve = Callable[[Size], int]


def ufunc(value: Value) -> Callable[..., Array] | None:
    """The one numpy call that computes a value, which then takes `out`."""
    if value.primitive != "elementwise" or any(arithmetic_type(each.dtype) != each.dtype for each in value.inputs):
        return None
    function = np.divide if value.operation == "divide" and value.dtype.kind == "f" else FUNCTIONS[value.operation]
    return function if isinstance(function, np.ufunc) and value.inputs[0].dtype.kind == "f" and value.rank else None


def _bounded(value: Value) -> Callable[..., Array] | None:
    """numpy's minimum and maximum are three times slower than its clip where one side is a single number."""
    bound = uniform_content(value.inputs[1]) if value.operation in ("minimum", "maximum") and ufunc(value) else None
    if bound is None or math.isnan(bound) or unbroadcast(value.inputs[1]).size != 1:
        return None
    low, high = map(value.dtype.type, (bound, math.inf) if value.operation == "maximum" else (-math.inf, bound))
    return lambda x, _, out=None: x.clip(low, high, out=out)


def _blocks(shape: Sequence[int], leading: int) -> Iterator[tuple[slice, ...]]:
    axis = next((axis for axis in range(leading) if math.prod(shape[axis + 1 :]) <= BLOCK), leading - 1)
    count = max(1, BLOCK // math.prod(shape[axis + 1 :]))
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], count):
            yield (*(slice(at, at + 1) for at in outer), slice(start, start + count))


class Blocked:
    def __init__(self, step: Step, resolve: Resolve) -> None:
        self._domain, self._leading = tuple(map(resolve, step.domain)), step.leading
        slots = {value: slot for slot, value in enumerate([*step.inputs, *step.values])}
        last_reader = {operand: value for value in step.values for operand in operands(value)}
        homes = {value: slots[value] for value in step.own}  # The input whose memory holds a value.
        writable = {*step.own, *step.values} - set(step.outputs)
        self._program: list[tuple[Callable[..., Array], list[int], int | None]] = []
        for value in step.values:
            function, target = _bounded(value) or ufunc(value), None
            for operand in operands(value) if function else ():
                fits = (operand.shape, operand.dtype) == (value.shape, value.dtype)
                if fits and operand in writable and last_reader[operand] is value:
                    target = slots[operand]
                    if operand in homes:
                        homes[value] = homes[operand]
                    break
            self._program.append((function or prepare(value, resolve), [slots[e] for e in operands(value)], target))
        self._outputs = [
            (slots[value], homes.get(value), tuple(map(resolve, value.shape)), value.dtype) for value in step.outputs
        ]

    def __call__(self, *inputs: Array) -> list[Array]:
        leading = self._domain[: self._leading]
        # A single number is read as it is. Any other input gets a part for every block.
        stretched = [
            each
            if each.size == 1 or each.shape[: len(leading)] == leading
            else np.broadcast_to(each, (*leading, *each.shape[len(leading) :]))
            for each in inputs
        ]
        results = [np.empty(shape, dtype) if home is None else inputs[home] for _, home, shape, dtype in self._outputs]
        for block in _blocks(self._domain, self._leading):
            arrays: list[Any] = [each if each.size == 1 else each[block] for each in stretched]
            for function, arguments, target in self._program:
                given = [arrays[slot] for slot in arguments]
                arrays.append(function(*given) if target is None else function(*given, out=arrays[target]))
            for result, (slot, home, _, _) in zip(results, self._outputs, strict=True):
                if home is None:
                    result[block] = arrays[slot]
        return results
