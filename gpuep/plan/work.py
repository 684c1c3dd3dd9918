"""The useful work of a step: the arithmetic and memory traffic of its definition, whatever method a kernel uses."""

import math
from collections.abc import Mapping, Sequence

from gpuep.ir.graph import VIEWS, Value, topological
from gpuep.ir.sizes import Shape, substitute

# Operations for each element of the first operand. Other primitives only move data.
_PER_ELEMENT = {"reduce": 1, "scan": 1, "softmax": 5, "normalize": 5}


def concrete(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(number for size in shape if isinstance(number := substitute(size, sizes), int))


def operations(values: Sequence[Value], sizes: Mapping[str, int]) -> int:
    """A multiply-add counts as two, and any elementwise function as one."""
    total = 0
    for value in values:
        result = concrete(value.shape, sizes)
        operands = [concrete(operand.shape, sizes) for operand in value.inputs]
        match value.primitive:
            case "elementwise":
                total += math.prod(result)
            case "matmul":
                total += 2 * math.prod(result) * operands[0][-1]
            case "conv":
                total += 2 * math.prod(result) * math.prod(operands[1][:-1])
            case "attention":
                total += 2 * math.prod(result[:-1]) * operands[1][-2] * (operands[0][-1] + result[-1])
            case primitive if primitive in _PER_ELEMENT:
                total += _PER_ELEMENT[primitive] * math.prod(operands[0])
    return total


def traffic(values: Sequence[Value], sizes: Mapping[str, int]) -> int:
    """Bytes, if the first of the values is written once and every element that it needs is read once."""
    if not values:
        return 0
    inside, root = set(values), values[0]
    needed = {root: math.prod(concrete(root.shape, sizes))}
    total = needed[root] * root.dtype.itemsize
    for value in reversed(topological([root], lambda each: each not in inside)):
        if value not in inside:
            total += needed[value] * value.dtype.itemsize
            continue
        for operand in value.inputs:
            whole = math.prod(concrete(operand.shape, sizes))
            selects = value.primitive in VIEWS or value.primitive in ("gather", "cast")
            needed[operand] = min(whole, needed.get(operand, 0) + (needed[value] if selects else whole))
    return total


def operands_of(values: Sequence[Value]) -> list[Value]:
    inside = set(values)
    return list(dict.fromkeys(operand for value in values for operand in value.inputs if operand not in inside))


def ranked_nodes(values: Sequence[Value], nodes: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    """A fused kernel's ONNX nodes, those with most of its arithmetic first."""
    ranked = sorted(values, key=lambda value: -operations([value], sizes))
    return list(dict.fromkeys([*(node for value in ranked for node in value.origins), *nodes]))
