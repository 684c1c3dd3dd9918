"""Small models for the harness's tests."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

OPENCL, NUMPY = "OpenCLExecutionProvider", "CPUExecutionProvider"
FEED = {"x": np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32)}


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(it), name) for name, it in weights.items())
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return model


def layers():
    """Three products, so three kernels. Only the second holds the number 1.25."""
    first, second, third = np.random.default_rng(1).normal(0, 0.2, (3, 32, 32))
    text = """(float[N, 32] x) => (float[N, 32] y) {
        a = MatMul(x, first)
        b = Relu(a)
        c = MatMul(b, second)
        d = Min(c, limit)
        y = MatMul(d, third)
    }"""
    return parse(text, first=first, second=second, third=third, limit=1.25)
