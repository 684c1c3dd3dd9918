"""Opening a model in gpuep and in the runtimes that it is compared with."""

import sys
from collections.abc import Callable
from pathlib import Path

import gpuep

NUMPY = "CPUExecutionProvider"
OPENCL = "OpenCLExecutionProvider"
CUDA = "CUDAExecutionProvider"

Provider = tuple[str, dict[str, str]]


def find_provider(name: str, on_gpu: bool) -> Provider | None:
    """The provider's first device of that kind, in the form that `providers=` takes."""
    for ep_device in gpuep.get_ep_devices():
        if ep_device.ep_name == name and (ep_device.device.type == gpuep.OrtHardwareDeviceType.GPU) == on_gpu:
            return name, dict(ep_device.ep_options)
    return None


def require_provider(name: str, on_gpu: bool) -> Provider:
    provider = find_provider(name, on_gpu)
    if provider is None:
        raise LookupError(f"{name} has no {'GPU' if on_gpu else 'CPU'} device here; `gpuep devices` says why")
    return provider


def gpuep_session(path: Path, provider: Provider) -> gpuep.InferenceSession:
    """A session that fails rather than leave any tensor work to another provider."""
    options = gpuep.SessionOptions()
    if provider[0] != NUMPY:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = gpuep.InferenceSession(str(path), options, providers=[provider])
    if session.get_providers()[0] != provider[0]:
        raise RuntimeError(f"asked for {provider[0]} but got {session.get_providers()[0]}; unset GPUEP_PROVIDER")
    return session


def onnxruntime_session(path: Path, provider: Provider = (NUMPY, {}), half: bool = False):
    import onnxruntime

    model = str(path)
    if half:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        model = convert_float_to_float16(model, keep_io_types=True).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=[provider])
    if session.get_providers()[0] != provider[0]:
        raise RuntimeError(f"onnxruntime fell back from {provider[0]}")
    return session


def openvino_function(path: Path) -> Callable[[dict], tuple]:
    # `import openvino` loads this converter if it can, and loading it reports usage over the network.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    # Left alone, it computes in bfloat16 on processors that have it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()
