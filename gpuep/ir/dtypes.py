"""Element types. They are numpy's, with ml_dtypes for the narrow ones and `object` for strings."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
HALVES = (FLOAT16, BFLOAT16)


def is_float(dtype: DType) -> bool:
    return "float" in dtype.type.__name__


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or "int" in dtype.type.__name__


def arithmetic_type(dtype: DType) -> DType:
    """Floats narrower than 32 bits are storage only: arithmetic on them happens in float32."""
    return FLOAT32 if dtype.itemsize < 4 and is_float(dtype) else dtype


def reduction_identity(operation: str, dtype: DType) -> float:
    if operation in ("add", "multiply"):
        return int(operation == "multiply")
    if dtype == BOOL:
        return operation == "minimum"
    if is_float(dtype):
        return np.inf if operation == "minimum" else -np.inf
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.max if operation == "minimum" else limits.min)
