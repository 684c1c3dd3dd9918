"""Names for the kinds of memory that a device has."""

from dataclasses import dataclass
from enum import IntEnum

from gpuep.errors import InvalidRequest
from gpuep.hardware.device import OrtDeviceVendorId


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


_CPU, _GPU = OrtMemoryInfoDeviceType.CPU, OrtMemoryInfoDeviceType.GPU
_KNOWN_MEMORY = {
    "Cpu": (_CPU, OrtDeviceVendorId.NONE, OrtDeviceMemoryType.DEFAULT),
    "Cuda": (_GPU, OrtDeviceVendorId.NVIDIA, OrtDeviceMemoryType.DEFAULT),
    "CudaPinned": (_GPU, OrtDeviceVendorId.NVIDIA, OrtDeviceMemoryType.HOST_ACCESSIBLE),
}


@dataclass(init=False, unsafe_hash=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_type: OrtMemoryInfoDeviceType
    device_vendor_id: int
    device_mem_type: OrtDeviceMemoryType
    alignment: int

    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType) -> None:
        if name not in _KNOWN_MEMORY:
            raise InvalidRequest(
                f"Unknown memory {name!r}. Use one of {', '.join(_KNOWN_MEMORY)}, OrtMemoryInfo.create_v2, "
                "or an EP device's memory_info()."
            )
        self.name, self.allocator_type, self.mem_type, self.alignment = name, allocator_type, mem_type, 0
        self.device_type, self.device_vendor_id, self.device_mem_type = _KNOWN_MEMORY[name]
        self.device_id = 0 if name == "Cpu" else device_id

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int = 0,
        allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR,
    ) -> "OrtMemoryInfo":
        mem_type = OrtMemType.DEFAULT if device_mem_type == OrtDeviceMemoryType.DEFAULT else OrtMemType.CPU_OUTPUT
        info = cls("Cpu", allocator_type, 0, mem_type)
        info.name, info.device_type, info.device_vendor_id = name, device_type, vendor_id
        info.device_id, info.device_mem_type, info.alignment = device_id, device_mem_type, alignment
        return info
