"""Provider libraries: finding the installed ones, importing one, and checking it against the contract."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from gpuep.errors import Fail
from gpuep.providers.factory import EpFactory
from gpuep.providers.notice import warn

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "gpuep.providers"
# A library states the version that it was written for under this same name. One that states none means 1.
CONTRACT_VERSION = 1

_NATIVE = re.compile(r"\.(dll|dylib|so(\.\d+)*)$", re.IGNORECASE)


def built_in() -> list[EntryPoint]:
    from importlib.metadata import distribution

    return list(distribution("gpuep").entry_points.select(group=ENTRY_POINT_GROUP))


def plugins() -> list[EntryPoint]:
    """The providers that other packages declare. None is imported."""
    from importlib.metadata import distributions

    found = {(point.name, point.value): point for point in built_in()}
    own = len(found)
    for package in distributions():
        try:
            for point in package.entry_points.select(group=ENTRY_POINT_GROUP):
                found.setdefault((point.name, point.value), point)
        except (TypeError, ValueError) as error:
            warn(f"The entry points of the package {package.name} cannot be read: {error}")
    return sorted(list(found.values())[own:], key=lambda point: point.name)


def load(path: str) -> ModuleType:
    """Import a file, a package's folder or a module's name."""
    file = os.path.abspath(os.path.join(path, "__init__.py") if _is_folder(path) else path)
    is_file = path.endswith(".py") or os.sep in path or _NATIVE.search(path)
    for module in list(sys.modules.values()) if is_file else ():
        if isinstance(module, ModuleType) and module.__dict__.get("__file__") == file:
            return module
    if _NATIVE.search(path):
        raise Fail(
            f"{path} is a native library, and gpuep cannot load ONNX Runtime's C plugins. "
            "A provider library is a Python file or module that defines create_ep_factories()."
        )
    try:
        return _import_file(Path(file)) if is_file else importlib.import_module(path)
    except (Exception, SystemExit) as error:
        raise Fail(f"Cannot load the provider library {path}: {type(error).__name__}: {error}") from error


def location(module: str) -> str:
    """A module's file if it is imported, else its name."""
    return getattr(sys.modules.get(module), "__file__", None) or module


def forget(path: str) -> None:
    """Let the next `load` of a file read it afresh."""
    sys.modules.pop(_module_name(Path(path)), None)


def create_factories(module: ModuleType, path: str) -> list[EpFactory]:
    version = getattr(module, "CONTRACT_VERSION", 1)
    if version != CONTRACT_VERSION:
        older = "gpuep" if isinstance(version, int) and version > CONTRACT_VERSION else "the library"
        raise Fail(
            f"The provider library {path} was written for version {version!r} of the plugin contract, "
            f"and this gpuep has version {CONTRACT_VERSION}. Upgrade {older}."
        )
    if not hasattr(module, "create_ep_factories"):
        raise Fail(f"The provider library {path} must define create_ep_factories().")
    try:
        factories = list(module.create_ep_factories())
    except (Exception, SystemExit) as error:
        raise Fail(f"create_ep_factories() of {path} failed: {type(error).__name__}: {error}") from error
    names = [getattr(factory, "name", None) if isinstance(factory, EpFactory) else None for factory in factories]
    if not names or not all(isinstance(name, str) and names.count(name) == 1 for name in names):
        raise Fail(f"create_ep_factories() of {path} must return EpFactory objects, each with a name of its own.")
    return factories


def _is_folder(path: str) -> bool:
    return os.sep in path and os.path.isdir(path)


def _module_name(path: Path) -> str:
    return f"gpuep_library_{abs(hash(path))}"


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_module_name(path), path)
    if spec is None or spec.loader is None:
        raise ImportError("a library is a Python file or module")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module
