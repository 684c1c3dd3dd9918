"""The half of the provider contract that finds devices: a factory offers EP devices and creates providers on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from typing import TYPE_CHECKING, Any

from gpuep.errors import InvalidRequest
from gpuep.hardware.device import OrtHardwareDevice
from gpuep.hardware.machine import Machine
from gpuep.providers.memory import OrtDeviceMemoryType, OrtMemoryInfo, OrtMemoryInfoDeviceType

if TYPE_CHECKING:
    from gpuep.plan.array import DeviceArray
    from gpuep.plan.device import Device, Stream
    from gpuep.providers.execution import ExecutionProvider
    from gpuep.providers.stamps import Stamp

CPU, CUDA, OPENCL = "CPUExecutionProvider", "CUDAExecutionProvider", "OpenCLExecutionProvider"


class OrtDeviceEpIncompatibilityReason(IntFlag):
    NONE = 0
    DRIVER_INCOMPATIBLE = 1
    DEVICE_INCOMPATIBLE = 2
    MISSING_DEPENDENCY = 4
    UNKNOWN = 1 << 31


@dataclass(frozen=True)
class Incompatibility:
    """Why a provider cannot use a device, and what would change that."""

    reasons: OrtDeviceEpIncompatibilityReason
    cause: str
    remedy: str = ""
    error_code: int = 0
    wrong_kind: bool = False  # The provider is not meant for such a device, so there is no gap to close.

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


def wrong_kind(cause: str, remedy: str) -> Incompatibility:
    return Incompatibility(OrtDeviceEpIncompatibilityReason.DEVICE_INCOMPATIBLE, cause, remedy, wrong_kind=True)


def hidden_card() -> Incompatibility:
    return wrong_kind("CUDA_VISIBLE_DEVICES hides this card.", "Add it to that variable, or unset the variable.")


@dataclass(frozen=True)
class OrtSyncStream:
    """A native stream or queue. Pass its handle as the provider option `user_compute_stream`."""

    stream: Stream

    def get_handle(self) -> int:
        return self.stream.handle

    def synchronize(self) -> None:
        self.stream.synchronize()


class OrtEpDevice:
    """One provider on one device."""

    def __init__(
        self,
        factory: EpFactory,
        device: OrtHardwareDevice,
        ep_metadata: Mapping[str, str] | None = None,
        ep_options: Mapping[str, str] | None = None,
        memory_infos: Sequence[OrtMemoryInfo] = (),
        handle: Any = None,
    ) -> None:
        self.factory, self.device, self.handle = factory, device, handle
        self.ep_name, self.ep_vendor = factory.name, factory.vendor
        self._metadata = {"version": factory.version, **(ep_metadata or {})}
        self._options = {"precision": "fp32", **(ep_options or {})}
        # A provider that declares no memory of its own computes in the host's.
        host = OrtMemoryInfo.create_v2("Cpu", OrtMemoryInfoDeviceType.CPU, 0, 0, OrtDeviceMemoryType.DEFAULT)
        self._memory = {info.device_mem_type: info for info in (host, *memory_infos)}

    @property
    def hardware_device(self) -> OrtHardwareDevice:
        return self.device

    @property
    def ep_metadata(self) -> dict[str, str]:
        return dict(self._metadata)

    @property
    def ep_options(self) -> dict[str, str]:
        """The provider's default options on this device."""
        return dict(self._options)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo | None:
        return self._memory.get(memory_type)

    def open(self) -> Device | None:
        """The device's memory and streams, or None if the provider computes in the host's memory."""
        if self.device.is_virtual:
            raise InvalidRequest(f"{self.device} is for compiling only, and has no streams or memory.")
        return self.factory.open_device(self)

    def create_sync_stream(self) -> OrtSyncStream:
        device = self.open()
        if device is None:
            raise InvalidRequest(f"{self.ep_name} has no streams.")
        return OrtSyncStream(device.new_stream())

    def place(self, library_path: str, number: int) -> None:
        """Record what the registry knows: the library, and a `device_id` unless the factory chose one."""
        self._metadata["library_path"] = library_path
        self._options.setdefault("device_id", str(number))

    def __repr__(self) -> str:
        return f"<OrtEpDevice {self.ep_name} on {self.device}>"


class EpFactory(ABC):
    """A provider's entry in the registry. A library's `create_ep_factories()` returns these."""

    name: str
    vendor: str = ""
    vendor_id: int = 0  # On a device with this PCI vendor id the provider comes before others.
    version: str = "0.0.0"
    survives_fork: bool = True
    device_name: str | None = None  # What OrtValue and IOBinding call its memory, if it has its own.
    # The options beyond those that every provider has: each with its allowed values, or None to allow any.
    option_values: Mapping[str, Sequence[str] | None] = {}
    neutral_options: Collection[str] = ()  # Those of them that compiled code does not depend on.

    @abstractmethod
    def get_supported_devices(self, hardware: Machine) -> Sequence[OrtEpDevice]:
        """The usable devices, the default one first. Called once, and must create no context."""

    def get_virtual_devices(self) -> Sequence[OrtEpDevice]:
        """Targets that can be compiled for but not run on. Each has a `target` in its `ep_metadata`."""
        return ()

    def get_incompatibility(self, device: OrtHardwareDevice, hardware: Machine) -> Incompatibility | None:
        """Why `get_supported_devices` left a device out, if the factory can tell."""
        return None

    def explain_absence(self, hardware: Machine) -> Incompatibility:
        """Why there is no device, on a machine that has none of the kind that the provider is meant for."""
        return wrong_kind("It supports none of this machine's devices.", "Name another provider, or none.")

    def missing_extra(self, hardware: Machine) -> str | None:
        """The extra of the provider's package that would give it a device here. The catalog installs it."""
        return None

    @abstractmethod
    def create_provider(self, device: OrtEpDevice, options: Mapping[str, str]) -> ExecutionProvider:
        """Start the provider for one InferenceSession. The options are merged and checked."""

    def get_stamp(self, device: OrtEpDevice) -> Stamp | None:
        """What code for this device depends on. With a stamp, the provider's `artifacts` outlast the process."""
        return None

    def open_device(self, device: OrtEpDevice) -> Device | None:
        """The device's memory and streams: the same object each time, and the one that providers on it use."""
        return None

    def adopt(self, value: Any, devices: Callable[[], Sequence[OrtEpDevice]]) -> DeviceArray | None:
        """A view of another library's array on one of these devices, for arrays that DLPack does not reach."""
        return None
