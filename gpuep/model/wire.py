"""Parses a model's protobuf, with each large tensor read straight into an array of its own.

Protobuf would copy every weight twice more, leave it unaligned, and refuse a file over 2 GB.
"""

import io
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from gpuep.ir.dtypes import Array
from gpuep.model.payload import MAGIC

# A lifted tensor has an `external_data` entry with this key. Its value is an index into the payloads.
PAYLOAD = "gpuep.payload"
# A compiled model's payload stays in the file. In its place stand this, its offset and its size.
REGION = b"gpuep region"

_LARGE_BYTES = 2**14
_DEEPEST = 100  # Protobuf's own limit.
_TOO_DEEP = "its subgraphs are nested deeper than protobuf's limit"
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
# By message, the numbers of the fields that lead to tensors.
_PATHS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# Fields stored an element at a time, which protobuf reads far faster than Python does.
_LISTS = {"attribute": (7, 8, 9), "tensor": (6,)}
_RAW_DATA, _FLOAT_DATA, _STRING = 9, 4, 4


class Damaged(Exception):
    """The bytes are not a model's protobuf."""


class Truncated(Damaged):
    """The file ends inside a field."""


def parse(file: BinaryIO) -> tuple[onnx.ModelProto, list[Array]]:
    """The model, and the bytes of the tensors that were lifted out of it."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    splitter = _Splitter(file)
    try:
        return onnx.ModelProto.FromString(splitter.message("model", size, 0)), splitter.payloads
    except DecodeError as error:
        raise Damaged(_TOO_DEEP if "MaxDepth" in str(error) else error) from None


def read_bytes(file: BinaryIO, count: int) -> Array:
    array = np.empty(count, np.uint8)
    if file.readinto(array.data) != count:  # type: ignore[attr-defined]
        raise Truncated("it shrank while it was being read")
    return array


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    return bytes([*encoded, number])


class _Splitter:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.payloads: list[Array] = []

    def message(self, kind: str, end: int, depth: int) -> bytes:
        """The message from here to `end`, without its large tensors' data."""
        if depth > _DEEPEST:
            raise Damaged(_TOO_DEEP)
        file, kept = self.file, list[bytes]()
        while file.tell() < end:
            tag = self.varint()
            field, encoding = divmod(tag, 8)
            if field == 0 or encoding not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
                raise Damaged(f"there is no protobuf field at byte {file.tell() - 1:,}")
            if field in _LISTS.get(kind, ()):
                kept += _varint(tag), file.read(max(end - file.tell(), 0))
            elif encoding == _VARINT:
                kept += _varint(tag), _varint(self.varint())
            elif encoding == _SIZED:
                kept.append(self.sized(kind, tag, end, depth))
            else:
                kept += _varint(tag), file.read(8 if encoding == _FIXED64 else 4)
        if file.tell() != end:
            raise Damaged(f"a field overruns its {kind} at byte {end:,}")
        return b"".join(kept)

    def sized(self, kind: str, tag: int, end: int, depth: int) -> bytes:
        field, length = tag >> 3, self.varint()
        stop = self.file.tell() + length
        if stop > end:
            if kind == "model":
                raise Truncated(f"it has {end:,} bytes of at least {stop:,}")
            raise Damaged(f"a field overruns its {kind} at byte {end:,}")
        if length >= _LARGE_BYTES and kind == "tensor" and field in (_RAW_DATA, _FLOAT_DATA):
            entry = onnx.StringStringEntryProto(key=PAYLOAD, value=str(len(self.payloads)))
            self.payloads.append(read_bytes(self.file, length))
            return bytes(onnx.TensorProto(external_data=[entry]).SerializeToString())
        if length >= _LARGE_BYTES and field in _PATHS[kind]:
            content = self.message(_PATHS[kind][field], stop, depth + 1)
        elif length >= _LARGE_BYTES and (kind, field) == ("attribute", _STRING) and self.is_at(MAGIC):
            content = b"%b %d %d" % (REGION, stop - length, length)
            self.file.seek(stop)
        else:
            content = self.file.read(length)
        return _varint(tag) + _varint(len(content)) + content

    def is_at(self, expected: bytes) -> bool:
        found = self.file.read(len(expected))
        self.file.seek(-len(found), io.SEEK_CUR)
        return found == expected

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self.file.read(1)):
                raise Truncated("it ends in the middle of a number")
            number |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return number
        raise Damaged(f"the number before byte {self.file.tell():,} never ends")
