"""Other runtimes, to compare with. Neither is needed to run a model, and both are kept from reporting usage."""

import io
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from gpuep.errors import Fail, InvalidArgument

NAMES = ("onnxruntime", "openvino")
Source = str | bytes
Function = Callable[[Mapping[str, Any]], Sequence[Any]]


def require(name: str) -> None:
    if name not in NAMES:
        raise InvalidArgument(f"Unknown peer {name!r}. The peers are {', '.join(NAMES)}.")
    if getattr(sys.modules.get(name), "__name__", name).startswith("gpuep"):
        raise Fail(f"In this process {name} is an alias of gpuep, so the two cannot be compared.")
    if find_spec(name) is None:
        raise Fail(f"The peer {name} is not installed. Run: pip install {name}")


def library(name: str) -> Any:
    require(name)
    if name == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        return onnxruntime
    # `import openvino` loads this converter if it can, and loading it reports usage over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def onnxruntime_session(model: Source, provider: str, options: Mapping[str, str], flush_denormals: bool) -> Any:
    """gpuep's kernels flush denormals. onnxruntime's way to do the same also changes the calling thread, for good."""
    onnxruntime = library("onnxruntime")
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # Its errors arrive as exceptions too.
    settings.add_session_config_entry("session.set_denormal_as_zero", str(int(flush_denormals)))
    session = onnxruntime.InferenceSession(model, settings, providers=[(provider, dict(options))])
    if session.get_providers()[0] != provider:
        raise Fail(f"onnxruntime fell back from {provider} to {session.get_providers()[0]}.")
    return session


def openvino_function(model: Source) -> Function:
    core = library("openvino").Core()
    # Left alone, it computes in bfloat16 on processors that have it.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    compiled = core.compile_model(
        model if isinstance(model, str) else core.read_model(io.BytesIO(model)), "CPU", settings
    )
    own = threading.local()

    def run(feed: Mapping[str, Any]) -> Sequence[Any]:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return tuple(own.request.infer(feed, share_inputs=True).values())

    return run
