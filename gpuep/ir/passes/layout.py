"""Sinks the transposes that follow convolutions and pools until they cancel those before the next ones."""

from collections.abc import Sequence
from typing import Any

from gpuep.ir import primitives as p
from gpuep.ir.graph import Graph, Value
from gpuep.ir.passes.transposes import Order, inverse, reshape_first, transposition
from gpuep.ir.rewrite import rebuild, with_inputs

_SOURCES = ("conv", "window")
_ALL_OPERANDS = ("elementwise", "cast", "bitcast", "concat")
_FIRST_OPERAND = ("pad", "slice", "reduce", "scan", "softmax", "normalize", "gather")


def keep_channels_last(graph: Graph) -> Graph:
    if not any(value.primitive in _SOURCES for value in graph.values()):
        return graph
    # Only transposes that come from an image move. Those around attention are best left beside their readers.
    images: set[Value] = set()

    def sink_transposes(old: Value, inputs: list[Value]) -> Value:
        moving = [new for operand, new in zip(old.inputs, inputs, strict=True) if operand in images]
        if old.primitive in _SOURCES or (moving and old.primitive not in ("matmul", "attention")):
            images.add(old)
        if moving and old.primitive == "reshape":
            return reshape_first(with_inputs(old, inputs))
        if old.primitive in _FIRST_OPERAND:
            moving = [each for each in moving if each is inputs[0]]
        elif old.primitive not in _ALL_OPERANDS:
            moving = []
        # A true transpose says more about the layout than one that moves only axes of size 1.
        moving.sort(key=lambda operand: operand.primitive != "transpose")
        order = next(filter(None, map(transposition, moving)), None)
        sunk = order and (_gather if old.primitive == "gather" else _sink)(old, inputs, order)
        return sunk or with_inputs(old, inputs)

    return rebuild(graph, sink_transposes)


def _sink(old: Value, inputs: Sequence[Value], order: Order) -> Value:
    back = inverse(order)
    attributes: dict[str, Any] = dict(old.attributes)
    for name in attributes.keys() & {"before", "starts", "steps"}:
        attributes[name] = tuple(attributes[name][axis] for axis in back)
    if "axes" in attributes:
        attributes["axes"] = tuple(sorted(order[axis] for axis in attributes["axes"]))
    if "axis" in attributes:
        attributes["axis"] = order[attributes["axis"]]
    operands = [p.transpose(operand, back) for operand in inputs]
    shape = [old.shape[axis] for axis in back]
    return p.transpose(old.builder.add(old.primitive, operands, shape, old.dtype, **attributes), order)


def _gather(old: Value, inputs: Sequence[Value], order: Order) -> Value | None:
    x, *indices = inputs
    axis, count, rank = old.attributes["axis"], len(indices), indices[0].rank
    first = order[axis]
    if order[axis : axis + count] != tuple(range(first, first + count)):
        return None
    gathered = p.gather(p.transpose(x, inverse(order)), indices, first)
    others = [each if each < first else each + rank - count for each in order]
    return p.transpose(gathered, (*others[:axis], *range(first, first + rank), *others[axis + count :]))
