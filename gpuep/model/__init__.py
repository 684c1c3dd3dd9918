"""ONNX models: loading, checking and lowering to primitives."""
