"""Reverse-mode differentiation of primitives, in primitives."""

import math
from collections.abc import Callable, Sequence

from gpuep import errors
from gpuep.ir import primitives as p
from gpuep.ir.composites import decompose
from gpuep.ir.dtypes import is_float
from gpuep.ir.graph import Operand, Value, topological
from gpuep.ir.sizes import total

_TANH_SCALE = math.sqrt(2 / math.pi)


def _is(comparison: str, left: Value, right: Operand) -> Value:
    return p.cast(p.apply(comparison, left, right), left.dtype)


def _gelu_slope(_: Value, x: Value) -> Value:
    return (1 + p.apply("erf", x * math.sqrt(0.5))) * 0.5 + x * p.apply("exp", x * x * -0.5) / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(_: Value, x: Value) -> Value:
    curve = p.apply("tanh", x * (1 + x * x * 0.044715) * _TANH_SCALE)
    return (1 + curve + x * (1 - curve * curve) * (1 + x * x * (3 * 0.044715)) * _TANH_SCALE) * 0.5


# For each operand, the slope as a function of the result and the operands. A tie goes to the second operand.
_SLOPES: dict[str, Sequence[Callable[..., Operand]]] = {
    "floor": [lambda *_: 0],
    "ceil": [lambda *_: 0],
    "rint": [lambda *_: 0],
    "add": [lambda *_: 1, lambda *_: 1],
    "subtract": [lambda *_: 1, lambda *_: -1],
    "multiply": [lambda y, a, b: b, lambda y, a, b: a],
    "divide": [lambda y, a, b: 1 / b, lambda y, a, b: -y / b],
    "remainder": [lambda y, a, b: 1, lambda y, a, b: (y - a) / b],
    "power": [lambda y, a, b: b * p.apply("power", a, b - 1), lambda y, a, b: y * p.apply("log", a)],
    "minimum": [lambda y, a, b: _is("less", a, b), lambda y, a, b: _is("less_equal", b, a)],
    "maximum": [lambda y, a, b: _is("less", b, a), lambda y, a, b: _is("less_equal", a, b)],
    "negative": [lambda *_: -1],
    "abs": [lambda y, x: _is("less", -x, 0) - _is("less", x, 0)],
    "sqrt": [lambda y, x: 0.5 / y],
    "exp": [lambda y, x: y],
    "expm1": [lambda y, x: y + 1],
    "log": [lambda y, x: 1 / x],
    "log1p": [lambda y, x: 1 / (1 + x)],
    "sin": [lambda y, x: p.apply("cos", x)],
    "cos": [lambda y, x: -p.apply("sin", x)],
    "tan": [lambda y, x: 1 + y * y],
    "asin": [lambda y, x: 1 / p.apply("sqrt", 1 - x * x)],
    "acos": [lambda y, x: -1 / p.apply("sqrt", 1 - x * x)],
    "atan": [lambda y, x: 1 / (1 + x * x)],
    "sinh": [lambda y, x: p.apply("cosh", x)],
    "cosh": [lambda y, x: p.apply("sinh", x)],
    "tanh": [lambda y, x: 1 - y * y],
    "asinh": [lambda y, x: 1 / p.apply("cosh", y)],
    "acosh": [lambda y, x: 1 / p.apply("sinh", y)],
    "atanh": [lambda y, x: 1 / (1 - x * x)],
    "erf": [lambda y, x: p.apply("exp", -x * x) * (2 / math.sqrt(math.pi))],
    "sigmoid": [lambda y, x: y * (1 - y)],
    "gelu": [_gelu_slope],
    "gelu_tanh": [_gelu_tanh_slope],
}


def gradients(result: Value, variables: Sequence[Value], seed: Value) -> list[Value]:
    """The gradients of the sum of `result * seed`. The variables must be inputs, which nothing simplifies away."""
    order, varying = topological([result]), set(variables)
    for value in order:
        if is_float(value.dtype) and not varying.isdisjoint(value.inputs):
            varying.add(value)
    sums = {result: seed}
    for value in reversed(order):
        for position, operand in enumerate(value.inputs):
            if value in sums and operand in varying:
                part = p.cast(_pull_back(value, position, sums[value]), operand.dtype)
                sums[operand] = sums[operand] + part if operand in sums else part
    return [sums.get(each) or p.full(each.builder, each.shape, 0, each.dtype) for each in variables]


def substitute(results: Sequence[Value], replacements: dict[Value, Value]) -> list[Value]:
    """The same computations, with other values in the place of some inputs."""
    done = dict(replacements)
    for value in topological(results):
        if any(operand in done for operand in value.inputs):
            operands = [done.get(operand, operand) for operand in value.inputs]
            done[value] = value.builder.add(value.primitive, operands, value.shape, value.dtype, **value.attributes)
    return [done.get(result, result) for result in results]


def _sum_to(x: Value, model: Value) -> Value:
    """The opposite of broadcasting."""
    shape = (*(1,) * (x.rank - model.rank), *model.shape)
    return p.reshape(p.reduce("add", x, [axis for axis, size in enumerate(shape) if size == 1]), model.shape)


def _pull_back(value: Value, position: int, gradient: Value) -> Value:
    """What a value's gradient adds to that of one operand."""
    x, settings, builder = value.inputs[position], value.attributes, value.builder
    match value.primitive, settings.get("function"):
        case "elementwise", "where":
            return p.apply("where", value.inputs[0], *((gradient, 0) if position == 1 else (0, gradient)))
        case "elementwise", _:
            return gradient * _SLOPES[value.operation][position](value, *value.inputs)
        case "cast" | "reshape", _:
            return p.reshape(gradient, x.shape)
        case "transpose", _:
            return p.transpose(gradient, [settings["order"].index(axis) for axis in range(x.rank)])
        case "broadcast", _:
            return _sum_to(gradient, x)
        case "pad", _:
            return p.strided_slice(gradient, settings["before"], x.shape, [1] * x.rank)
        case "concat", _:
            axis = settings["axis"]
            return p.narrow(gradient, axis, total(part.shape[axis] for part in value.inputs[:position]), x.shape[axis])
        case "slice" | "window" | "gather", _:
            # Done to the elements' numbers, the same thing tells where each one came from.
            numbers = p.reshape(p.iota(builder, x.size), x.shape)
            places = builder.add(value.primitive, (numbers, *value.inputs[1:]), value.shape, numbers.dtype, **settings)
            return p.reshape(p.scatter(p.full(builder, (x.size,), 0, x.dtype), [places], gradient, 0, "add"), x.shape)
        case "scatter", None | "add" as function:
            indices, axis = value.inputs[2:], settings["axis"]
            if position:
                return p.gather(gradient, indices, axis)
            return gradient if function else p.scatter(gradient, indices, builder.constant(0, x.dtype), axis)
        case "reduce", "add":
            return p.broadcast(gradient, x.shape)
        case "reduce", "minimum" | "maximum":
            chosen = _is("equal", x, value)
            return gradient * chosen / p.reduce("add", chosen, settings["axes"])
        case "reduce", "multiply":
            zero, axes = _is("equal", x, 0), settings["axes"]
            others_nonzero = _is("equal", p.reduce("add", zero, axes), zero)
            return gradient * others_nonzero * p.reduce("multiply", x + zero, axes) / (x + zero)
        case "scan", "add":
            axis = settings["axis"]
            size = x.shape[axis]
            return p.narrow(p.scan("add", p.narrow(gradient, axis, size - 1, size, -1), axis), axis, size - 1, size, -1)
        case "matmul" | "conv", _ if position == 2:
            return _sum_to(gradient, x)
        case "matmul", _:
            left, right = (p.move_axis(p.cast(each, gradient.dtype), -1, -2) for each in value.inputs[:2])
            return _sum_to(p.matmul(left, gradient) if position else p.matmul(gradient, right), x)
    return _through_plain_form(value, position, gradient)


def _through_plain_form(value: Value, position: int, gradient: Value) -> Value:
    builder, x = value.builder, value.inputs[position]
    variable = builder.input(x.shape, x.dtype)
    operands = (*value.inputs[:position], variable, *value.inputs[position + 1 :])
    copy = builder.add(value.primitive, operands, value.shape, value.dtype, **value.attributes)
    if (plain := _conv_as_matmul(copy) if value.primitive == "conv" else decompose(copy)) is None:
        raise errors.NotImplemented(f"gpuep has no derivative of {value.primitive}, in {', '.join(value.origins)}")
    return substitute(gradients(plain, [variable], gradient), {variable: x})[0]


def _conv_as_matmul(conv: Value) -> Value:
    """Without the bias."""
    (x, weights), settings, groups = conv.inputs[:2], conv.attributes, conv.attributes["groups"]
    padded = p.pad(x, (0, *settings["before"], 0), (0, *settings["after"], 0))
    windows = p.window(padded, weights.shape[:-2], settings["strides"], settings["dilations"])
    rows = conv.size // conv.shape[-1]
    left = p.reshape(p.move_axis(p.reshape(windows, (rows, -1, groups, weights.shape[-2])), 2, 0), (groups, rows, -1))
    right = p.move_axis(p.reshape(weights, (-1, groups, conv.shape[-1] // groups)), 1, 0)
    return p.reshape(p.move_axis(p.matmul(left, right, dtype=conv.dtype), 0, 1), conv.shape)
