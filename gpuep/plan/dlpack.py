"""Reads and writes DLPack capsules, for any device and for the types that numpy's own code refuses."""

import ctypes
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from gpuep.ir.dtypes import Array, DType

CPU, CUDA, CUDA_HOST, OPENCL, CUDA_MANAGED = 1, 2, 3, 4, 13
_CODES: dict[int, tuple[Any, ...]] = {
    0: (np.int8, np.int16, np.int32, np.int64),
    1: (np.uint8, np.uint16, np.uint32, np.uint64),
    2: (np.float16, np.float32, np.float64),
    4: (ml_dtypes.bfloat16,),
    5: (np.complex64, np.complex128),
    6: (np.bool_,),
    10: (ml_dtypes.float8_e4m3fn,),
    11: (ml_dtypes.float8_e4m3fnuz,),
    12: (ml_dtypes.float8_e5m2,),
    13: (ml_dtypes.float8_e5m2fnuz,),
    14: (ml_dtypes.float8_e8m0fnu,),
}
_CODE_OF = {np.dtype(kind): code for code, kinds in _CODES.items() for kind in kinds}
_TYPE_OF = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODE_OF.items()}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


@dataclass(frozen=True)
class Region:
    """A tensor at an address."""

    address: int
    shape: tuple[int, ...]
    dtype: DType
    owner: object = None  # Keeps the memory alive.
    strides: tuple[int, ...] | None = None  # In bytes. None is dense.
    read_only: bool = False

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # An empty tensor may have no address, which numpy does not allow.
        data = self.address or id(self), self.read_only
        return {"version": 3, "data": data, "shape": self.shape, "strides": self.strides, "typestr": self._plain.str}

    @property
    def _plain(self) -> DType:
        return self.dtype if self.dtype.isbuiltin == 1 else np.dtype(f"u{self.dtype.itemsize}")

    def as_array(self) -> Array:
        """It may be read only if the address is the host's."""
        return np.asarray(self).view(self.dtype)

    def is_dense(self) -> bool:
        return self.strides is None or bool(np.asarray(self).flags.c_contiguous)


def _open(capsule: object) -> tuple[_Tensor, bool]:
    """The tensor, and whether it is read-only."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), False
    if name != b"dltensor_versioned":
        raise BufferError("this DLPack capsule has been used already")
    versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
    return versioned.tensor, bool(versioned.flags & 1)


def read(producer: Any, stream: int | None = None) -> Region:
    """The producer's memory, ready on `stream`. The capsule stays unconsumed, so dropping it calls the deleter."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # DLPack before 1.0.
        capsule = producer.__dlpack__(stream=stream)
    tensor, read_only = _open(capsule)
    dtype = _TYPE_OF.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise BufferError(f"DLPack's type {tensor.code} of {tensor.bits} bits has no counterpart here")
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.rank]) if tensor.strides else None
    return Region((tensor.data or 0) + tensor.byte_offset, shape, dtype, capsule, strides, read_only)


def write(region: Region, device: tuple[int, int], max_version: tuple[int, int] | None) -> Any:
    """numpy makes the capsule, whose deleter is safe in any thread. Its device and type are then put right."""
    if region.dtype not in _CODE_OF:
        raise BufferError(f"DLPack has no type for {region.dtype}.")
    capsule = np.asarray(region).__dlpack__(max_version=max_version)
    tensor = _open(capsule)[0]
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODE_OF[region.dtype]
    return capsule
