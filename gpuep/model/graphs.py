"""Turns ONNX graphs into nodes: sorted, with local functions inlined and every value's name unique."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from itertools import zip_longest
from typing import Any

import onnx

from gpuep import errors
from gpuep.ir.dtypes import Array
from gpuep.model.gradients import attach_bodies
from gpuep.model.tensors import TensorReader
from gpuep.ops.node import Node, Subgraph

DEEPEST = 64  # Function calls and subgraphs, together.
MOST_NODES = 1_000_000  # With functions inlined.

_Key = tuple[str, str, str]


def text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in sorted(imports, key=lambda entry: entry.version)}


@dataclass(frozen=True)
class Scope:
    """Where a node stands: in the main graph, a subgraph or one call of a function."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)
    # The call's attributes, each with the scope in which it was written.
    arguments: Mapping[str, tuple[onnx.AttributeProto, Scope]] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0

    def look_up(self, name: str, reader: str) -> str:
        try:
            return self.names[name]
        except KeyError:
            raise errors.InvalidArgument(
                f"{reader} reads {name!r}, which no node, input or initializer provides"
            ) from None


class GraphReader:
    def __init__(
        self, tensors: TensorReader, functions: Iterable[onnx.FunctionProto] = (), namespace: str = ""
    ) -> None:
        self._namespace = namespace  # Starts every new name, for nodes that join a model which is already loaded.
        self.initializers: dict[str, Array] = {}
        self.nodes: list[Node] = []  # Those of subgraphs too.
        self._tensors = tensors
        self._functions = {(domain_of(each.domain), each.name, each.overload): each for each in functions}
        self._sizes: dict[_Key, int | None] = {}
        self._names: set[str] = set()
        self._count = 0
        self._settings: dict[int, tuple[onnx.AttributeProto, Any]] = {}

    def graph(self, graph: onnx.GraphProto, outer: Scope) -> Subgraph:
        _check_depth(outer.depth)
        if self._functions and outer.depth == 0:
            _check_count(self._size(graph.node, 0))
        scope = replace(outer, names=outer.names.new_child(), depth=outer.depth + 1)
        stored = {tensor.name: self._tensors.dense(tensor) for tensor in graph.initializer}
        stored |= {tensor.values.name: self._tensors.sparse(tensor) for tensor in graph.sparse_initializer}
        # Before IR version 4, every initializer had to be listed as an input too.
        inputs = [info.name for info in graph.input if info.name not in stored]
        self._define([*inputs, *stored, *(name for node in graph.node for name in node.output)], scope, {})
        self.initializers |= {scope.names[name]: array for name, array in stored.items() if name}
        nodes = _sorted([node for proto in graph.node for node in self._node(proto, scope)])
        nodes = attach_bodies(nodes, scope.look_up)
        outputs = tuple(scope.look_up(info.name, "The graph's output list") for info in graph.output)
        own = {*scope.names.maps[0].values(), *(name for node in nodes for name in node.outputs)}
        read = dict.fromkeys([*(name for node in nodes for name in (*node.inputs, *node.captures)), *outputs])
        captures = tuple(name for name in read if name and name not in own)
        ranks = tuple(len(info.type.tensor_type.shape.dim) for info in graph.input if info.name not in stored)
        return Subgraph(
            tuple(scope.look_up(name, "The graph's input list") for name in inputs), outputs, nodes, captures, ranks
        )

    def inline(
        self, function: onnx.FunctionProto, inputs: Sequence[str], outputs: Sequence[str], call: Scope
    ) -> list[Node]:
        """A function's nodes, reading `inputs` and writing `outputs`."""
        _check_depth(call.depth)
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise errors.InvalidGraph(
                f"Function {function.name} has {len(function.input)} inputs and {len(function.output)} outputs, "
                f"but is called with {len(inputs)} and {len(outputs)}."
            )
        names = ChainMap(dict(zip_longest(function.input, inputs, fillvalue="")))
        opsets = {**call.opsets, **opsets_of(function.opset_import)}
        scope = Scope(opsets, names, {}, call.prefix, call.depth + 1)
        scope = replace(
            scope, arguments={**{each.name: (each, scope) for each in function.attribute_proto}, **call.arguments}
        )
        results = [(inner, outer) for inner, outer in zip(function.output, outputs, strict=False) if outer]
        self._define([name for node in function.node for name in node.output], scope, dict(results))
        nodes = [node for proto in function.node for node in self._node(proto, scope)]
        for inner, outer in results:
            if (source := scope.look_up(inner, f"Function {function.name}")) != outer:  # An input, or returned twice.
                nodes.append(Node(f"{call.prefix}{inner}", "Identity", "", opsets.get("", 1), (source,), (outer,), {}))
        return list(_sorted(nodes))

    def _define(self, names: Iterable[str], scope: Scope, chosen: Mapping[str, str]) -> None:
        """Sibling subgraphs and calls reuse names. Made unique, their nodes can be spliced into any graph."""
        own = scope.names.maps[0]
        for name in filter(None, names):
            if name in own:
                raise errors.InvalidGraph(f"The value {name!r} is defined twice.")
            if text(name).startswith("\0"):  # Such names are gpuep's own.
                raise errors.InvalidGraph(f"The name {name!r} starts with NUL.")
            unique = chosen.get(name)
            if unique is None:
                unique = self._namespace + scope.prefix + text(name)
                while unique in self._names:
                    unique += f"'{len(self._names)}"
                self._names.add(unique)
            own[name] = unique

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> list[Node]:
        op_type, domain = text(proto.op_type), domain_of(proto.domain)
        name = scope.prefix + (text(proto.name) or f"{op_type}_{self._count}")
        self._count += 1
        _check_count(self._count)
        inputs = tuple(each and scope.look_up(each, f"node {name!r}") for each in proto.input)
        outputs = tuple(each and scope.names[each] for each in proto.output)
        given = {
            text(each.name): scope.arguments[each.ref_attr_name] if each.ref_attr_name else (each, scope)
            for each in proto.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.arguments
        }
        if function := self._functions.get((domain, op_type, proto.overload)):
            return self.inline(function, inputs, outputs, replace(scope, arguments=given, prefix=f"{name}/"))
        if not domain and domain not in scope.opsets:
            raise errors.InvalidGraph(
                f"The model imports no opset of ai.onnx for node {name!r}. The file may be truncated: get it again."
            )
        attributes = {
            key: self._attribute(attribute, replace(origin, depth=scope.depth) if origin is not scope else scope)
            for key, (attribute, origin) in given.items()
        }
        graphs = [setting for setting in attributes.values() if isinstance(setting, Subgraph)]
        captures = tuple(dict.fromkeys(each for graph in graphs for each in graph.captures))
        self.nodes.append(
            Node(name, op_type, domain, scope.opsets.get(domain, 1), inputs, outputs, attributes, captures)
        )
        return self.nodes[-1:]

    def _attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        if id(attribute) in self._settings:
            return self._settings[id(attribute)][1]
        if attribute.type == attribute.UNDEFINED:
            raise errors.InvalidGraph(f"The attribute {attribute.name!r} has no type.")
        if attribute.type in (attribute.INTS, attribute.FLOATS):  # A forest has millions.
            setting = tuple(attribute.ints or attribute.floats)
        else:
            setting = self._setting(onnx.helper.get_attribute_value(attribute), scope)
        # All calls of a function share its constants. Keeping the attribute keeps its id from being reused.
        if scope.prefix and attribute.type not in (attribute.GRAPH, attribute.GRAPHS):
            self._settings[id(attribute)] = attribute, setting
        return setting

    def _setting(self, setting: Any, scope: Scope) -> Any:
        match setting:
            case bytes():
                return setting.decode(errors="surrogateescape")
            case list():
                return tuple(self._setting(each, scope) for each in setting)
            case onnx.GraphProto():
                return self.graph(setting, scope)
            case onnx.TensorProto():
                return self._tensors.dense(setting)
            case onnx.SparseTensorProto():
                return self._tensors.sparse(setting)
        return setting

    def _size(self, nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        """How many nodes inlining would visit, found without inlining."""
        _check_depth(depth)
        total = 0
        for node in nodes:
            total += 1 + sum(self._size(each.g.node, depth + 1) for each in node.attribute if each.HasField("g"))
            key = domain_of(node.domain), node.op_type, node.overload
            if key in self._functions:
                if key not in self._sizes:
                    self._sizes[key] = None
                    self._sizes[key] = self._size(self._functions[key].node, depth + 1)
                if (size := self._sizes[key]) is None:
                    raise errors.InvalidGraph(f"Function {node.op_type} calls itself, which ONNX forbids.")
                total += size
        return total


def _check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise errors.InvalidGraph(f"Functions and subgraphs are nested deeper than the limit of {DEEPEST} levels.")


def _check_count(count: int) -> None:
    if count > MOST_NODES:
        raise errors.InvalidGraph(f"With its functions inlined, the model passes the limit of {MOST_NODES:,} nodes.")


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
