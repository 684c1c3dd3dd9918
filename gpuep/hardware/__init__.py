"""What NVML, CUDA, OpenCL and the operating system see, merged into one list of physical devices."""
