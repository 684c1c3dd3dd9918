"""ONNX nodes as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op_type: str
    domain: str  # "" for ai.onnx.
    opset: int  # Of its domain.
    inputs: tuple[str, ...]  # "" marks an optional one that is left out.
    outputs: tuple[str, ...]
    # Strings are str, tensors are arrays, lists are tuples and graphs are Subgraphs.
    attributes: Mapping[str, Any]
    captures: tuple[str, ...] = ()  # What its subgraphs read from outside.

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


@dataclass(frozen=True, eq=False)
class Subgraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    captures: tuple[str, ...]
    input_ranks: tuple[int, ...] = ()  # As declared; 0 where none is.
