"""Rewrites that bring an optimised graph into the forms that a target's schedules handle best."""

from collections.abc import Container

from gpuep.codegen.gpu_prepare import for_gpu, narrow_before_gelu, sum_of_products
from gpuep.codegen.product import as_product, windows
from gpuep.codegen.target import Target
from gpuep.ir import primitives as p
from gpuep.ir.composites import DECOMPOSITIONS, decompose, widen
from gpuep.ir.dtypes import HALVES
from gpuep.ir.graph import Graph, Value
from gpuep.ir.guards import hint, less
from gpuep.ir.rewrite import Readers, rewrite
from gpuep.ir.sizes import product

_MOST_PARTS = 16


def prepare(graph: Graph, target: Target, scheduled: Container[str]) -> Graph:
    """`scheduled` names the primitives that have a kernel of their own."""

    def for_schedules(value: Value, readers: Readers) -> Value | None:
        match value.primitive:
            case "concat" if len(value.inputs) > _MOST_PARTS:
                return _concat_in_steps(value)
            case "conv" if value.inputs[1].shape[-2] == 1 and value.attributes["groups"] != 1:
                return _depthwise(value)
            case "cast" if target.libraries:
                return narrow_before_gelu(value, readers)
            case "matmul" | "conv" if target.schedule == "gpu":
                return for_gpu(value)
            case "matmul" | "conv" if dots := _few_columns(value):
                return dots
            case "attention" if target.schedule == "cpu" and not less(1, value.shape[2]):
                return _one_query(value)
            case "reduce" if target.schedule == "cpu" and _pools_planes(value):
                return _pool_axis_by_axis(value)
        return None if value.primitive in scheduled else decompose(value)

    return rewrite(graph, for_schedules)


def _concat_in_steps(value: Value) -> Value:
    """A kernel takes a limited number of buffers."""
    parts = list(value.inputs)
    while len(parts) > 1:
        starts = range(0, len(parts), _MOST_PARTS)
        parts = [p.concat(parts[start : start + _MOST_PARTS], value.attributes["axis"]) for start in starts]
    return parts[0]


def _few_columns(value: Value) -> Value | None:
    """The cpu schedule's vectors run along the columns. With hardly any, they are better laid along the depth."""
    columns = value.shape[-1]
    if columns not in (1, 2) or value.attributes.get("groups", 1) != 1 or hint(value.inputs[0].shape[-1]) < 16:
        return None
    problem = as_product(value)
    outer = value.shape[:-1]
    window = problem.left.shape[len(outer) :]
    right = p.reshape(p.move_axis(problem.right, -1, -2), (*problem.batch, *(1,) * len(problem.rows), columns, *window))
    return sum_of_products(value, p.reshape(problem.left, (*outer, 1, *window)), right, list(range(-len(window), 0)))


def _one_query(attention: Value) -> Value:
    """The cpu schedule's attention has a query in each lane, and decoding would leave all but one empty."""
    query, key, value, *masks = attention.inputs
    batch, shared_heads, keys, depth = key.shape
    query = p.reshape(widen(query), (batch, shared_heads, -1, 1, depth))
    key, value = (p.reshape(widen(each), (batch, shared_heads, 1, keys, -1)) for each in (key, value))
    scores = p.reshape(p.reduce("add", query * key, [-1]) * attention.attributes["scale"], (batch, -1, 1, keys))
    scores = sum((p.cast(mask, scores.dtype) for mask in masks), scores)
    weights = DECOMPOSITIONS["softmax"](scores, axes=(3,), safe=attention.attributes["safe"])
    sums = p.reduce("add", p.reshape(weights, (batch, shared_heads, -1, keys, 1)) * value, [-2])
    return p.cast(p.reshape(sums, attention.shape), attention.dtype)


def _pools_planes(reduction: Value) -> bool:
    """Whether this is a pool over an image that lies channels first, as a model's input does."""
    window = reduction.inputs[0]
    if window.primitive != "window":
        return False
    image = window.inputs[0].inputs[0] if window.inputs[0].primitive == "pad" else window.inputs[0]
    taps = tuple(axis for axis in range(image.rank - 1, window.rank - 1) if window.shape[axis] != 1)
    is_planar = image.primitive == "transpose" and image.attributes["order"] == (0, *range(2, image.rank), 1)
    return is_planar and reduction.attributes["axes"] == taps and reduction.dtype not in HALVES


def _pool_axis_by_axis(reduction: Value) -> Value:
    """Vectors then run along the rows, and nothing has to be transposed."""
    window = reduction.inputs[0]
    x = p.move_axis(window.inputs[0], -1, 1)
    kernel = window.shape[x.rank - 1 : -1]
    settings = zip(kernel, window.attributes["strides"], window.attributes["dilations"], strict=True)
    for axis, (taps, stride, dilation) in enumerate(settings, 2):
        lines = p.reshape(x, (product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])))
        pooled = p.reduce(reduction.attributes["function"], p.window(lines, [taps], [stride], [dilation]), [2])
        x = p.reshape(pooled, p.with_size(x.shape, axis, pooled.shape[1]))
    return p.reshape(p.move_axis(x, 1, -1), reduction.shape)


def _depthwise(value: Value) -> Value:
    """Each feature reads one channel, so there is no matrix to multiply."""
    left, weights = windows(value), value.inputs[1]
    kernel, groups = weights.shape[:-2], value.attributes["groups"]
    axes = list(range(value.rank - 1, left.rank - 1))
    if groups != value.shape[-1]:
        return sum_of_products(
            value, p.reshape(left, (*left.shape, 1)), p.reshape(weights, (*kernel, groups, -1)), axes
        )
    return sum_of_products(value, left, p.reshape(weights, (*kernel, groups)), axes)
