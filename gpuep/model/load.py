"""Reads an ONNX file into a Model, and says what is wrong with one that cannot run."""

import os
from collections import ChainMap
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gpuep import errors
from gpuep.ir.dtypes import Array
from gpuep.model.model import Model, Signature
from gpuep.ops.node import Node, Subgraph
from gpuep.ops.registry import find


def load_model(source: str | os.PathLike[str] | bytes | onnx.ModelProto) -> Model:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is not None:
        if not path.is_file():
            raise errors.NoSuchFile(f"there is no model file at {path}")
        source = path.read_bytes()
    if isinstance(source, bytes):
        try:
            source = onnx.load_model_from_string(source)
        except DecodeError as error:
            raise errors.InvalidProtobuf(f"{path or 'the buffer'} is not an ONNX model: {error}") from None
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    if not source.HasField("graph"):
        raise errors.InvalidProtobuf(f"{path or 'the model'} holds no graph")
    reader = _Reader(source, path)
    graph = source.graph
    nodes = reader.graph(graph, ChainMap()).nodes
    fields = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
    return Model(
        inputs=[_signature(info) for info in graph.input if info.name not in reader.initializers],
        outputs=[_signature(info) for info in graph.output],
        overridable=[_signature(info) for info in graph.input if info.name in reader.initializers],
        nodes=nodes,
        initializers=reader.initializers,
        metadata={field: str(getattr(source, field)) for field in fields}
        | {"graph_name": graph.name, "graph_description": graph.doc_string},
        custom_metadata={entry.key: entry.value for entry in source.metadata_props},
        path=path,
    )


def _signature(info: onnx.ValueInfoProto) -> Signature:
    tensor = info.type.tensor_type
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in tensor.shape.dim
    )
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)) if tensor.elem_type else None
    name = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    return Signature(info.name, f"tensor({name})", dtype, shape if tensor.HasField("shape") else None)


class _Reader:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.folder = path.parent if path else None
        self.opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        self.initializers: dict[str, Array] = {}
        self.names: set[str] = set()
        self.node_count = 0

    def graph(self, graph: onnx.GraphProto, outer: ChainMap[str, str]) -> Subgraph:
        scope = outer.new_child()
        defined = [
            *(each.name for each in (*graph.input, *graph.initializer)),
            *(name for node in graph.node for name in node.output),
        ]
        for name in filter(None, dict.fromkeys(defined)):
            # Sibling subgraphs may reuse a name. Made unique, their nodes can be spliced into any graph.
            unique = name
            while unique in self.names:
                unique += "'"
            self.names.add(unique)
            scope[name] = unique
        for tensor in graph.initializer:
            self.initializers[scope[tensor.name]] = self.tensor(tensor)
        nodes = _sorted([self.node(node, scope) for node in graph.node])
        outputs = tuple(_look_up(scope, info.name, "the graph's output list") for info in graph.output)
        own = set(scope.maps[0].values())
        read = dict.fromkeys([*(name for node in nodes for name in (*node.inputs, *node.captures)), *outputs])
        captures = tuple(name for name in read if name and name not in own)
        return Subgraph(tuple(scope[info.name] for info in graph.input), outputs, nodes, captures)

    def node(self, proto: onnx.NodeProto, scope: ChainMap[str, str]) -> Node:
        name = proto.name or f"{proto.op_type}_{self.node_count}"
        self.node_count += 1
        domain = _domain(proto.domain)
        attributes = {
            each.name: self.attribute(onnx.helper.get_attribute_value(each), scope) for each in proto.attribute
        }
        node = Node(
            name,
            proto.op_type,
            domain,
            self.opsets.get(domain, 1),
            tuple(each and _look_up(scope, each, f"node {name!r}") for each in proto.input),
            tuple(each and scope[each] for each in proto.output),
            attributes,
            tuple(each for graph in attributes.values() if isinstance(graph, Subgraph) for each in graph.captures),
        )
        if find(node) is None:
            error = errors.NotImplemented if onnx.defs.has(node.op_type, domain) else errors.InvalidGraph
            raise error(f"{node}: gpuep has no operator {node.op_type} in opset {node.opset} of {domain or 'ai.onnx'}")
        return node

    def attribute(self, setting: Any, scope: ChainMap[str, str]) -> Any:
        if isinstance(setting, list):
            return tuple(self.attribute(each, scope) for each in setting)
        if isinstance(setting, onnx.GraphProto):
            return self.graph(setting, scope)
        if isinstance(setting, onnx.TensorProto):
            return self.tensor(setting)
        return setting.decode(errors="surrogateescape") if isinstance(setting, bytes) else setting

    def tensor(self, tensor: onnx.TensorProto) -> Array:
        return onnx.numpy_helper.to_array(tensor, str(self.folder or ""))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _look_up(scope: ChainMap[str, str], name: str, reader: str) -> str:
    if name not in scope:
        raise errors.InvalidArgument(f"{reader} reads {name!r}, which no node, input or initializer provides")
    return scope[name]


def _sorted(nodes: list[Node]) -> tuple[Node, ...]:
    """ONNX asks for topological order, but not every tool keeps it."""
    positions = {name: position for position, node in enumerate(nodes) for name in node.outputs if name}
    needs = {
        position: [positions[name] for name in (*node.inputs, *node.captures) if name in positions]
        for position, node in enumerate(nodes)
    }
    if all(need < position for position, needed in needs.items() for need in needed):
        return tuple(nodes)
    try:
        return tuple(nodes[position] for position in TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise errors.InvalidGraph(f"{nodes[error.args[1][0]]} is part of a cycle") from None
