"""Every NVIDIA card and MIG instance, with live readings of free memory and energy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pynvml

from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDeviceType, PciAddress, Sighting, Survey


def survey(found: Survey) -> None:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return
    found.version = pynvml.nvmlSystemGetDriverVersion()
    for index in range(pynvml.nvmlDeviceGetCount()):
        with found.guard(f"NVML device {index}"):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            card = _card(handle, found.version)
            found.sightings += _mig_instances(handle, card) or [card]


def _card(handle: Any, driver_version: str | None) -> Sighting:
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    card = Sighting(
        "nvml",
        OrtHardwareDeviceType.GPU,
        OrtDeviceVendorId.NVIDIA,
        product_id=pci.pciDeviceId >> 16 if pci else None,
        pci=PciAddress(pci.domain, pci.bus, pci.device) if pci else None,
        driver_version=driver_version,
        compute_capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        energy_joules=partial(_energy_joules, handle),
    )
    return _identified(card, handle)


def _mig_instances(handle: Any, card: Sighting) -> list[Sighting]:
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    instances = [_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    # The card's energy counter also counts its other instances.
    shared = replace(card, mig_parent=card.uuid, energy_joules=None)
    return [_identified(shared, instance) for instance in instances if instance is not None]


def _identified(sighting: Sighting, handle: Any) -> Sighting:
    return replace(
        sighting,
        name=_ask(pynvml.nvmlDeviceGetName, handle),
        uuid=pynvml.nvmlDeviceGetUUID(handle).partition("-")[2].lower(),  # Drops "GPU-" or "MIG-".
        memory_bytes=_memory(handle, "total"),
        free_memory=partial(_memory, handle, "free"),
    )


def _memory(handle: Any, field: str) -> int | None:
    return getattr(_ask(pynvml.nvmlDeviceGetMemoryInfo, handle), field, None)


def _energy_joules(handle: Any) -> float | None:
    millijoules = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
    return None if millijoules is None else millijoules / 1000


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """None for what this card, driver or user cannot report."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
