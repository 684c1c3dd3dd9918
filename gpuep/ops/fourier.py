"""Fourier transforms, as matrix products. A complex tensor has a last axis of 2; a real one may have 1 there."""

import math

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import FLOAT64, DType
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size
from gpuep.ops.registry import Context, operator
from gpuep.ops.shapes import insert_axes
from gpuep.ops.slices import reverse_axis

# Up to this length one product with the whole matrix is faster than splitting the transform.
_LONGEST_DIRECT = 512


def _parts(x: Value) -> tuple[Value, Value]:
    x = _fit(x, -1, 2)
    return p.narrow(x, -1, 0, 1), p.narrow(x, -1, 1, 1)


def _conjugate(x: Value) -> Value:
    return x if x.shape[-1] == 1 else x * x.builder.constant([1, -1], x.dtype)


def _multiply(x: Value, y: Value) -> Value:
    (a, b), (c, d) = _parts(x), _parts(y)
    return p.concat([a * c - b * d, a * d + b * c], -1)


def _fit(x: Value, axis: int, size: Size) -> Value:
    """Cut an axis to a size, or extend it with zeros."""
    zeros = (0,) * x.rank
    return p.pad(x, zeros, p.with_size(zeros, axis, size - x.shape[axis]))


def _roots(powers: Value, order: Size, dtype: DType) -> Value:
    """exp(-2 pi i powers / order), exact on the axes of the complex plane."""
    powers = insert_axes(p.apply("remainder", powers, order), [-1])
    angles = p.cast(powers, FLOAT64 if powers.key else dtype) * math.tau / order
    quarters = powers * 4
    on_axis = p.apply("equal", p.apply("remainder", quarters, order), 0)
    roots = p.concat([p.apply("cos", angles), -p.apply("sin", angles)], -1)
    return p.cast(p.apply("where", on_axis, p.apply("rint", roots), roots), dtype)


def _products(x: Value, rows: Size, columns: Size) -> Value:
    return p.reshape(p.iota(x.builder, rows), (rows, 1)) * p.iota(x.builder, columns)


def _directly(x: Value, count: Size) -> Value:
    *batch, length, parts = x.shape
    roots = p.reshape(_roots(_products(x, length, count), length, x.dtype), (length, 1, count, 2))
    if parts == 2:
        roots = p.concat([roots, reverse_axis(_conjugate(roots), -1)], 1)  # The second row is multiplied by i.
    rows = p.reshape(x, (*batch, 1, length * parts))
    return p.reshape(p.matmul(rows, p.reshape(roots, (length * parts, count * 2))), (*batch, count, 2))


def _by_factors(x: Value, first: int, second: int) -> Value:
    """One step of Cooley and Tukey's algorithm."""
    *batch, length, parts = x.shape
    columns = _transform(p.move_axis(p.reshape(x, (*batch, first, second, parts)), -2, -3), first)
    columns = _multiply(columns, _roots(_products(x, second, first), length, x.dtype))
    rows = _transform(p.move_axis(columns, -2, -3), second)
    return p.reshape(p.move_axis(rows, -2, -3), (*batch, length, 2))


def _by_convolution(x: Value) -> Value:
    """Bluestein's algorithm, for a prime or dynamic length. One compiled form serves lengths up to a power of two."""
    length = x.shape[-2]
    size = 2 * _LONGEST_DIRECT
    while guards.less(size, 2 * length):
        size *= 2
    steps = p.iota(x.builder, size)
    distances = p.apply("minimum", steps, size - steps)
    chirp = _roots(distances * distances, 2 * length, x.dtype)
    signal = _transform(_multiply(_fit(x, -2, size), chirp), size)
    convolved = _inverse(_multiply(signal, _transform(_conjugate(chirp), size)))
    return _multiply(convolved, chirp)


def _transform(x: Value, count: Size) -> Value:
    """The first `count` frequencies along the second last axis."""
    length = x.shape[-2]
    if not guards.less(_LONGEST_DIRECT, length):
        return _directly(x, count)
    if isinstance(length, int):
        factor = max(each for each in range(1, math.isqrt(length) + 1) if length % each == 0)
        if factor > 1:
            return p.narrow(_by_factors(x, length // factor, factor), -2, 0, count)
    return p.narrow(_by_convolution(x), -2, 0, count)


def _inverse(x: Value) -> Value:
    return _conjugate(_transform(_conjugate(x), x.shape[-2])) / x.shape[-2]


def _signal(x: Value) -> Value:
    if x.rank < 2 or guards.concrete(x.shape[-1]) not in (1, 2):
        raise InvalidArgument(f"the last axis of {guards.hints(x.shape)} must have size 1 (real) or 2 (complex)")
    return p.reshape(widen(x), (*x.shape[:-1], guards.concrete(x.shape[-1])))


def _forward(x: Value, onesided: int) -> Value:
    if onesided and x.shape[-1] == 2:
        raise InvalidArgument("a one-sided transform needs a real signal")
    return _transform(x, x.shape[-2] // 2 + 1 if onesided else x.shape[-2])


@operator("DFT")
def dft(
    context: Context,
    x: Value,
    dft_length: Value | None = None,
    axis_input: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if context.node.opset >= 20:
        (axis,) = context.integers(axis_input) if axis_input else (-2,)
    if p.normalize_axis(axis, x.rank) == x.rank - 1:
        raise InvalidArgument("the last axis holds real and imaginary parts, and cannot be transformed")
    signal = p.move_axis(_signal(x), axis, -2)
    default = 2 * signal.shape[-2] - 2 if inverse and onesided else signal.shape[-2]
    (length,) = context.sizes(dft_length) if dft_length else (default,)
    if not guards.less(0, length):
        raise InvalidArgument(f"the length must be positive, not {guards.hint(length)}")
    if not inverse:
        result = _forward(_fit(signal, -2, length), onesided)
    elif onesided:
        half = _fit(signal, -2, length // 2 + 1)
        mirrored = _conjugate(reverse_axis(p.narrow(half, -2, 1, length - half.shape[-2]), -2))
        result = _parts(_inverse(p.concat([half, mirrored], -2)))[0]
    else:
        result = _inverse(_fit(signal, -2, length))
    return p.cast(p.move_axis(result, -2, axis), x.dtype)


@operator("STFT")
def stft(
    context: Context,
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = _signal(insert_axes(x, [2]) if x.rank == 2 else x)  # Some exporters leave out a real signal's last axis.
    (length,) = context.sizes(frame_length) if frame_length else window.shape if window else x.shape[1:2]
    frames = p.window(signal, [length], context.integers(frame_step), [1])
    if window:
        frames = frames * p.reshape(widen(window), (length, 1))
    return p.cast(_forward(frames, onesided), x.dtype)
