"""The numpy provider."""

from gpuep.providers.factory import EpFactory
from gpuep_numpy.factory import NumpyFactory


def create_ep_factories() -> list[EpFactory]:
    return [NumpyFactory()]
