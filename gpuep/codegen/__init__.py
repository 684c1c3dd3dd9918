"""The kernel generator that CUDA and OpenCL share."""
