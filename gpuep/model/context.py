"""Opens a compiled model: one EPContext node, whose payload holds the source graph and what providers made of it."""

import io
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from gpuep import errors
from gpuep.model import files, wire
from gpuep.model.graphs import text
from gpuep.model.payload import Payload
from gpuep.ops.node import Node

OP_TYPE, DOMAIN = "EPContext", "com.microsoft"
PRODUCER = "gpuep"  # How the attribute `ep_sdk_version` starts.
SOURCE = "source.onnx"  # The payload's entry for the model without its weights.
CHECKSUM = "sha256:"  # How the attribute `notes` starts.
_TEXTS = ("ep_cache_context", "source", "notes")


@dataclass(frozen=True)
class Compiled:
    source: str  # The provider that the node names.
    options: Mapping[str, Mapping[str, str]]  # Of each provider that took part, by priority.
    digests: Mapping[str, str]  # The model's digest, under the name of the build of gpuep that can check it.
    payload: Payload
    side_file: str | None


def unwrap(
    outer: onnx.ModelProto, path: Path | None, reopen: Callable[[], BinaryIO]
) -> tuple[onnx.ModelProto, Compiled | None]:
    """The model that was compiled. Any other model, with another program's EPContext nodes too, stays as it is."""
    node = next(filter(_is_ours, outer.graph.node), None)
    if node is None:
        return outer, None
    settings = {attribute.name: attribute for attribute in node.attribute}
    content, source, notes = (settings.get(name, onnx.AttributeProto()).s for name in _TEXTS)
    side_file = text(content) if "embed_mode" in settings and not settings["embed_mode"].i else None
    payload = _embedded(content, reopen) if side_file is None else _beside(path, side_file)
    if text(notes) != CHECKSUM + payload.checksum:
        raise payload.error("belongs to another compiled model: its checksum is not the one that the model records")
    options, digests = payload.manifest.get("providers"), payload.manifest.get("digests")
    if not (isinstance(options, dict) and options and all(map(_is_table, (digests, *options.values())))):
        raise payload.error("has a damaged manifest: it does not list its providers")
    try:
        inner = onnx.ModelProto.FromString(payload.read(SOURCE) or b"")
    except DecodeError as error:
        raise payload.error(f"holds a damaged graph: {error}") from None
    if not inner.HasField("graph"):
        raise payload.error("holds no graph")
    if len(outer.graph.node) > 1 or _interface(inner.graph) != _interface(outer.graph):
        raise errors.InvalidGraph(
            "The compiled model's nodes, inputs or outputs have been edited. Edit the original, and compile it again."
        )
    inner.graph.initializer.extend(outer.graph.initializer)
    inner.metadata_props.extend(outer.metadata_props)
    return inner, Compiled(text(source), options, dict(digests or {}), payload, side_file)


def foreign_context(node: Node) -> errors.GpuepError:
    return errors.NotImplemented(
        f"{node} holds what another program has compiled for {node.attributes.get('source', 'a provider')!r}, "
        "which no chosen provider runs. Give gpuep the original model."
    )


def _is_ours(node: onnx.NodeProto) -> bool:
    return (node.op_type, node.domain) == (OP_TYPE, DOMAIN) and any(
        each.name == "ep_sdk_version" and each.s.startswith(PRODUCER.encode()) for each in node.attribute
    )


def _embedded(content: bytes, reopen: Callable[[], BinaryIO]) -> Payload:
    title = "The compiled model's embedded payload"
    if region := re.fullmatch(wire.REGION + rb" (\d{1,15}) (\d{1,15})", content):
        file, start, size = reopen(), int(region[1]), int(region[2])
        return Payload(file, start, max(min(size, file.seek(0, io.SEEK_END) - start), 0), title)
    return Payload(io.BytesIO(content), 0, len(content), title)


def _beside(path: Path | None, location: str) -> Payload:
    if path is None:
        raise errors.InvalidArgument(
            f"The compiled model has its payload in the side file {location!r}, but was not loaded from a file. "
            "Pass the model's path, or give that path in the config entry ep.context_file_path."
        )
    file = files.open_side_file(path, location, "side file of the compiled model")
    return Payload(file, 0, file.seek(0, io.SEEK_END), f"The compiled model's side file {file.name}")


def _is_table(table: object) -> bool:
    return isinstance(table, dict) and all(isinstance(entry, str) for entry in table.values())


def _interface(graph: onnx.GraphProto) -> list[list[str]]:
    sides: Iterable[Iterable[onnx.ValueInfoProto]] = graph.input, graph.output
    return [[info.name for info in side] for side in sides]
