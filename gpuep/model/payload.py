"""The payload of a compiled model: named byte strings and a manifest, under a version and a checksum.

docs/compiling.md has the layout. Every later release must go on reading it.
"""

import hashlib
import io
import json
import os
import struct
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

from gpuep import errors

MAGIC = b"\x89gpuep\r\n"
VERSION = 1
_HEADER = struct.Struct("<8sIQ32s")  # The magic, the version, the whole size, and the SHA-256 of all that follows.
_TRAILER = struct.Struct("<Q")  # The manifest's size.
_CHUNK_BYTES = 2**20
_ADVICE = "Copy or download it again, or compile the original model again."

Content = bytes | memoryview


def write(file: BinaryIO, entries: Mapping[str, Callable[[], Content]], manifest: Mapping[str, Any]) -> str:
    """Fill an empty file, with one entry in memory at a time. Returns the checksum."""
    digest, places = hashlib.sha256(), {}

    def append(content: Content) -> tuple[int, int]:
        digest.update(content)
        return file.tell(), file.write(content)

    file.write(bytes(_HEADER.size))
    for name, produce in entries.items():
        places[name] = append(produce())
    _, manifest_bytes = append(json.dumps({**manifest, "entries": places}).encode())
    size = sum(append(_TRAILER.pack(manifest_bytes)))
    file.seek(0)
    file.write(_HEADER.pack(MAGIC, VERSION, size, digest.digest()))
    return digest.hexdigest()


class Payload:
    """Checked whole when it is opened. Entries stay on disk until they are asked for, since weights are among them."""

    def __init__(self, file: BinaryIO, start: int, size: int, title: str) -> None:
        """It takes over the file, of which it is the `size` bytes from `start`."""
        weakref.finalize(self, file.close)
        self._file, self._start, self._title, self._lock = file, start, title, threading.Lock()
        self._state = _state(file)
        self.checksum = self._verify(size)
        end = size - _TRAILER.size
        (manifest_bytes,) = _TRAILER.unpack(self._bytes(end, _TRAILER.size))
        end -= manifest_bytes
        try:
            if end < _HEADER.size:
                raise ValueError("it starts outside the payload")
            self.manifest: dict[str, Any] = json.loads(self._bytes(end, manifest_bytes))
            self._places = {name: (offset, count) for name, (offset, count) in self.manifest["entries"].items()}
            for name, (offset, count) in self._places.items():
                if not (type(offset) is type(count) is int and _HEADER.size <= offset <= offset + count <= end):
                    raise ValueError(f"the entry {name!r} lies outside the payload")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.error(f"has a damaged manifest: {error!r}") from None

    def error(self, cause: str) -> errors.GpuepError:
        return errors.InvalidGraph(f"{self._title} {cause}. {_ADVICE}")

    def _verify(self, size: int) -> str:
        header = self._bytes(0, min(size, _HEADER.size))
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise self.error("is damaged, or is no payload of gpuep's: it starts with the wrong bytes")
        if len(header) < _HEADER.size:
            raise self.error(f"is truncated: it has only {len(header)} bytes")
        _, version, expected, checksum = _HEADER.unpack(header)
        if version != VERSION:
            raise errors.InvalidGraph(
                f"{self._title} has format version {version}, and this gpuep reads version {VERSION}. "
                "Upgrade gpuep, or compile the original model again."
            )
        if size != expected or size < _HEADER.size + _TRAILER.size:
            raise self.error(
                f"is {'truncated' if size < expected else 'altered'}: it has {size:,} of {expected:,} bytes"
            )
        digest = hashlib.sha256()
        for offset in range(_HEADER.size, size, _CHUNK_BYTES):
            digest.update(self._bytes(offset, min(_CHUNK_BYTES, size - offset)))
        if digest.digest() != checksum:
            raise self.error("is altered or damaged: its checksum does not match")
        return digest.hexdigest()

    def _bytes(self, offset: int, count: int) -> bytes:
        with self._lock:
            self._file.seek(self._start + offset)
            return self._file.read(count)

    def read(self, name: str) -> bytes | None:
        """None if there is no such entry, or if the file has been written to since it was checked."""
        content = self._bytes(*self._places[name]) if name in self._places else None
        return content if _state(self._file) == self._state else None


def _state(file: BinaryIO) -> tuple[int, int] | None:
    if isinstance(file, io.BytesIO):
        return None
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
