"""Along which axis a vector should lie. The answer comes from a trial of the kernel's body, and affects speed alone."""

from collections.abc import Callable
from dataclasses import replace

from gpuep.codegen.writer import Writer
from gpuep.ir.guards import hint
from gpuep.ir.indexing import Index, stride, unflatten, variable
from gpuep.ir.sizes import Shape, Size, of, product, symbols

Body = Callable[[Writer, Index], object]
FAR = 8  # What a vector costs whose elements lie apart, if one of neighbours costs 1.


def _try(writer: Writer, body: Body, index: Index) -> Writer:
    trial = Writer(replace(writer.assembly, faults=[]), writer.group)
    body(trial, index)
    return trial


def first_linear_axis(writer: Writer, shape: Shape, body: Body) -> int:
    """From which axis on one loop can cover the shape with no division by its variable."""
    last = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    for axis in range(last):
        outer = tuple(variable(f"outer{each}", size) for each, size in enumerate(shape[:axis]))
        trial = _try(writer, body, (*outer, *unflatten(variable("inner", product(shape[axis:])), shape[axis:])))
        if not any(symbol.text == "inner" for atom in trial.operations for symbol in symbols(of(atom))):
            return axis
    return last


def _stride_cost(step: Size | None) -> float:
    return 1 if step in (0, 1) else 3 if step in (-1, 2, 3, 4) else FAR


def access_costs(writer: Writer, shape: Shape, body: Body) -> dict[int, float]:
    """For each axis longer than 1, the mean cost of the body's loads and stores. Small tensors count for little."""
    index = tuple(variable(f"axis{axis}", size) for axis, size in enumerate(shape))
    accesses = [(hint(product(buffer.shape)), offset) for buffer, offset in _try(writer, body, index).accesses]
    accesses = [(min(size, hint(product(shape))), offset) for size, offset in accesses] or [(1, 0)]
    total = sum(weight for weight, _ in accesses)
    return {
        axis: sum(weight * _stride_cost(stride(offset, index[axis])) for weight, offset in accesses) / total
        for axis, size in enumerate(shape)
        if size != 1
    }


def best_axis(writer: Writer, costs: dict[int, float], lengths: Shape) -> int:
    """Weighs cost against the lanes that a short axis leaves empty.

    The last axis stays unless another is much better.
    """
    width, last = writer.target.vector_width, max(costs)

    def price(axis: int) -> float:
        length = lengths[axis]
        filled = min(length, width) / width if isinstance(length, int) else 1
        return costs[axis] / filled * (1 if axis == last else 1.5)

    return min(reversed(costs), key=price)
