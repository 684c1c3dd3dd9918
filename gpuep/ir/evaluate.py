"""The primitives in numpy: their definition, the constant folder and the body of the numpy provider."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir.cells import Cell
from gpuep.ir.custom import evaluate_custom
from gpuep.ir.dtypes import FLOAT64, Array, DType, arithmetic_type, is_float
from gpuep.ir.functions import FUNCTIONS
from gpuep.ir.graph import Value, topological
from gpuep.ir.sizes import Expression, Size

Integers = tuple[int, ...]
Subscript = tuple[Any, ...]


def index_fault(value: Value) -> str:
    return f"node {', '.join(map(repr, value.origins))}: an index is out of range"


def _wide(x: Array) -> Array:
    return x.astype(arithmetic_type(x.dtype), copy=False)


def _elementwise(*operands: Array, function: str, dtype: DType, **_: Any) -> Array:
    return np.asarray(FUNCTIONS[function](*map(_wide, operands)), dtype)


def _slice(x: Array, *, starts: Integers, steps: Integers, shape: Integers, **_: Any) -> Array:
    onward: Subscript = (*map(slice, starts, [None] * x.ndim, steps), ...)
    kept: Subscript = (*map(slice, shape), ...)
    return x[onward][kept]


def _pad(x: Array, *, before: Integers, shape: Integers, fill: float = 0, **_: Any) -> Array:
    result = np.full(shape, fill, x.dtype)
    result[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
    return result


def _window(x: Array, *, strides: Integers, dilations: Integers, shape: Integers, **_: Any) -> Array:
    steps = (
        step * factor for factors in (strides, dilations) for step, factor in zip(x.strides[1:-1], factors, strict=True)
    )
    return as_strided(x, shape, (x.strides[0], *steps, x.strides[-1]), writeable=False)


def _gather(x: Array, *indices: Array, axis: int, **_: Any) -> Array:
    places: Subscript = (*[slice(None)] * axis, *indices, ...)
    return x[places]


def _scatter(x: Array, updates: Array, *indices: Array, axis: int, function: str | None, **_: Any) -> Array:
    result = _wide(x).copy()
    places: Subscript = (*[slice(None)] * axis, *indices)
    if function is None:
        result[places] = _wide(updates)
    else:
        getattr(np, function).at(result, places, _wide(updates))
    return result.astype(x.dtype, copy=False)


def _reduce(x: Array, *, function: str, axes: Integers, dtype: DType, **_: Any) -> Array:
    return np.asarray(getattr(np, function).reduce(_wide(x), axes, keepdims=True), dtype)


def _scan(x: Array, *, function: str, axis: int, dtype: DType, **_: Any) -> Array:
    return np.asarray(getattr(np, function).accumulate(_wide(x), axis), dtype)


def _sort_order(x: Array, *, descending: bool, shape: Integers, **_: Any) -> Array:
    if not descending:
        return np.argsort(_wide(x), stable=True)[..., : shape[-1]]
    # Reversed on the way in and on the way out, equal elements keep their order.
    order: Array = x.shape[-1] - 1 - np.argsort(_wide(x)[..., ::-1], stable=True)[..., ::-1][..., : shape[-1]]
    return order


def _recurrence(
    inputs: Array,
    weights: Array,
    lengths: Array,
    *rest: Array,
    cell: Cell,
    backward: Integers,
    shape: Integers,
    **_: Any,
) -> Array:
    steps, batch, directions = inputs.shape[:3]
    units, shortest, result = shape[-1], lengths.min(), np.zeros(shape, inputs.dtype)
    gates = inputs.reshape(steps, batch, directions, cell.gates, units).transpose(2, 0, 3, 1, 4)

    def apply(function: str, *operands: Array) -> Array:
        return FUNCTIONS[function](*operands)

    def multiply(matrix: Array, state: Array, start: int, stop: int) -> list[Array]:
        sums = state @ matrix[:, start * units : stop * units]
        return [sums[:, gate * units : (gate + 1) * units] for gate in range(stop - start)]

    for direction, is_backward in enumerate(backward):
        states, extras = ([each[direction] for each in part] for part in (rest[: cell.states], rest[cell.states :]))
        product = partial(multiply, _wide(weights[direction]))
        for time in range(lengths.max())[:: -1 if is_backward else 1]:
            advanced = cell.run(apply, gates[direction, time], states, extras, product)
            if time < shortest:
                states, result[time, direction] = advanced, advanced[0]
            else:
                running = (time < lengths)[:, None]
                states = [np.where(running, new, old) for new, old in zip(advanced, states, strict=True)]
                result[time, direction] = np.where(running, advanced[0], 0)
        result[steps:, direction] = states
    return result


def _for_blas(x: Array) -> Array:
    """BLAS has no narrow floats and no integers, but float64 holds sums of 8-bit products exactly."""
    return x.astype(FLOAT64) if x.dtype.itemsize == 1 and not is_float(x.dtype) else _wide(x)


def _finish(sums: Array, bias: Array | None, shape: Integers, dtype: DType) -> Array:
    sums = sums.reshape(shape)
    if bias is not None:
        sums += _wide(bias)
    return sums.astype(dtype, copy=False)


def _matmul(left: Array, right: Array, bias: Array | None = None, *, shape: Integers, dtype: DType) -> Array:
    if right.ndim == 2:
        left = left.reshape(-1, left.shape[-1])
    return _finish(_for_blas(left) @ _for_blas(right), bias, shape, dtype)


def _conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    before: Integers,
    after: Integers,
    groups: int,
    shape: Integers,
    dtype: DType,
    **geometry: Any,
) -> Array:
    x, weights = _for_blas(x), _for_blas(weights)
    if any(before) or any(after):
        padded = (x.shape[0], *map(sum, zip(x.shape[1:-1], before, after, strict=True)), x.shape[-1])
        x = _pad(x, before=(0, *before, 0), shape=padded)
    kernel = weights.shape[:-2]
    windows = _window(x, shape=(*shape[:-1], *kernel, x.shape[-1]), **geometry)
    if groups == shape[-1] == x.shape[-1]:
        sums = sum(windows[(..., *tap, slice(None))] * weights[tap] for tap in np.ndindex(kernel))
        return _finish(np.asarray(sums), bias, shape, dtype)
    rows, taps = math.prod(shape[:-1]), math.prod(kernel)
    left = windows.reshape(rows, taps, groups, -1).transpose(2, 0, 1, 3).reshape(groups, rows, -1)
    right = weights.reshape(-1, groups, shape[-1] // groups).transpose(1, 0, 2)
    return _finish((left @ right).transpose(1, 0, 2), bias, shape, dtype)


_PRIMITIVES: dict[str, Callable[..., Array]] = {
    "constant": lambda array, **_: array,
    "sizes": lambda entries, shape, dtype: np.array(entries, dtype).reshape(shape),
    "iota": lambda shape, dtype: np.arange(shape[0], dtype=dtype),
    "elementwise": _elementwise,
    "cast": lambda x, dtype, **_: x.astype(dtype),
    "bitcast": lambda x, dtype, **_: x.view(dtype),
    "reshape": lambda x, shape, **_: x.reshape(shape),
    "transpose": lambda x, order, **_: x.transpose(order),
    "broadcast": lambda x, shape, **_: np.broadcast_to(x, shape),
    "slice": _slice,
    "pad": _pad,
    "concat": lambda *parts, axis, **_: np.concatenate(parts, axis),
    "window": _window,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "scan": _scan,
    "sort_order": _sort_order,
    "recurrence": _recurrence,
    "matmul": _matmul,
    "conv": _conv,
    "custom": evaluate_custom,
}


def prepare(value: Value, resolve: Callable[[Size], int]) -> Callable[..., Array]:
    """A function from the input arrays to the value's. It may return a view of an input."""

    def settle(setting: Any) -> Any:
        if isinstance(setting, tuple):
            return tuple(map(settle, setting))
        return resolve(setting) if isinstance(setting, Expression) else setting

    settings = {name: settle(setting) for name, setting in value.attributes.items()}
    function = partial(_PRIMITIVES[value.primitive], shape=settle(value.shape), dtype=value.dtype, **settings)
    if value.primitive not in ("gather", "scatter"):
        return function

    def checked(*arrays: Array) -> Array:
        try:
            return function(*arrays)
        except IndexError as error:
            raise InvalidArgument(f"{index_fault(value)} ({error})") from None

    return checked


def evaluate_constant(value: Value) -> Array:
    if value.primitive == "constant":
        array: Array = value.attributes["array"]
        return array
    order = topological([value])
    readers = Counter(operand for each in order for operand in each.inputs)
    arrays: dict[Value, Array] = {}
    with np.errstate(all="ignore"):
        for each in order:
            arrays[each] = prepare(each, guards.hint)(*(arrays[operand] for operand in each.inputs))
            for operand in each.inputs:
                readers[operand] -= 1
                if not readers[operand]:
                    del arrays[operand]
    return arrays[value]
