"""Each ONNX operator, written once in primitives."""
