"""Warnings that point at the application's line rather than at gpuep's."""

import sys
import warnings
from types import FrameType

_PACKAGES = ("gpuep", "gpuep_cuda", "gpuep_numpy", "gpuep_opencl")


def warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
