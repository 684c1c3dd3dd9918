"""Small unsigned codes packed into words, least significant bits first."""

from collections.abc import Sequence

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, INT32, INT64, DType
from gpuep.ir.graph import Value
from gpuep.ir.guards import equal, hint, hints
from gpuep.ir.sizes import Size, ceil_divide
from gpuep.ops.casts import element_type
from gpuep.ops.registry import Context, operator

UINT8: DType = np.dtype(np.uint8)
_FEW_ELEMENTS = 1024


def read_as(x: Value, dtype: DType) -> Value:
    """A cast that leaves a large constant narrow in device memory, so that kernels widen it as they read."""
    is_worth = x.key is not None and x.dtype.itemsize < dtype.itemsize and hint(x.size) > _FEW_ELEMENTS
    return p.cast(x, dtype, at_run_time=is_worth)


def in_groups(x: Value, axis: int, size: Size) -> Value:
    """One axis as two, [groups, size], with the last group filled up by zeros."""
    groups = ceil_divide(x.shape[axis], size)
    padded = p.pad(x, (0,) * x.rank, p.with_size((0,) * x.rank, axis, groups * size - x.shape[axis]))
    return p.reshape(padded, p.with_size(x.shape, axis, groups, size))


def from_digits(x: Value, radix: int, count: int, dtype: DType) -> Value:
    """Each `count` digits of the last axis as one number."""
    powers = x.builder.constant([radix**place for place in range(count)], dtype)
    numbers = p.reduce("add", p.cast(in_groups(x, -1, count), dtype) * powers, [-1])
    return p.reshape(numbers, numbers.shape[:-1])


def to_digits(x: Value, radix: int, count: int) -> Value:
    """Each number of the last axis as `count` digits."""
    numbers, bits = p.reshape(x, (*x.shape, 1)), radix.bit_length() - 1
    if radix == 2**bits:
        shifts = p.cast(p.iota(x.builder, count) * bits, x.dtype)
        digits = p.apply("and", p.apply("right_shift", numbers, shifts), radix - 1)
    else:
        powers = x.builder.constant([radix**place for place in range(count)], x.dtype)
        digits = p.apply("remainder", numbers / powers, radix)
    return p.reshape(digits, (*x.shape[:-1], x.shape[-1] * count))


def pack_bits(codes: Value, bits: int) -> Value:
    """Codes of 1, 2, 4 or 8 bits as bytes, along the last axis."""
    return from_digits(codes, 2**bits, 8 // bits, UINT8)


def unpack_bits(words: Value, bits: int) -> Value:
    """All the whole codes in the bytes of the last axis, as int32."""
    words = read_as(words, INT32)
    if 8 % bits == 0:
        return words if bits == 8 else to_digits(words, 2**bits, 8 // bits)
    stream = to_digits(words, 2, 8)
    return from_digits(p.narrow(stream, -1, 0, stream.shape[-1] // bits * bits), 2, bits, INT32)


def look_up(table: Sequence[float], codes: Value) -> Value:
    return p.gather(codes.builder.constant(table, FLOAT32), [codes])


def _grouping(bits: int, radix: int, group_size: int) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if 1 <= bits <= 8 and not radix and not group_size:
        return 2**bits, 1, bits
    if bits or not 2 <= radix <= 256 or not 1 <= group_size < 63 or radix**group_size >= 2**63:
        raise InvalidArgument("give either bits, from 1 to 8, or a radix and a group_size that fit 63 bits")
    return radix, group_size, (radix**group_size - 1).bit_length()


@operator("Pack")
def pack(
    context: Context,
    x: Value,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
    output_type: int = 2,
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    stream = to_digits(from_digits(p.move_axis(x, axis, -1), radix, group_size, INT64), 2, width)
    dtype = element_type(output_type)
    return p.move_axis(from_digits(stream, 2, 8 * dtype.itemsize, dtype), -1, axis)


@operator("Unpack")
def unpack(
    context: Context, x: Value, count: Value, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 0
) -> Value:
    radix, group_size, width = _grouping(bits, radix, group_size)
    (length,) = context.sizes(count)
    word, groups = 8 * x.dtype.itemsize, ceil_divide(length, group_size)
    words = read_as(p.move_axis(x, axis, -1), INT64)
    if not equal(words.shape[-1], ceil_divide(groups * width, word)):
        raise InvalidArgument(f"axis {axis} of shape {hints(x.shape)} does not hold {hint(length)} codes")
    if word % width == 0:
        numbers = to_digits(words, 2**width, word // width)
    else:
        numbers = from_digits(p.narrow(to_digits(words, 2, word), -1, 0, groups * width), 2, width, INT64)
    codes = to_digits(numbers, radix, group_size) if group_size > 1 else numbers
    return p.move_axis(p.cast(p.narrow(codes, -1, 0, length), UINT8), -1, axis)
