"""Reductions."""

from collections.abc import Callable, Sequence

from gpuep.ir import primitives as p
from gpuep.ir.composites import mean, widen
from gpuep.ir.graph import Value
from gpuep.ops.registry import Context, operator
from gpuep.ops.shapes import drop_axes

Reduction = Callable[[Value, Sequence[int]], Value]


def _register(op_type: str, reduction: Reduction) -> None:
    @operator(op_type)
    def lower(
        context: Context,
        x: Value,
        axes_input: Value | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        axes = context.integers(axes_input) if axes_input else axes
        axes = axes if axes or noop_with_empty_axes else range(x.rank)
        result = p.cast(reduction(widen(x), axes), x.dtype)
        return result if keepdims else drop_axes(result, axes)


_register("ReduceMean", mean)
