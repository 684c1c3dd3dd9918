"""What the operating system lists, driver or no driver: the CPU and, on Linux, GPUs and NPUs."""

import os
import platform
import re
from pathlib import Path

from gpuep.hardware.device import (
    VENDOR_NAMES,
    OrtDeviceVendorId,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    PciAddress,
    Sighting,
    Survey,
)

ROOT = Path("/")
_CPU_VENDORS = {"GenuineIntel": 0x8086, "AuthenticAMD": 0x1022, "0x41": 0x13B5, "0x4e": 0x10DE, "0x51": 0x5143}
# Other display controllers, such as a server's management console, cannot compute.
_GPU_VENDORS = (OrtDeviceVendorId.NVIDIA, OrtDeviceVendorId.AMD, OrtDeviceVendorId.INTEL)
_DISPLAY_CLASS = 0x03


def cpu() -> OrtHardwareDevice:
    try:
        with (ROOT / "proc/cpuinfo").open() as file:
            first_core = file.read(8192).partition("\n\n")[0]
    except OSError:
        first_core = ""
    facts = dict(re.findall(r"^(.*?)\s*: (.*)$", first_core, re.MULTILINE))
    vendor_id = _CPU_VENDORS.get(facts.get("vendor_id") or facts.get("CPU implementer", ""), 0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    metadata = {"name": facts.get("model name") or f"{platform.machine()} CPU", "cores": str(cores)}
    return OrtHardwareDevice(OrtHardwareDeviceType.CPU, VENDOR_NAMES.get(vendor_id, ""), vendor_id, 0, metadata)


def survey(found: Survey) -> None:
    for folder in sorted((ROOT / "sys/bus/pci/devices").glob("*")):
        with found.guard(f"PCI device {folder.name}"):
            if _number(folder / "class") >> 16 == _DISPLAY_CLASS and _number(folder / "vendor") in _GPU_VENDORS:
                found.sightings.append(_gpu(folder))
    for folder in sorted((ROOT / "sys/class/accel").glob("accel*")):
        with found.guard(f"Accelerator {folder.name}"):
            found.sightings.append(_npu((folder / "device").resolve(strict=True)))


def _gpu(folder: Path) -> Sighting:
    vendor_id, address = _number(folder / "vendor"), PciAddress.parse(folder.name)
    cards = [int(card.name.removeprefix("card")) for card in folder.glob("drm/card*")]
    # Intel's integrated graphics sit on the root bus. Nothing here tells AMD's two kinds apart.
    discrete: dict[int, bool] = {OrtDeviceVendorId.NVIDIA: True, OrtDeviceVendorId.INTEL: address.bus != 0}
    total, used = folder / "mem_info_vram_total", folder / "mem_info_vram_used"
    return Sighting(
        "linux",
        OrtHardwareDeviceType.GPU,
        vendor_id,
        product_id=_number(folder / "device"),
        pci=address,
        discrete=discrete.get(vendor_id),
        card_index=min(cards, default=None),
        free_memory=lambda: _free_memory(total, used),
    )


def _free_memory(total: Path, used: Path) -> int | None:
    try:
        return _number(total) - _number(used)
    except (OSError, ValueError):
        return None


def _npu(folder: Path) -> Sighting:
    driver = folder / "driver"
    name = f"NPU ({driver.resolve().name})" if driver.exists() else None
    if not (folder / "vendor").exists():  # Part of a system on a chip, not on the PCI bus.
        return Sighting("linux", OrtHardwareDeviceType.NPU, 0, name=name)
    vendor_id, product_id = _number(folder / "vendor"), _number(folder / "device")
    address = PciAddress.parse(folder.name)
    return Sighting("linux", OrtHardwareDeviceType.NPU, vendor_id, name=name, product_id=product_id, pci=address)


def _number(path: Path) -> int:
    return int(path.read_text(), 0)
