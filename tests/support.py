"""Helpers that every test file may use."""

import os

import numpy as np
import pytest


def require(present, what):
    """Skip a test whose tool is missing, except in CI, where a missing tool must not hide a test."""
    if not present:
        if os.environ.get("CI"):
            pytest.fail(f"CI needs {what}")
        pytest.skip(f"needs {what}", allow_module_level=True)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)
