"""The OpenCL provider."""
