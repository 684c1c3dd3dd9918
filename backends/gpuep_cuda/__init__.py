"""The CUDA provider."""

from gpuep.providers.factory import EpFactory
from gpuep_cuda.factory import CudaFactory


def create_ep_factories() -> list[EpFactory]:
    return [CudaFactory()]
