"""Operators that replace categories by other values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.host.lookup import Lookup, texts_or_integers
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel

_LISTS = {"strings": object, "int64s": np.int64, "floats": np.float32}


def _mapping(keys: Array, values: Array, default: Any) -> Kernel:
    if keys.size != values.size:
        raise ValueError(f"it has {keys.size} keys and {values.size} values")
    lookup, table = Lookup(keys), np.concatenate([values, np.array(default, values.dtype).reshape(1)])
    return lambda x: table.take(lookup(x).reshape(-1)).reshape(x.shape)


def category_mapper(
    cats_strings: Sequence[str], cats_int64s: Sequence[int], default_string: str = "_Unused", default_int64: int = -1
) -> Kernel:
    texts, numbers = np.array(cats_strings, object), np.array(cats_int64s, np.int64)
    encode, decode = _mapping(texts, numbers, default_int64), _mapping(numbers, texts, default_string)
    return lambda x: encode(x) if x.dtype == object else decode(x)


def class_encoder(classes_strings: Sequence[str], **defaults: Any) -> Kernel:
    """LabelEncoder's first version."""
    return category_mapper(classes_strings, range(len(classes_strings)), **defaults)


def label_encoder(
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
    **lists: Any,
) -> Kernel:
    def column(prefix: str) -> Array:
        given = [name for name in lists if name.startswith(prefix)]
        if len(given) != 1:
            raise ValueError(f"exactly one {prefix}* must be set")
        return np.asarray(lists[given[0]], _LISTS.get(given[0].removeprefix(prefix))).reshape(-1)

    values = column("values_")
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _mapping(column("keys_"), values, default if default_tensor is None else default_tensor)


def one_hot_encoder(cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1) -> Kernel:
    lookup = Lookup(texts_or_integers(cats_strings, cats_int64s))

    def run(x: Array) -> Array:
        with np.errstate(invalid="ignore"):
            positions = lookup(x if x.dtype == object else x.astype(np.int64, copy=False)).reshape(-1)
        known = np.flatnonzero(positions != lookup.missing)
        if not zeros and known.size < x.size:
            raise InvalidArgument(f"{x.item(int(positions.argmax()))!r} is none of its categories")
        result = np.zeros((*x.shape, lookup.missing), np.float32)
        result.reshape(-1)[known * lookup.missing + positions[known]] = 1
        return result

    return run
