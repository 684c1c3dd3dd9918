"""How far one result is from another."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

# The relative error up to which two results count as equal.
TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 2e-2, "bf16": 1e-1}
_STORED_AS = {"float16": "fp16", "bfloat16": "bf16"}


def tolerance_for(precision: str, results: Any = ()) -> float:
    """A model's own half-precision results are as coarse as if that precision had been asked for."""
    stored = (_STORED_AS.get(str(getattr(result, "dtype", "")), precision) for result in results)
    return max(TOLERANCES[name] for name in (precision, *stored))


def relative_error(actual: Any, expected: Any) -> float:
    """|actual - expected| / |expected|; for lists and maps, the worst. Infinite if shapes, text or NaNs differ."""
    if actual is None or expected is None:  # An optional with no value.
        return 0.0 if actual is expected else math.inf
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return math.inf
        return relative_error(np.array([actual[key] for key in expected]), np.array(list(expected.values())))
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return math.inf
        return max(map(relative_error, actual, expected), default=0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype.kind in "OSU" or expected.dtype.kind in "OSU":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-30)
