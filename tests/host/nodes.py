"""Runs one node on gpuep and on onnxruntime."""

import numpy as np
import onnxruntime
from onnx import helper

import gpuep

ML = "ai.onnx.ml"
NUMPY = ("CPUExecutionProvider", {})


def strings(content):
    return np.array(content, object)


def single(op_type, inputs, outputs=1, domain="", opset=None, **attributes):
    """A model of one node, and its feed."""
    feed = {f"x{index}": each for index, each in enumerate(inputs)}
    names = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, feed, names, "it", domain=domain, **attributes)],
        op_type,
        [helper.make_value_info(name, _type(each)) for name, each in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in names],
    )
    opsets = [helper.make_opsetid(domain, opset or {"": 21, ML: 3}.get(domain, 1))]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString(), feed


def _type(value):
    if isinstance(value, dict):
        key, item = next(iter(value.items()))
        codes = {int: 7, float: 1, str: 8}
        return helper.make_map_type_proto(codes[type(key)], helper.make_tensor_type_proto(codes[type(item)], []))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)


def run(model, feed, provider=NUMPY):
    return gpuep.InferenceSession(model, providers=[provider]).run(None, feed)


def check(model, feed, provider=NUMPY, tolerance=1e-5):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    expected = onnxruntime.InferenceSession(model, options).run(None, feed)
    for actual, wanted in zip(run(model, feed, provider), expected, strict=True):
        if isinstance(wanted, list):  # Of maps.
            assert [list(each) for each in actual] == [list(each) for each in wanted]
            actual, wanted = (np.array([list(each.values()) for each in maps]) for maps in (actual, wanted))
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)
