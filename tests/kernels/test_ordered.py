"""Scans, scatters and sorts, at sizes that reach every form of their kernels."""

import numpy as np
import pytest

from gpuep.errors import InvalidArgument
from tests.kernels.nodes import assert_same, node_model, run_node, session_on

random = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [([(3, 5, 300), (2, 70, 2)], 1), ([(2, 1500), (3, 7)], 1), ([(20001,), (5,), (300000,)], 0)],
    ids=["short", "long", "segmented"],
)
def test_running_sum(provider, shapes, axis):
    model, _ = node_model("CumSum", [np.zeros(shapes[0], np.int32), axis], constants=[1], dynamic=[0])
    session = session_on(provider, model)
    for shape in shapes:
        x = random.integers(-9, 10, shape, np.int32)
        assert_same(session.run(None, {"input0": x}), [x.cumsum(axis, np.int32)])


@pytest.mark.parametrize(
    ("reduction", "function", "dtype"),
    [("none", None, "f4"), ("add", np.add, "f4"), ("add", np.add, "f2"), ("max", np.maximum, "i8")],
)
def test_scatter_applies_duplicates_in_order(provider, reduction, function, dtype):
    x, updates = (random.normal(0, 9, shape).astype(dtype) for shape in ((7, 5, 3), (300, 3)))
    indices = random.integers(-4, 4, (300, 2))
    expected = x.astype("f4" if dtype == "f2" else dtype)
    for (row, column), update in zip(indices, updates, strict=True):
        expected[row, column] = function(expected[row, column], update) if function else update
    actual = run_node(provider, "ScatterND", [x, indices, updates], reduction=reduction)
    assert_same(actual, [expected.astype(dtype)], tolerance=0)


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatter_out_of_range_fails_that_run_alone(provider, reduction):
    x = np.zeros(4, np.float32)
    model, feeds = node_model("ScatterElements", [x, [1, 3], x[:2] + 1], reduction=reduction)
    session = session_on(provider, model)
    for bad in (4, -5, 2**32 + 1, -(2**63)):
        with pytest.raises(InvalidArgument, match="out of range"):
            session.run(None, feeds | {"input1": np.array([1, bad])})
    assert session.run(None, feeds)[0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("dtype", "largest", "cases"),
    [
        ("f4", 1, [((2, 5000), 50), ((2, 2049), 2049), ((3, 4097), 200)]),
        ("f8", 0, [((300, 9), 9), ((2, 128), 2)]),
        ("i1", 0, [((2, 130), 130)]),
        ("u8", 1, [((2, 9), 4)]),
    ],
)
def test_top_k_is_stable_and_nan_is_greatest(provider, dtype, largest, cases):
    model, _ = node_model("TopK", [np.zeros((1, 1), dtype), [1]], 2, dynamic=[0], largest=largest)
    session = session_on(provider, model)
    for shape, count in cases:
        x = random.integers(-60, 60, shape).astype(dtype)
        if x.dtype.kind == "f":
            x[:, 1:8] = [0, -0.0, np.nan, np.inf, -np.nan, -np.inf, 0]
        ranks = np.unique(x, return_inverse=True)[1].reshape(shape)
        order = np.argsort(-ranks if largest else ranks, stable=True)[:, :count]
        actual = session.run(None, {"input0": x, "input1": np.array([count])})
        assert_same(actual, [np.take_along_axis(x, order, 1), order], tolerance=0)
