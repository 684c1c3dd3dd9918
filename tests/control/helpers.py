"""Small models from text, and what an InferenceSession compiles and copies for them."""

import numpy as np
import onnx

import gpuep
from tests.support import require


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.example" : 1]> {text}')


def strict_session(model, provider):
    """One that refuses to fall back to the host."""
    options = gpuep.SessionOptions()
    if provider[0] != "CPUExecutionProvider":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return gpuep.InferenceSession(model, options, providers=[provider])


def virtual_session(model):
    try:
        device = gpuep.get_virtual_device("cuda:sm_90")
    except gpuep.GpuepError:
        require(False, "NVRTC")
    options = gpuep.SessionOptions()
    options.add_provider_for_devices([device], {})
    return gpuep.InferenceSession(model, options)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def check(model, session, *feeds):
    import onnxruntime

    oracle = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for feed in feeds:
        assert_same(session.run(None, feed), oracle.run(None, feed))


def spy(monkeypatch, owner, method):
    """The arguments of each later call of a method."""
    calls, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls
