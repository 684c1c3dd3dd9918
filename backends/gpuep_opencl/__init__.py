"""The OpenCL provider."""

from gpuep.providers.factory import EpFactory
from gpuep_opencl.factory import OpenCLFactory


def create_ep_factories() -> list[EpFactory]:
    return [OpenCLFactory()]
