"""What ONNX's schemas offer for an operator that gpuep has not written: a function body, or else an error."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import helper

from gpuep import errors
from gpuep.ir.graph import Value
from gpuep.model.graphs import GraphReader, Scope
from gpuep.model.tensors import TensorReader
from gpuep.ops.node import Node, Subgraph
from gpuep.ops.registry import Context, Expansion

# A later opset may change what an operator means, whichever version of onnx is installed.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}

# Lowering tells nodes apart by identity, so lowering a node again must give the same nodes.
_expansions: WeakKeyDictionary[Node, dict[tuple[bytes, ...], Expansion]] = WeakKeyDictionary()


def check_opset(node: Node) -> None:
    newest = NEWEST_OPSETS.get(node.domain, node.opset)
    if node.opset > newest:
        raise errors.NotImplemented(
            f"The model uses opset {node.opset} of {node.domain or 'ai.onnx'}, and gpuep knows opsets up to {newest}. "
            f"Upgrade gpuep, or export the model with opset {newest} or lower."
        )


def unknown_operator(node: Node) -> errors.GpuepError:
    message = f"{node}: gpuep has no operator {node.op_type} in opset {node.opset} of {node.domain or 'ai.onnx'}."
    if _schema(node.op_type, node.domain, node.opset):
        return errors.NotImplemented(f"{message} A plugin can add it.")
    if node.domain not in NEWEST_OPSETS:
        return errors.InvalidGraph(f"{message} Register a plugin that adds it, or export with standard operators.")
    if onnx.defs.has(node.op_type, node.domain):
        return errors.InvalidGraph(f"{message} ONNX defines it only in later opsets.")
    return errors.InvalidGraph(f"{message} ONNX does not define it either.")


def schema_function(node: Node) -> Callable[..., Expansion] | None:
    """An operator's function that expands the node into the body in its schema, if there is one."""
    if any(isinstance(setting, Subgraph) for setting in node.attributes.values()):
        return None  # ONNX would need the subgraph's types, which are not kept.
    schema = _schema(node.op_type, node.domain, node.opset)
    return _expand if schema and (schema.has_function or schema.has_context_dependent_function) else None


@cache
def _schema(op_type: str, domain: str, opset: int) -> Any:
    known = 0 < opset < 2**31 and onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if known else None


def _expand(context: Context, /, *inputs: Any, **attributes: Any) -> Expansion:
    node = context.node
    types = tuple(_type(each).SerializeToString() for each in (*inputs, *[None] * (len(node.inputs) - len(inputs))))
    known = _expansions.setdefault(node, {})
    if types not in known:
        known[types] = Expansion(tuple(_body_nodes(node, types)))
    return known[types]


def _type(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Value):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _body_nodes(node: Node, types: Sequence[bytes]) -> list[Node]:
    schema, proto = _schema(node.op_type, node.domain, node.opset), _node_proto(node)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    try:
        if schema.has_context_dependent_function:
            body = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
        else:
            body = schema.get_function_with_opset_version(version)
    except (RuntimeError, onnx.defs.SchemaError, onnx.shape_inference.InferenceError) as error:
        raise errors.InvalidGraph(str(error)) from None
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        raise errors.InvalidGraph("ONNX does not define the operator for these inputs and attributes")
    outside = Scope({"": NEWEST_OPSETS[""], node.domain: node.opset})
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.type]
    arguments = {each.name: (each, outside) for each in (*defaults, *proto.attribute)}
    call = Scope(outside.opsets, outside.names, arguments, f"{node.name}/")
    reader = GraphReader(TensorReader(), namespace=f"\0{node.outputs}")
    return reader.inline(function, node.inputs, node.outputs, call)


def _node_proto(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(node.op_type, node.inputs, node.outputs, node.name, domain=node.domain)
    for name, setting in node.attributes.items():
        content: Any = onnx.numpy_helper.from_array(setting) if isinstance(setting, np.ndarray) else setting
        empty = onnx.AttributeProto.INTS if isinstance(setting, tuple) and not setting else None
        proto.attribute.append(helper.make_attribute(name, content, attr_type=empty))
    return proto
