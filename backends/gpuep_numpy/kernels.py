"""The whole numpy provider: the primitives, and a kernel for each operator that has no such form."""

from gpuep.host import kernel_registry
from gpuep.providers.kernels import KernelRegistry
from gpuep_numpy.provider import NumpyProvider


class HostProvider(NumpyProvider):
    def get_kernel_registry(self) -> KernelRegistry:
        return kernel_registry()
