"""Reads an ONNX file into a Model, and says what is wrong with one that cannot run."""

import io
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx

from gpuep import errors
from gpuep.model import context, files, schemas
from gpuep.model.graphs import GraphReader, Scope, opsets_of, text
from gpuep.model.model import Model, Signature
from gpuep.model.tensors import TensorReader, element_type

_METADATA = ("producer_name", "producer_version", "domain", "doc_string")


Source = str | os.PathLike[str] | bytes | onnx.ModelProto


class Parsed(NamedTuple):
    proto: onnx.ModelProto  # Its large tensors have their data in `tensors`.
    tensors: TensorReader
    path: Path | None
    compiled: context.Compiled | None


def load_model(source: Source, origin: Path | None = None) -> Model:
    """`origin` stands for the path of a model that is not given as a file, so that its side files are found."""
    return build_model(parse_model(source, origin))


def parse_model(source: Source, origin: Path | None = None) -> Parsed:
    path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    if path is not None:
        proto, payloads = files.read_file(path)
    elif isinstance(source, bytes | bytearray | memoryview):
        proto, payloads = files.read_buffer(source)
    elif isinstance(source, onnx.ModelProto):
        proto, payloads = source, []
        if not proto.HasField("graph"):
            raise errors.InvalidProtobuf("The ModelProto holds no graph.")
    else:
        raise TypeError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")

    def reopen() -> BinaryIO:
        if path is not None:
            return files.open_file(path, "model file", "Check the path.")
        return io.BytesIO(source if isinstance(source, bytes | bytearray | memoryview) else b"")

    proto, compiled = context.unwrap(proto, path or origin, reopen)
    return Parsed(proto, TensorReader(path or origin, payloads), path, compiled)


def build_model(parsed: Parsed) -> Model:
    proto, tensors, path, compiled = parsed
    graph, reader = proto.graph, GraphReader(tensors, proto.functions)
    nodes = reader.graph(graph, Scope(opsets_of(proto.opset_import))).nodes
    for node in reader.nodes:
        schemas.check_opset(node)
    inputs = [_signature(text(info.name), info.type) for info in graph.input]
    return Model(
        inputs=[each for each in inputs if each.name not in reader.initializers],
        outputs=[_signature(text(info.name), info.type) for info in graph.output],
        overridable=[each for each in inputs if each.name in reader.initializers],
        nodes=nodes,
        initializers=reader.initializers,
        metadata={field: text(getattr(proto, field)) for field in _METADATA}
        | {"model_version": str(proto.model_version)}
        | {"graph_name": text(graph.name), "graph_description": text(graph.doc_string)},
        custom_metadata={text(entry.key): text(entry.value) for entry in proto.metadata_props},
        path=path,
        compiled=compiled,
    )


def _signature(name: str, declared: onnx.TypeProto) -> Signature:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        element = _signature(name, getattr(declared, kind).elem_type)
        container = "seq" if kind == "sequence_type" else "optional"
        return Signature(name, f"{container}({element.type})", None, None, element)
    if kind == "map_type":
        code, element = declared.map_type.key_type, _signature(name, declared.map_type.value_type)
        key = element_type(code, repr(name))
        return Signature(name, f"map({_type_name(code)},{element.type})", None, None, element, key)
    if kind in ("sparse_tensor_type", "opaque_type"):
        raise errors.NotImplemented(f"{name!r} has a {kind.replace('_', ' ')}. Export the model with dense tensors.")
    tensor = declared.tensor_type
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else text(size.dim_param) or None
        for size in tensor.shape.dim
    )
    dtype = element_type(tensor.elem_type, repr(name)) if tensor.elem_type else None
    return Signature(
        name, f"tensor({_type_name(tensor.elem_type)})", dtype, shape if tensor.HasField("shape") else None
    )


def _type_name(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()
