"""Turns small constant powers into products and roots, which cost a tenth as much."""

from collections.abc import Callable

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import is_float
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import number
from gpuep.ir.rewrite import Readers

_POWERS: dict[float | None, Callable[[Value], Value]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / p.apply("sqrt", x),
    0.5: lambda x: p.apply("sqrt", x),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def expand_power(value: Value, readers: Readers) -> Value | None:
    if value.operation != "power" or not is_float(value.dtype):
        return None
    expand = _POWERS.get(number(value.inputs[1]))
    return expand(value.inputs[0]) if expand else None
