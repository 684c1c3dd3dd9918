"""The process's provider libraries, their factories and the devices that they offer."""

import copyreg
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuep.errors import EPFail, Fail, InvalidArgument
from gpuep.hardware.device import OrtHardwareDevice
from gpuep.hardware.machine import Machine
from gpuep.providers import libraries, names
from gpuep.providers.factory import (
    CPU,
    EpFactory,
    Incompatibility,
    OrtDeviceEpIncompatibilityReason,
    OrtEpDevice,
    wrong_kind,
)


@dataclass
class _Entry:
    factory: EpFactory
    path: str
    libraries: set[str]
    offered: dict[bool, list[OrtEpDevice]] = field(default_factory=dict)  # Keyed by whether they are virtual.
    fault: Incompatibility | None = None


class Registry:
    """A factory is asked for its devices only when they are needed, so a numpy user loads no GPU driver."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.ensured: set[tuple[str, str]] = set()  # The names and modules that the catalog has made ready.
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.RLock()

    def register(self, library: str, path: str) -> None:
        with self._lock:
            module = libraries.load(path)
            location = module.__file__ or path
            if any(library in entry.libraries and entry.path != location for entry in self._entries.values()):
                raise Fail(f"The name {library!r} is registered for another library. Unregister that one first.")
            known = [entry for entry in self._entries.values() if entry.path == location]
            fresh = {} if known else {factory.name: factory for factory in libraries.create_factories(module, path)}
            if taken := fresh.keys() & self._entries.keys():
                raise Fail(f"{path} defines {', '.join(sorted(taken))}, which another library has registered.")
            for entry in known:
                entry.libraries.add(library)
            # A new dict, since other threads may be reading the old one.
            entries = self._entries | {name: _Entry(factory, location, {library}) for name, factory in fresh.items()}
            self._entries = dict(sorted(entries.items(), key=lambda item: _priority(item[0])))

    def unregister(self, library: str) -> None:
        with self._lock:
            if not any(library in entry.libraries for entry in self._entries.values()):
                raise Fail(f"No provider library is registered as {library!r}.")
            if library == CPU:
                raise Fail(f"{CPU} cannot be unregistered: every InferenceSession needs it.")
            for entry in self._entries.values():
                entry.libraries.discard(library)
                if not entry.libraries:
                    libraries.forget(entry.path)
            self._entries = {name: entry for name, entry in self._entries.items() if entry.libraries}

    def renew(self, name: str) -> None:
        """Start a provider over with a new factory, after something was installed for it."""
        with self._lock:
            old = self._entries[name]
            factories = libraries.create_factories(libraries.load(old.path), old.path)
            self._entries[name] = _Entry(next(each for each in factories if each.name == name), old.path, old.libraries)

    def library_path(self, name: str) -> str | None:
        return self._entries[name].path if name in self._entries else None

    def factory(self, name: str) -> EpFactory:
        return self._entries[name].factory

    def factories(self) -> list[EpFactory]:
        return [entry.factory for entry in self._entries.values()]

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
            return _foreign(name)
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
            return str(entry.fault if entry else _foreign(name))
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


def _fault(name: str, error: Exception) -> Incompatibility:
    cause = f"{name} failed while looking at the devices: {type(error).__name__}: {error}."
    return Incompatibility(OrtDeviceEpIncompatibilityReason.UNKNOWN, cause, "Report this to the provider's makers.")


def _priority(name: str) -> int:
    return names.BUILT_IN.index(name) if name in names.BUILT_IN else len(names.BUILT_IN)


def _foreign(name: str) -> Incompatibility:
    if names.is_installed(name):
        return Incompatibility(
            OrtDeviceEpIncompatibilityReason.MISSING_DEPENDENCY,
            "It is installed but not registered.",
            "Find it in gpuep.ExecutionProviderCatalog, then call ensure_ready_async().get() and try_register().",
        )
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
            fresh = Registry(Machine())
            for point in libraries.built_in():
                fresh.register(point.name, point.module)
            _current = fresh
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
