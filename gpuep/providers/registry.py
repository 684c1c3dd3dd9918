"""The process's provider libraries, their factories and the devices that they offer."""

import copyreg
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from gpuep.errors import EPFail, Fail, InvalidArgument
from gpuep.hardware.device import OrtHardwareDevice
from gpuep.hardware.machine import Machine
from gpuep.providers import names
from gpuep.providers.factory import (
    CPU,
    EpFactory,
    Incompatibility,
    OrtDeviceEpIncompatibilityReason,
    OrtEpDevice,
    wrong_kind,
)

ENTRY_POINT_GROUP = "gpuep.providers"


@dataclass
class _Entry:
    factory: EpFactory
    path: str
    libraries: set[str]
    offered: dict[bool, list[OrtEpDevice]] = field(default_factory=dict)  # Keyed by whether they are virtual.
    fault: Incompatibility | None = None


class Registry:
    """A factory is asked for its devices only when they are needed, so a numpy user loads no GPU driver."""

    def __init__(self) -> None:
        from importlib.metadata import distribution

        self.machine = Machine()
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.RLock()
        points = distribution("gpuep").entry_points.select(group=ENTRY_POINT_GROUP)
        for name in names.BUILT_IN:
            self.register(name, points[name].module)

    def register(self, library: str, path: str) -> None:
        with self._lock:
            module = self._load(path)
            location = module.__file__ or path
            if any(library in entry.libraries and entry.path != location for entry in self._entries.values()):
                raise Fail(f"The name {library!r} is registered for another library. Unregister that one first.")
            known = [entry for entry in self._entries.values() if entry.path == location]
            fresh = {} if known else {factory.name: factory for factory in _create_factories(module, path)}
            if taken := fresh.keys() & self._entries.keys():
                raise Fail(f"{path} defines {', '.join(sorted(taken))}, which another library has registered.")
            for entry in known:
                entry.libraries.add(library)
            self._entries |= {name: _Entry(factory, location, {library}) for name, factory in fresh.items()}

    def unregister(self, library: str) -> None:
        with self._lock:
            if not any(library in entry.libraries for entry in self._entries.values()):
                raise Fail(f"No provider library is registered as {library!r}.")
            if library == CPU:
                raise Fail(f"{CPU} cannot be unregistered: every InferenceSession needs it.")
            for entry in self._entries.values():
                entry.libraries.discard(library)
            self._entries = {name: entry for name, entry in self._entries.items() if entry.libraries}

    def names(self) -> list[str]:
        return list(self._entries)

    def devices(self, name: str) -> list[OrtEpDevice]:
        """One provider's real devices, its default first."""
        return [device for device in self._offered(name, virtual=False) if not device.device.is_virtual]

    def virtual_devices(self, name: str) -> list[OrtEpDevice]:
        offered = self._offered(name, virtual=False) + self._offered(name, virtual=True)
        return [device for device in offered if device.device.is_virtual]

    def all_devices(self, include_virtual: bool = False) -> list[OrtEpDevice]:
        devices = []
        for name, entry in sorted(self._entries.items(), key=lambda item: item[0] != CPU):
            devices += self.devices(name)
            if include_virtual or any(library.endswith(".virtual") for library in entry.libraries):
                devices += self.virtual_devices(name)
        return devices

    def incompatibility(self, name: str, device: OrtHardwareDevice) -> Incompatibility | None:
        """None only if the provider offers the device."""
        entry = self._entries.get(name)
        if entry is None:
            return _foreign()
        offered = self.virtual_devices(name) if device.is_virtual else self.devices(name)
        if any(candidate.device is device for candidate in offered):
            return None
        try:
            reason = entry.fault or entry.factory.get_incompatibility(device, self.machine)
        except Exception as error:
            reason = _fault(name, error)
        return reason or wrong_kind(f"{name} does not offer this device.", "Use another provider for it.")

    def absence(self, name: str) -> str:
        """Why a provider has no device at all."""
        entry = self._entries.get(name)
        if entry is None or entry.fault:
            return str(entry.fault if entry else _foreign())
        return " ".join(self.gaps(name)) or str(entry.factory.explain_absence(self.machine))

    def gaps(self, name: str) -> list[str]:
        """What keeps a provider off the devices that it is meant for. Identical cards share one message."""
        reasons = ((device, self.incompatibility(name, device)) for device in self.machine)
        gaps = {str(reason): device.name for device, reason in reasons if reason and not reason.wrong_kind}
        return [f"{device}: {reason}" for reason, device in gaps.items()]

    def _offered(self, name: str, virtual: bool) -> list[OrtEpDevice]:
        entry = self._entries.get(name)
        if entry is None:
            return []
        with self._lock:
            if virtual not in entry.offered:
                factory = entry.factory
                try:
                    found = factory.get_virtual_devices() if virtual else factory.get_supported_devices(self.machine)
                    for number, device in enumerate(found):
                        device.place(entry.path, number)
                except Exception as error:  # One broken provider hides no other.
                    found, entry.fault = [], _fault(name, error)
                entry.offered[virtual] = list(found)
            return entry.offered[virtual]

    def _load(self, path: str) -> ModuleType:
        is_file = path.endswith(".py") or os.sep in path
        location = os.path.abspath(path)
        try:
            if not is_file:
                return importlib.import_module(path)
            for module in list(sys.modules.values()):
                if isinstance(module, ModuleType) and module.__dict__.get("__file__") == location:
                    return module
            return _import_file(Path(location))
        except Exception as error:
            raise Fail(f"Cannot load the provider library {path}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"gpuep_library_{abs(hash(path))}", path)
    if spec is None or spec.loader is None:
        raise ImportError("a library is a Python file or module")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def _create_factories(module: ModuleType, path: str) -> Sequence[EpFactory]:
    if not hasattr(module, "create_ep_factories"):
        raise Fail(f"The provider library {path} must define create_ep_factories().")
    try:
        factories = list(module.create_ep_factories())
    except Exception as error:
        raise Fail(f"create_ep_factories() of {path} failed: {type(error).__name__}: {error}") from error
    if not factories or not all(isinstance(factory, EpFactory) and hasattr(factory, "name") for factory in factories):
        raise Fail(f"create_ep_factories() of {path} must return EpFactory objects, each with a name.")
    return factories


def _fault(name: str, error: Exception) -> Incompatibility:
    cause = f"{name} failed while looking at the devices: {type(error).__name__}: {error}."
    return Incompatibility(OrtDeviceEpIncompatibilityReason.UNKNOWN, cause, "Report this to the provider's makers.")


def _foreign() -> Incompatibility:
    return Incompatibility(
        OrtDeviceEpIncompatibilityReason.MISSING_DEPENDENCY,
        "gpuep has no such provider registered.",
        "Name no provider, and gpuep picks the best GPU.",
    )


_current: Registry | None = None
_creation = threading.Lock()


def registry() -> Registry:
    global _current
    with _creation:
        if _current is None:
            _current = Registry()
        return _current


def get_virtual_device(target: str) -> OrtEpDevice:
    """The virtual device for a target such as `cuda:sm_90`."""
    devices = [device for name in registry().names() for device in registry().virtual_devices(name)]
    targets = {device.ep_metadata["target"]: device for device in devices if "target" in device.ep_metadata}
    if target in targets:
        return targets[target]
    if targets:
        raise InvalidArgument(f"Unknown target {target!r}. The targets here are {', '.join(targets)}.")
    raise EPFail(f"Cannot compile for {target!r}. CUDA targets need NVRTC: pip install 'gpuep[cuda13]'")


def _identity(device: OrtEpDevice) -> tuple[str, str, str]:
    # A location outlasts a change of CUDA_VISIBLE_DEVICES, which a device_id does not.
    place = device.device.location or device.ep_options.get("device_id", "")
    return device.ep_name, f"{device.device.name} {place}", device.ep_metadata.get("platform", "")


def _find_again(identity: tuple[str, str, str], virtual: bool) -> OrtEpDevice:
    name, device_name, _ = identity
    for device in registry().virtual_devices(name) if virtual else registry().devices(name):
        if _identity(device) == identity:
            return device
    raise EPFail(f"The pickled choice of {name} on {device_name} does not exist in this process.")


def _reduce(device: OrtEpDevice) -> tuple[Callable[..., OrtEpDevice], tuple[object, ...]]:
    return _find_again, (_identity(device), device.device.is_virtual)


copyreg.pickle(OrtEpDevice, _reduce)
