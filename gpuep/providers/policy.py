"""How each policy orders the devices, before anything is measured."""

from collections.abc import Sequence
from enum import IntEnum

from gpuep.hardware.device import OrtHardwareDevice, OrtHardwareDeviceType
from gpuep.hardware.machine import preference
from gpuep.providers.factory import CPU, OrtEpDevice


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


Policy = OrtExecutionProviderDevicePolicy
NPU, DISCRETE, INTEGRATED, OTHER_CPU, NUMPY = "an NPU", "a discrete GPU", "an integrated GPU", "a CPU driver", "numpy"

ORDERS = {
    Policy.DEFAULT: (DISCRETE, INTEGRATED, NUMPY),
    Policy.PREFER_GPU: (DISCRETE, INTEGRATED, NUMPY),
    Policy.PREFER_NPU: (NPU, DISCRETE, INTEGRATED, NUMPY),
    Policy.PREFER_CPU: (NUMPY,),
    Policy.MAX_PERFORMANCE: (DISCRETE, INTEGRATED, NPU, OTHER_CPU, NUMPY),
    Policy.MAX_EFFICIENCY: (NPU, INTEGRATED, DISCRETE, NUMPY),
    Policy.MIN_OVERALL_POWER: (NPU, INTEGRATED, NUMPY, DISCRETE),
}


def hardware_kind(hardware: OrtHardwareDevice) -> str:
    if hardware.type == OrtHardwareDeviceType.GPU:
        return DISCRETE if hardware.is_discrete else INTEGRATED
    return NPU if hardware.type == OrtHardwareDeviceType.NPU else OTHER_CPU


def kind(device: OrtEpDevice) -> str:
    return NUMPY if device.ep_name == CPU else hardware_kind(device.device)


def ranked(devices: Sequence[OrtEpDevice]) -> list[OrtEpDevice]:
    """The better hardware first, and on one device its vendor's provider first and numpy last."""

    def key(device: OrtEpDevice) -> tuple[object, ...]:
        factory, hardware = device.factory, device.device
        same_id = factory.vendor_id != 0 and factory.vendor_id == hardware.vendor_id
        native = same_id or (factory.vendor != "" and factory.vendor == hardware.vendor)
        return preference(hardware), device.ep_name == CPU, not native, device.ep_name

    return sorted(devices, key=key)


def why_behind(loser: OrtEpDevice, winner: OrtEpDevice, policy: Policy) -> str:
    """The first rule by which `winner` comes before `loser`."""
    if kind(loser) != kind(winner):
        return f"{policy.name} puts {kind(winner)} before {kind(loser)}."
    if loser.device is winner.device:
        platform = winner.ep_metadata.get("platform")
        return f"On this device {platform if winner.ep_name == loser.ep_name else winner.ep_name} comes first."
    if preference(loser.device)[:4] != preference(winner.device)[:4]:
        return f"{winner.device} is more capable."
    return f"{winner.device} is as capable, and comes first in a stable order."
