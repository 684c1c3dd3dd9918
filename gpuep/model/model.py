"""A loaded model. It holds plain data and no protobuf."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpuep.ir.dtypes import Array, DType
from gpuep.ops.node import Node, Subgraph

if TYPE_CHECKING:
    from gpuep.model.context import Compiled


@dataclass(frozen=True)
class Signature:
    name: str
    type: str  # As ONNX Runtime writes it: "tensor(float)", "seq(map(int64,tensor(float)))".
    dtype: DType | None  # None unless it is a tensor.
    shape: tuple[int | str | None, ...] | None
    element: "Signature | None" = None  # What a sequence, optional or map holds.
    key: DType | None = None  # Of a map.


@dataclass(frozen=True)
class Model:
    inputs: list[Signature]
    outputs: list[Signature]
    overridable: list[Signature]
    nodes: tuple[Node, ...]
    initializers: dict[str, Array]  # Those of subgraphs too: every name is unique in the model.
    metadata: dict[str, str]
    custom_metadata: dict[str, str]
    path: Path | None
    compiled: "Compiled | None" = None

    @property
    def weight_bytes(self) -> int:
        constants = [node.attributes.get("value") for node in self.nodes if node.op_type == "Constant"]
        return sum(getattr(array, "nbytes", 0) for array in (*self.initializers.values(), *constants))

    def digest(self) -> str:
        """Identifies the graph and its weights."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        digest = hashlib.sha256()

        def update(item: object) -> None:
            if isinstance(item, np.ndarray):
                digest.update(repr((item.dtype, item.shape)).encode())
                digest.update(
                    repr(item.tolist()).encode() if item.dtype == object else item.ravel().view(np.uint8).data
                )
            elif isinstance(item, Node | Subgraph):
                update(vars(item))
            elif isinstance(item, dict):
                digest.update(repr(list(item)).encode())
                for part in item.values():
                    update(part)
            elif isinstance(item, tuple) and item and isinstance(item[0], np.ndarray | Node | Subgraph):
                update(dict(enumerate(item)))
            else:
                digest.update(repr(item).encode())

        for part in (self.inputs, self.outputs, self.overridable, self.nodes, self.initializers):
            update(part)
        return digest.hexdigest()
