"""What one call costs when the model costs nothing: `python -m benchmarks.overhead`."""

import timeit

import numpy as np
import onnx

import gpuep
from benchmarks.sessions import onnxruntime_session

MODEL = '<ir_version: 10, opset_import: ["" : 21]> one (float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }'


def microseconds(call):
    """The best of many short rounds."""
    call()
    return min(timeit.repeat(call, number=20, repeat=200)) / 20 * 1e6


def main():
    model, feed = onnx.parser.parse_model(MODEL).SerializeToString(), {"x": np.ones((2, 8), np.float32)}
    peer = onnxruntime_session(model)
    print(f"{'onnxruntime':28} run {microseconds(lambda: peer.run(None, feed)):6.1f} us")
    for provider in gpuep.get_available_providers():
        report(gpuep.InferenceSession(model, providers=[provider]), feed)


def report(session, feed):
    plain = microseconds(lambda: session.run(None, feed))
    kept = {"x": session.run_with_ort_values(None, feed)[0]}
    on_device = microseconds(lambda: session.run_with_ort_values(None, kept))
    print(f"{session.get_providers()[0]:28} run {plain:6.1f} us, run_with_ort_values {on_device:6.1f} us")


if __name__ == "__main__":
    main()
