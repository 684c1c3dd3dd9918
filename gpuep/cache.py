"""The cache on disk. It only ever saves time: a missing, damaged or unwritable entry is a miss."""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import platformdirs

from gpuep.errors import InvalidArgument

Kind = Literal["plans", "opencl", "cuda", "tuning", "verdicts", "plugins"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_DEFAULT_LIMIT_MEBIBYTES = 1024
_DIGEST_BYTES = hashlib.sha256().digest_size
_PARTIAL, _ABANDONED_SECONDS = ".partial", 3600
_room: dict[tuple[Path, int], int] = {}  # What this process may write before it looks at the cache's size again.


def directory() -> Path:
    return Path(os.environ.get("GPUEP_CACHE_DIR") or platformdirs.user_cache_dir("gpuep"))


def limit_bytes() -> int:
    """0 turns the cache off."""
    setting = os.environ.get("GPUEP_CACHE_LIMIT") or str(_DEFAULT_LIMIT_MEBIBYTES)
    if not setting.isdecimal():
        raise InvalidArgument(f"GPUEP_CACHE_LIMIT must be a whole number of MiB, not {setting!r}.")
    return int(setting) * 2**20


def key(*parts: object) -> str:
    """A file name for everything that an entry depends on. Each part needs a stable repr."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(kind: Kind, name: str) -> bytes | None:
    if not limit_bytes():
        return None
    path = directory() / kind / name
    try:
        with path.open("rb") as file:
            # Entries hold device code, so one that another user has put there is not to be run.
            if os.name == "posix" and os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            checksum, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    return content if _checksum(name, content) == checksum else None


def write(kind: Kind, name: str, content: bytes) -> None:
    root, limit, size = directory(), limit_bytes(), _DIGEST_BYTES + len(content)
    if size > limit // 2:
        return
    with suppress(OSError):
        for folder in root, root / kind:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _room.get((root, limit), 0) < size:
            _room[root, limit] = max(size, limit // 16)
            _evict(limit - _room[root, limit])
        _room[root, limit] -= size
        handle, partial = tempfile.mkstemp(_PARTIAL, name, folder)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(name, content) + content)
            os.replace(partial, folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)


def entries(kind: Kind) -> Iterator[tuple[Path, os.stat_result]]:
    # GPUEP_CACHE_DIR may name a folder that holds other files; only names that `key` makes are ours.
    for path in (directory() / kind).glob("[0-9a-f]" * 2 * _DIGEST_BYTES + "*"):
        with suppress(FileNotFoundError):  # Another process has just removed it.
            yield path, path.stat()


def clear() -> None:
    for kind in KINDS:
        for path, _ in entries(kind):
            path.unlink(missing_ok=True)


def _evict(kept_bytes: int) -> None:
    every = sorted((entry for kind in KINDS for entry in entries(kind)), key=lambda entry: -entry[1].st_mtime)
    for path, status in every:
        kept_bytes -= status.st_size
        if kept_bytes < 0 or (path.suffix == _PARTIAL and status.st_mtime < time.time() - _ABANDONED_SECONDS):
            path.unlink(missing_ok=True)
