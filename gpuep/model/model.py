"""A loaded model. It holds plain data and no protobuf."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuep.ir.dtypes import Array, DType
from gpuep.ops.node import Node, Subgraph


@dataclass(frozen=True)
class Signature:
    name: str
    type: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None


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

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.initializers.values())

    def digest(self) -> str:
        """Identifies the graph and its weights."""
        digest = hashlib.sha256()

        def update(item: object) -> None:
            if isinstance(item, np.ndarray):
                digest.update(repr((item.dtype, item.shape)).encode())
                digest.update(repr(item.tolist()).encode() if item.dtype == object else item.tobytes())
            elif isinstance(item, Node | Subgraph):
                update(vars(item))
            elif isinstance(item, dict | list | tuple):
                for part in item.items() if isinstance(item, dict) else item:
                    update(part)
            else:
                digest.update(repr(item).encode())

        update([self.inputs, self.outputs, self.nodes, self.initializers])
        return digest.hexdigest()
