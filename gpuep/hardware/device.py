"""A physical device, and one driver's view of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceVendorId(IntEnum):
    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


VENDOR_NAMES: dict[int, str] = {
    OrtDeviceVendorId.AMD: "AMD",
    0x1022: "AMD",  # Its processors and NPUs; the other id is its GPUs'.
    OrtDeviceVendorId.NVIDIA: "NVIDIA",
    OrtDeviceVendorId.ARM: "Arm",
    OrtDeviceVendorId.MICROSOFT: "Microsoft",
    OrtDeviceVendorId.HUAWEI: "Huawei",
    OrtDeviceVendorId.QUALCOMM: "Qualcomm",
    OrtDeviceVendorId.INTEL: "Intel",
}


class PciAddress(NamedTuple):
    """Held as numbers, since each driver pads the text differently."""

    domain: int
    bus: int
    slot: int

    @classmethod
    def parse(cls, text: str) -> "PciAddress":
        return cls(*(int(part, 16) for part in text.partition(".")[0].split(":")))

    def __str__(self) -> str:
        return f"{self.domain:04x}:{self.bus:02x}:{self.slot:02x}.0"


@dataclass(frozen=True, eq=False)
class OrtHardwareDevice:
    """One physical device, or one MIG instance. A plugin may also make its own."""

    type: OrtHardwareDeviceType
    vendor: str
    vendor_id: int = 0
    device_id: int = 0  # The PCI product id, which identical cards share.
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.metadata.get("name") or f"{self.vendor} {self.type.name}"

    @property
    def is_discrete(self) -> bool:
        return self.metadata.get("Discrete") == "1"

    @property
    def is_virtual(self) -> bool:
        return self.metadata.get("is_virtual") == "1"

    @property
    def location(self) -> str:
        """What tells this device from an identical one."""
        return self.metadata.get("uuid" if "mig_parent" in self.metadata else "pci_bus_id", "")

    def __str__(self) -> str:
        return f"{self.name} ({self.location})" if self.location else self.name


@dataclass(frozen=True)
class Sighting:
    """What one driver says about one device. None means that it does not say."""

    source: str  # "nvml", "cuda", "opencl" or "linux"
    type: OrtHardwareDeviceType
    vendor_id: int
    platform: str = ""  # Tells OpenCL's drivers apart.
    vendor: str | None = None
    name: str | None = None
    product_id: int | None = None
    uuid: str | None = None
    pci: PciAddress | None = None
    discrete: bool | None = None
    memory_bytes: int | None = None
    driver_version: str | None = None
    compute_capability: tuple[int, int] | None = None
    peak_gflops: int | None = None  # An estimate for float32, good enough to rank cards.
    mig_parent: str | None = None
    card_index: int | None = None
    handle: Any = None  # A CUDA ordinal or a pyopencl.Device.
    free_memory: Callable[[], int | None] | None = None
    energy_joules: Callable[[], float | None] | None = None


@dataclass
class Survey:
    """All that one source reports."""

    sightings: list[Sighting] = field(default_factory=list)
    version: str | None = None  # None where the driver is not installed.
    faults: list[str] = field(default_factory=list)

    @contextmanager
    def guard(self, subject: str) -> Iterator[None]:
        """Note a failure and go on, so that one broken driver or device hides no other."""
        try:
            yield
        except Exception as error:
            self.faults.append(f"{subject} failed: {error}")
