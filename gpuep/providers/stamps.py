"""Stamps say what compiled code was made for, and whether it suits a device."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from gpuep.version import VERSION

if TYPE_CHECKING:
    from gpuep.providers.factory import OrtEpDevice

METADATA_PREFIX = "ep_compatibility_info."
_FORMAT = 1
_IMPORTED = time.time()


class OrtCompiledModelCompatibility(IntEnum):
    """From the best verdict to the worst."""

    EP_NOT_APPLICABLE = 0
    EP_SUPPORTED_OPTIMAL = 1
    EP_SUPPORTED_PREFER_RECOMPILATION = 2
    EP_UNSUPPORTED = 3


Verdict = OrtCompiledModelCompatibility


@dataclass(frozen=True)
class Stamp:
    """A model that was compiled for another `target` is refused. If only the `details` differ, it compiles again."""

    target: str  # Such as an instruction set. It must be spelled the same in every release of the provider.
    details: Mapping[str, str] = field(default_factory=dict)  # Such as the driver's version.


@cache
def build_of(module: str) -> str:
    """A digest of the source of the module's package. In a checkout, the version says too little."""
    top = sys.modules.get(module.partition(".")[0])
    files = [path for folder in getattr(top, "__path__", ()) for path in sorted(Path(folder).rglob("*.py"))]
    digest = hashlib.sha256()
    for path in filter(Path.is_file, files or [Path(getattr(top, "__file__", None) or "")]):
        digest.update(path.read_bytes())
        if _IMPORTED < path.stat().st_mtime <= time.time():  # The code that runs may be older than the file.
            digest.update(os.urandom(16))
    return digest.hexdigest()[:16]


def stamp_of(device: OrtEpDevice) -> Stamp | None:
    factory = device.factory
    if (own := factory.get_stamp(device)) is None:
        return None
    builds = {
        "gpuep": f"{VERSION}+{build_of(__name__)}",
        "provider": f"{factory.version}+{build_of(type(factory).__module__)}",
    }
    return Stamp(own.target, {**own.details, **builds})


def compatibility_info(device: OrtEpDevice) -> str | None:
    """None for a provider that stores nothing."""
    if (stamp := stamp_of(device)) is None:
        return None
    described = {"format": _FORMAT, "provider": device.ep_name, "target": stamp.target, "details": stamp.details}
    return json.dumps(described, sort_keys=True)


def judge(device: OrtEpDevice, info: str) -> tuple[Verdict, str]:
    """The verdict, and for a poor one the reason."""
    try:
        described = json.loads(info)
    except (ValueError, RecursionError):
        described = None
    stamp = stamp_of(device)
    if stamp is None or not isinstance(described, dict) or described.get("provider") != device.ep_name:
        return Verdict.EP_NOT_APPLICABLE, ""
    target, details = described.get("target"), described.get("details")
    if described.get("format") != _FORMAT or not isinstance(details, dict):
        return Verdict.EP_UNSUPPORTED, "its stamp is damaged, or in the format of a later gpuep"
    if target != stamp.target:
        return Verdict.EP_UNSUPPORTED, f"it was compiled for {target!r}, and this device is {stamp.target!r}"
    changes = [
        f"{name} was {details.get(name)!r} and is {stamp.details.get(name)!r}"
        for name in {**stamp.details, **details}
        if details.get(name) != stamp.details.get(name)
    ]
    return Verdict.EP_SUPPORTED_PREFER_RECOMPILATION if changes else Verdict.EP_SUPPORTED_OPTIMAL, "; ".join(changes)
