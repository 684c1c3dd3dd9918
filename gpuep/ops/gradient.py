"""Gradient: the named part of the graph is lowered once more, and differentiated."""

from collections.abc import Sequence

from gpuep import errors
from gpuep.ir import primitives as p
from gpuep.ir.derivatives import gradients, substitute
from gpuep.ir.dtypes import is_float
from gpuep.ir.graph import Value
from gpuep.ops.node import Node, Subgraph
from gpuep.ops.registry import Context, find, operator


def _lower(context: Context, node: Node, values: dict[str, Value]) -> Sequence[Value | None]:
    function = None if node.captures else find(node)
    arguments = [values[name] if name else None for name in node.inputs]
    while arguments and arguments[-1] is None:
        arguments.pop()
    outer, context.node = context.node, node
    try:
        results = function(context, *arguments, **node.attributes) if function else None
    finally:
        context.node = outer
    if not isinstance(results, Value | list | tuple):
        raise errors.NotImplemented(f"gpuep has no derivative of {node}")
    return [results] if isinstance(results, Value) else results


@operator("Gradient", domain="ai.onnx.preview.training")
def gradient(
    context: Context, *inputs: Value, xs: Sequence[str], y: str, zs: Sequence[str] = (), body: Subgraph
) -> list[Value]:
    """A `y` of many elements counts as their sum."""
    given = inputs[: len(xs)]
    if not all(is_float(x.dtype) for x in given):
        raise errors.InvalidArgument("every tensor in xs must hold floats")
    variables = [context.builder.input(x.shape, x.dtype) for x in given]
    values = dict(zip(body.inputs, (*variables, *inputs[len(xs) :]), strict=True))
    for node in body.nodes:
        results = zip(node.outputs, _lower(context, node, values), strict=False)
        values |= {name: result for name, result in results if result and name not in body.inputs}
    result = values[body.outputs[0]]
    slopes = gradients(result, variables, p.full(context.builder, result.shape, 1, result.dtype))
    return substitute(slopes, dict(zip(variables, given, strict=True)))
