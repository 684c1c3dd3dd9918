"""The primitives: all that a back end has to implement. Each function checks shapes and says what it computes.

Axes may be negative. A result with no elements never reaches a back end.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from gpuep.errors import InvalidArgument
from gpuep.ir.builder import Builder, broadcast_shapes
from gpuep.ir.cells import Cell
from gpuep.ir.dtypes import BOOL, INT64, DType, is_integer, reduction_identity
from gpuep.ir.graph import Operand, Value
from gpuep.ir.guards import equal, hint, hints, less, same_shape
from gpuep.ir.sizes import Shape, Size, product, total


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def with_size(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """The shape with one axis replaced by any number of others."""
    axis = normalize_axis(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def full(builder: Builder, shape: Sequence[Size], content: Operand, dtype: DType) -> Value:
    return builder.broadcast(builder.scalar(content, dtype), shape)


def iota(builder: Builder, count: Size) -> Value:
    """0, 1, ..., count - 1, as int64."""
    return builder.add("iota", (), (count,), INT64)


def apply(function: str, *operands: Operand) -> Value:
    """An elementwise function of `gpuep.ir.functions`. Operands broadcast, and numbers take the tensors' type."""
    return next(operand for operand in operands if isinstance(operand, Value)).builder.elementwise(function, *operands)


def cast(x: Value, dtype: DTypeLike, *, at_run_time: bool = False) -> Value:
    """C's conversion. `at_run_time` keeps a constant in its own, narrower type in device memory."""
    target = np.dtype(dtype)
    if target == BOOL and x.dtype != BOOL:
        return apply("not", apply("equal", x, 0))
    return x.builder.add("cast", (x,), x.shape, target, **({"at_run_time": True} if at_run_time else {}))


def bitcast(x: Value, dtype: DType) -> Value:
    if dtype.itemsize != x.dtype.itemsize:
        raise InvalidArgument(f"{x.dtype} and {dtype} differ in width")
    return x.builder.add("bitcast", (x,), x.shape, dtype)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """One size may be -1."""
    wanted = tuple(shape)
    if wanted.count(-1) == 1 and not equal(rest := product(size for size in wanted if size != -1), 0):
        shape = with_size(wanted, wanted.index(-1), x.size // rest)
    if min(hints(shape), default=0) < 0 or not equal(product(shape), x.size):
        raise InvalidArgument(f"cannot reshape {hints(x.shape)} to {hints(wanted)}")
    return x.builder.add("reshape", (x,), shape, x.dtype)


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = tuple(normalize_axis(axis, x.rank) for axis in order)
    if sorted(order) != list(range(x.rank)):
        raise InvalidArgument(f"{list(order)} is not an order of {x.rank} axes")
    return x.builder.add("transpose", (x,), [x.shape[axis] for axis in order], x.dtype, order=order)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normalize_axis(destination, x.rank), order.pop(normalize_axis(source, x.rank)))
    return transpose(x, order)


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    """Stretch to exactly this shape."""
    if not same_shape(broadcast_shapes(x.shape, shape), shape):
        raise InvalidArgument(f"cannot broadcast {hints(x.shape)} to {hints(shape)}")
    return x.builder.broadcast(x, shape)


def strided_slice(x: Value, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int]) -> Value:
    """`result[i] = x[starts + i * steps]`. The caller keeps it within bounds; steps may be negative."""
    return x.builder.add("slice", (x,), shape, x.dtype, starts=tuple(starts), steps=tuple(steps))


def narrow(x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
    """A slice along one axis, checked against its bounds."""
    axis = normalize_axis(axis, x.rank)
    ends = (start, start + (count - 1) * step)
    if less(0, count) and any(less(end, 0) or not less(end, x.shape[axis]) for end in ends):
        raise InvalidArgument(f"elements {hint(ends[0])} to {hint(ends[1])} are not in axis {axis} of {hints(x.shape)}")
    steps = [step if each == axis else 1 for each in range(x.rank)]
    return strided_slice(x, with_size((0,) * x.rank, axis, start), with_size(x.shape, axis, count), steps)


def pad(x: Value, before: Sequence[Size], after: Sequence[Size], fill: float = 0) -> Value:
    """Surround with a number. A negative amount crops."""
    shape = [size + low + high for size, low, high in zip(x.shape, before, after, strict=True)]
    starts = [-low if less(low, 0) else 0 for low in before]
    kept = [
        size - start + (high if less(high, 0) else 0) for size, start, high in zip(x.shape, starts, after, strict=True)
    ]
    if not all(less(0, size) for size in kept):
        return full(x.builder, shape, fill, x.dtype)
    offsets = tuple(low + start for low, start in zip(before, starts, strict=True))
    x = strided_slice(x, starts, kept, [1] * x.rank)
    return x.builder.add("pad", (x,), shape, x.dtype, before=offsets, fill=fill)


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    axis = normalize_axis(axis, first.rank)
    for part in parts:
        if part.dtype != first.dtype or part.rank != first.rank:
            raise InvalidArgument(f"cannot join {first.dtype}{hints(first.shape)} and {part.dtype}{hints(part.shape)}")
    filled = [part for part in parts if part.size != 0] or parts
    if not all(same_shape(with_size(part.shape, axis), with_size(filled[0].shape, axis)) for part in filled):
        raise InvalidArgument(f"cannot join {[hints(part.shape) for part in parts]} along axis {axis}")
    shape = with_size(filled[0].shape, axis, total(part.shape[axis] for part in filled))
    return first.builder.add("concat", filled, shape, first.dtype, axis=axis)


def _positions(
    sizes: Sequence[Size], kernel: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> Shape:
    if min((*strides, *dilations, *hints(kernel)), default=1) < 1:
        raise InvalidArgument("kernel sizes, strides and dilations must be positive")
    slack = [size - (taps - 1) * dilation - 1 for size, taps, dilation in zip(sizes, kernel, dilations, strict=True)]
    if any(less(room, 0) for room in slack):
        raise InvalidArgument(f"a kernel of {hints(kernel)} does not fit the padded input of {hints(sizes)}")
    return tuple(room // stride + 1 for room, stride in zip(slack, strides, strict=True))


def window(x: Value, kernel: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]) -> Value:
    """Sliding windows, as a view: [batch, *space, channels] gives [batch, *positions, *kernel, channels].

    A pool is a reduction over the windows of a padded tensor.
    """
    shape = (x.shape[0], *_positions(x.shape[1:-1], kernel, strides, dilations), *kernel, x.shape[-1])
    return x.builder.add("window", (x,), shape, x.dtype, strides=tuple(strides), dilations=tuple(dilations))


def _indexed_shape(x: Value, indices: Sequence[Value], axis: int) -> tuple[list[Value], Shape]:
    shape = broadcast_shapes(*(index.shape for index in indices))
    if wrong := [index.dtype for index in indices if not is_integer(index.dtype)]:
        raise InvalidArgument(f"indices must be integers, not {wrong[0]}")
    if axis + len(indices) > x.rank:
        raise InvalidArgument(f"{len(indices)} indices are too many for shape {hints(x.shape)}")
    if product(x.shape[axis : axis + len(indices)]) == 0 and product(shape) != 0:
        raise InvalidArgument(f"an index is out of range for the empty shape {hints(x.shape)}")
    stretched = [x.builder.broadcast(index, shape) for index in indices]
    return stretched, (*x.shape[:axis], *shape, *x.shape[axis + len(indices) :])


def gather(x: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    """numpy's `x[:, ..., indices[0], indices[1], ...]`, with the first index on `axis`.

    Indices broadcast together and count from the end when negative. One out of range fails the run.
    """
    axis = normalize_axis(axis, x.rank)
    indices, shape = _indexed_shape(x, indices, axis)
    return x.builder.add("gather", (x, *indices), shape, x.dtype, axis=axis)


def scatter(x: Value, indices: Sequence[Value], updates: Value, axis: int = 0, function: str | None = None) -> Value:
    """A copy of `x` with `updates` where `gather` would read: written in order, or combined as `reduce` does."""
    axis = normalize_axis(axis, x.rank)
    indices, shape = _indexed_shape(x, indices, axis)
    updates = broadcast(updates, shape)
    if updates.size == 0:
        return x
    return x.builder.add("scatter", (x, updates, *indices), x.shape, x.dtype, axis=axis, function=function)


def reduce(function: str, x: Value, axes: Sequence[int]) -> Value:
    """Combine with add, multiply, minimum or maximum. The axes stay, with size 1. NaN propagates."""
    axes = tuple(sorted(axis for axis in {normalize_axis(axis, x.rank) for axis in axes} if x.shape[axis] != 1))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.size == 0:
        return full(x.builder, shape, reduction_identity(function, x.dtype), x.dtype)
    return x.builder.add("reduce", (x,), shape, x.dtype, function=function, axes=axes) if axes else x


def scan(function: str, x: Value, axis: int) -> Value:
    """The running result of add, multiply or logaddexp, each element included."""
    return x.builder.add("scan", (x,), x.shape, x.dtype, function=function, axis=normalize_axis(axis, x.rank))


def sort_order(x: Value, count: Size, *, descending: bool) -> Value:
    """The int64 positions of the first `count` elements of the sorted last axis. Stable; NaN is the greatest."""
    if less(x.shape[-1], count):
        raise InvalidArgument(f"cannot take {hint(count)} of {hint(x.shape[-1])} elements")
    return x.builder.add("sort_order", (x,), (*x.shape[:-1], count), INT64, descending=descending)


def recurrence(
    cell: Cell,
    backward: Sequence[bool],
    inputs: Value,
    weights: Value,
    lengths: Value,
    states: Sequence[Value],
    extras: Sequence[Value],
) -> Value:
    """Run a cell over [steps, batch, directions, gates * units], with weights of [directions, units, gates * units].

    States are [directions, batch, units] and extras [directions, units]. The caller keeps each of the batch's lengths
    between 0 and the steps. The result is [steps + states, directions, batch, units]: the hidden state at each step,
    which is 0 past a sequence's length, and then the last states.
    """
    if inputs.shape[0] == 0:
        return concat([reshape(state, (1, *state.shape)) for state in states], 0)
    shape, operands = (inputs.shape[0] + len(states), *states[0].shape), (inputs, weights, lengths, *states, *extras)
    return inputs.builder.add("recurrence", operands, shape, inputs.dtype, cell=cell, backward=tuple(backward))


def matmul(left: Value, right: Value, bias: Value | None = None, dtype: DType | None = None) -> Value:
    """[..., rows, depth] times [..., depth, columns], plus a bias of [columns] in the result's type.

    Batch axes broadcast. In the primitive `right` is either a plain matrix, which then serves every row of `left`
    however they are arranged, or has the same batch axes as `left`. Sums are kept in at least 32 bits.
    """
    dtype = dtype or left.dtype
    if left.dtype != right.dtype or min(left.rank, right.rank) < 2 or not equal(left.shape[-1], right.shape[-2]):
        raise InvalidArgument(f"cannot multiply {left.dtype}{hints(left.shape)} by {right.dtype}{hints(right.shape)}")
    builder = left.builder
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    left = builder.broadcast(left, (*batch, *left.shape[-2:]))
    if all(size == 1 for size in right.shape[:-2]):
        right = reshape(right, right.shape[-2:])
    else:
        right = builder.broadcast(right, (*batch, *right.shape[-2:]))
    biases = [] if bias is None else [broadcast(bias, shape[-1:])]
    if left.size == 0 or right.size == 0:
        return full(builder, shape, biases[0] if biases else 0, dtype)
    return builder.add("matmul", (left, right, *biases), shape, dtype)


def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Size],
    after: Sequence[Size],
    groups: int = 1,
    dtype: DType | None = None,
) -> Value:
    """Zero-padded convolution of [batch, *space, channels] with [*kernel, channels / groups, features]."""
    dtype = dtype or x.dtype
    if (
        (x.dtype, x.rank) != (weights.dtype, weights.rank)
        or groups < 1
        or not equal(x.shape[-1], weights.shape[-2] * groups)
        or not equal(weights.shape[-1] % groups, 0)
    ):
        raise InvalidArgument(
            f"{x.dtype} input with {hint(x.shape[-1])} channels and {x.rank - 2} spatial axes does not fit "
            f"{weights.dtype} weights with a kernel of {hints(weights.shape[:-2])} over {groups} groups of "
            f"{hint(weights.shape[-2])} channels"
        )
    if any(less(amount, 0) for amount in (*before, *after)):
        x = pad(x, (0, *before, 0), (0, *after, 0))
        before = after = (0,) * len(before)
    padded = [size + low + high for size, low, high in zip(x.shape[1:-1], before, after, strict=True)]
    shape = (x.shape[0], *_positions(padded, weights.shape[:-2], strides, dilations), weights.shape[-1])
    biases = [] if bias is None else [broadcast(bias, shape[-1:])]
    if x.size == 0:
        return full(x.builder, shape, biases[0] if biases else 0, dtype)
    settings = {"strides": strides, "dilations": dilations, "before": before, "after": after}
    geometry = {name: tuple(setting) for name, setting in settings.items()}
    return x.builder.add("conv", (x, weights, *biases), shape, dtype, groups=groups, **geometry)
