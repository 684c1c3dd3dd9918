"""The table of operators, and what an operator's function may ask while it is lowered."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from gpuep import ops
from gpuep.errors import InvalidArgument
from gpuep.ir.builder import Builder
from gpuep.ir.dtypes import Array
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size
from gpuep.ops.node import Node


class Context(ABC):
    """The first argument of an operator's function."""

    builder: Builder
    node: Node

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and self.node.outputs[output] != ""

    @abstractmethod
    def sizes(self, value: Value) -> list[Size]:
        """An integer tensor's elements, flattened. Positive ones stay symbolic, so new values compile nothing.

        If they depend on tensor data, the run synchronises here and reads them from the device.
        """

    @abstractmethod
    def array(self, value: Value) -> Array:
        """A tensor's exact content. Other content compiles again, so this is for axes, modes and the like."""

    @abstractmethod
    def seed(self) -> Value:
        """A uint64 scalar that differs on every run, unless the caller fixes it."""

    def integers(self, value: Value) -> list[int]:
        return [int(entry) for entry in self.array(value).flat]


@dataclass(frozen=True)
class Expansion:
    """What a function returns to put other nodes in its node's place. They must write the node's outputs."""

    nodes: tuple[Node, ...]


class Steered:
    """What a function returns to leave its node to `gpuep.runtime.steering`, which runs between plans."""


@dataclass(frozen=True)
class TensorList:
    """A sequence whose length is known while compiling."""

    elements: tuple[Value, ...]


@dataclass(frozen=True)
class Opaque:
    """A sequence or map that only the run has, or an empty optional. A full optional is simply its content."""

    name: str
    absent: bool = False


Lowered = Value | TensorList | Opaque
GLUE = "\0"  # The domain of the nodes that gpuep makes up itself.

Option = TypeVar("Option")
Function = TypeVar("Function", bound=Callable[..., Any])
_OPERATORS: dict[tuple[str, str], dict[int, Callable[..., Any]]] = {}


def operator(op_type: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register `function(context, *inputs, **attributes)` for opsets from `since` up to the next registration.

    An input that is left out arrives as None. The function returns a Value, a sequence of them, or an Expansion.
    """

    def register(function: Function) -> Function:
        _OPERATORS.setdefault((domain, op_type), {})[since] = function
        return function

    return register


@cache
def operators() -> dict[tuple[str, str], dict[int, Callable[..., Any]]]:
    for family in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{family.name}")
    return _OPERATORS


def find(node: Node) -> Callable[..., Any] | None:
    versions = operators().get((node.domain, node.op_type), {})
    return versions.get(max((since for since in versions if since <= node.opset), default=0))


def choose(name: str, setting: str, options: Mapping[str, Option]) -> Option:
    """What a string attribute selects."""
    if setting not in options:
        raise InvalidArgument(f"{name} is one of {', '.join(options)}, not {setting!r}")
    return options[setting]
