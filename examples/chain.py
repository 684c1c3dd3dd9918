"""Preprocessing, two models and postprocessing on one device. Only the frames go up, and only the answers come down.

Usage: python examples/chain.py [PROVIDER]. The two models are small and have random weights: put your own there.
"""

import sys

import numpy as np
import onnx

import gpuep

GRAPHS = [
    """prepare (uint8[n, h, w, 3] frames) => (float[n, 3, h, w] pixels) <float scale = {255.0}> {
        wide = Cast<to = 1>(frames)
        scaled = Div(wide, scale)
        pixels = Transpose<perm = [0, 3, 1, 2]>(scaled)
    }""",
    """backbone (float[n, 3, h, w] pixels) => (float[n, 16] features) {
        edges = Conv<strides = [2, 2]>(pixels, filters)
        active = Relu(edges)
        pooled = GlobalAveragePool(active)
        features = Flatten(pooled)
    }""",
    "head (float[n, 16] features) => (float[n, 10] logits) { logits = MatMul(features, classes) }",
    """decide (float[n, 10] logits) => (int64[n] label, float[n] confidence) <int64[1] last = {1}> {
        chances = Softmax(logits)
        label = ArgMax<axis = 1, keepdims = 0>(chances)
        confidence = ReduceMax<keepdims = 0>(chances, last)
    }""",
]
WEIGHTS = {"filters": (16, 3, 3, 3), "classes": (16, 10)}


def models():
    random = np.random.default_rng(0)
    for graph in GRAPHS:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
        for name, shape in WEIGHTS.items():
            if name in graph:
                model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, "f"), name))
        yield model


def classify(sessions, frames):
    """Each stage starts on the device when the one before it ends. The host waits once, in `numpy()`."""
    values = [frames]
    for session in sessions:
        names = [signature.name for signature in session.get_inputs()]
        values = session.run_with_ort_values(None, dict(zip(names, values, strict=True)))
    return [value.numpy() for value in values]


def main(providers):
    sessions = [gpuep.InferenceSession(model, providers=providers) for model in models()]
    print(f"Running on {sessions[0].get_providers()[0]}")
    frames = np.random.default_rng(1).integers(0, 256, (4, 32, 32, 3), np.uint8)
    for label, confidence in zip(*classify(sessions, frames), strict=True):
        print(f"class {label} with confidence {confidence:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
