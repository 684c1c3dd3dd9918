"""cuBLASLt through ctypes. CuPy has no binding for it, and refuses its own cuBLAS calls during capture."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from gpuep.errors import EPFail
from gpuep.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from gpuep_cuda.epilogue import Epilogue
from gpuep_cuda.vendor import Declined, Routine

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice, Step

WORKSPACE_LIMIT = 32 * 2**20  # What NVIDIA recommends for Hopper.
_CANDIDATES = 8

# By their names in the headers, which a test compares them with.
CONSTANTS = {
    "CUDA_R_32F": 0,
    "CUDA_R_16F": 2,
    "CUDA_R_16BF": 14,
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLASLT_MATMUL_DESC_TRANSA": 3,
    "CUBLASLT_MATMUL_DESC_TRANSB": 4,
    "CUBLASLT_MATMUL_DESC_EPILOGUE": 7,
    "CUBLASLT_MATMUL_DESC_BIAS_POINTER": 8,
    "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT": 5,
    "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET": 6,
    "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK": 3,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
    "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": 2,
    "CUBLASLT_EPILOGUE_DEFAULT": 1,
    "CUBLASLT_EPILOGUE_RELU": 2,
    "CUBLASLT_EPILOGUE_BIAS": 4,
    "CUBLASLT_EPILOGUE_GELU": 32,
}
_TYPES = {FLOAT32: CONSTANTS["CUDA_R_32F"], FLOAT16: CONSTANTS["CUDA_R_16F"], BFLOAT16: CONSTANTS["CUDA_R_16BF"]}
_ACTIVATIONS = {None: 0, "relu": CONSTANTS["CUBLASLT_EPILOGUE_RELU"], "gelu_tanh": CONSTANTS["CUBLASLT_EPILOGUE_GELU"]}

_SETTER = (c_void_p, c_int32, c_void_p, c_size_t)
# The result, then the parameters.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (c_int32, c_void_p),
    "cublasLtGetVersion": (c_size_t,),
    "cublasLtGetStatusName": (ctypes.c_char_p, c_int32),
    "cublasLtMatmulDescCreate": (c_int32, c_void_p, c_int32, c_int32),
    "cublasLtMatmulDescSetAttribute": (c_int32, *_SETTER),
    "cublasLtMatmulDescDestroy": (c_int32, c_void_p),
    "cublasLtMatrixLayoutCreate": (c_int32, c_void_p, c_int32, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": (c_int32, *_SETTER),
    "cublasLtMatrixLayoutDestroy": (c_int32, c_void_p),
    "cublasLtMatmulPreferenceCreate": (c_int32, c_void_p),
    "cublasLtMatmulPreferenceSetAttribute": (c_int32, *_SETTER),
    "cublasLtMatmulPreferenceDestroy": (c_int32, c_void_p),
    "cublasLtMatmulAlgoGetHeuristic": (c_int32, *[c_void_p] * 7, c_int32, c_void_p, c_void_p),
    "cublasLtMatmul": (c_int32, *[c_void_p] * 14, c_size_t, c_void_p),
}


class Heuristic(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int32),
        ("wavesCount", c_float),
        ("reserved", c_int32 * 4),
    )


@dataclass(frozen=True)
class Matrix:
    column_major: bool
    leading: int  # The stride between its rows, or between its columns if it is column-major.
    batch_stride: int
    alignment: int


@dataclass(frozen=True)
class Gemm:
    """[rows, depth] times [depth, columns]. The result and the residual are dense and row-major."""

    batch: int
    rows: int
    columns: int
    depth: int
    left: Matrix
    right: Matrix
    dtype: DType
    result_dtype: DType
    epilogue: Epilogue
    bias_alignment: int
    residual_alignment: int
    tf32: bool


@cache
def library() -> Any:
    try:
        loaded = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (OSError, RuntimeError) as error:
        raise Declined("cuBLASLt is not installed; gpuep's extras cuda12 and cuda13 bring it") from error
    for name, (result, *parameters) in PROTOTYPES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded


def _call(name: str, *arguments: Any, error: type[Exception] = EPFail) -> None:
    if status := getattr(library(), name)(*arguments):
        raise error(f"{name} answered {library().cublasLtGetStatusName(status).decode()}")


@cache
def _handle(device: CudaDevice) -> c_void_p:
    handle = c_void_p()
    _call("cublasLtCreate", byref(handle), error=Declined)
    return handle


class _Descriptor:
    def __init__(self, kind: str, prefix: str, *arguments: int) -> None:
        self._kind, self._prefix, self._as_parameter_ = kind, prefix, c_void_p()
        _call(f"cublasLt{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, getattr(library(), f"cublasLt{kind}Destroy"), self._as_parameter_)

    def set(self, attribute: str, value: Any) -> None:
        code = CONSTANTS[f"CUBLASLT_{self._prefix}_{attribute}"]
        _call(f"cublasLt{self._kind}SetAttribute", self, code, byref(value), ctypes.sizeof(value))


# cuBLASLt is column-major, and its bias runs down a column. So it computes the result's transpose, which is the same
# memory: its A is the right factor, and its B the left.
def _operation(gemm: Gemm, bias: int) -> _Descriptor:
    compute = CONSTANTS["CUBLAS_COMPUTE_32F_FAST_TF32" if gemm.tf32 else "CUBLAS_COMPUTE_32F"]
    operation = _Descriptor("MatmulDesc", "MATMUL_DESC", compute, _TYPES[FLOAT32])
    for attribute, matrix in ("TRANSA", gemm.right), ("TRANSB", gemm.left):
        operation.set(attribute, c_int32(CONSTANTS["CUBLAS_OP_T" if matrix.column_major else "CUBLAS_OP_N"]))
    epilogue = _ACTIVATIONS[gemm.epilogue.activation] | gemm.epilogue.bias * CONSTANTS["CUBLASLT_EPILOGUE_BIAS"]
    operation.set("EPILOGUE", c_uint32(epilogue or CONSTANTS["CUBLASLT_EPILOGUE_DEFAULT"]))
    if gemm.epilogue.bias:
        operation.set("BIAS_POINTER", c_void_p(bias))
    return operation


def _layout(matrix: Matrix, batch: int, rows: int, columns: int, dtype: DType) -> _Descriptor:
    shape = (rows, columns) if matrix.column_major else (columns, rows)
    layout = _Descriptor("MatrixLayout", "MATRIX_LAYOUT", _TYPES[dtype], *shape, matrix.leading)
    if batch > 1:
        layout.set("BATCH_COUNT", c_int32(batch))
        layout.set("STRIDED_BATCH_OFFSET", c_int64(matrix.batch_stride))
    return layout


def routines(gemm: Gemm, device: CudaDevice) -> Iterator[Routine]:
    dense = Matrix(False, gemm.columns, gemm.rows * gemm.columns, gemm.residual_alignment)
    a = _layout(gemm.right, gemm.batch, gemm.depth, gemm.columns, gemm.dtype)
    b = _layout(gemm.left, gemm.batch, gemm.rows, gemm.depth, gemm.dtype)
    d = _layout(dense, gemm.batch, gemm.rows, gemm.columns, gemm.result_dtype)
    preference = _Descriptor("MatmulPreference", "MATMUL_PREF")
    preference.set("MAX_WORKSPACE_BYTES", c_uint64(WORKSPACE_LIMIT))
    for letter, matrix in zip("ABC", (gemm.right, gemm.left, dense), strict=True):
        preference.set(f"MIN_ALIGNMENT_{letter}_BYTES", c_uint32(matrix.alignment))
    if gemm.result_dtype != FLOAT32:  # The other schemes would keep partial sums in the result's type.
        preference.set("REDUCTION_SCHEME_MASK", c_uint32(CONSTANTS["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]))
    # The heuristic reads only the alignment of the bias pointer.
    handle, operation = _handle(device), _operation(gemm, gemm.bias_alignment)
    found, count = (Heuristic * _CANDIDATES)(), c_int32()
    arguments = (handle, operation, a, b, d, d, preference, _CANDIDATES, found, byref(count))
    _call("cublasLtMatmulAlgoGetHeuristic", *arguments, error=Declined)
    for heuristic in found[: count.value]:
        if heuristic.state == 0:
            yield _Algorithm(gemm, handle, (a, b, d), heuristic)


class _Algorithm(Routine):
    def __init__(self, gemm: Gemm, handle: c_void_p, layouts: Sequence[_Descriptor], heuristic: Heuristic) -> None:
        self._gemm, self._handle, self._layouts, self._heuristic = gemm, handle, layouts, heuristic
        self.workspace_bytes = heuristic.workspaceSize

    def bind(self, addresses: Sequence[int], workspace: int) -> Step:
        (a, b, d), (left, right, *others, result) = self._layouts, addresses
        has_residual = self._gemm.epilogue.residual
        arguments = (
            *(self._handle, _operation(self._gemm, addresses[2])),
            *(byref(c_float(1)), right, a, left, b),
            *(byref(c_float(has_residual)), others[-1] if has_residual else result, d, result, d),
            *(byref(self._heuristic.algo), workspace, self.workspace_bytes),
        )
        return lambda stream: _call("cublasLtMatmul", *arguments, stream)
