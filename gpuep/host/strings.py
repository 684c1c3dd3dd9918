"""Operators on strings, which are object arrays of str."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx

from gpuep.errors import InvalidArgument
from gpuep.host.lookup import choose
from gpuep.ir.dtypes import Array, DType, is_float
from gpuep.providers.kernels import Kernel

_SPECIAL_FLOATS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], padding: str) -> tuple[Array, Array]:
    """The rows along a new last axis, and their lengths."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    width = int(lengths.max(initial=0))
    table = np.empty((len(rows), width), object)
    table.fill(padding)
    table[np.arange(width) < lengths[:, None]] = np.fromiter(chain.from_iterable(rows), object, int(lengths.sum()))
    return table.reshape(*shape, width), lengths.reshape(shape)


def string_concat() -> Kernel:
    return lambda left, right: np.asarray(left + right, object)


def string_split(delimiter: str = "", maxsplit: int = -1) -> Kernel:
    def run(x: Array) -> tuple[Array, Array]:
        texts = x.ravel().tolist()
        if delimiter:
            return padded([text.split(delimiter, maxsplit) if text else () for text in texts], x.shape, "")
        return padded([text.strip().split(None, maxsplit) for text in texts], x.shape, "")

    return run


# Case changes a character at a time, as in ONNX Runtime: "ß" does not become "SS".
def _lower(text: str) -> str:
    return text.lower() if text.isascii() else "".join(each.lower()[0] for each in text)


def _upper(text: str) -> str:
    upper = text.upper()
    return upper if len(upper) == len(text) else "".join(c if len(c.upper()) > 1 else c.upper() for c in text)


def string_normalizer(
    case_change_action: str = "NONE", is_case_sensitive: int = 0, locale: str = "", stopwords: Sequence[str] = ()
) -> Kernel:
    change = (str, _lower, _upper)[choose("case_change_action", case_change_action, ("NONE", "LOWER", "UPPER"))]
    fold = str if is_case_sensitive else _lower
    dropped = set(map(fold, stopwords))

    def run(x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim:
            raise InvalidArgument(f"it takes shape [words] or [1, words], not {list(x.shape)}")
        texts = x.ravel().tolist()
        kept = [text for text in texts if fold(text) not in dropped] if dropped else texts
        return np.array(list(map(change, kept)) or [""], object).reshape(*x.shape[:-1], -1)

    return run


def _integer(text: str) -> int:
    try:
        return int(text) % 2**64
    except ValueError:
        return math.trunc(float(text)) % 2**64


def convert(x: Array, dtype: DType) -> Array:
    """A cast to or from strings."""
    if x.dtype != object and dtype.kind == "O":
        if is_float(x.dtype):
            texts = [f"{number:.8g}" for number in x.astype(np.float64).ravel().tolist()]
            return np.array(list(map(_SPECIAL_FLOATS.get, texts, texts)), object).reshape(x.shape)
        numbers = x.astype(np.uint64 if x.dtype == np.uint64 else np.int64).ravel().tolist()
        return np.array(list(map(str, numbers)), object).reshape(x.shape)
    try:
        if x.dtype == object and dtype.kind != "O":
            parse, wide = (float, np.float64) if is_float(dtype) else (_integer, np.uint64)
            x = np.fromiter(map(parse, x.ravel().tolist()), wide, x.size).reshape(x.shape)
    except (ValueError, OverflowError) as error:
        raise InvalidArgument(f"cannot read a string as {dtype}: {error}") from None
    with np.errstate(all="ignore"):
        return x.astype(dtype)


def cast(to: int, **rounding: Any) -> Kernel:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    return lambda x: convert(x, dtype)


def cast_like(**rounding: Any) -> Kernel:
    return lambda x, model: convert(x, model.dtype)
