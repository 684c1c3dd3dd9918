"""An application that never names a provider: it states a policy, runs, and prints why it got its device.

python examples/select_device.py [POLICY] [MODEL.onnx]
"""

import argparse

import numpy as np
import onnx

import gpuep

Policy = gpuep.OrtExecutionProviderDevicePolicy


def small_network() -> onnx.ModelProto:
    """Two layers with random weights, for when no model is given."""
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        classifier (float[64, 512] features) => (float[64, 10] probabilities) {
            product = MatMul(features, first)
            hidden = Relu(product)
            scores = MatMul(hidden, second)
            probabilities = Softmax(scores)
        }"""
    )
    random = np.random.default_rng(0)
    for name, shape in {"first": (512, 1024), "second": (1024, 10)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.05, shape).astype("f"), name))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", nargs="?", default="MAX_PERFORMANCE", choices=Policy.__members__)
    parser.add_argument("model", nargs="?")
    arguments = parser.parse_args()

    options = gpuep.SessionOptions()
    options.set_provider_selection_policy(Policy[arguments.policy])
    with gpuep.InferenceSession(arguments.model or small_network(), options) as session:
        # A real application feeds its own data here. A policy that measures decides on this first run.
        outputs = session.run(None, session.example_feed())
        print(f"{session.get_providers()[0]} computed {[output.shape for output in outputs]}\n")
        print(session.explain())


if __name__ == "__main__":
    main()
