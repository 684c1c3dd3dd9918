"""Small models for the tests of loading."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import gpuep

X = np.linspace(-1, 1, 200, dtype=np.float32).reshape(2, 100)
W = np.random.default_rng(0).standard_normal((100, 100), np.float32)  # Large enough to be lifted out of protobuf.


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')


def layer():
    model = parse("layer (float[n, 100] x) => (float[n, 100] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


def save_external(path, location="weights.bin", offset=0, data=None):
    """Save `layer` with its weight at a location of any kind, which onnx itself would refuse to write."""
    model = layer()
    (tensor,) = model.graph.initializer
    (data or path.parent / "weights.bin").write_bytes(bytes(offset) + tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location, offset, W.nbytes)
    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def holding(tensor):
    """A model that returns one initializer, dense or sparse."""
    graph = helper.make_graph([], "holding", [], [helper.make_empty_tensor_value_info("w")])
    (graph.initializer if isinstance(tensor, onnx.TensorProto) else graph.sparse_initializer).append(tensor)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def session(model):
    return gpuep.InferenceSession(model, providers=["CPUExecutionProvider"])


def check_layer(loaded):
    np.testing.assert_allclose(loaded.run(None, {"x": X})[0], X @ W, atol=1e-5)
