"""The whole numpy provider: the primitives, and a kernel for each operator that has no such form."""

from gpuep.host import kernel_registry
from gpuep.ir.graph import Value
from gpuep.providers.kernels import KernelRegistry
from gpuep_numpy.provider import NumpyProvider


class HostProvider(NumpyProvider):
    def get_kernel_registry(self) -> KernelRegistry:
        return kernel_registry()

    def refusal(self, value: Value) -> str | None:
        if value.primitive == "custom" and value.attributes["implementation"].function is None:
            return "was given no numpy function for this custom operator"
        return super().refusal(value)
