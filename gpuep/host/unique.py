"""Unique."""

import builtins

import numpy as np

from gpuep.host.lookup import Lookup
from gpuep.ir.dtypes import Array, arithmetic_type
from gpuep.ir.primitives import normalize_axis
from gpuep.providers.kernels import Kernel


def _ranks(x: Array) -> tuple[Array, int]:
    """Each element's place among the sorted distinct ones, and how many those are."""
    if x.dtype == object:
        distinct = np.array(builtins.sorted(set(x.tolist())), object)
        return Lookup(distinct)(x), distinct.size
    if x.dtype.kind == "i":
        distinct = np.sort(x)
        distinct = np.concatenate([distinct[:1], distinct[1:][distinct[1:] != distinct[:-1]]])
        if distinct.size < x.size // 16:  # Then a look-up beats sorting the positions.
            return Lookup(distinct)(x), distinct.size
    distinct, ranks = np.unique(x.astype(arithmetic_type(x.dtype), copy=False), return_inverse=True)
    return ranks, distinct.size


def _row_ranks(rows: Array) -> tuple[Array, int]:
    if not rows.size:
        return np.zeros(len(rows), np.int64), min(len(rows), 1)
    # As big-endian bytes, rows of ranks sort in the order of their numbers.
    digits = _ranks(rows.reshape(-1))[0].astype(">u8").reshape(len(rows), -1)
    distinct, ranks = np.unique(digits.view(f"S{digits[0].nbytes}").reshape(-1), return_inverse=True)
    return ranks, distinct.size


def unique(axis: int | None = None, sorted: int = 1) -> Kernel:
    def run(x: Array) -> tuple[Array, Array, Array, Array]:
        if axis is None:
            ranks, count = _ranks(x.reshape(-1))
        else:
            ranks, count = _row_ranks(np.moveaxis(x, normalize_axis(axis, x.ndim), 0))
        firsts = np.full(count, ranks.size)
        np.minimum.at(firsts, ranks, np.arange(ranks.size))
        if not sorted:
            order = firsts.argsort()
            firsts, ranks = firsts[order], order.argsort()[ranks]
        return x.take(firsts, axis), firsts, ranks, np.bincount(ranks, minlength=count)

    return run
