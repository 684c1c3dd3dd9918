"""Provider names: gpuep's own, their short forms, and those of ONNX Runtime that gpuep does not have."""

import difflib
from collections.abc import Collection

from gpuep.errors import InvalidRequest
from gpuep.providers import libraries
from gpuep.providers.factory import CPU, CUDA, OPENCL

BUILT_IN = (CUDA, OPENCL, CPU)  # By priority.
_SUFFIX = "ExecutionProvider"
_FOREIGN_STEMS = (
    "ACL ArmNN Azure CANN CoreML Dml Dnnl Js MIGraphX Nnapi NvTensorRTRTX OpenVINO QNN Rknpu ROCM SNPE Tensorrt "
    "VitisAI VSINPU WebGpu WebNN Xnnpack"
)
FOREIGN = tuple(stem + _SUFFIX for stem in _FOREIGN_STEMS.split())


def _short(name: str) -> str:
    return name.lower().removesuffix(_SUFFIX.lower())


def expand(name: str) -> str:
    """The full name for `cuda`, `opencl` or `cpu`, as the command line and GPUEP_PROVIDER take them."""
    return {_short(full): full for full in BUILT_IN}.get(name.lower(), name)


def is_installed(name: str) -> bool:
    """Whether gpuep or another package declares such a provider, registered or not."""
    return name in BUILT_IN or any(point.name == name for point in libraries.plugins())


def check(name: str, registered: Collection[str]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A provider's name must be a string, not {type(name).__name__}.")
    if name in registered or name in FOREIGN or is_installed(name):
        return
    # The shared suffix would make every name look close.
    known = {_short(full): full for full in (*FOREIGN, *registered)}
    nearest = difflib.get_close_matches(name.lower(), [full.lower() for full in registered], n=1, cutoff=0)
    close = difflib.get_close_matches(_short(name), known, n=1, cutoff=0.5)
    suggestion = known[close[0] if close else _short(nearest[0])]
    raise InvalidRequest(
        f"Unknown provider {name!r}. Did you mean {suggestion!r}? The providers here are {', '.join(registered)}."
    )
