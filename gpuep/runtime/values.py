"""OrtValue and copy_tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuep.errors import InvalidRequest
from gpuep.ir.dtypes import Array
from gpuep.plan import dlpack
from gpuep.plan.array import DeviceArray, copy, on_device, transfer_stream
from gpuep.plan.device import Device, Event
from gpuep.plan.dlpack import Region
from gpuep.plan.pool import shared_pool
from gpuep.plan.tensor import DeviceTensor, to_host
from gpuep.providers.factory import OrtSyncStream
from gpuep.providers.kernels import tensor_type
from gpuep.providers.memory import OrtMemoryInfo
from gpuep.runtime import places


class OrtValue:
    """A tensor on the host or on a device. An output that is a sequence, a map or an optional is one too."""

    __slots__ = ("__weakref__", "_content", "_copying", "_type")

    def __init__(self, content: Any, declared_type: str | None = None) -> None:
        """Use the static methods."""
        self._content, self._type = content, declared_type
        self._copying: Event | None = None  # A copy that a stream makes to or from host memory.

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares a contiguous array's memory. On a device it is a copy."""
        if not isinstance(numpy_obj, np.ndarray | np.generic):
            raise TypeError(f"Expected a numpy array, not {type(numpy_obj).__name__}.")
        array = np.asarray(numpy_obj, places.element_dtype(numpy_obj.dtype).newbyteorder("="), order="C")
        device = places.find_device(device_type, device_id, vendor_id)
        return OrtValue(array if device is None else on_device(array, shared_pool(device)))

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, taken as another type of the same width."""
        dtype = places.element_dtype(onnx_element_type)
        if dtype.itemsize != data.dtype.itemsize:
            raise InvalidRequest(f"An array of {data.dtype} cannot be taken as {dtype}, which has another width.")
        return OrtValue.ortvalue_from_numpy(data.view(dtype))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        """Memory with no defined content. `memory_info` overrides the device, and may ask for pinned memory."""
        sizes, dtype = places.checked_shape(shape), places.element_dtype(element_type)
        if memory_info is None:
            device, pinned = places.find_device(device_type, device_id, vendor_id), False
        else:
            device, pinned = places.find_memory(memory_info)
        if device is None:
            return OrtValue(np.empty(sizes, dtype))
        if pinned:
            memory = device.allocate(max(1, math.prod(sizes) * dtype.itemsize), pinned=True).host
            return OrtValue(np.ndarray(sizes, dtype, memory))
        return OrtValue(DeviceArray.empty(shared_pool(device), sizes, dtype))

    @staticmethod
    def from_dlpack(data: Any, /) -> OrtValue:
        """Shares the memory of an object with DLPack or `__cuda_array_interface__`, or of a pyopencl array."""
        if isinstance(data, OrtValue):
            return data
        tensor = data if isinstance(data, np.ndarray) else places.adopt(data)
        if tensor is None:
            raise TypeError(f"A {type(data).__name__} has neither __dlpack__ nor __cuda_array_interface__.")
        return OrtValue(tensor)

    def content(self) -> Any:
        """What a program takes: an array, a tensor on a device, a list, a dict or None."""
        if self._copying is not None or isinstance(self._content, DeviceArray):
            places.refuse_fork()
        if (copying := self._copying) is not None:
            copying.synchronize()
            self._copying = None
        return self._content

    def _tensor(self) -> Array | DeviceArray:
        if not self.is_tensor():
            raise InvalidRequest(f"This OrtValue is a {self.data_type()}, not a tensor.")
        tensor: Array | DeviceArray = self._content
        return tensor

    def _device(self) -> Device | None:
        return self._content.device if isinstance(self._content, DeviceArray) else None

    def numpy(self) -> Any:
        """The value's own memory on the CPU, and a copy from a device. A sequence gives a list, and a map a dict."""
        return to_host(self.content())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and self._device():
            raise ValueError(f"A tensor on {self.device_name()} cannot become a numpy array without a copy.")
        return np.asarray(self.numpy(), dtype, copy=None if self._device() else copy)

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        return tensor_type(self._content.dtype) if self.is_tensor() else str(self._type)

    def element_type(self) -> int:
        import onnx

        return int(onnx.helper.np_dtype_to_tensor_dtype(self._tensor().dtype))

    def device_name(self) -> str:
        return device.name if (device := self._device()) else "cpu"

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().nbytes

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | DeviceTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and "map" not in self.data_type()

    def is_sparse_tensor(self) -> bool:
        return False

    def has_value(self) -> bool:
        return self._content is not None

    def data_ptr(self) -> int:
        """A pointer, or on OpenCL a cl_mem. It carries no ordering, so this waits until the content is ready."""
        self.synchronize()
        tensor = self._tensor()
        if isinstance(tensor, np.ndarray):
            return tensor.ctypes.data
        if default := tensor.device.default_stream():
            tensor.lend(default)
        return tensor.block.address

    def synchronize(self) -> None:
        """Wait until the content is ready, and raise the error that its run put off, if there is one."""
        if isinstance(content := self.content(), DeviceArray):
            content.synchronize()

    def update_inplace(self, data: Any, /) -> None:
        """Overwrite the content from an array or an OrtValue of the same shape and type, on any device."""
        copy_tensors([OrtValue.from_dlpack(data)], [self])

    def to_pyopencl(self, queue: Any = None) -> Any:
        """The same memory as a `pyopencl.array.Array` on a queue, which is held back until the content is ready."""
        tensor = self.content()
        if not isinstance(tensor, DeviceArray):
            raise InvalidRequest("This OrtValue is not on an OpenCL device.")
        return tensor.device.native_array(tensor, queue)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._device()
        return (device.dlpack_type or dlpack.OPENCL, device.number) if device else (dlpack.CPU, 0)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        self.content()
        tensor, place = self._tensor(), self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != place:
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"A tensor on {self.device_name()} cannot be shared with device {dl_device}.")
            tensor, place = to_host(tensor), (dlpack.CPU, 0)
        elif copy:
            tensor = duplicate(tensor)
        if isinstance(tensor, np.ndarray):
            locked = not tensor.flags.writeable
            region = Region(tensor.ctypes.data, tensor.shape, tensor.dtype, tensor, tensor.strides, locked)
            return dlpack.write(region, place, max_version)
        device = tensor.device
        if device.dlpack_type is None:
            raise BufferError(f"DLPack does not reach {device.name}. Use to_pyopencl() or numpy().")
        tensor.lend(None if stream == -1 else device.borrow_stream(stream) if stream else device.default_stream())
        return dlpack.write(Region(tensor.block.address, tensor.shape, tensor.dtype, tensor), place, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        tensor = self._content
        if not isinstance(tensor, DeviceArray) or tensor.device.dlpack_type != dlpack.CUDA:
            raise AttributeError("Only a tensor on cuda has __cuda_array_interface__.")
        default = self.content().device.default_stream()
        tensor.lend(default, tracked=False)
        data = tensor.block.address if tensor.size else 0, False
        return {
            "version": 3,
            "data": data,
            "shape": tensor.shape,
            "typestr": tensor.dtype.str,
            "stream": default.handle,
        }

    def __repr__(self) -> str:
        return f"<OrtValue {self.data_type()}{self.shape() if self.is_tensor() else ''} on {self.device_name()}>"


def duplicate(value: Any) -> Any:
    """A copy on the same device, which the host does not wait for."""
    if isinstance(value, DeviceArray):
        twin = DeviceArray.empty(shared_pool(value.device), value.shape, value.dtype)
        copy(twin, value, transfer_stream(value.device))
        return twin
    if isinstance(value, list):
        return [duplicate(element) for element in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: OrtSyncStream | None = None) -> None:
    """Fill each destination from its source. With a stream of their device, the host does not wait."""
    if not all(isinstance(value, OrtValue) for value in (*src, *dst)):
        raise TypeError("copy_tensors takes two lists of OrtValue.")
    if not src or len(src) != len(dst):
        raise InvalidRequest(f"copy_tensors needs one destination for each source, not {len(dst)} for {len(src)}.")
    for source, destination in zip(src, dst, strict=True):
        given, target = source._tensor(), destination._tensor()
        if (given.shape, given.dtype) != (target.shape, target.dtype):
            raise InvalidRequest(f"{source} cannot be copied into {destination}: shape and type must be the same.")
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise InvalidRequest(f"{destination} shares the memory of a read-only array.")
    for source, destination in zip(src, dst, strict=True):
        event = copy(destination.content(), source.content(), stream.stream if stream else None)
        for value in source, destination:
            if value._device() is None:
                value._copying = event
