"""Tensors as they pass between executables."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray


class DeviceTensor(ABC):
    """A dense row-major tensor in the memory of the provider that made it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def numpy(self) -> NDArray[Any]:
        """A copy on the host."""


Tensor: TypeAlias = NDArray[Any] | DeviceTensor


def to_host(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy() if isinstance(tensor, DeviceTensor) else tensor
