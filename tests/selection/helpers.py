"""Small models, described machines and shorthands for the selection tests."""

import warnings
from contextlib import contextmanager

import numpy as np
import onnx

import gpuep
from tests.selection.drivers import INTEL, Card, Computer, pocl

Policy = gpuep.OrtExecutionProviderDevicePolicy
CPU, CUDA, OPENCL = "CPUExecutionProvider", "CUDAExecutionProvider", "OpenCLExecutionProvider"
WEIGHT = np.random.default_rng(0).standard_normal((64, 64), np.float32)
FEED = {"x": np.random.default_rng(1).standard_normal((2, 64), np.float32)}
EXPECTED = FEED["x"] @ WEIGHT + FEED["x"]


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def layer(weight=WEIGHT):
    body = '["product"] p = MatMul(x, w) ["sum"] y = Add(p, x)'
    return parse(f"layer (float[batch, 64] x) => (float[batch, 64] y) {{ {body} }}", w=weight)


def options_with(policy=None, config=None):
    options = gpuep.SessionOptions()
    if policy is not None:
        options.set_provider_selection_policy(policy)
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    return options


def label(provider, device):
    return f"{provider.removesuffix('ExecutionProvider').lower()}:{device.name}"


def choice(session):
    device = session.get_input_epdevices()[0]
    return label(device.ep_name, device.device)


def reasons(session):
    return {(one.provider, (one.device or "").partition(" (")[0]): one.reason for one in session.explain().devices}


@contextmanager
def recorded_warnings():
    """Yields a list that holds the messages once the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(one.message) for one in caught if one.category is UserWarning]


def laptop(rtx=None, **facts):
    """CUDA, NVML and OpenCL each list the NVIDIA card at a different index."""
    iris, rtx = Card("iris", 0, INTEL, integrated=True, units=96), rtx or Card("rtx", 1)
    platforms = {"Intel": [iris], "NVIDIA CUDA": [rtx], "PoCL": [pocl(milliseconds={"opencl": 5.0})]}
    return Computer([iris, rtx], platforms=platforms, **facts)


def nvidia(*cards, **facts):
    return Computer(list(cards), **{"platforms": {"NVIDIA CUDA": list(cards)}, **facts})
