"""DequantizePacked: the block formats of GGUF files. The bytes stay as they are in device memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuep import errors
from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT16, FLOAT32, INT32, DType
from gpuep.ir.graph import Value
from gpuep.ir.guards import equal, hint
from gpuep.ir.sizes import product
from gpuep.ops.casts import element_type
from gpuep.ops.packing import from_digits, look_up, read_as, to_digits
from gpuep.ops.registry import Context, operator

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # Doubled, and the scales below are halved.
_POWERS_OF_TWO = [2.0 ** (code - 128) for code in range(256)]
_UNSIGNED_FLOAT8 = [
    (code != 127) * (code % 8 + 8 * (code % 128 >= 8)) * 2.0 ** (max(code // 8 % 16, 1) - 11) for code in range(256)
]


@dataclass(frozen=True)
class _Blocks:
    """The fields of all the blocks, by their offsets in bytes. Each is [blocks, elements]."""

    data: Value

    def unsigned(self, start: int, count: int) -> Value:
        return read_as(p.narrow(self.data, 1, start, count), INT32)

    def signed(self, start: int, count: int) -> Value:
        return p.apply("xor", self.unsigned(start, count), 128) - 128

    def real(self, start: int, dtype: DType = FLOAT16) -> Value:
        width = dtype.itemsize
        bits = from_digits(p.narrow(self.data, 1, start, width), 256, width, np.dtype(f"u{width}"))
        return read_as(p.bitcast(bits, dtype), FLOAT32)

    def codes(self, start: int, count: int, bits: int, run: int = 1) -> Value:
        """Each `run` bytes give first the lowest code of each, then the next of each, and so on."""
        blocks, digits = self.data.shape[0], to_digits(self.unsigned(start, count), 2**bits, 8 // bits)
        return p.reshape(p.move_axis(p.reshape(digits, (blocks, count // run, run, 8 // bits)), 3, 2), (blocks, -1))

    def five_bits(self, start: int) -> Value:
        return self.codes(start, 4, 1) * 16 + self.codes(start + 4, 16, 4, 16)


def _scaled(codes: Value, scales: Value, offsets: Value | None = None) -> Value:
    """Each scale and offset serves an equal share of a block."""
    shape = (*scales.shape, 1)
    result = p.reshape(p.cast(codes, FLOAT32), (*scales.shape, -1)) * p.reshape(scales, shape)
    return p.reshape(result + p.reshape(offsets, shape) if offsets else result, codes.shape)


def _two_levels(block: _Blocks, start: int, codes: Value, scales: Value, minimums: Value | None = None) -> Value:
    """The scales and minimums are codes too, of the halves at `start`."""
    return _scaled(codes, _scaled(scales, block.real(start)), minimums and -_scaled(minimums, block.real(start + 2)))


def _six_bit_levels(block: _Blocks, codes: Value) -> Value:
    """Four scales have a byte each. The other four have a nibble, and the two bits that those bytes have left."""
    levels = []
    for place in range(2):
        own, nibbles = block.unsigned(4 + 4 * place, 4), p.narrow(block.codes(12, 4, 4, 4), 1, 4 * place, 4)
        levels.append(p.concat([p.apply("and", own, 63), nibbles + p.apply("right_shift", own, 6) * 16], 1))
    return _two_levels(block, 0, codes, *levels)


def _q2_k(block: _Blocks) -> Value:
    levels = block.codes(0, 16, 4, 16)
    return _two_levels(block, 80, block.codes(16, 64, 2, 32), p.narrow(levels, 1, 0, 16), p.narrow(levels, 1, 16, 16))


def _q3_k(block: _Blocks) -> Value:
    codes = block.codes(32, 64, 2, 32) + block.codes(0, 32, 1, 32) * 4 - 4
    return _two_levels(block, 108, codes, block.codes(96, 8, 4, 8) + block.codes(104, 4, 2, 4) * 16 - 32)


def _q6_k(block: _Blocks) -> Value:
    codes = block.codes(0, 128, 4, 64) + block.codes(128, 64, 2, 32) * 16 - 32
    return _two_levels(block, 208, codes, block.signed(192, 16))


def _iq4_xs(block: _Blocks) -> Value:
    scales = block.codes(4, 4, 4) + block.codes(2, 2, 2) * 16 - 32
    return _two_levels(block, 0, look_up(_NON_LINEAR, block.codes(8, 128, 4, 16)), scales)


def _tq1_0(block: _Blocks) -> Value:
    """A byte is a fraction of 256, whose ternary digits are the codes."""
    runs = ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    fractions = [block.unsigned(start, count) * 3**digit for start, count, digits in runs for digit in range(digits)]
    return _scaled(p.apply("and", p.concat(fractions, 1), 255) * 3 / 256 - 1, block.real(52))


def _nvfp4(block: _Blocks) -> Value:
    return _scaled(look_up(_FLOAT4, block.codes(4, 32, 4, 8)), look_up(_UNSIGNED_FLOAT8, block.unsigned(0, 4)))


def _mxfp4(block: _Blocks) -> Value:
    return _scaled(look_up(_FLOAT4, block.codes(1, 16, 4, 16)), look_up(_POWERS_OF_TWO, block.unsigned(0, 1)))


# The elements and the bytes in a block, and how to decode it.
FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "gguf:q1_0": (128, 18, lambda block: _scaled(block.codes(2, 16, 1) * 2 - 1, block.real(0))),
    "gguf:q2_0": (64, 18, lambda block: _scaled(block.codes(2, 16, 2) - 1, block.real(0))),
    "gguf:q4_0": (32, 18, lambda block: _scaled(block.codes(2, 16, 4, 16) - 8, block.real(0))),
    "gguf:q4_1": (32, 20, lambda block: _scaled(block.codes(4, 16, 4, 16), block.real(0), block.real(2))),
    "gguf:q5_0": (32, 22, lambda block: _scaled(block.five_bits(2) - 16, block.real(0))),
    "gguf:q5_1": (32, 24, lambda block: _scaled(block.five_bits(4), block.real(0), block.real(2))),
    "gguf:q8_0": (32, 34, lambda block: _scaled(block.signed(2, 32), block.real(0))),
    "gguf:q8_1": (32, 36, lambda block: _scaled(block.signed(4, 32), block.real(0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda block: _six_bit_levels(block, block.codes(16, 128, 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda block: _six_bit_levels(block, block.codes(48, 128, 4, 32) + block.codes(16, 32, 1, 32) * 16),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda block: _scaled(block.signed(4, 256), block.real(0, FLOAT32))),
    "gguf:iq4_nl": (32, 18, lambda block: _scaled(look_up(_NON_LINEAR, block.codes(2, 16, 4, 16)), block.real(0))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda block: _scaled(block.codes(0, 64, 2, 32) - 1, block.real(64))),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@operator("DequantizePacked")
def dequantize_packed(context: Context, x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Value:
    dtype = element_type(output_dtype)
    if x.size == 0 and product(shape) == 0:
        return p.full(context.builder, shape, 0, dtype)
    if format not in FORMATS:
        raise errors.NotImplemented(f"gpuep decodes {', '.join(FORMATS)}, but not {format!r}")
    elements, width, decode = FORMATS[format]
    count = product(shape) // elements
    if shape[-1] % elements or not equal(x.size, count * width):
        raise InvalidArgument(f"{hint(x.size)} bytes of {format} do not make a tensor of shape {list(shape)}")
    return p.cast(p.reshape(decode(_Blocks(p.reshape(x, (count, width)))), shape), dtype)
