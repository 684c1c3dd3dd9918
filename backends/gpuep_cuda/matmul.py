"""Which products go to cuBLASLt, and how each is one column-major matmul."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING

from gpuep.ir.dtypes import BFLOAT16, FLOAT32, HALVES, DType
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint
from gpuep.plan.memory import Layout
from gpuep.plan.steps import Claim, LibraryCall
from gpuep_cuda import cublaslt
from gpuep_cuda.cublaslt import Gemm, Matrix
from gpuep_cuda.epilogue import Epilogue, Reader, longest_chain
from gpuep_cuda.vendor import Declined, Routine, Vendor, View, is_dense, laid_out

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice

_NARROWEST = 8
_LARGEST_BATCH = 65535


@dataclass(frozen=True)
class _Details:
    batch_axes: int
    epilogue: Epilogue

    def __str__(self) -> str:
        return f"matmul{self.epilogue}"


def is_plain_product(value: Value) -> bool:
    """A matmul, or a convolution that is one: channels last, a 1x1 kernel multiplies each pixel by a matrix."""
    if value.primitive != "conv":
        return value.primitive == "matmul"
    settings = value.attributes
    ones = (*value.inputs[1].shape[:-2], *settings["strides"], settings["groups"])
    return all(each == 1 for each in ones) and all(each == 0 for each in (*settings["before"], *settings["after"]))


class CublasLt(Vendor):
    name = "cuBLASLt"
    detail_types = (_Details, Epilogue)

    def __init__(self, architecture: int, precision: str, fast_gelu: bool) -> None:
        self._architecture, self._precision, self._fast_gelu = architecture, precision, fast_gelu

    def claim(self, value: Value, sole_reader: Reader) -> Claim | str | None:
        if not is_plain_product(value):
            return None
        left, right = value.inputs[:2]
        chain = longest_chain(value, sole_reader, (left.dtype, FLOAT32), self._activations)
        if chain is None or left.dtype not in (FLOAT32, *HALVES):
            return f"cuBLASLt is not used for {left.dtype} products"
        if any(isinstance(size, int) and size < _NARROWEST for size in right.shape[-2:]):
            return f"cuBLASLt gains nothing with a side of fewer than {_NARROWEST}"
        try:
            cublaslt.library()
        except Declined as reason:
            return str(reason)
        axes = right.rank - 2 if value.primitive == "matmul" else 0
        factors = [laid_out(factor, lambda view: _matrix(view, axes)) for factor in (left, right)]
        epilogue, others = chain.epilogue(value)
        if epilogue.activation == "gelu":
            epilogue = replace(epilogue, activation="gelu_tanh")
        return Claim(self.name, chain.result, (*factors, *others), _Details(axes, epilogue))

    def _activations(self, dtype: DType) -> tuple[str, ...]:
        # Its GELU is the tanh form, and may use the card's approximate tanh: too coarse for true float32. The erf form
        # is up to 4.7e-4 away, which is lost in the rounding of bfloat16 but not in that of float16.
        if dtype == FLOAT32 and self._precision == "fp32":
            return ("relu",)
        return "relu", "gelu_tanh", *["gelu"] * (self._fast_gelu or dtype == BFLOAT16)

    def describe(self, call: LibraryCall, views: Sequence[View]) -> Gemm:
        details: _Details = call.claim.details
        axes, epilogue = details.batch_axes, details.epilogue
        left, right = (_matrix(view, axes) for view in views[:2])
        if left is None or right is None:
            raise Declined("cuBLASLt cannot address an operand with one stride for its rows and one for its batch")
        if (batch := prod(views[0].shape[:axes])) > _LARGEST_BATCH:
            raise Declined(f"cuBLASLt takes a batch of at most {_LARGEST_BATCH}")
        if epilogue.bias and not is_dense(views[2].shape, views[2].strides):
            raise Declined("cuBLASLt needs a dense bias")
        return Gemm(
            batch=batch,
            rows=prod(views[0].shape[axes:-1]),
            columns=views[1].shape[-1],
            depth=views[0].shape[-1],
            left=left,
            right=right,
            dtype=views[0].dtype,
            result_dtype=views[-1].dtype,
            epilogue=epilogue,
            bias_alignment=views[2].alignment,
            residual_alignment=views[-2 if epilogue.residual else -1].alignment,
            tf32=views[0].dtype == FLOAT32 and self._precision == "tf32" and self._architecture >= 80,
        )

    def widen(self, problem: Gemm, call: LibraryCall, layout: Layout) -> Gemm | None:
        """Rows are independent, so the call may go on past the true ones, as far as its buffers have room."""
        left, right, *others = call.operands
        growing = [left, call.result, *others[-1:] * problem.epilogue.residual]
        fixed = [*right.shape, *right.strides, *(operand.offset for operand in call.operands), left.shape[-1]]
        if (
            call.claim.details.batch_axes
            or not all(isinstance(size, int) for size in fixed)
            or not is_dense(left.shape, left.strides)
            or any(each.buffer not in layout.places for each in growing)
        ):
            return None
        room = [layout.places[each.buffer][1] // each.buffer.dtype.itemsize - hint(each.offset) for each in growing]
        rows = min(room[0] // problem.depth, min(room[1:]) // problem.columns)
        return replace(problem, rows=rows, left=Matrix(False, problem.depth, 0, problem.left.alignment))

    def routines(self, problem: Gemm, device: CudaDevice) -> Iterator[Routine]:
        return cublaslt.routines(problem, device)

    def version(self) -> int:
        return int(cublaslt.library().cublasLtGetVersion())


def _matrix(view: View, batch_axes: int) -> Matrix | None:
    """A view as a batch of matrices whose rows are all the axes between the batch and the last."""
    rows, columns = prod(view.shape[batch_axes:-1]), view.shape[-1]
    batch_stride = _joint_stride(view.shape[:batch_axes], view.strides[:batch_axes], 0)
    row_stride = _joint_stride(view.shape[batch_axes:-1], view.strides[batch_axes:-1], None)
    column_stride = view.strides[-1]
    if batch_stride is None or batch_stride < 0 or (row_stride is None and rows > 1):
        return None
    if (column_stride == 1 or columns == 1) and (row_stride is None or row_stride >= columns):
        return Matrix(False, row_stride or columns, batch_stride, view.alignment)
    if row_stride in (1, None) and column_stride >= rows:
        return Matrix(True, column_stride, batch_stride, view.alignment)
    return None


def _joint_stride(shape: Sequence[int], strides: Sequence[int], of_one: int | None) -> int | None:
    """The stride of several axes taken as one, if they have one."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(axes)):
        return None
    return axes[-1][1] if axes else of_one
