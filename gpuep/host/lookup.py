"""Finds many values among a fixed list of keys."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir.dtypes import Array

_WIDEST_TABLE = 2**20


def texts_or_integers(texts: Sequence[str], integers: Sequence[int]) -> Array:
    """Whichever of two alternative attributes is set."""
    if bool(texts) == bool(integers):
        raise ValueError("it needs either a list of strings or a list of integers")
    return np.array(texts, object) if texts else np.array(integers, np.int64)


def choose(name: str, setting: Any, options: Sequence[Any]) -> int:
    if setting not in options:
        raise ValueError(f"{name} is one of {', '.join(map(str, options))}, not {setting!r}")
    return options.index(setting)


class Lookup:
    """Gives each value's position among the keys, or their count if it is none of them. Of equal keys the last wins."""

    def __init__(self, keys: Array) -> None:
        self.keys, self.missing = keys, keys.size
        if keys.dtype == object or not keys.size:
            self._positions = {key: position for position, key in enumerate(keys.tolist())}
            self._find = self._by_hash
        elif keys.dtype.kind == "i" and int(keys.max()) - int(keys.min()) < _WIDEST_TABLE:
            self._lowest = np.int64(keys.min())
            self._table = np.full(keys.max() - self._lowest + 2, self.missing)
            self._table[keys - self._lowest] = np.arange(keys.size)
            self._find = self._by_table
        else:
            self._sorted, from_end = np.unique(keys[::-1], return_index=True)
            self._table = keys.size - 1 - from_end
            self._find = self._by_search

    def __call__(self, values: Array) -> Array:
        if self.keys.size and values.dtype.kind != self.keys.dtype.kind:
            given, wanted = ("strings" if each.dtype == object else each.dtype for each in (values, self.keys))
            raise InvalidArgument(f"it was given {given}, but its keys are {wanted}")
        return self._find(values.reshape(-1)).reshape(values.shape)

    def _by_hash(self, values: Array) -> Array:
        return np.fromiter(map(self._positions.get, values.tolist(), repeat(self.missing)), np.int64, values.size)

    def _by_table(self, values: Array) -> Array:
        offsets = (values.astype(np.int64, copy=False) - self._lowest).view(np.uint64)  # Negative ones become huge.
        return self._table.take(np.minimum(offsets, self._table.size - 1).view(np.int64))

    def _by_search(self, values: Array) -> Array:
        places = np.minimum(self._sorted.searchsorted(values), self._sorted.size - 1)
        nearest = self._sorted.take(places)
        found = (nearest == values) | ((nearest != nearest) & (values != values))  # NaN finds NaN.
        return np.where(found, self._table.take(places), self.missing)
