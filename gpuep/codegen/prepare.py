"""Rewrites that bring an optimised graph into the forms that a target's schedules handle best."""

from collections.abc import Container

from gpuep.codegen.product import as_product, windows
from gpuep.codegen.target import Target
from gpuep.ir import primitives as p
from gpuep.ir.composites import decompose
from gpuep.ir.graph import Graph, Value, is_weight
from gpuep.ir.guards import hint, less
from gpuep.ir.rewrite import Readers, rewrite
from gpuep.ir.sizes import product

_MOST_PARTS = 16
_FEW_ROWS = 4


def prepare(graph: Graph, target: Target, scheduled: Container[str]) -> Graph:
    """`scheduled` names the primitives that have a kernel of their own."""

    def for_schedules(value: Value, _: Readers) -> Value | None:
        match value.primitive:
            case "concat" if len(value.inputs) > _MOST_PARTS:
                return _concat_in_steps(value)
            case "conv" if value.inputs[1].shape[-2] == 1 and value.attributes["groups"] != 1:
                return _depthwise(value)
            case "matmul" | "conv" if target.schedule == "gpu":
                value = _with_depth_innermost(value)
                return _few_rows(value) or value
        return None if value.primitive in scheduled else decompose(value)

    return rewrite(graph, for_schedules)


def _concat_in_steps(value: Value) -> Value:
    """A kernel takes a limited number of buffers."""
    parts = list(value.inputs)
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [p.concat(parts[start : start + _MOST_PARTS], value.attributes["axis"]) for start in starts]
    return parts[0]


def _sum_of_products(value: Value, left: Value, right: Value, axes: list[int]) -> Value:
    wide = as_product(value).sum_type
    sums = p.reduce("add", p.cast(left, wide) * p.cast(right, wide, at_run_time=right.dtype != wide), axes)
    result = p.cast(p.reshape(sums, value.shape), value.dtype)
    return result + value.inputs[2] if len(value.inputs) > 2 else result


def _depthwise(value: Value) -> Value:
    """Each feature reads one channel, so there is no matrix to multiply."""
    left, weights = windows(value), value.inputs[1]
    kernel, groups = weights.shape[:-2], value.attributes["groups"]
    axes = list(range(value.rank - 1, left.rank - 1))
    if groups != value.shape[-1]:
        return _sum_of_products(
            value, p.reshape(left, (*left.shape, 1)), p.reshape(weights, (*kernel, groups, -1)), axes
        )
    return _sum_of_products(value, left, p.reshape(weights, (*kernel, groups)), axes)


def _with_depth_innermost(value: Value) -> Value:
    """Store weights feature by feature: the order that vendor libraries and matrix-vector products both want."""
    left, right, *bias = value.inputs
    if not is_weight(right) or (value.primitive == "matmul" and right.rank > 2):
        return value
    order = (*range(1, right.rank), 0)
    view = value.builder.add(
        "transpose", (p.move_axis(right, -1, 0),), right.shape, right.dtype, order=order, at_run_time=True
    )
    return value.builder.add(value.primitive, (left, view, *bias), value.shape, value.dtype, **value.attributes)


def _few_rows(value: Value) -> Value | None:
    """A product with few rows, as in decoding, is bound by reading its right side, which a reduction does best."""
    left, right = value.inputs[:2]
    if value.primitive != "matmul" or right.rank != 2 or hint(right.shape[0]) < 64:
        return None
    if less(_FEW_ROWS, product(value.shape[:-1])):
        return None
    return _sum_of_products(value, p.reshape(left, (*left.shape[:-1], 1, -1)), p.transpose(right, (1, 0)), [-1])
