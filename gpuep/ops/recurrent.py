"""RNN, GRU and LSTM. One matmul projects the inputs of all steps, and the time loop is one primitive."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.cells import Activation, Cell
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import INT64, arithmetic_type
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Shape
from gpuep.ops.registry import Context, choose, operator

_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# The defaults of the alpha and beta that each activation takes.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus"), ()),
    "affine": (1.0, 0.0),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}
_SIGMOID, _TANH = Activation("sigmoid"), Activation("tanh")


def _cells(cell: Cell, count: int, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Cell]:
    """One for each direction. The activations that take an alpha or a beta use them up in order."""
    if not names:
        return [cell] * count
    each = len(cell.activations)
    if len(names) < each * count:
        raise InvalidArgument(f"{each * count} activations are needed, not {len(names)}")
    supplies = (iter(alphas), iter(betas))
    activations = [
        Activation(name, *map(next, supplies, choose("an activation", name, _PARAMETERS)))
        for name in map(str.lower, names)
    ]
    return [replace(cell, activations=tuple(activations[at * each : (at + 1) * each])) for at in range(count)]


def _shaped(name: str, value: Value, shape: Shape) -> Value:
    if not guards.same_shape(value.shape, shape):
        raise InvalidArgument(f"{name} must have the shape {guards.hints(shape)}, not {guards.hints(value.shape)}")
    return p.reshape(value, shape)


def _one_step(cell: Cell, inputs: Value, weights: Value, states: list[Value], extras: list[Value]) -> list[Value]:
    """With no loop to keep in one kernel, plain products use the whole device."""
    units = weights.shape[1]

    def split(x: Value, gates: int) -> list[Value]:
        return [p.narrow(x, -1, gate * units, units) for gate in range(gates)]

    def multiply(state: Value, start: int, stop: int) -> list[Value]:
        columns = p.narrow(weights, -1, start * units, (stop - start) * units)
        return split(p.matmul(state, widen(columns)), stop - start)

    inputs = p.transpose(p.reshape(inputs, inputs.shape[1:]), (1, 0, 2))
    extras = [p.reshape(extra, (-1, 1, units)) for extra in extras]
    return cell.run(p.apply, split(inputs, cell.gates), states, extras, multiply)


def _all_steps(
    cell: Cell,
    backward: Sequence[bool],
    inputs: Value,
    weights: Value,
    lengths: Value | None,
    states: list[Value],
    extras: list[Value],
) -> list[Value]:
    """The hidden state of every step, and the last states."""
    steps, batch = inputs.shape[:2]
    if lengths is None and guards.equal(steps, 1):
        states = _one_step(cell, inputs, weights, states, extras)
        return [p.reshape(states[0], (steps, *states[0].shape)), *states]
    given = lengths or p.full(inputs.builder, (batch,), steps, INT64)
    results = p.recurrence(cell, backward, inputs, weights, given, states, extras)
    last = [p.reshape(p.narrow(results, 0, steps + at, 1), results.shape[1:]) for at in range(cell.states)]
    if lengths:  # An empty sequence ends in zeros, as in onnxruntime.
        last = [p.apply("where", p.reshape(p.apply("equal", lengths, 0), (batch, 1)), 0, state) for state in last]
    return [p.narrow(results, 0, 0, steps), *last]


def _layer(
    cell: Cell,
    x: Value,
    input_weights: Value,
    weights: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    peepholes: Value | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    backward = choose("direction", direction, _BACKWARD)
    cells = _cells(replace(cell, clip=clip), len(backward), activations, activation_alpha, activation_beta)
    if x.rank != 3:
        raise InvalidArgument(f"X must have 3 axes, not the shape {guards.hints(x.shape)}")
    x = p.move_axis(x, layout, 0)
    steps, batch, features = x.shape
    directions, units, wide = len(backward), hidden_size or guards.concrete(weights.shape[-1]), arithmetic_type(x.dtype)
    columns = cell.gates * units
    input_weights = p.reshape(
        _shaped("W", input_weights, (directions, columns, features)), (directions * columns, features)
    )
    weights = p.transpose(_shaped("R", weights, (directions, columns, units)), (0, 2, 1))
    bias = (
        widen(_shaped("B", bias, (directions, 2 * columns)))
        if bias
        else p.full(x.builder, (directions, 2 * columns), 0, wide)
    )
    own, recurrent = (p.narrow(bias, 1, start, columns) for start in (0, columns))
    extras = []
    if cell.kind == "gru" and not cell.resets_first:
        extras = [p.narrow(recurrent, 1, 2 * units, units)]
        recurrent = p.pad(p.narrow(recurrent, 1, 0, 2 * units), (0, 0), (0, units))
    if peepholes:
        peepholes = widen(_shaped("P", peepholes, (directions, 3 * units)))
        extras = [p.narrow(peepholes, 1, gate * units, units) for gate in range(3)]
    if lengths:
        # Looking each one up among the possible lengths fails the run for any other.
        lengths = p.cast(_shaped("sequence_lens", lengths, (batch,)), INT64)
        lengths = p.gather(
            p.iota(x.builder, steps + 1), [p.apply("where", p.apply("less", lengths, 0), steps + 1, lengths)]
        )
    shape = (batch, directions, units) if layout else (directions, batch, units)
    states = [
        p.move_axis(
            widen(_shaped("an initial state", state, shape)) if state else p.full(x.builder, shape, 0, wide), layout, 0
        )
        for state in initial
    ]
    inputs = p.matmul(x, p.transpose(input_weights, (1, 0)), p.reshape(own + recurrent, (-1,)), wide)
    inputs = p.reshape(inputs, (steps, batch, directions, columns))

    def run(start: int, count: int) -> list[Value]:
        part = partial(p.narrow, axis=0, start=start, count=count)
        operands = (part(inputs, axis=2), part(weights), lengths, [*map(part, states)], [*map(part, extras)])
        return _all_steps(cells[start], backward[start : start + count], *operands)

    # Directions with the same activations run side by side.
    parts = [run(0, directions)] if cells[0] == cells[-1] else [run(0, 1), run(1, 1)]
    results = [p.cast(p.concat(each, -3), x.dtype) for each in zip(*parts, strict=True)]
    return [p.move_axis(result, -2, 0) for result in results] if layout else results


@operator("RNN")
def rnn(
    context: Context,
    x: Value,
    input_weights: Value,
    weights: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    return _layer(Cell("rnn", (_TANH,)), x, input_weights, weights, bias, lengths, [hidden], **attributes)


@operator("GRU")
def gru(
    context: Context,
    x: Value,
    input_weights: Value,
    weights: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    cell = Cell("gru", (_SIGMOID, _TANH), resets_first=not linear_before_reset)
    return _layer(cell, x, input_weights, weights, bias, lengths, [hidden], **attributes)


@operator("LSTM")
def lstm(
    context: Context,
    x: Value,
    input_weights: Value,
    weights: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    cell = Cell("lstm", (_SIGMOID, _TANH, _TANH), coupled=bool(input_forget))
    return _layer(cell, x, input_weights, weights, bias, lengths, [hidden, memory], peepholes, **attributes)
