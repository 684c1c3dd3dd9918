"""The cache on disk. It only ever saves time: a missing, damaged or unwritable entry is a miss."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

LIMIT_BYTES = 2**30
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("GPUEP_CACHE_DIR") or platformdirs.user_cache_dir("gpuep"))


def key(*parts: object) -> str:
    """A file name for everything that an entry depends on. Each part needs a stable repr."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read(kind: str, name: str) -> bytes | None:
    path = directory() / kind / name
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(kind: str, name: str, content: bytes) -> None:
    folder = directory() / kind
    with suppress(OSError):
        # Entries hold device code, so only their owner may write them.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=name, delete=False) as partial:
            partial.write(hashlib.sha256(content).digest() + content)
        os.replace(partial.name, folder / name)
        _evict(folder)


def _evict(folder: Path) -> None:
    # GPUEP_CACHE_DIR may name a folder that holds other files; only names that `key` makes are ours.
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 2 * _DIGEST_BYTES + "*")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > LIMIT_BYTES:
            path.unlink(missing_ok=True)
