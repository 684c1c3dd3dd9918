"""Operators that take or give maps, which are dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.host.lookup import choose, texts_or_integers
from gpuep.host.scores import as_rows
from gpuep.host.strings import convert
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel


def _values(items: Mapping[Any, Any]) -> Array:
    values = np.array(list(items.values()))
    return values.astype(object) if values.dtype.kind == "U" else values


def zip_map(classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()) -> Kernel:
    labels = texts_or_integers(classlabels_strings, classlabels_int64s).tolist()
    return lambda x: [dict(zip(labels, row, strict=False)) for row in as_rows(x, len(labels)).tolist()]


def dict_vectorizer(string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()) -> Kernel:
    vocabulary = texts_or_integers(string_vocabulary, int64_vocabulary).tolist()
    columns = {key: column for column, key in enumerate(vocabulary)}

    def run(items: Mapping[Any, Any]) -> Array:
        values = _values(items)
        row = np.full((1, len(vocabulary) + 1), "" if values.dtype == object else 0, values.dtype)
        row[0, [columns.get(key, -1) for key in items]] = values
        return row[:, :-1]

    return run


def cast_map(cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Kernel:
    dtype = np.dtype(("float32", "O", "int64")[choose("cast_to", cast_to, ("TO_FLOAT", "TO_STRING", "TO_INT64"))])
    is_sparse = choose("map_form", map_form, ("DENSE", "SPARSE"))

    def run(items: Mapping[int, Any]) -> Array:
        keys, values = np.array(list(items), np.int64), _values(items)
        if dtype.kind == "O" and values.dtype != object:  # Six decimals, as ONNX Runtime writes them here.
            values = np.array([f"{value:f}" for value in values.tolist()], object)
        values = convert(values, dtype)
        if not is_sparse:
            return values[None, keys.argsort()]
        if keys.min(initial=0) < 0:
            raise InvalidArgument(f"the map's key {keys.min()} is negative")
        row = np.full((1, max_map), "0.f" if dtype.kind == "O" else 0, dtype)
        row[0, keys[keys < max_map]] = values[keys < max_map]
        return row

    return run
