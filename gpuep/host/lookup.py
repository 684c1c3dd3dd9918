"""Finds many values among a fixed list of keys."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir.dtypes import Array

_WIDEST_TABLE = 2**20
_SHARED = -1  # Marks a slot that several keys hash to.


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
            self._find = self._by_dict
        elif keys.dtype.kind == "i" and int(keys.max()) - int(keys.min()) < _WIDEST_TABLE:
            self._lowest = np.int64(keys.min())
            self._table = np.full(keys.max() - self._lowest + 2, self.missing)
            self._table[keys - self._lowest] = np.arange(keys.size)
            self._find = self._by_table
        else:
            self._sorted, from_end = np.unique(keys[::-1], return_index=True)
            self._order = keys.size - 1 - from_end
            self._bits = keys.size.bit_length() + (6 if keys.size < 2**12 else 2)
            slots = self._slots(self._sorted)
            self._table = np.zeros(1 << self._bits, np.int32)
            self._table[slots] = self._order
            self._table[slots[self._table[slots] != self._order]] = _SHARED
            self._find = self._by_slot

    def __call__(self, values: Array) -> Array:
        if self.keys.size and values.dtype.kind != self.keys.dtype.kind:
            given, wanted = ("strings" if each.dtype == object else each.dtype for each in (values, self.keys))
            raise InvalidArgument(f"it was given {given}, but its keys are {wanted}")
        return self._find(values.reshape(-1)).reshape(values.shape)

    def _by_dict(self, values: Array) -> Array:
        return np.fromiter(map(self._positions.get, values.tolist(), repeat(self.missing)), np.int64, values.size)

    def _by_table(self, values: Array) -> Array:
        offsets = (values.astype(np.int64, copy=False) - self._lowest).view(np.uint64)  # Negative ones become huge.
        return self._table.take(np.minimum(offsets, self._table.size - 1).view(np.int64))

    def _slots(self, values: Array) -> Array:
        """Multiplicative hashing."""
        bits = np.add(values, 0, dtype=np.float64).view(np.uint64)  # Adding 0 gives both zeros the same bits.
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits >>= np.uint64(64 - self._bits)
        return bits.view(np.int64)

    def _by_slot(self, values: Array) -> Array:
        guesses = self._table.take(self._slots(values)).astype(np.int64)
        doubtful = np.flatnonzero((guesses == _SHARED) | (values != values))
        np.putmask(guesses, self.keys.take(guesses) != values, self.missing)
        guesses[doubtful] = self._by_search(values[doubtful])
        return guesses

    def _by_search(self, values: Array) -> Array:
        places = np.minimum(self._sorted.searchsorted(values), self._sorted.size - 1)
        nearest = self._sorted.take(places)
        found = (nearest == values) | ((nearest != nearest) & (values != values))  # NaN finds NaN.
        return np.where(found, self._order.take(places), self.missing)
