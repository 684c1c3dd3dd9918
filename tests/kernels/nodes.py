"""One-node models, and what onnxruntime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import gpuep


def node_model(op_type, inputs, outputs=1, *, opset=22, constants=(), dynamic=(), **attributes):
    """A model and its feeds. An input of None is left out; `constants` and `dynamic` hold positions of inputs."""
    arrays = {position: np.asarray(array) for position, array in enumerate(inputs) if array is not None}
    names = [f"input{position}" if position in arrays else "" for position in range(len(inputs))]
    results = [f"output{position}" for position in range(outputs)]
    fed = {position: array for position, array in arrays.items() if position not in constants}
    declared = [
        helper.make_tensor_value_info(
            names[position],
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [None] * array.ndim if position in dynamic else array.shape,
        )
        for position, array in fed.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        declared,
        [helper.make_empty_tensor_value_info(name) for name in results],
        [onnx.numpy_helper.from_array(arrays[position], names[position]) for position in constants],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return model.SerializeToString(), {names[position]: array for position, array in fed.items()}


def session_on(provider, model):
    """Nothing may fall back to the host."""
    options = gpuep.SessionOptions()
    if provider[0] != "CPUExecutionProvider":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return gpuep.InferenceSession(model, options, providers=[provider])


def run_node(provider, *arguments, **keywords):
    model, feeds = node_model(*arguments, **keywords)
    return session_on(provider, model).run(None, feeds)


def oracle(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def assert_same(actual, expected, tolerance=1e-5):
    for one, other in zip(actual, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(one, other)


def check_against_onnxruntime(provider, *arguments, tolerance=1e-5, **keywords):
    model, feeds = node_model(*arguments, **keywords)
    assert_same(session_on(provider, model).run(None, feeds), oracle(model).run(None, feeds), tolerance)
