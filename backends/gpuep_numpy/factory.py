"""Offers the CPU to numpy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuep.hardware.device import OrtHardwareDevice
from gpuep.hardware.machine import Machine
from gpuep.providers.factory import CPU, EpFactory, Incompatibility, OrtEpDevice, wrong_kind
from gpuep.version import VERSION

if TYPE_CHECKING:
    from gpuep.providers.execution import ExecutionProvider


class NumpyFactory(EpFactory):
    name, vendor, version = CPU, "gpuep", VERSION

    def __init__(self) -> None:
        # Programs written for ONNX Runtime pass these; they have no effect.
        self.option_values = dict.fromkeys(("arena_extend_strategy", "use_arena"))

    def get_supported_devices(self, hardware: Machine) -> list[OrtEpDevice]:
        return [OrtEpDevice(self, hardware.cpu)]

    def get_incompatibility(self, device: OrtHardwareDevice, hardware: Machine) -> Incompatibility:
        return wrong_kind("numpy runs only on the CPU.", "Use another provider for this device.")

    def create_provider(self, device: OrtEpDevice, options: Mapping[str, str]) -> ExecutionProvider:
        from gpuep_numpy.kernels import HostProvider

        return HostProvider(options)
