"""Kernels: functions that compute one ONNX node each, and the registry in which a provider lists its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from gpuep.errors import InvalidRequest
from gpuep.providers.memory import OrtMemType

_NEWEST = 2**31 - 1
_TENSOR = re.compile(r"tensor\((bool|string|double|u?int\d+|complex\d+|b?float(\d\w*)?)\)")


@dataclass(frozen=True, eq=False)
class NodeInfo:
    """One node, as a provider sees it."""

    name: str
    op_type: str
    domain: str  # "" for ai.onnx.
    opset: int
    inputs: tuple[str, ...]  # "" marks an optional one that is left out.
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    # Such as "tensor(float)"; None for one that is left out, or that only running the node can tell.
    input_types: tuple[str | None, ...]
    output_types: tuple[str | None, ...]
    constants: Mapping[int, Any]  # By position, the inputs that are weights.


# Takes a node's inputs, and returns its output or a tuple of them. It may have a method
# `prepack(position, weight) -> bool`; an input for which that is true arrives as None.
Kernel = Callable[..., Any]


@dataclass(frozen=True)
class KernelDef:
    """Which nodes a kernel computes, and how it treats memory. `KernelDefBuilder` makes one."""

    operator_type: str = ""
    domain: str = ""
    since_version: tuple[int, int] = (1, _NEWEST)
    execution_provider: str = ""
    type_constraints: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    input_mem_types: Mapping[int, OrtMemType] = field(default_factory=dict)
    output_mem_types: Mapping[int, OrtMemType] = field(default_factory=dict)
    aliases: tuple[tuple[int, int], ...] = ()
    mutable_aliases: tuple[tuple[int, int], ...] = ()

    # The names under which ONNX Runtime's Python lists them.
    op_name = property(lambda self: self.operator_type)
    provider = property(lambda self: self.execution_provider)
    version_range = property(lambda self: self.since_version)

    def input_mem_type(self, index: int) -> OrtMemType:
        return self.input_mem_types.get(index, OrtMemType.DEFAULT)

    def output_mem_type(self, index: int) -> OrtMemType:
        return self.output_mem_types.get(index, OrtMemType.DEFAULT)

    def covers(self, opset: int) -> bool:
        return self.since_version[0] <= opset <= self.since_version[1]

    def __str__(self) -> str:
        start, end = self.since_version
        types = "".join(f", {name} in {list(allowed)}" for name, allowed in self.type_constraints.items())
        opsets = f"opset {start} and later" if end == _NEWEST else f"opsets {start} to {end}"
        return f"{self.operator_type} ({self.domain or 'ai.onnx'}, {opsets}{types}) of {self.execution_provider}"


class KernelDefBuilder:
    """Chain the setters, and end with `build`."""

    def __init__(self) -> None:
        self._definition = KernelDef()

    def _set(self, **fields: Any) -> Self:
        self._definition = replace(self._definition, **fields)
        return self

    def set_operator_type(self, op_type: str) -> Self:
        return self._set(operator_type=op_type)

    def set_domain(self, domain: str) -> Self:
        return self._set(domain="" if domain == "ai.onnx" else domain)

    def set_since_version(self, start: int, end: int = _NEWEST) -> Self:
        """The opsets of the models that the kernel serves, both ends included."""
        if not 1 <= start <= end:
            raise InvalidRequest(f"Versions {start} to {end} are no range: the first is 1 or more, the last no lower.")
        return self._set(since_version=(start, end))

    def set_execution_provider(self, name: str) -> Self:
        return self._set(execution_provider=name)

    def set_input_mem_type(self, index: int, mem_type: OrtMemType) -> Self:
        """DEFAULT is the provider's own memory, and any other the host's."""
        return self._set(input_mem_types={**self._definition.input_mem_types, _position(index): OrtMemType(mem_type)})

    def set_output_mem_type(self, index: int, mem_type: OrtMemType) -> Self:
        return self._set(output_mem_types={**self._definition.output_mem_types, _position(index): OrtMemType(mem_type)})

    def add_type_constraint(self, name: str, types: Any) -> Self:
        """Allow a type variable of the operator's schema one type or a list: "tensor(float)", or numpy's types."""
        allowed = tuple(map(_type_name, types if isinstance(types, list | tuple | set) else [types]))
        if not allowed:
            raise InvalidRequest(f"The constraint on {name} allows no type.")
        return self._set(type_constraints={**self._definition.type_constraints, name: allowed})

    def add_input_output_alias(self, input_index: int, output_index: int) -> Self:
        """The output may be the input's memory, unchanged."""
        return self.add_input_output_aliases([input_index], [output_index])

    def add_input_output_aliases(self, input_indices: Sequence[int], output_indices: Sequence[int]) -> Self:
        return self._set(aliases=self._definition.aliases + _pairs(input_indices, output_indices))

    def add_input_output_mutable_alias(self, input_index: int, output_index: int) -> Self:
        """The kernel may overwrite the input and return it. It is given a copy if anything else could see that."""
        return self.add_input_output_mutable_aliases([input_index], [output_index])

    def add_input_output_mutable_aliases(self, input_indices: Sequence[int], output_indices: Sequence[int]) -> Self:
        return self._set(mutable_aliases=self._definition.mutable_aliases + _pairs(input_indices, output_indices))

    def build(self) -> KernelDef:
        for name in ("operator_type", "execution_provider"):
            if not getattr(self._definition, name):
                raise InvalidRequest(f"The kernel definition is incomplete: call set_{name} before build.")
        return self._definition


def _position(index: int) -> int:
    if index < 0:
        raise InvalidRequest(f"Inputs and outputs are counted from 0, so {index} is none of them.")
    return index


def _pairs(inputs: Sequence[int], outputs: Sequence[int]) -> tuple[tuple[int, int], ...]:
    if len(inputs) != len(outputs):
        raise InvalidRequest(f"{len(inputs)} inputs cannot be paired with {len(outputs)} outputs.")
    return tuple(zip(map(_position, inputs), map(_position, outputs), strict=True))


def _type_name(given: Any) -> str:
    if isinstance(given, str) and given.startswith(("seq(", "map(", "optional(")):
        return given
    if isinstance(given, str) and _TENSOR.fullmatch(given):
        return given
    try:
        return tensor_type(given)
    except TypeError:
        raise InvalidRequest(f"{given!r} is no type. Write, for instance, 'tensor(float)' or numpy.float32.") from None


def tensor_type(dtype: Any) -> str:
    """ONNX's name for tensors of a numpy type."""
    name = np.dtype(dtype).name
    spelling = {"float32": "float", "float64": "double", "object": "string", "str": "string"}
    return f"tensor({spelling.get(name, name).replace('_', '').replace('e2m1fn', 'e2m1').replace('e8m0fnu', 'e8m0')})"


class KernelRegistry:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], list[tuple[KernelDef, Callable[[NodeInfo], Kernel]]]] = {}

    def add_kernel(self, definition: KernelDef, create: Callable[[NodeInfo], Kernel]) -> None:
        """`create` is called once for each node that the kernel gets, so what it returns may keep state."""
        if not isinstance(definition, KernelDef) or not callable(create):
            raise InvalidRequest("add_kernel takes what KernelDefBuilder.build returns, and a function or a class.")
        entries = self._entries.setdefault((definition.domain, definition.operator_type), [])
        for other, _ in entries:
            if _conflict(definition, other):
                raise InvalidRequest(f"The kernel for {definition} conflicts with the one for {other}.")
        entries.append((definition, create))

    def __iter__(self) -> Iterator[KernelDef]:
        return (definition for entries in self._entries.values() for definition, _ in entries)

    def definitions(self, domain: str, op_type: str) -> list[KernelDef]:
        return [definition for definition, _ in self._entries.get((domain, op_type), ())]

    def look_up(self, node: NodeInfo, provider: str) -> KernelDef | None:
        """The first definition that fits the node. Of two open ranges, the later one ends the earlier."""
        fitting = [
            definition
            for definition in self.definitions(node.domain, node.op_type)
            if definition.execution_provider == provider and definition.covers(node.opset) and _allows(definition, node)
        ]
        return max(fitting, key=lambda definition: definition.since_version[0], default=None)

    def create(self, definition: KernelDef, node: NodeInfo) -> Kernel:
        entries = self._entries[definition.domain, definition.operator_type]
        return next(create for other, create in entries if other is definition)(node)


def _conflict(one: KernelDef, other: KernelDef) -> bool:
    starts = one.since_version[0], other.since_version[0]
    ends = [start if end == _NEWEST else end for start, end in (one.since_version, other.since_version)]
    return (
        one.execution_provider == other.execution_provider
        and max(starts) <= min(ends)
        and not any(
            set(allowed).isdisjoint(other.type_constraints.get(name, allowed))
            for name, allowed in one.type_constraints.items()
        )
    )


def _allows(definition: KernelDef, node: NodeInfo) -> bool:
    return all(
        # An empty sequence tells only that it is a "seq".
        actual is None or any(name.startswith(actual) for name in allowed)
        for variable, allowed in definition.type_constraints.items()
        for actual in _bound_types(variable, definition, node)
    )


def _bound_types(variable: str, definition: KernelDef, node: NodeInfo) -> Iterable[str | None]:
    """The types of the inputs and outputs that the schema binds to a variable. With no schema, the first input's."""
    from onnx import defs

    if not defs.has(node.op_type, node.opset, node.domain):
        return node.input_types[:1]
    schema = defs.get_schema(node.op_type, node.opset, node.domain)
    variables = [constraint.type_param_str for constraint in schema.type_constraints]
    if variable not in variables:
        raise InvalidRequest(
            f"The kernel for {definition} constrains {variable}, but at opset {node.opset} the operator's type "
            f"variables are {variables}."
        )
    return [
        actual
        for formals, types in ((schema.inputs, node.input_types), (schema.outputs, node.output_types))
        for position, actual in enumerate(types)
        if formals and formals[min(position, len(formals) - 1)].type_str == variable
    ]
