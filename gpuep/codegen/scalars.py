"""C expressions for single elements. None has undefined behaviour or traps, whatever its operands."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from gpuep.codegen import narrow
from gpuep.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, arithmetic_type, is_float

STORAGE_TYPES: dict[DType, str] = {
    BOOL: "u8",
    FLOAT16: "u16",
    BFLOAT16: "u16",
    FLOAT32: "float",
    FLOAT64: "double",
    **{np.dtype(f"{kind}{size}"): f"{kind}{size * 8}" for kind in "iu" for size in (1, 2, 4, 8)},
    **dict.fromkeys(narrow.FLOATS, "u8"),
    **{dtype: register for dtype, (_, register) in narrow.INTEGERS.items()},
}
# The floats that are stored as bits, and converted by the functions NAME_to_float and float_to_NAME.
_ENCODED = {FLOAT16: "half", BFLOAT16: "bfloat", **{dtype: dtype.name for dtype in narrow.FLOATS}}


def register_type(dtype: DType) -> str:
    return STORAGE_TYPES[arithmetic_type(dtype)]


def literal(number: Any, dtype: DType) -> str:
    with np.errstate(all="ignore"):
        number = np.asarray(number).astype(dtype).astype(arithmetic_type(dtype))
    if not is_float(dtype):
        whole = int(number.item())
        return str(whole) if 0 <= whole < 2**31 and dtype.itemsize < 8 else f"({register_type(dtype)}){whole % 2**64}UL"
    if not np.isfinite(number):
        return f"({register_type(dtype)})as_float({number.astype(FLOAT32).view(np.uint32).item():#x}u)"
    text = np.format_float_scientific(number[()], trim="0") + ("" if dtype == FLOAT64 else "f")
    return f"({text})" if text[0] == "-" else text


def load(pointer: str, offset: str, dtype: DType) -> str:
    if dtype == FLOAT16:
        return f"load_half({pointer}, {offset})"
    element = f"{pointer}[{offset}]"
    if dtype in narrow.INTEGERS:
        return narrow.wrap(element, dtype)
    return f"{_ENCODED[dtype]}_to_float({element})" if dtype in _ENCODED else element


def store(pointer: str, offset: str, element: str, dtype: DType) -> str:
    if dtype == FLOAT16:
        return f"store_half({pointer}, {offset}, {element});"
    if dtype in narrow.INTEGERS:
        element = f"({element}) & {(1 << narrow.INTEGERS[dtype][0]) - 1}"
    return f"{pointer}[{offset}] = {f'float_to_{_ENCODED[dtype]}({element})' if dtype in _ENCODED else element};"


def convert(element: str, source: DType, target: DType) -> str:
    if name := _ENCODED.get(target):
        return f"{name}_to_float(float_to_{name}((float){element}))"
    if target == BOOL:
        return f"{element} != 0"
    if target in narrow.INTEGERS:
        if not is_float(source):
            return narrow.wrap(element, target)
        limits = ml_dtypes.iinfo(target)
        return f"{element} > {limits.min - 1} && {element} < {limits.max + 1} ? (int){element} : 0"
    result = register_type(target)
    if is_float(source) and not is_float(target):
        # Out of range, C's conversion is undefined, and the compiler could then drop a later bounds check.
        bits = 32 if target.itemsize < 4 or result == "i32" else 64
        whole = f"fabs({element}) < {2.0 ** (bits - 1):.1f}f ? (i{bits}){element} : (i{bits})((u{bits})1 << {bits - 1})"
        if result == "u64":
            return f"{element} >= 0 && {element} < {2.0**64:.1f}f ? (u64){element} : (u64)({whole})"
        return f"({result})({whole})"
    return f"({result}){element}"


def reinterpret(element: str, source: DType, target: DType) -> str:
    to_bits = {FLOAT32: "as_uint", FLOAT64: "as_ulong"} | {
        dtype: f"float_to_{name}" for dtype, name in _ENCODED.items()
    }
    from_bits = {FLOAT32: "as_float", FLOAT64: "as_double"} | {
        dtype: f"{name}_to_float" for dtype, name in _ENCODED.items()
    }
    bits = f"(u{source.itemsize * 8}){to_bits.get(source, '')}({element})"
    if target in narrow.INTEGERS:
        return narrow.wrap(bits, target)
    return f"{from_bits.get(target, f'({register_type(target)})')}({bits})"


# {0}, {1} and {2} are the operands, which are names or literals.
_ANY = {
    "where": "{0} ? {1} : {2}",
    "equal": "{0} == {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "isnan": "{0} != {0}",
    "minimum": "({1} < {0}) | ({1} != {1}) ? {1} : {0}",
    "maximum": "({0} < {1}) | ({1} != {1}) ? {1} : {0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_BOOLEAN = _ANY | {"not": "!{0}", "add": "{0} | {1}", "multiply": "{0} & {1}"}
# {fast} prefixes the functions that have a float32 form of our own, and {f} is the suffix of a literal.
_FLOAT = _ANY | {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "abs": "fabs({0})",
    "remainder": "fmod({0}, {1})",
    "power": "pow({0}, {1})",
    "logaddexp": "{0} == {1} ? {0} + 0.6931471805599453{f} : fmax({0}, {1}) + log1p(exp(-fabs({0} - {1})))",
    "exp": "{fast}exp({0})",
    "tanh": "{fast}tanh({0})",
    "erf": "{fast}erf({0})",
    "sigmoid": "1 / (1 + {fast}exp(-{0}))",
    "gelu": f"0.5{{f}} * {{0}} * (1 + {{fast}}erf({{0}} * {math.sqrt(0.5)}{{f}}))",
    "gelu_tanh": "{0} / (1 + {fast}exp(-1.5957691216057308{f} * {0} * (1 + 0.044715{f} * {0} * {0})))",  # sqrt(8 / pi)
}
# Arithmetic is unsigned, in {wrapping}, because signed overflow is undefined.
_UNSIGNED = _ANY | {
    "add": "({wrapping}){0} + ({wrapping}){1}",
    "subtract": "({wrapping}){0} - ({wrapping}){1}",
    "multiply": "({wrapping}){0} * ({wrapping}){1}",
    "divide": "{1} == 0 ? 0 : {0} / {1}",
    "remainder": "{1} == 0 ? 0 : {0} % {1}",
    "negative": "0 - ({wrapping}){0}",
    "power": "integer_power({0}, {1})",
    "not": "~{0}",
    "left_shift": "({wrapping}){1} < {bits} ? ({wrapping}){0} << {1} : 0",
    "right_shift": "({wrapping}){1} < {bits} ? {0} >> {1} : 0",
    **dict.fromkeys(("abs", "floor", "ceil", "rint"), "{0}"),
}
_SIGNED = _UNSIGNED | {
    "abs": "{0} < 0 ? 0 - ({wrapping}){0} : ({wrapping}){0}",
    "divide": "{1} == 0 ? 0 : {1} == -1 ? 0 - ({wrapping}){0} : ({wrapping})({0} / {1})",
    "remainder": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "power": "{1} < 0 && {0} != 1 && {0} != -1 ? 0 : integer_power({0}, {1})",
    "right_shift": "{0} >> (({wrapping}){1} < {bits} ? {1} : {bits} - 1)",
}


def apply(function: str, operands: Sequence[str], dtype: DType) -> str:
    """An elementwise function on operands of this type. The result is to be assigned to the result's type."""
    if is_float(dtype):
        single = dtype != FLOAT64
        template = _FLOAT.get(function, function + "({0})")
        return template.format(*operands, fast="float_" * single, f="f" * single)
    table = _BOOLEAN if dtype == BOOL else _UNSIGNED if dtype.kind == "u" else _SIGNED
    if function not in table:
        real = apply(function, [f"(float){operand}" for operand in operands], FLOAT32)
        return convert(f"({real})", FLOAT32, dtype)
    return table[function].format(*operands, wrapping="u64" if dtype.itemsize == 8 else "u32", bits=dtype.itemsize * 8)
