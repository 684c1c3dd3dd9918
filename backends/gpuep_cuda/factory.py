"""Offers the cards that the driver and the installed CUDA wheels can serve, and virtual ones to compile for."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDevice, OrtHardwareDeviceType
from gpuep.hardware.machine import Machine
from gpuep.providers.factory import (
    CUDA,
    EpFactory,
    Incompatibility,
    OrtEpDevice,
    hidden_card,
    wrong_kind,
)
from gpuep.providers.factory import OrtDeviceEpIncompatibilityReason as Reason
from gpuep.providers.memory import OrtAllocatorType, OrtMemoryInfo, OrtMemType
from gpuep.providers.stamps import Stamp
from gpuep.version import VERSION

if TYPE_CHECKING:
    from gpuep.plan.device import Device
    from gpuep.providers.execution import ExecutionProvider

# For each CUDA release that gpuep has an extra for: its oldest driver and its oldest architecture.
_OLDEST_DRIVER = {12: 525, 13: 580}
_OLDEST_ARCHITECTURE = {12: 50, 13: 75}
_SWITCHES = ("tune", "graphs", "libraries", "fast_gelu")
# ONNX Runtime's options, which are accepted and have no effect.
_IGNORED_OPTIONS = (
    "arena_extend_strategy cudnn_conv1d_pad_to_nc1d cudnn_conv_algo_search cudnn_conv_use_max_workspace "
    "do_copy_in_default_stream enable_cuda_graph enable_skip_layer_norm_strict_mode fuse_conv_bias gpu_external_alloc "
    "gpu_external_empty_cache gpu_external_free has_user_compute_stream prefer_nhwc sdpa_kernel tunable_op_enable "
    "tunable_op_max_tuning_duration_ms tunable_op_tuning_enable use_ep_level_unified_stream"
)
_INSTALL_DRIVER = (
    f"Install NVIDIA's driver, {_OLDEST_DRIVER[12]} or newer; in a container, pass the GPU in (docker run --gpus all)."
)


def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None  # Importing it takes seconds.


def find_nvrtc() -> tuple[int, list[int]] | None:
    """NVRTC's CUDA release and the architectures that it compiles for."""
    try:
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1], list(nvrtc.nvrtcGetSupportedArchs()[1])
    except (ImportError, OSError, RuntimeError):
        return None


def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))


class CudaFactory(EpFactory):
    name, vendor, vendor_id, version = CUDA, "gpuep", OrtDeviceVendorId.NVIDIA, VERSION
    survives_fork = False
    device_name = "cuda"

    def __init__(self) -> None:
        self.option_values = {**dict.fromkeys(_SWITCHES, ("0", "1")), **dict.fromkeys(_IGNORED_OPTIONS.split())}
        self.neutral_options = ("tune", "graphs", *_IGNORED_OPTIONS.split())

    @cached_property
    def _nvrtc(self) -> tuple[int, list[int]] | None:
        return find_nvrtc()

    def get_supported_devices(self, hardware: Machine) -> list[OrtEpDevice]:
        usable = [device for device in hardware if self.get_incompatibility(device, hardware) is None]
        metadata = {"cuda_driver_version": hardware.survey("cuda").version or ""}
        offers = [self._offer(device, int(device.metadata["cuda_ordinal"]), metadata) for device in usable]
        return sorted(offers, key=lambda offer: int(offer.ep_options["device_id"]))

    def get_virtual_devices(self) -> list[OrtEpDevice]:
        offers = []
        for architecture in self._nvrtc[1] if self._nvrtc else ():
            metadata = {
                "name": f"virtual sm_{architecture}",
                "is_virtual": "1",
                "Discrete": "1",
                "compute_capability": _capability(architecture),
            }
            device = OrtHardwareDevice(OrtHardwareDeviceType.GPU, "NVIDIA", self.vendor_id, 0, metadata)
            offers.append(self._offer(device, 0, {"target": f"cuda:sm_{architecture}"}))
        return offers

    def _offer(self, device: OrtHardwareDevice, ordinal: int, metadata: dict[str, str]) -> OrtEpDevice:
        allocator = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
        memory = [
            OrtMemoryInfo("Cuda", allocator, ordinal, OrtMemType.DEFAULT),
            OrtMemoryInfo("CudaPinned", allocator, ordinal, OrtMemType.CPU_OUTPUT),
        ]
        if "driver_version" in device.metadata:
            metadata = {**metadata, "os_driver_version": device.metadata["driver_version"]}
        return OrtEpDevice(self, device, metadata, {"device_id": str(ordinal), "tune": "0"}, memory)

    def get_incompatibility(self, device: OrtHardwareDevice, hardware: Machine) -> Incompatibility | None:
        if device.type != OrtHardwareDeviceType.GPU or device.vendor_id != self.vendor_id:
            return wrong_kind("CUDA runs only on NVIDIA GPUs.", "Use another provider for this device.")
        if hardware.is_hidden(device):
            return hidden_card()
        if (
            "mig_parent" in device.metadata
            and not hardware.sightings(device, "cuda")
            and hardware.survey("cuda").sightings
        ):
            return wrong_kind("CUDA shows this process another MIG instance.", "Name this one in CUDA_VISIBLE_DEVICES.")
        problems = [*_driver_problems(device, hardware), *self._wheel_problems(device, hardware)]
        if not problems:
            return None
        return Incompatibility(
            Reason(sum({flag for problem in problems for flag in problem.reasons})),
            " ".join(problem.cause for problem in problems),
            " ".join(dict.fromkeys(problem.remedy for problem in problems)),
        )

    def _wheel_problems(self, device: OrtHardwareDevice, hardware: Machine) -> Iterator[Incompatibility]:
        version, driver, architecture = (
            hardware.survey("cuda").version,
            _driver_release(hardware),
            _architecture(device),
        )
        if architecture and architecture < _OLDEST_ARCHITECTURE[12]:
            cause = f"Its compute capability, {_capability(architecture)}, is below the 5.0 that CUDA 12 needs."
            yield Incompatibility(Reason.DEVICE_INCOMPATIBLE, cause, "Use OpenCLExecutionProvider on this card.")
            return
        fitting = _fitting_release(driver, architecture)
        install = f"pip install 'gpuep[cuda{fitting}]'"
        for library, present in ("CuPy", has_cupy()), ("NVRTC", self._nvrtc):
            if not present:
                yield Incompatibility(Reason.MISSING_DEPENDENCY, f"{library} is not installed.", f"Run: {install}")
        release, architectures = self._nvrtc or (fitting, [])
        switch = f"pip uninstall cupy-cuda{release}x && {install}"
        if driver < release:
            cause = f"The driver supports CUDA {version}, and gpuep's CUDA wheels need {release}.0."
            update = f"Update the driver to {_OLDEST_DRIVER.get(release, 'the latest')} or newer"
            remedy = f"{update}, or run: {switch}" if driver >= 12 else f"{update}."
            yield Incompatibility(Reason.DRIVER_INCOMPATIBLE, cause, remedy)
        if architecture and architectures and architecture not in architectures:
            side = "too low" if architecture < min(architectures) else "too new"
            cause = f"Its compute capability, {_capability(architecture)}, is {side} for the installed NVRTC {release}."
            remedy = switch if fitting != release else f"pip install -U 'cuda-toolkit[nvrtc]=={release}.*'"
            yield Incompatibility(Reason.DEVICE_INCOMPATIBLE, cause, f"Run: {remedy}")

    def missing_extra(self, hardware: Machine) -> str | None:
        driver = _driver_release(hardware)
        architectures = [_architecture(device) for device in hardware if hardware.sightings(device, "cuda")]
        fitting = [_fitting_release(driver, each) for each in architectures if each >= _OLDEST_ARCHITECTURE[12]]
        return f"cuda{min(fitting)}" if fitting and driver >= 12 and not (has_cupy() and self._nvrtc) else None

    def explain_absence(self, hardware: Machine) -> Incompatibility:
        if any(map(hardware.is_hidden, hardware)):
            return wrong_kind("CUDA_VISIBLE_DEVICES hides every NVIDIA GPU.", "Correct or unset that variable.")
        cuda = hardware.survey("cuda")
        if cuda.version is None:
            cause = "No NVIDIA driver is installed, and no NVIDIA GPU was found."
            return wrong_kind(cause, f"{_INSTALL_DRIVER} Or name no provider, and gpuep picks the best device.")
        cause = " ".join(["The NVIDIA driver shows no GPU.", *(f"{fault}." for fault in cuda.faults)])
        return wrong_kind(cause, "Check nvidia-smi and CUDA_VISIBLE_DEVICES.")

    def create_provider(self, device: OrtEpDevice, options: Mapping[str, str]) -> ExecutionProvider:
        from gpuep_cuda.provider import CudaProvider, VirtualCudaProvider

        if device.device.is_virtual:
            return VirtualCudaProvider(_architecture(device.device), options)
        return CudaProvider(int(options["device_id"]), options)

    def get_stamp(self, device: OrtEpDevice) -> Stamp:
        """A cubin suits any driver that can run its release of CUDA, so the driver is no part of it."""
        has_cudnn = importlib.util.find_spec("cudnn") is not None  # Without it, convolutions are planned otherwise.
        details = {"NVRTC": nvrtc_version(), "cuDNN": "installed" if has_cudnn else "absent"}
        return Stamp(f"sm_{_architecture(device.device)}", details)

    def open_device(self, device: OrtEpDevice) -> Device:
        from gpuep_cuda.device import open_device

        return open_device(int(device.ep_options["device_id"]))


def _driver_problems(device: OrtHardwareDevice, hardware: Machine) -> Iterator[Incompatibility]:
    cuda = hardware.survey("cuda")
    if cuda.version is None and not cuda.faults:
        reasons = Reason.DRIVER_INCOMPATIBLE | Reason.MISSING_DEPENDENCY
        yield Incompatibility(reasons, "No NVIDIA driver is installed.", _INSTALL_DRIVER)
    elif not hardware.sightings(device, "cuda"):
        cause = " ".join(f"{fault}." for fault in cuda.faults) or "The CUDA driver does not list this card."
        remedy = "Check nvidia-smi. After a driver update, reboot; in a container, pass this GPU in."
        yield Incompatibility(Reason.DRIVER_INCOMPATIBLE, cause, remedy)


def _driver_release(hardware: Machine) -> int:
    version = hardware.survey("cuda").version
    return int(version.partition(".")[0]) if version else max(_OLDEST_DRIVER)


def _fitting_release(driver: int, architecture: int) -> int:
    return 13 if driver >= 13 and (architecture or 75) >= _OLDEST_ARCHITECTURE[13] else 12


def _architecture(device: OrtHardwareDevice) -> int:
    """90 for compute capability 9.0, and 0 if no driver tells."""
    return int(device.metadata.get("compute_capability", "0").replace(".", ""))


def _capability(architecture: int) -> str:
    return f"{architecture // 10}.{architecture % 10}"
