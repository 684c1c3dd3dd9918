"""A GPU-first ONNX runtime with ONNX Runtime's Python API."""
