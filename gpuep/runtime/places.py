"""Where a tensor lies: devices by name, and views of the memory of other libraries."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuep.errors import EPFail, InvalidRequest
from gpuep.hardware.device import OrtDeviceVendorId
from gpuep.ir.dtypes import Array, DType
from gpuep.plan import dlpack
from gpuep.plan.array import DeviceArray, refuse_capture
from gpuep.plan.device import Device, Stream
from gpuep.plan.dlpack import Region
from gpuep.providers.factory import CUDA, OrtEpDevice
from gpuep.providers.memory import OrtDeviceMemoryType, OrtMemoryInfo, OrtMemoryInfoDeviceType
from gpuep.providers.registry import registry
from gpuep.providers.selection import FORK_ADVICE


@dataclass(frozen=True)
class OrtDevice:
    """A device by name. `gpu` is the first provider's GPUs."""

    name: str
    number: int = 0
    vendor: int = -1

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(ort_device_name, device_id, vendor_id)

    def device_id(self) -> int:
        return self.number

    def device_type(self) -> OrtMemoryInfoDeviceType:
        return OrtMemoryInfoDeviceType.__members__.get(self.name.upper(), OrtMemoryInfoDeviceType.GPU)

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NVIDIA if self.name == "cuda" else max(self.vendor, 0)

    def device_mem_type(self) -> OrtDeviceMemoryType:
        return OrtDeviceMemoryType.DEFAULT


def refuse_fork() -> None:
    if registry().machine.was_forked():
        raise EPFail(FORK_ADVICE)


def find_device(name: str, number: int | None = 0, vendor: int = -1) -> Device | None:
    """None stands for the host."""
    if not isinstance(name, str):
        raise TypeError(f"A device type is a string such as 'cuda', not {type(name).__name__}.")
    name = name.lower()
    if name == "cpu":
        return None
    providers = {factory.device_name: factory.name for factory in registry().factories() if factory.device_name}
    if name == "gpu":
        every = [one for provider in providers.values() for one in registry().devices(provider)]
        offered = [one for one in every if one.device.type.name == "GPU" and vendor in (-1, one.device.vendor_id)]
        absence = "No provider has such a GPU."
    elif name in providers:
        offered = registry().devices(providers[name])
        absence = "" if offered else registry().absence(providers[name])
    else:
        raise InvalidRequest(f"Unknown device type {name!r}. Use one of cpu, gpu, {', '.join(providers)}.")
    for one in offered:
        if one.ep_options["device_id"] == str(number or 0):
            return _open(one)
    known = "; ".join(f"{one.ep_options['device_id']} is {one.device}" for one in offered)
    raise InvalidRequest(f"There is no device {name}:{number}. {known or absence}")


def find_memory(info: OrtMemoryInfo) -> tuple[Device | None, bool]:
    """The device, and whether the memory is pinned."""
    if info.name == "Cpu":
        return None, False
    for one in registry().all_devices():
        theirs = one.memory_info(info.device_mem_type)
        if theirs is not None and (theirs.name, theirs.device_id) == (info.name, info.device_id):
            return _open(one), info.device_mem_type == OrtDeviceMemoryType.HOST_ACCESSIBLE
    raise InvalidRequest(f"No device here has the memory {info.name!r} with device_id {info.device_id}.")


def _open(device: OrtEpDevice) -> Device | None:
    if not device.factory.survives_fork:
        refuse_fork()
    return device.open()


def element_dtype(element_type: Any) -> DType:
    """From a numpy type or ONNX's number for it."""
    try:
        if isinstance(element_type, int):
            import onnx

            element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        dtype: DType = np.dtype(element_type)
    except (KeyError, TypeError):
        raise InvalidRequest(f"{element_type!r} is neither a numpy type nor one of ONNX's type numbers.") from None
    if element_type is None or dtype.kind in "OSUTMm" or dtype.names:
        raise InvalidRequest(f"An OrtValue or a buffer holds numbers, not {element_type}. Feed strings as arrays.")
    return dtype


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape))
    if min(sizes, default=0) < 0:
        raise InvalidRequest(f"The shape {list(sizes)} has a negative size.")
    return sizes


def view(device: Device | None, region: Region, producer: Any = None) -> Array | DeviceArray:
    """The caller's memory as a tensor. Work on it is ordered against the stream that `producer` works on."""
    size = math.prod(region.shape) * region.dtype.itemsize
    if size and region.address <= 0:
        raise InvalidRequest(f"A tensor of shape {list(region.shape)} cannot lie at address {region.address}.")
    if device is None:
        return region.as_array()
    if not region.is_dense():
        raise InvalidRequest("A tensor on a device must be contiguous. Call contiguous() or ascontiguousarray first.")
    block = device.borrow(region.address, size) if size else device.allocate(1)
    stream = partial(_current_stream, device, producer)
    return DeviceArray(device, block, region.shape, region.dtype, (region.owner, producer), stream)


def _current_stream(device: Device, producer: Any) -> Stream | None:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(producer, torch.Tensor):  # Its array interface names no stream.
        handle = torch.cuda.current_stream(producer.device).cuda_stream
    else:
        handle = getattr(producer, "__cuda_array_interface__", {}).get("stream")
    return device.borrow_stream(handle) if handle else device.default_stream()


def adopt(value: Any) -> Array | DeviceArray | None:
    """A view of another library's array, or None if it is none that gpuep knows."""
    for factory in registry().factories():
        if (array := factory.adopt(value, partial(registry().devices, factory.name))) is not None:
            refuse_fork()
            return array
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(value)
    if (interface := getattr(value, "__cuda_array_interface__", None)) is None:
        return None
    if interface.get("mask") is not None:
        raise InvalidRequest("A masked array cannot be a tensor.")
    address, shape, dtype = interface["data"][0], tuple(interface["shape"]), np.dtype(interface["typestr"])
    # The interface names no device, and CUDA copies from any card's address.
    cards = registry().devices(CUDA)
    number = getattr(getattr(value, "device", None), "id", int(cards[0].ep_options["device_id"]) if cards else 0)
    return view(find_device("cuda", number), Region(address, shape, dtype, None, interface.get("strides")), value)


def _from_dlpack(value: Any) -> Array | DeviceArray:
    kind, number = value.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.CUDA_HOST):
        return dlpack.read(value).as_array()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED) or not registry().devices(CUDA):
        return np.from_dlpack(value, device="cpu")
    device = find_device("cuda", number)
    assert device is not None
    current = _current_stream(device, value)
    assert current is not None
    refuse_capture(current)
    # For a producer that does not tell its stream this is the default one, which it then holds back.
    array = view(device, dlpack.read(value, current.handle), value)
    assert isinstance(array, DeviceArray)
    array.release(current.record(), write=True)
    return array
