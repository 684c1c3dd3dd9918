"""Matrix products and determinants."""

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import FLOAT32, FLOAT64, HALVES, is_float
from gpuep.ir.graph import Value
from gpuep.ir.sizes import product
from gpuep.ops.reductions import find_extreme
from gpuep.ops.registry import Context, operator


@operator("MatMul")
def matmul(context: Context, a: Value, b: Value) -> Value:
    left = p.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = p.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    result = p.matmul(left, right)
    return p.reshape(result, (*result.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


def wide_matmul(context: Context, a: Value, b: Value) -> Value:
    """A product that is still to be scaled. That of half matrices is in float32, since only the scaled one must fit."""
    return p.matmul(a, b, dtype=FLOAT32) if a.dtype in HALVES and min(a.rank, b.rank) > 1 else matmul(context, a, b)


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
    if b.rank != 2:
        raise InvalidArgument(f"B must be a matrix, not of rank {b.rank}")
    a = p.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    b = p.transpose(b, (1, 0)) if transB else b
    result = matmul(context, a, b) if alpha == beta == 1 else wide_matmul(context, a, b)
    if result.dtype != a.dtype:
        c = c and widen(c)
    if not is_float(a.dtype) and (alpha % 1 or beta % 1):
        result, c = p.cast(result, FLOAT64), c and p.cast(c, FLOAT64)
    result = result * alpha
    return p.cast(result if c is None or beta == 0 else result + p.broadcast(c * beta, result.shape), a.dtype)


@operator("GroupedMatMul")
def grouped_matmul(
    context: Context, x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    weights = p.move_axis(weights, 1, 2) if transB else weights
    (rows, depth), (count, _, columns) = x.shape, weights.shape
    if guards.less(groups.size, count):  # As in decoding: only the chosen matrices are read.
        result = p.matmul(p.reshape(x, (rows, 1, 1, depth)), p.gather(weights, [groups]))
        result = p.reshape(result, (*groups.shape, columns))
    else:
        every = p.matmul(x, p.reshape(p.move_axis(weights, 0, 1), (weights.shape[1], count * columns)))
        members = p.reshape(p.iota(x.builder, rows), (rows, 1))
        result = p.gather(p.reshape(every, (rows, count, columns)), [members, groups])
    return result + p.gather(bias, [groups]) if bias else result


@operator("Det")
def determinant(context: Context, x: Value) -> Value:
    """Gaussian elimination with partial pivoting. It is unrolled, so each size of matrix compiles anew."""
    if x.rank < 2 or not guards.equal(x.shape[-1], x.shape[-2]):
        raise InvalidArgument(f"shape {guards.hints(x.shape)} does not end in a square matrix")
    size, count = guards.concrete(x.shape[-1]), product(x.shape[:-2])
    rest = p.reshape(widen(x), (count, size, size))
    result = p.full(x.builder, (count, 1, 1), 1, rest.dtype)
    for left in reversed(range(size)):
        best = find_extreme("maximum", p.apply("abs", p.narrow(rest, 2, 0, 1)), 1)
        members = p.reshape(p.iota(x.builder, count), (count, 1))
        top = p.gather(rest, [members, p.reshape(best, (count, 1))])
        pivot = p.narrow(top, 2, 0, 1)
        result = result * p.apply("where", p.apply("equal", best, 0), pivot, -pivot)
        # The first row takes the place of the pivot's.
        rows = p.reshape(p.iota(x.builder, left), (1, left)) + 1
        below = p.gather(
            rest, [members, p.apply("where", p.apply("equal", rows, p.reshape(best, (count, 1))), 0, rows)]
        )
        factors = p.narrow(below, 2, 0, 1) / p.apply("where", p.apply("equal", pivot, 0), 1, pivot)
        rest = p.narrow(below, 2, 1, left) - factors * p.narrow(top, 2, 1, left)
    return p.cast(p.reshape(result, x.shape[:-2]), x.dtype)
