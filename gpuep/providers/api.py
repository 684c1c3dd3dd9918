"""The module-level functions about devices and providers."""

import os
from typing import TypedDict

from gpuep.hardware.device import OrtHardwareDevice, OrtHardwareDeviceType
from gpuep.providers import names
from gpuep.providers.factory import OrtDeviceEpIncompatibilityReason, OrtEpDevice
from gpuep.providers.kernels import KernelDef
from gpuep.providers.registry import registry
from gpuep.providers.selection import start


class IncompatibilityDetails(TypedDict):
    reasons_bitmask: OrtDeviceEpIncompatibilityReason
    notes: str | None
    error_code: int


def get_hardware_devices() -> list[OrtHardwareDevice]:
    """Each physical device once: NPUs, then GPUs, then the CPU."""
    return list(registry().machine)


def get_ep_devices(*, include_virtual: bool = False) -> list[OrtEpDevice]:
    """Every working pair of provider and device, numpy's first. The order is no preference."""
    return registry().all_devices(include_virtual)


def get_hardware_device_ep_incompatibility_details(ep_name: str, device: OrtHardwareDevice) -> IncompatibilityDetails:
    """Why a provider cannot use a device, and the remedy. All clear only if it can."""
    if not isinstance(device, OrtHardwareDevice):
        raise TypeError(f"Expected an OrtHardwareDevice, such as an EP device's .device, not {type(device).__name__}.")
    names.check(ep_name, registry().names())
    if found := registry().incompatibility(ep_name, device):
        return {"reasons_bitmask": found.reasons, "notes": str(found), "error_code": found.error_code}
    return {"reasons_bitmask": OrtDeviceEpIncompatibilityReason.NONE, "notes": None, "error_code": 0}


def get_all_providers() -> list[str]:
    """The registered providers by priority, usable here or not."""
    return registry().names()


def get_available_providers() -> list[str]:
    """The providers that have a device here, by priority."""
    return [name for name in registry().names() if registry().devices(name)]


def get_device() -> str:
    """`GPU` if some provider can use a GPU here, else `CPU`."""
    kinds = {device.device.type for device in get_ep_devices() if not device.device.is_virtual}
    return "GPU" if OrtHardwareDeviceType.GPU in kinds else "CPU"


def get_registered_ep_kernel_defs(ep_name: str) -> list[KernelDef]:
    """The provider's kernel registry. Operators that it compiles are not in it."""
    names.check(ep_name, registry().names())
    providers = (start(device, device.ep_options).provider for device in registry().devices(ep_name)[:1])
    return [definition for provider in providers for definition in provider.get_kernel_registry() or ()]


def get_all_opkernel_def() -> list[KernelDef]:
    return [definition for name in get_available_providers() for definition in get_registered_ep_kernel_defs(name)]


def register_execution_provider_library(registration_name: str, library_path: str | os.PathLike[str]) -> None:
    """Add the providers of a Python file or module that defines `create_ep_factories()`."""
    registry().register(registration_name, os.fspath(library_path))


def unregister_execution_provider_library(registration_name: str) -> None:
    """Remove a library's providers. An InferenceSession that uses them goes on working."""
    registry().unregister(registration_name)
