"""Matrix products."""

from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ops.registry import Context, operator


@operator("MatMul")
def matmul(context: Context, a: Value, b: Value) -> Value:
    left = p.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = p.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    result = p.matmul(left, right)
    return p.reshape(result, (*result.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


@operator("Gemm")
def gemm(
    context: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    result = p.matmul(p.transpose(a, (1, 0)) if transA else a, p.transpose(b, (1, 0)) if transB else b) * alpha
    return result if c is None or beta == 0 else result + p.broadcast(c * beta, result.shape)
