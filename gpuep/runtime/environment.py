"""ONNX Runtime's process-wide functions. Most steer parts that gpuep does not have, and only check their arguments."""

import platform
from collections.abc import Callable

import numpy as np

from gpuep.errors import InvalidRequest
from gpuep.providers.api import get_ep_devices
from gpuep.version import VERSION


def get_build_info() -> str:
    return f"gpuep {VERSION}, Python {platform.python_version()}, numpy {np.__version__}, {platform.platform()}"


def print_debug_info() -> None:
    print(get_build_info())
    for device in get_ep_devices():
        print(f"{device.ep_name} on {device.device}")


def set_default_logger_severity(severity: int) -> None:
    """No effect: gpuep reports through Python's `warnings`."""
    if not 0 <= severity <= 4:
        raise InvalidRequest(f"A severity is 0 (verbose) to 4 (fatal), not {severity}.")


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: see GPUEP_DEBUG."""


def set_default_logger_callback(callback: Callable[..., object] | None, severity: int = 2) -> None:
    """No effect: gpuep reports through Python's `warnings`."""
    set_default_logger_severity(severity)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """No effect: the threads belong to the drivers and to numpy."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """No effect: each library is found when it is first needed."""


def enable_telemetry_events() -> None:
    """No effect: gpuep has no telemetry."""


def disable_telemetry_events() -> None:
    """No effect: gpuep has no telemetry."""
