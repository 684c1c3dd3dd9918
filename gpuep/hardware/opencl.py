"""The CPUs and GPUs of every OpenCL platform."""

import ctypes
import os
import struct
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

import pyopencl as cl

from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDeviceType, PciAddress, Sighting, Survey

_NOTHING_FOUND = (-1, -1001)  # CL_DEVICE_NOT_FOUND, CL_PLATFORM_NOT_FOUND_KHR
_UUID_KHR, _PCI_BUS_INFO_KHR, _TOPOLOGY_AMD = 0x106A, 0x410F, 0x4037
_LANES: dict[int, int] = {OrtDeviceVendorId.NVIDIA: 128, OrtDeviceVendorId.AMD: 64, OrtDeviceVendorId.INTEL: 8}


def _announce_intel_wheel() -> None:
    """The driver of the extra `opencl-cpu`. Its own .icd file holds a wrong path. The system's drivers stay listed."""
    for package in metadata.distributions(name="intel-opencl-rt"):
        drivers = [os.path.realpath(file.locate()) for file in package.files or () if file.name == "libintelocl.so"]
        listed = filter(None, os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep))
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys([*listed, *drivers[:1]]))


@contextmanager
def _pinning_pocl() -> Iterator[None]:
    """Linux often wakes two of PoCL's threads on one core, which halves the speed of a short run.

    PoCL pins them as they start, to cores 0, 1, ..., even to those that the process has been kept from. So this is only
    for a process that has them all, and its children do not inherit it.
    """
    has_every_core = sys.platform == "linux" and os.sched_getaffinity(0) == set(range(os.cpu_count() or 0))
    if pins := has_every_core and not {"POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT"} & os.environ.keys():
        os.environ["POCL_AFFINITY"] = "1"
    try:
        yield
    finally:
        if pins:
            del os.environ["POCL_AFFINITY"]


@_pinning_pocl()
def survey(found: Survey) -> None:
    _announce_intel_wheel()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        if error.code in _NOTHING_FOUND:
            return
        raise
    for number, platform in enumerate(platforms):
        with found.guard(f"OpenCL platform {number}"):
            name = platform.name.strip()
            found.version = f"{found.version}, {name}" if found.version else name
            with found.guard(f"OpenCL platform {name!r}"):
                for index, device in enumerate(_devices(platform)):
                    with found.guard(f"Device {index} of OpenCL platform {name!r}"):
                        if device.type & (cl.device_type.CPU | cl.device_type.GPU):
                            found.sightings.append(_describe(device, name))


def _devices(platform: cl.Platform) -> list[cl.Device]:
    try:
        return list(platform.get_devices())
    except cl.Error as error:
        if error.code in _NOTHING_FOUND:
            return []
        raise


def _describe(device: cl.Device, platform: str) -> Sighting:
    extensions = device.extensions.split()
    identity = raw_info(device, _UUID_KHR, 16) if "cl_khr_device_uuid" in extensions else None
    return Sighting(
        "opencl",
        # A simulator claims every type at once, and runs on the CPU.
        OrtHardwareDeviceType.CPU if device.type & cl.device_type.CPU else OrtHardwareDeviceType.GPU,
        device.vendor_id,
        platform=platform,
        vendor=device.vendor.strip(),
        name=device.name.strip(),
        uuid=str(uuid.UUID(bytes=identity)) if identity and any(identity) else None,
        pci=_pci_address(device, extensions),
        discrete=not device.host_unified_memory,
        memory_bytes=device.global_mem_size,
        driver_version=device.driver_version.strip(),
        peak_gflops=2
        * _LANES.get(device.vendor_id, 16)
        * device.max_compute_units
        * device.max_clock_frequency
        // 1000,
        handle=device,
    )


def _pci_address(device: cl.Device, extensions: list[str]) -> PciAddress | None:
    if "cl_khr_pci_bus_info" in extensions and (info := raw_info(device, _PCI_BUS_INFO_KHR, 16)):
        return PciAddress(*struct.unpack("4I", info)[:3])
    if "cl_nv_device_attribute_query" in extensions:
        names = cl.device_info
        codes = names.PCI_DOMAIN_ID_NV, names.PCI_BUS_ID_NV, names.PCI_SLOT_ID_NV
        domain, bus, slot = (struct.unpack("I", raw_info(device, code, 4) or bytes(4))[0] for code in codes)
        return PciAddress(domain, bus, slot >> 3) if bus else None  # The low bits are the PCI function.
    if "cl_amd_device_attribute_query" in extensions and (info := raw_info(device, _TOPOLOGY_AMD, 24)):
        return PciAddress(0, info[21], info[22])
    return None


def raw_info(device: cl.Device, code: int, size: int) -> bytes | None:
    """clGetDeviceInfo, for the queries that PyOpenCL does not wrap."""
    # Looking the symbol up through PyOpenCL's own module finds the loader that made this device.
    query = getattr(ctypes.CDLL(cl._cl.__file__), "clGetDeviceInfo", None)
    result = ctypes.create_string_buffer(size)
    if query is None or query(
        ctypes.c_void_p(device.int_ptr), ctypes.c_uint(code), ctypes.c_size_t(size), result, None
    ):
        return None
    return result.raw
