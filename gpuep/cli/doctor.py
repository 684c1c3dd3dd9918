"""gpuep doctor"""

import platform
from importlib import metadata
from typing import Any

import numpy as np
import typer

from gpuep.cli.devices import unusable_pairs
from gpuep.cli.model import ignore_provider_override
from gpuep.cli.output import AsJson, print_json, print_table, progress, say
from gpuep.providers.factory import CUDA, OrtEpDevice
from gpuep.providers.registry import registry
from gpuep.runtime.options import SessionOptions
from gpuep.runtime.session import InferenceSession

_DRIVERS = {"NVIDIA driver": "nvml", "CUDA driver API": "cuda", "OpenCL platforms": "opencl"}
# Each library, and the distributions that may provide it.
_LIBRARIES = {
    "gpuep": ("gpuep",),
    "numpy": ("numpy",),
    "onnx": ("onnx",),
    "PyOpenCL": ("pyopencl",),
    "CuPy": ("cupy-cuda13x", "cupy-cuda12x", "cupy"),
    "NVRTC": ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
    "cuBLAS": ("nvidia-cublas", "nvidia-cublas-cu12"),
    "cuDNN": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
    "cuDNN frontend": ("nvidia-cudnn-frontend",),
}
_TOLERANCE = 1e-4


def doctor(as_json: AsJson = False) -> None:
    """Check the drivers and libraries, run a kernel on each device, and say how to fix each gap."""
    ignore_provider_override()
    machine = registry().machine
    found = {"Python": platform.python_version()} | {name: _version(names) for name, names in _LIBRARIES.items()}
    found |= {name: machine.survey(source).version for name, source in _DRIVERS.items()}
    checks = [_check(device) for device in registry().all_devices() if not device.device.is_virtual]
    gaps = [pair for pair in unusable_pairs() if pair["fixable"]] + _library_gaps(found)
    if as_json:
        print_json({"found": found, "checks": checks, "gaps": gaps, "faults": machine.faults()})
    else:
        print_table("Found", ("Part", "Version"), [(name, version or "not found") for name, version in found.items()])
        rows = [(one["provider"], one["device"], "ok" if one["ok"] else "FAILED", one["detail"]) for one in checks]
        print_table("A matrix product and a softmax on each device", ("Provider", "Device", "Result", "Detail"), rows)
        rows = [(gap["provider"], gap["device"], gap["cause"], gap["remedy"]) for gap in gaps]
        print_table("Gaps", ("Provider", "Device", "Cause", "Fix"), rows)
        for fault in machine.faults():
            say(f"{fault}.")
        say(f"{sum(one['ok'] for one in checks)} of {len(checks)} devices passed. Gaps: {len(gaps)}.")
    if not all(one["ok"] for one in checks):
        raise typer.Exit(1)


def _version(distributions: tuple[str, ...]) -> str | None:
    return next((found.version for name in distributions for found in metadata.distributions(name=name)), None)


def _library_gaps(found: dict[str, str | None]) -> list[dict[str, Any]]:
    """CUDA works without these, but more slowly."""
    missing = [name for name in ("cuBLAS", "cuDNN", "cuDNN frontend") if not found[name]]
    if not missing or not registry().devices(CUDA):
        return []
    cause = f"No wheel of {', '.join(missing)} is installed, so slower generated kernels may do the work."
    remedy = f"Run: pip install 'gpuep[cuda{(found['NVRTC'] or '13').partition('.')[0]}]'"
    return [{"provider": CUDA, "device": None, "cause": cause, "remedy": remedy}]


def _check(device: OrtEpDevice) -> dict[str, Any]:
    import onnx.parser

    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        check (float[37, 50] left, float[50, 70] right) => (float[37, 70] result) {
            product = MatMul(left, right)
            result = Softmax(product)
        }"""
    )
    random = np.random.default_rng(0)
    left, right = (random.random(shape, np.float32) for shape in ((37, 50), (50, 70)))
    expected = np.exp(left.astype(np.float64) @ right)
    expected /= expected.sum(-1, keepdims=True)
    options = SessionOptions()
    options.add_provider_for_devices([device], {})
    try:
        with progress(f"Checking {device.ep_name} on {device.device}"), InferenceSession(model, options) as session:
            feed = {"left": left, "right": right}
            error = float(np.linalg.norm(session.run(None, feed)[0] - expected) / np.linalg.norm(expected))
            host_nodes = session.explain(feed).host_nodes
        ok = error < _TOLERANCE and not host_nodes
        detail = f"left {', '.join(host_nodes)} to the host" if host_nodes else f"relative error {error:.1e}"
    except Exception as failure:  # The other devices are still to be checked.
        ok, detail = False, f"{type(failure).__name__}: {failure}"
    return {"provider": device.ep_name, "device": str(device.device), "ok": ok, "detail": detail}
