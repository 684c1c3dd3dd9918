"""Offers every OpenCL device that can build kernels, and says why another has no place."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpuep.errors import InvalidRequest
from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDevice, OrtHardwareDeviceType, Sighting
from gpuep.hardware.machine import Machine
from gpuep.providers.factory import (
    OPENCL,
    EpFactory,
    Incompatibility,
    OrtEpDevice,
    hidden_card,
    wrong_kind,
)
from gpuep.providers.factory import OrtDeviceEpIncompatibilityReason as Reason
from gpuep.providers.memory import OrtDeviceMemoryType, OrtMemoryInfo, OrtMemoryInfoDeviceType
from gpuep.version import VERSION

if TYPE_CHECKING:
    from gpuep.plan.array import DeviceArray
    from gpuep.providers.execution import ExecutionProvider
    from gpuep.providers.stamps import Stamp
    from gpuep_opencl.device import OpenCLDevice

_CPU_DRIVER = "Install one: pip install 'gpuep[opencl-cpu]'"
_GPU_DRIVERS: dict[int, str] = {
    OrtDeviceVendorId.NVIDIA: "Install NVIDIA's driver. In a container, also run: "
    "mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd",
    OrtDeviceVendorId.AMD: "Install ROCm's OpenCL runtime or Mesa's (Debian and Ubuntu: apt install mesa-opencl-icd, "
    "then set RUSTICL_ENABLE=radeonsi).",
    OrtDeviceVendorId.INTEL: "Install Intel's compute runtime (Debian and Ubuntu: apt install intel-opencl-icd).",
}
_MESA_PLATFORMS = ("Clover", "rusticl")


class OpenCLFactory(EpFactory):
    name, vendor, version = OPENCL, "gpuep", VERSION
    survives_fork, device_name = False, "opencl"

    def __init__(self) -> None:
        self.option_values = {"schedule": ("cpu", "gpu"), "threads": None}

    def get_supported_devices(self, hardware: Machine) -> list[OrtEpDevice]:
        usable = [
            (device, seen)
            for device in hardware
            if not hardware.is_hidden(device)
            # A vendor's own driver goes before Mesa's.
            for seen in sorted(hardware.sightings(device, "opencl"), key=lambda seen: seen.platform in _MESA_PLATFORMS)
            if _defect(seen) is None
        ]
        return [self._offer(number, device, seen) for number, (device, seen) in enumerate(usable)]

    def _offer(self, number: int, device: OrtHardwareDevice, seen: Sighting) -> OrtEpDevice:
        kind = OrtMemoryInfoDeviceType[device.type.name]
        memory = [
            OrtMemoryInfo.create_v2(name, kind, device.vendor_id, number, memory_type)
            for name, memory_type in zip(("OpenCL", "OpenCLMapped"), OrtDeviceMemoryType, strict=True)
        ]
        metadata = {
            "platform": seen.platform,
            "opencl_device": seen.name or "",
            "os_driver_version": seen.driver_version or "",
        }
        return OrtEpDevice(self, device, metadata, {"schedule": device.type.name.lower()}, memory, seen.handle)

    def get_incompatibility(self, device: OrtHardwareDevice, hardware: Machine) -> Incompatibility | None:
        if device.type == OrtHardwareDeviceType.NPU or device.is_virtual:
            return wrong_kind("OpenCL runs on real GPUs and CPUs.", "Use a provider made for this device.")
        if hardware.is_hidden(device):
            return hidden_card()
        if sightings := hardware.sightings(device, "opencl"):
            return _defect(sightings[0])
        if "mig_parent" in device.metadata and not hardware.sightings(device, "cuda"):
            return wrong_kind("This process cannot see this MIG instance.", "Name it in CUDA_VISIBLE_DEVICES.")
        remedy = _GPU_DRIVERS.get(device.vendor_id, "Install its maker's OpenCL driver.")
        faults = hardware.survey("opencl").faults
        return Incompatibility(
            Reason.MISSING_DEPENDENCY | (Reason.DRIVER_INCOMPATIBLE if faults else Reason.NONE),
            " ".join(["No OpenCL driver lists this device.", *(f"{fault}." for fault in faults)]),
            _CPU_DRIVER if device.type == OrtHardwareDeviceType.CPU else remedy,
        )

    def missing_extra(self, hardware: Machine) -> str | None:
        has_gpu = any(device.type == OrtHardwareDeviceType.GPU for device in hardware)
        return None if has_gpu or hardware.sightings(hardware.cpu, "opencl") else "opencl-cpu"

    def create_provider(self, device: OrtEpDevice, options: Mapping[str, str]) -> ExecutionProvider:
        from gpuep_opencl.provider import OpenCLProvider

        return OpenCLProvider(self.open_device(device), options)

    def get_stamp(self, device: OrtEpDevice) -> Stamp:
        from gpuep_opencl.stamp import stamp

        return stamp(device.handle)

    def open_device(self, device: OrtEpDevice) -> OpenCLDevice:
        from gpuep_opencl.device import open_device

        return open_device(device.handle, int(device.ep_options["device_id"]))

    def adopt(self, value: Any, devices: Callable[[], Sequence[OrtEpDevice]]) -> DeviceArray | None:
        arrays = sys.modules.get("pyopencl.array")
        if arrays is None or not isinstance(value, arrays.Array):
            return None
        from gpuep_opencl.device import adopt

        if value.queue is None:
            raise InvalidRequest("A pyopencl array needs a queue. Give it one with with_queue.")
        for device in devices():
            if device.handle == value.queue.device:
                return adopt(value, int(device.ep_options["device_id"]))
        raise InvalidRequest(f"gpuep cannot use {value.queue.device.name}, where this pyopencl array lies.")


def _defect(seen: Sighting) -> Incompatibility | None:
    remedy = "Update that driver, or install another for this device."
    try:
        version = re.match(r"OpenCL (\d+)\.(\d+)", seen.handle.version)
        if version and (int(version[1]), int(version[2])) < (1, 2):
            cause = f"offers {version[0]}, and gpuep needs 1.2"
        elif not seen.handle.available:
            cause = "reports the device as unavailable"
        elif not seen.handle.compiler_available:
            cause = "has no compiler"
        else:
            return None
    except Exception as error:  # One broken device hides no other.
        cause = f"failed to describe the device: {error}"
    return Incompatibility(Reason.DRIVER_INCOMPATIBLE, f"The OpenCL driver {seen.platform!r} {cause}.", remedy)
