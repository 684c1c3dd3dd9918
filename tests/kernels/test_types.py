"""Narrow element types, and integer arithmetic that traps in C."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from gpuep.codegen import narrow
from tests.kernels.nodes import run_node

ONNX_TYPES = {helper.tensor_dtype_to_np_dtype(code): code for code in helper.get_all_tensor_dtypes()}
NARROW = [dtype for dtype in (*narrow.FLOATS, *narrow.INTEGERS) if dtype in ONNX_TYPES]


def every_value(dtype):
    info = ml_dtypes.finfo if dtype in narrow.FLOATS else ml_dtypes.iinfo
    return np.arange(2 ** info(dtype).bits, dtype=np.uint8).view(dtype)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_narrow_value_widens_exactly(provider, dtype):
    (actual,) = run_node(provider, "Cast", [every_value(dtype)], opset=25, to=1)
    np.testing.assert_array_equal(actual, every_value(dtype).astype(np.float32), strict=True)


@pytest.mark.parametrize("dtype", [dtype for dtype in NARROW if "e8m0" not in dtype.name], ids=str)
def test_narrowing_rounds_like_ml_dtypes(provider, dtype):
    exact = np.sort(every_value(dtype).astype(np.float32))
    x = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.04, exact * 3])
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    (actual,) = run_node(provider, "Cast", [x], opset=25, to=ONNX_TYPES[dtype], saturate=0)
    with np.errstate(all="ignore"):
        assert actual.dtype == dtype
        np.testing.assert_array_equal(actual.view(np.uint8), x.astype(dtype).view(np.uint8))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_integer_division_never_traps(provider, dtype, op_type):
    lowest = np.iinfo(dtype).min
    operands = np.array([[7, lowest, lowest, -7], [0, -1, 0, 2]], dtype)
    expected = {"Div": [0, lowest, 0, -3], "Mod": [0, 0, 0, 1]}[op_type]
    assert run_node(provider, op_type, operands)[0].tolist() == expected
