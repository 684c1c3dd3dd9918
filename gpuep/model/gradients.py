"""A Gradient node names a part of the graph around it. This gives it that part as an attribute, `body`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuep.errors import InvalidGraph
from gpuep.ops.node import Node, Subgraph

_GRADIENT = ("ai.onnx.preview.training", "Gradient")


def attach_bodies(nodes: Sequence[Node], look_up: Callable[[str, str], str]) -> tuple[Node, ...]:
    """`nodes` are sorted, and `look_up(name, reader)` gives the unique name for one that the model uses."""
    if all((node.domain, node.op_type) != _GRADIENT for node in nodes):
        return tuple(nodes)
    producers = {name: node for node in nodes for name in node.outputs if name}

    def with_body(node: Node, enclosing: tuple[Node, ...] = ()) -> Node:
        if (node.domain, node.op_type) != _GRADIENT:
            return node
        if node in enclosing:
            raise InvalidGraph(f"{node} differentiates its own result")
        xs, zs, y = (node.attributes.get(key, ()) for key in ("xs", "zs", "y"))
        if not xs or not y or len(node.inputs) != len(xs) + len(zs):
            raise InvalidGraph(f"{node} needs the attributes xs and y, and one input for each name in xs and zs")
        *given, result = (look_up(name, str(node)) for name in (*xs, *zs, y))
        needed, body = {result: None}, []
        for each in reversed(nodes):
            if any(name in needed and name not in given for name in each.outputs):
                body.append(with_body(each, (*enclosing, node)))
                needed |= dict.fromkeys(filter(None, body[-1].inputs))
        # Weights that the attributes leave out become further inputs.
        others = [name for name in needed if name not in given and name not in producers]
        part = Subgraph((*given, *others), (result,), tuple(reversed(body)), ())
        return replace(node, inputs=(*node.inputs, *others), attributes={**node.attributes, "body": part})

    return tuple(map(with_body, nodes))
