"""This machine's devices, discovered once and only when asked for."""

import importlib
import os
import threading
from collections.abc import Callable, Iterator

from gpuep.hardware import merge, system
from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDevice, OrtHardwareDeviceType, Sighting, Survey

_SOURCES = {"nvml": "NVML", "cuda": "The CUDA driver", "system": "Reading /sys", "opencl": "OpenCL"}


class Machine:
    """Iterating gives NPUs, then GPUs, then the CPU.

    Everything but `cpu` loads the GPU drivers, which a forked child cannot use afterwards.
    """

    def __init__(self) -> None:
        self.cpu = system.cpu()
        self._lock = threading.Lock()
        self._surveys: dict[str, Survey] = {}
        self._sightings: dict[OrtHardwareDevice, list[Sighting]] = {}
        self._process: int | None = None
        self._visible_devices: str | None = None

    def __iter__(self) -> Iterator[OrtHardwareDevice]:
        self._discover()
        return iter(self._sightings)

    def survey(self, source: str) -> Survey:
        """The version and faults of "nvml", "cuda", "opencl" or "system"."""
        self._discover()
        return self._surveys[source]

    def faults(self) -> list[str]:
        return [fault for source in _SOURCES for fault in self.survey(source).faults]

    def sightings(self, device: OrtHardwareDevice, source: str) -> list[Sighting]:
        self._discover()
        return [seen for seen in self._sightings.get(device, ()) if seen.source == source]

    def is_hidden(self, device: OrtHardwareDevice) -> bool:
        """Whether CUDA_VISIBLE_DEVICES keeps this process off a card."""
        cuda = self.survey("cuda")
        if self._visible_devices is None or cuda.version is None or cuda.faults or device not in self._sightings:
            return False
        is_card = device.type == OrtHardwareDeviceType.GPU and device.vendor_id == OrtDeviceVendorId.NVIDIA
        return is_card and not self.sightings(device, "cuda")

    @property
    def hides_all_on_purpose(self) -> bool:
        """Whether CUDA_VISIBLE_DEVICES has one of the customary values for "no GPU", and not a mistaken one."""
        return self._visible_devices in ("", "-1")

    def free_memory(self, device: OrtHardwareDevice) -> int | None:
        """The bytes free right now; failing that the device's whole memory; failing that None."""
        # An integrated GPU borrows host memory beyond the little that is set aside for it.
        for seen in self._sightings.get(device, ()) if device.is_discrete else ():
            if seen.free_memory and (free := seen.free_memory()) is not None:
                return free
        return int(device.metadata["memory_bytes"]) if "memory_bytes" in device.metadata else None

    def energy_meter(self, device: OrtHardwareDevice) -> Callable[[], float | None] | None:
        """A reader of the joules that a device has used so far, if it counts them."""
        meters = (seen.energy_joules for seen in self.sightings(device, "nvml"))
        return next((meter for meter in meters if meter and meter() is not None), None)

    def was_forked(self) -> bool:
        """Whether the GPU drivers were loaded by a parent of this process."""
        return self._process is not None and self._process != os.getpid()

    def _discover(self) -> None:
        if self._sightings:
            return
        with self._lock:
            if self._sightings:
                return
            self._process = os.getpid()
            self._visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
            for source, subject in _SOURCES.items():
                found = self._surveys[source] = Survey()
                with found.guard(subject):
                    importlib.import_module(f"gpuep.hardware.{source}").survey(found)
            sightings = [seen for found in self._surveys.values() for seen in found.sightings]
            groups = merge.group([seen for seen in sightings if seen.type != OrtHardwareDeviceType.CPU])
            devices = {merge.describe(group): group for group in groups}
            devices[self.cpu] = [seen for seen in sightings if seen.type == OrtHardwareDeviceType.CPU]
            self._sightings = {device: devices[device] for device in sorted(devices, key=preference)}


def preference(device: OrtHardwareDevice) -> tuple[int | str, ...]:
    """Sorts NPUs, discrete GPUs, integrated GPUs, CPUs; then the more capable first; then by a stable key."""
    facts = device.metadata
    return (
        -device.type,
        not device.is_discrete,
        -int(facts.get("peak_gflops", 0)),
        # In whole GiB, since identical cards differ by what a display or the firmware reserves.
        -round(int(facts.get("memory_bytes", 0)) / 2**30),
        int(facts.get("cuda_ordinal", 2**31)),  # CUDA_VISIBLE_DEVICES orders identical cards.
        facts.get("pci_bus_id", ""),
        facts.get("uuid", ""),
    )
