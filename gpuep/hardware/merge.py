"""Join the drivers' sightings into physical devices, by UUID or PCI address and never by index."""

from collections.abc import Sequence
from typing import Any

from gpuep.hardware.device import VENDOR_NAMES, OrtDeviceVendorId, OrtHardwareDevice, OrtHardwareDeviceType, Sighting

# Whose word counts when sources disagree.
_TRUST = ("nvml", "cuda", "opencl", "linux")


def group(sightings: Sequence[Sighting]) -> list[list[Sighting]]:
    """One list for each physical device."""
    groups: list[list[Sighting]] = []
    # Sightings with the firmest identity go first, so that a vague one cannot take their place.
    for sighting in sorted(sightings, key=lambda seen: (seen.source == "opencl", not (seen.uuid or seen.pci))):
        matches = _matches(sighting, groups)
        for match in matches:
            match.append(sighting)
        if not matches:
            groups.append([sighting])
    return groups


def _matches(sighting: Sighting, groups: list[list[Sighting]]) -> list[list[Sighting]]:
    # A driver lists a device once, so a group that it has already seen is another device.
    origin = sighting.source, sighting.platform
    unseen = [
        group
        for group in groups
        if group[0].type == sighting.type and all((seen.source, seen.platform) != origin for seen in group)
    ]
    if sighting.uuid and (same := [group for group in unseen if any(seen.uuid == sighting.uuid for seen in group)]):
        return same[:1]
    if sighting.pci:
        same = [group for group in unseen if any(seen.pci == sighting.pci for seen in group)]
        if sighting.source == "linux":
            return same  # The card stands behind each of its MIG instances.
        if len(same) > 1:  # OpenCL reaches the MIG instance that CUDA does.
            same = [group for group in same if any(seen.source == "cuda" for seen in group)]
    else:  # With no address, only a vendor's sole device can be told.
        same = [group for group in unseen if group[0].vendor_id == sighting.vendor_id]
    return same if len(same) == 1 else []


def describe(sightings: Sequence[Sighting]) -> OrtHardwareDevice:
    trusted = sorted(sightings, key=lambda seen: _TRUST.index(seen.source))

    def known(field: str) -> Any:
        return next((value for seen in trusted if (value := getattr(seen, field)) is not None), None)

    kind, vendor_id = trusted[0].type, int(trusted[0].vendor_id)
    discrete, capability = known("discrete"), known("compute_capability")
    if discrete is None and vendor_id == OrtDeviceVendorId.NVIDIA and kind == OrtHardwareDeviceType.GPU:
        discrete = True
    metadata = {
        "name": known("name"),
        "Discrete": None if discrete is None else int(discrete),
        "pci_bus_id": known("pci"),
        "card_idx": known("card_index"),
        "compute_capability": capability and "{}.{}".format(*capability),
        "cuda_ordinal": next((seen.handle for seen in trusted if seen.source == "cuda"), None),
        "seen_by": ",".join(dict.fromkeys(seen.source for seen in trusted)),
    } | {field: known(field) for field in ("uuid", "mig_parent", "memory_bytes", "driver_version", "peak_gflops")}
    return OrtHardwareDevice(
        kind,
        VENDOR_NAMES.get(vendor_id) or known("vendor") or "",
        vendor_id,
        known("product_id") or 0,
        {key: str(value) for key, value in metadata.items() if value is not None},
    )
