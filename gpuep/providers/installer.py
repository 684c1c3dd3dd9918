"""Installs the requirements of a package's extra into this environment, with the environment's own installer."""

from __future__ import annotations

import importlib
import importlib.util
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from gpuep.errors import Fail

if TYPE_CHECKING:
    from importlib.metadata import Distribution


def requirements(package: Distribution, extra: str) -> list[str]:
    """What an extra adds on this machine. The package itself is never asked for: it may be on no index."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found, extras = [], [extra]
    for name in extras:
        for wanted in map(Requirement, package.requires or ()):
            if wanted.marker and wanted.marker.evaluate({"extra": name}) and not wanted.marker.evaluate({"extra": ""}):
                if canonicalize_name(wanted.name) == canonicalize_name(package.name):
                    extras += sorted(wanted.extras.difference(extras))
                else:
                    wanted.marker = None
                    found.append(str(wanted))
    return list(dict.fromkeys(found))


def command(package: Distribution) -> list[str] | None:
    has_pip, uv = importlib.util.find_spec("pip") is not None, shutil.which("uv")
    if uv and (not has_pip or (package.read_text("INSTALLER") or "").strip() == "uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    return (
        [sys.executable, "-P", "-m", "pip", "install", "--no-input", "--disable-pip-version-check"] if has_pip else None
    )


def install(package: Distribution, extra: str, report: Callable[[float], None]) -> None:
    wanted, installer = requirements(package, extra), command(package)
    if not wanted:
        raise Fail(f"{package.name}[{extra}] has nothing to install on this kind of machine.")
    if installer is None:
        raise Fail(f"This environment has neither pip nor uv. Install these with its own tool: {shlex.join(wanted)}")
    arguments = [*installer, *wanted, f"numpy=={np.__version__}"]  # This process has numpy loaded, so it must stay.
    lines = []
    with subprocess.Popen(
        arguments,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            report(95 * len(lines) / (len(lines) + 4 * len(wanted)))  # No installer tells how much is left.
    if process.returncode:
        raise Fail(f"`{shlex.join(arguments)}` failed with status {process.returncode}:\n{''.join(lines[-15:])}")
    importlib.invalidate_caches()
