"""Turns a model's tensors into read-only arrays, wherever their data is kept."""

import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from gpuep import errors
from gpuep.ir.dtypes import Array, DType
from gpuep.model import files, wire

MOST_SPARSE_BYTES = 2**33  # What a model's sparse tensors may take together, once they are dense.

# Bits an element, for the types that ONNX packs.
_PACKED = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def element_type(code: int, owner: str) -> DType:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise errors.InvalidGraph(f"{owner} has element type {code}, which onnx {onnx.__version__} lacks.") from None


class TensorReader:
    def __init__(self, model: Path | None = None, payloads: Sequence[Array] = ()) -> None:
        self._model, self._payloads = model, {str(index): payload for index, payload in enumerate(payloads)}
        self._mapped: dict[str, Array] = {}
        self._regions: dict[tuple[str, int, int], Array] = {}  # Tied weights share one.
        self._sparse_bytes = 0

    def dense(self, tensor: onnx.TensorProto) -> Array:
        owner = f"Tensor {tensor.name!r}"
        dtype = element_type(tensor.data_type, owner)
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError("a size is negative")
            array = self._decode(tensor, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise errors.InvalidGraph(f"{owner} ({dtype}{list(tensor.dims)}) is damaged: {error}") from None
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices, shape = self.dense(tensor.values), self.dense(tensor.indices), tuple(tensor.dims)
        owner = f"Sparse tensor {tensor.values.name!r} of shape {list(shape)}"
        self._sparse_bytes += abs(math.prod(shape)) * values.itemsize
        if self._sparse_bytes > MOST_SPARSE_BYTES:
            raise errors.InvalidGraph(f"{owner} passes the limit of {MOST_SPARSE_BYTES >> 30} GiB for sparse tensors.")
        try:
            array = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            if indices.ndim == 2:
                positions = np.ravel_multi_index(tuple(indices.T), shape)
            else:
                positions = np.ravel_multi_index((indices,), (array.size,))
            array.reshape(-1)[positions] = values.reshape(positions.shape)
        except (ValueError, TypeError) as error:
            raise errors.InvalidGraph(f"{owner} has indices that do not fit it: {error}") from None
        array.flags.writeable = False
        return array

    def _decode(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        shape = tuple(tensor.dims)
        if dtype.kind == "O":
            return np.array([each.decode(errors="surrogateescape") for each in tensor.string_data], object).reshape(
                shape
            )
        entries = {entry.key: entry.value for entry in tensor.external_data}
        bits = _PACKED.get(onnx.TensorProto.DataType.Name(tensor.data_type), dtype.itemsize * 8)
        count = -(-math.prod(shape) * bits // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if int(entries.get("length") or count) < count:
                raise ValueError(f"its external data has {entries['length']} bytes, not {count}")
            content = self._external(str(entries.get("location", "")), int(entries.get("offset") or 0), count)
        elif entries.get(wire.PAYLOAD) in self._payloads:
            content = self._payloads[entries[wire.PAYLOAD]]
        else:
            return onnx.numpy_helper.to_array(tensor)
        if content.size != count:
            raise ValueError(f"its data has {content.size} bytes, not {count}")
        if bits < 8:
            packed = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=content.tobytes())
            return onnx.numpy_helper.to_array(packed)
        return np.require(content.view(dtype).reshape(shape), requirements="A")

    def _external(self, location: str, offset: int, count: int) -> Array:
        if offset < 0 or not location:
            raise ValueError("its external data needs a location, and an offset that is not negative")
        region = location, offset, count
        if region not in self._regions:
            with files.open_side_file(self._model, location, "external data file") as file:
                if count and os.fstat(file.fileno()).st_size < offset + count:
                    raise errors.InvalidProtobuf(f"The external data {files.explain_shortfall(file, offset + count)}")
                self._regions[region] = self._read(file, offset, count)
        return self._regions[region]

    def _read(self, file: BinaryIO, offset: int, count: int) -> Array:
        # A mapping follows its file: saving over it would change the weights, or kill the process with SIGBUS.
        if not count or not _is_read_only(file):
            file.seek(offset)
            return wire.read_bytes(file, count)
        if file.name not in self._mapped:
            self._mapped[file.name] = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        return self._mapped[file.name][offset : offset + count]


def _is_read_only(file: BinaryIO) -> bool:
    """Root can write to a file that has no write permission."""
    return not os.fstat(file.fileno()).st_mode & 0o222 and not os.access(file.name, os.W_OK)
