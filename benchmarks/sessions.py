"""Opening a model in gpuep and in the runtimes that it is compared with."""

from pathlib import Path

import gpuep
from gpuep.bench import peers

NUMPY = "CPUExecutionProvider"
OPENCL = "OpenCLExecutionProvider"
CUDA = "CUDAExecutionProvider"
PROVIDERS = {"opencl": OPENCL, "cuda": CUDA, "numpy": NUMPY}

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


def best_provider(short_name: str) -> Provider:
    """`cuda`, `opencl` or `numpy`: on a GPU if it has one."""
    name = PROVIDERS[short_name]
    return find_provider(name, on_gpu=True) or require_provider(name, on_gpu=False)


def memory_of(provider: Provider) -> tuple[str, int]:
    """The device's name and number, as OrtValue and IOBinding take them."""
    return {CUDA: "cuda", OPENCL: "opencl", NUMPY: "cpu"}[provider[0]], int(provider[1]["device_id"])


def _source(model: Path | bytes) -> str | bytes:
    return model if isinstance(model, bytes) else str(model)


def gpuep_session(path: Path | bytes, provider: Provider, allow_host: bool = False) -> gpuep.InferenceSession:
    """A session that fails rather than leave any tensor work to another provider, unless `allow_host`."""
    options = gpuep.SessionOptions()
    if provider[0] != NUMPY and not allow_host:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = gpuep.InferenceSession(_source(path), options, providers=[provider])
    if session.get_providers()[0] != provider[0]:
        raise RuntimeError(f"asked for {provider[0]} but got {session.get_providers()[0]}; unset GPUEP_PROVIDER")
    return session


def onnxruntime_session(path: Path | bytes, provider: Provider = (NUMPY, {}), half: bool = False, timed: bool = False):
    """`timed` lets it flush denormals. Tests must not, since numpy in the same thread then does so too."""
    model = _source(path)
    if half:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        model = convert_float_to_float16(model, keep_io_types=True).SerializeToString()
    return peers.onnxruntime_session(model, *provider, flush_denormals=timed)


def openvino_function(path: Path | bytes) -> peers.Function:
    return peers.openvino_function(_source(path))
