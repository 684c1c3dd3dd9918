"""A model's inputs, outputs and metadata, in ONNX Runtime's shape."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuep.model.model import Model, Signature


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]  # Empty for a scalar and for an unknown rank alike.

    @classmethod
    def of(cls, signature: Signature) -> NodeArg:
        return cls(signature.name, signature.type, list(signature.shape or ()))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: Model) -> ModelMetadata:
        facts = model.metadata
        texts = (facts[key] for key in ("producer_name", "graph_name", "domain", "doc_string", "graph_description"))
        producer, graph, domain, description, graph_description = map(str, texts)
        version = int(facts["model_version"]) or 2**63 - 1  # ONNX Runtime's value for "not set".
        return cls(producer, graph, domain, description, graph_description, version, dict(model.custom_metadata))
