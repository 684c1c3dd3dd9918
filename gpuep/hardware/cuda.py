"""The devices that the CUDA driver shows to this process.

It asks libcuda directly: that needs no CuPy, creates no context, and leaves CUDA_VISIBLE_DEVICES to the driver.
"""

import ctypes
import sys
import uuid
from typing import Any

from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDeviceType, PciAddress, Sighting, Survey

_STUB_LIBRARY, _NO_DEVICE = 34, 100
# CUdevice_attribute
_CLOCK_KHZ, _MULTIPROCESSORS, _INTEGRATED, _MAJOR, _MINOR = 13, 16, 18, 75, 76
_PCI_DOMAIN_BUS_SLOT = (50, 33, 34)


def load_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def survey(found: Survey) -> None:
    try:
        driver = load_driver()
    except OSError:
        return
    status = driver.cuInit(0)
    if status == _STUB_LIBRARY:
        return
    version = _integer(driver, "cuDriverGetVersion")
    found.version = f"{version // 1000}.{version % 1000 // 10}"
    if status == _NO_DEVICE:
        return
    _check(driver, "cuInit", status)
    for ordinal in range(_integer(driver, "cuDeviceGetCount")):
        with found.guard(f"CUDA device {ordinal}"):
            found.sightings.append(_describe(driver, ordinal))


def _describe(driver: Any, ordinal: int) -> Sighting:
    device = _integer(driver, "cuDeviceGet", ordinal)

    def attribute(code: int) -> int:
        return _integer(driver, "cuDeviceGetAttribute", code, device)

    name, identity, memory = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16), ctypes.c_size_t()
    _call(driver, "cuDeviceGetName", name, len(name), device)
    # Only the second version names a MIG instance rather than its card.
    _call(
        driver, "cuDeviceGetUuid_v2" if hasattr(driver, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid", identity, device
    )
    _call(driver, "cuDeviceTotalMem_v2", ctypes.pointer(memory), device)
    capability = attribute(_MAJOR), attribute(_MINOR)
    lanes = 64 if capability in {(6, 0), (7, 0), (7, 2), (7, 5), (8, 0)} else 128
    return Sighting(
        "cuda",
        OrtHardwareDeviceType.GPU,
        OrtDeviceVendorId.NVIDIA,
        name=name.value.decode(errors="replace"),
        uuid=str(uuid.UUID(bytes=identity.raw)),
        pci=PciAddress(*map(attribute, _PCI_DOMAIN_BUS_SLOT)),
        discrete=not attribute(_INTEGRATED),
        memory_bytes=memory.value,
        compute_capability=capability,
        peak_gflops=2 * lanes * attribute(_MULTIPROCESSORS) * attribute(_CLOCK_KHZ) // 10**6,
        handle=ordinal,
    )


def _integer(driver: Any, function: str, *arguments: int) -> int:
    result = ctypes.c_int()
    _call(driver, function, ctypes.pointer(result), *arguments)
    return result.value


def _call(driver: Any, function: str, *arguments: object) -> None:
    _check(driver, function, getattr(driver, function)(*arguments))


def _check(driver: Any, function: str, status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.pointer(text))
        raise OSError(f"{function} returned {status} ({(text.value or b'unknown error').decode()})")
