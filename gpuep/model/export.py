"""Writes compiled models. `gpuep.model.context` reads them."""

import io
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpuep import errors
from gpuep.ir.dtypes import Array
from gpuep.model import context, payload
from gpuep.model.load import Parsed
from gpuep.model.model import Model
from gpuep.providers.stamps import METADATA_PREFIX
from gpuep.version import VERSION

LARGEST_MODEL = 2**31 - 2**26  # Protobuf's limit, less room for the graph.
_ALIGNMENT = 64
# Takes a weight's name and content, and its place in the source model. Gives a file, an offset and a size, or None.
Location = tuple[str, int, int]
Locate = Callable[[str, Array, Location | None], Location | None]


class Files:
    """Writes files under other names, and gives them theirs once all are complete."""

    def __init__(self, inputs: set[Path], may_overwrite: bool) -> None:
        self._inputs, self._may_overwrite = inputs, may_overwrite
        self._partial: dict[Path, Path] = {}
        self._stack = ExitStack()

    @property
    def paths(self) -> list[Path]:
        return list(self._partial)

    def check(self, path: Path) -> None:
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            cause = "it is a folder" if os.path.isdir(path) else f"there is no folder {path.parent}"
            raise errors.InvalidArgument(f"Cannot write {path}: {cause}.")
        if os.path.exists(path) and not self._may_overwrite:
            raise errors.Fail(f"{path} exists already. Remove it, or choose another name.")
        if os.path.exists(path) and any(each.exists() and path.samefile(each) for each in self._inputs):
            raise errors.InvalidArgument(f"{path} is part of the input model. Choose another name.")

    def create(self, path: Path) -> BinaryIO:
        self.check(path)
        if path in self._partial:
            raise errors.InvalidArgument(f"{path} is named for two of the compiled model's files.")
        self._partial[path] = partial = path.with_name(f".gpuep-{secrets.token_hex(8)}.partial")
        return self._stack.enter_context(partial.open("xb"))

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._stack.close()
            for path, partial in self._partial.items() if error is None else ():
                partial.replace(path)
        except OSError as failure:
            error = failure
        finally:
            for partial in self._partial.values():
                partial.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise errors.Fail(f"Cannot write the compiled model: {error}") from error


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    for field, content in message.ListFields():
        if field.message_type is not None and field.message_type.name != "ValueInfoProto":
            for part in [content] if hasattr(content, "ListFields") else content:
                yield from [part] if isinstance(part, onnx.TensorProto) else _tensors(part)


def _location(tensor: onnx.TensorProto) -> Location | None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    return entries.get("location", ""), int(entries.get("offset") or 0), int(entries.get("length") or 0)


def input_files(parsed: Parsed) -> set[Path]:
    if parsed.path is None:
        return set()
    names = {location[0] for tensor in _tensors(parsed.proto) if (location := _location(tensor))}
    names |= {parsed.compiled.side_file} if parsed.compiled and parsed.compiled.side_file else set()
    return {parsed.path, *(parsed.path.parent / name for name in names)}


def source_of(parsed: Parsed, dimensions: Mapping[str, int], weights: Mapping[str, Array]) -> Parsed:
    """The model as a compiled one keeps it, with overrides built in and its large constants among the initializers."""
    proto = onnx.ModelProto()
    proto.CopyFrom(parsed.proto)
    graph = proto.graph
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        is_constant = (node.op_type, node.domain, len(node.output), len(node.attribute)) == ("Constant", "", 1, 1)
        if is_constant and node.attribute[0].t.external_data:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name, proto.ir_version = node.output[0], max(proto.ir_version, 4)
            del graph.node[position]
    for tensor in graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    for info in (*graph.input, *graph.output):
        for size in info.type.tensor_type.shape.dim:
            if size.dim_param in dimensions:
                size.dim_value = dimensions[size.dim_param]
    kept = [entry for entry in parsed.proto.metadata_props if not str(entry.key).startswith(METADATA_PREFIX)]
    del proto.metadata_props[:]
    proto.metadata_props.extend(kept)
    return parsed._replace(proto=proto, compiled=None)


def without_weights(source: Parsed) -> onnx.ModelProto:
    """The initializers of the main graph are left out, and every other tensor has its data with it."""
    proto = onnx.ModelProto()
    proto.CopyFrom(source.proto)
    del proto.graph.initializer[:]
    for tensor in _tensors(proto):
        if tensor.external_data:
            tensor.CopyFrom(numpy_helper.from_array(source.tensors.dense(tensor), tensor.name))
    return proto


def add_weights(proto: onnx.ModelProto, source: Parsed, model: Model, locate: Locate) -> None:
    for stored, array in zip(source.proto.graph.initializer, model.initializers.values(), strict=False):
        location = None if array.dtype.hasobject else locate(stored.name, array, _location(stored))
        if location is None:
            proto.graph.initializer.append(numpy_helper.from_array(array, stored.name))
            continue
        tensor = proto.graph.initializer.add(name=stored.name, dims=array.shape, data_type=stored.data_type)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in zip(("location", "offset", "length"), location, strict=True):
            tensor.external_data.add(key=key, value=str(value))


def append_weight(file: BinaryIO, array: Array) -> tuple[int, int]:
    """Its offset and size."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    return file.tell(), file.write(numpy_helper.from_array(np.asarray(array)).raw_data)


def wrap(
    inner: onnx.ModelProto,
    weights: list[str],
    entries: Mapping[str, Callable[[], payload.Content]],
    manifest: Mapping[str, Any],
    side_file: tuple[str, BinaryIO] | None,
    name: str,
    **attributes: str,
) -> onnx.ModelProto:
    """A model of one EPContext node, which is still to be given its weights."""
    metadata = list(inner.metadata_props)
    del inner.metadata_props[:]
    file = side_file[1] if side_file else io.BytesIO()
    checksum = payload.write(file, {context.SOURCE: inner.SerializeToString, **entries}, manifest)
    if isinstance(file, io.BytesIO) and file.getbuffer().nbytes > LARGEST_MODEL:
        raise errors.Fail("The payload passes protobuf's limit of 2 GB, so it cannot be embedded. Use a side file.")
    inputs = dict.fromkeys([*(info.name for info in inner.graph.input), *weights])
    node = helper.make_node(
        context.OP_TYPE,
        list(inputs),
        list(dict.fromkeys(info.name for info in inner.graph.output if info.name not in inputs)),
        name,
        domain=context.DOMAIN,
        embed_mode=int(side_file is None),
        ep_cache_context=file.getvalue() if isinstance(file, io.BytesIO) else side_file and side_file[0],
        ep_sdk_version=f"{context.PRODUCER} {VERSION}",
        main_context=1,
        notes=context.CHECKSUM + checksum,
        partition_name=name,
        **attributes,
    )
    graph = helper.make_graph([node], inner.graph.name or name, inner.graph.input, inner.graph.output)
    opsets = [entry for entry in inner.opset_import if entry.domain in ("", "ai.onnx")]
    outer = onnx.ModelProto(
        ir_version=max(inner.ir_version, 4),
        opset_import=[*opsets, helper.make_opsetid(context.DOMAIN, 1)],
        producer_name=context.PRODUCER,
        producer_version=VERSION,
        graph=graph,
    )
    outer.metadata_props.extend(metadata)
    return outer
