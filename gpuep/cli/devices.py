"""gpuep devices"""

from typing import Annotated, Any

import typer

from gpuep.cli.output import AsJson, print_json, print_table, say, size
from gpuep.hardware.device import OrtHardwareDevice, OrtHardwareDeviceType
from gpuep.providers.factory import OrtEpDevice
from gpuep.providers.memory import OrtDeviceMemoryType
from gpuep.providers.registry import registry


def devices(
    virtual: Annotated[bool, typer.Option("--virtual", help="Also list the targets to compile for.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the hardware, its providers and their memory, and say why a pair does not work."""
    machine, offered = registry().machine, registry().all_devices(virtual)
    unusable = unusable_pairs()
    if as_json:
        hardware = [_hardware(device) for device in machine]
        ep_devices = [_ep_device(device) for device in offered]
        print_json({"hardware": hardware, "ep_devices": ep_devices, "unusable": unusable, "faults": machine.faults()})
        return
    headings = "Device", "Kind", "Vendor", "Memory", "Driver", "Compute capability"
    print_table("Hardware", headings, map(_hardware_row, machine))
    columns = "Provider", "device_id", "Device", "Platform or target", "Memory kinds"
    print_table("Providers", columns, map(_provider_row, offered))
    rows = [(pair["provider"], pair["device"], pair["cause"], pair["remedy"]) for pair in unusable]
    print_table("Pairs that do not work", ("Provider", "Device", "Why", "Remedy"), rows)
    for fault in machine.faults():
        say(f"{fault}.")


def unusable_pairs() -> list[dict[str, Any]]:
    return [
        {
            "provider": name,
            "device": str(device),
            "reasons": [flag.name for flag in found.reasons],
            "cause": found.cause,
            "remedy": found.remedy,
            "fixable": not found.wrong_kind,
        }
        for device in registry().machine
        for name in registry().names()
        if (found := registry().incompatibility(name, device))
    ]


def _hardware(device: OrtHardwareDevice) -> dict[str, object]:
    ids = {"vendor": device.vendor, "vendor_id": device.vendor_id, "device_id": device.device_id}
    return {"name": str(device), "type": device.type.name, **ids, "metadata": device.metadata}


def _hardware_row(device: OrtHardwareDevice) -> tuple[object, ...]:
    facts, kind = device.metadata, device.type.name
    if device.type == OrtHardwareDeviceType.GPU and "Discrete" in facts:
        kind = "discrete GPU" if device.is_discrete else "integrated GPU"
    driver, capability = facts.get("driver_version"), facts.get("compute_capability")
    return device, kind, device.vendor, size(facts.get("memory_bytes")), driver, capability


def _ep_device(device: OrtEpDevice) -> dict[str, object]:
    described = {"metadata": device.ep_metadata, "options": device.ep_options, "memory": _memory(device)}
    return {"provider": device.ep_name, "device": str(device.device), **described}


def _provider_row(device: OrtEpDevice) -> tuple[object, ...]:
    detail = device.ep_metadata.get("platform") or device.ep_metadata.get("target")
    return device.ep_name, device.ep_options["device_id"], device.device, detail, ", ".join(_memory(device))


def _memory(device: OrtEpDevice) -> dict[str, str]:
    return {kind.name: info.name for kind in OrtDeviceMemoryType if (info := device.memory_info(kind))}
