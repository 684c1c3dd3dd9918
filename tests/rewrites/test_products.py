"""The rewrites around matmul and convolution, and those of views and masks."""

import numpy as np
import pytest

from gpuep.ir.simplify import unbroadcast
from tests.rewrites.support import rewritten
from tests.text_models import model, normal

ARITHMETIC = {"add", "subtract", "multiply", "divide"}
WEIGHTS = {
    **{name: normal(4, 4, seed=seed) for seed, name in enumerate(("w", "w2", "w3", "square"))},
    **{name: normal(4, seed=seed) for seed, name in enumerate(("b", "b2", "gain"))},
    "variance": normal(4) ** 2 + 0.1,
    "column": normal(4, 1),
    "kernel": normal(4, 4, 3, 3) / 4,
    "channels": normal(4, 1, 1),
    "infinite": np.float32([1, np.inf, 1, 1]),
    "zero": 0.0,
    "one": 1.0,
    "halves": [-1, 2, 2],
}
IMAGE = "float[N,4,4,4] x"
CONV = "c = Conv<pads=[1,1,1,1]>(x, kernel)"
BATCH_NORM = "y = BatchNormalization(c, gain, b, b2, variance)"


def run(body, outputs="y", inputs="float[N,4] x, float[4] z", **weights):
    return rewritten(model(inputs, body, outputs, **WEIGHTS, **weights), N=4)


@pytest.mark.parametrize(
    "after",
    [
        "y = Add(b, c)",
        "y = Sub(b, c)",
        "a = Add(c, b) m = Div(a, variance) y = Sub(m, b2)",
        "y = Mul(c, gain)",
        BATCH_NORM,
    ],
)
def test_scales_and_shifts_fold_into_a_matmul(after):
    assert not ARITHMETIC & run(f"c = MatMul(x, w) {after}").count.keys()


@pytest.mark.parametrize("after", [BATCH_NORM, "m = Mul(c, channels) y = Add(m, channels)"])
def test_scales_and_shifts_fold_into_a_convolution(after):
    assert not ARITHMETIC & run(f"{CONV} {after}", inputs=IMAGE).count.keys()


@pytest.mark.parametrize(
    ("after", "outputs"),
    [
        ("y = Add(c, b)", "y, c"),
        ("y = Mul(c, gain) other = Relu(c)", "y, other"),
        ("y = Add(c, column)", "y"),
        ("y = Add(c, square)", "y"),
        ("y = Mul(c, z)", "y"),
        ("y = Div(gain, c)", "y"),
        ("y = Mul(c, infinite)", "y"),
        ("r = Relu(c) y = Mul(r, gain)", "y"),
        ("t = Transpose(c) y = Add(t, b)", "y"),
    ],
)
def test_other_arithmetic_stays_after_a_matmul(after, outputs):
    graph = run(f"c = MatMul(x, w) {after}", outputs)
    assert ARITHMETIC & graph.count.keys()
    assert [len(each.inputs) for each in graph.all("matmul")] == [2]


def test_a_vector_along_an_images_width_is_no_bias():
    assert run(f"{CONV} y = Add(c, b)", inputs=IMAGE).count["add"] == 1


def test_a_scale_does_not_fold_into_weights_that_are_fed():
    assert run("c = MatMul(x, z) y = Mul(c, gain)", inputs="float[N,4] x, float[4,4] z").count["multiply"] == 1


PROJECTIONS = """p = MatMul(x, w) a = Add(p, b) q = Reshape(a, halves)
    p2 = MatMul(x, w2) k = Reshape(p2, halves) p3 = MatMul(x, w3) v = Reshape(p3, halves)
    s = Mul(q, k) y = Add(s, v)"""


@pytest.mark.parametrize(
    ("body", "outputs", "widths"),
    [
        (PROJECTIONS, "y", [12]),
        (PROJECTIONS, "y, p3", [4, 8]),
        (PROJECTIONS.replace("k = Reshape(p2,", "r = Relu(p2) k = Reshape(r,"), "y", [4, 8]),
        (PROJECTIONS.replace("p3 = MatMul(x,", "n = Neg(x) p3 = MatMul(n,"), "y", [4, 8]),
        (PROJECTIONS.replace("MatMul(x, w3)", "MatMul(x, x)"), "y", [4, 8]),
    ],
)
def test_products_of_one_operand_with_weights_merge(body, outputs, widths):
    graph = run(body, outputs, inputs="float[4,4] x")
    assert sorted(each.shape[-1] for each in graph.all("matmul")) == widths


@pytest.mark.parametrize(
    ("padding", "amounts", "folds"),
    [
        ("Pad(x, amounts)", [0, 0, 1, 2, 0, 0, 0, 1], True),
        ("Pad(x, amounts, one)", [0, 0, 1, 2, 0, 0, 0, 1], False),
        ("Pad(x, amounts)", [1, 0, 1, 1, 0, 0, 1, 1], False),
    ],
)
def test_only_zeros_around_an_image_fold_into_a_convolution(padding, amounts, folds):
    graph = run(f"p = {padding} y = Conv<pads=[1,0,0,1], strides=[1,2]>(p, kernel)", inputs=IMAGE, amounts=amounts)
    assert graph.count["pad"] == (not folds)


@pytest.mark.parametrize(
    "between",
    [
        "m = Relu(c)",
        "m = Add(c, x)",
        "m = Softmax<axis=1>(c)",
        "m = MaxPool<kernel_shape=[2,2]>(c)",
        "g = GlobalAveragePool(c) m = Mul(c, g)",
        "l, r = Split<axis=1, num_outputs=2>(c) m = Concat<axis=1>(r, l)",
        "m = Pad(c, amounts, one)",
        "m = Gather<axis=3>(c, picks)",
        "m = CumSum(c, axis)",
        "m = InstanceNormalization(c, gain, b)",
    ],
)
def test_channels_stay_last_between_convolutions(between):
    body = f"{CONV} {between} y = Conv<pads=[1,1,1,1]>(m, kernel)"
    graph = run(body, inputs=IMAGE, amounts=[0, 0, 1, 0, 0, 0, 0, 2], picks=[3, 0, 1], axis=2)
    assert graph.count["transpose"] == 2


def test_an_exported_image_keeps_its_own_layout():
    assert run(f"{CONV} m = Relu(c) y = Conv(m, kernel)", "y, m", IMAGE).count["transpose"] == 3


@pytest.mark.parametrize(("start", "bound", "certain"), [(0, 0, True), (0, 1, False), (-1, 0, False)])
def test_only_a_comparison_that_always_holds_is_dropped(start, bound, certain):
    body = """s = Shape(x) n = Gather(s, first) r = Range(start, n, step) u = Unsqueeze(r, axes)
        g = GreaterOrEqual(u, bound) m = And(g, x) y = Where(m, one, zero)"""
    graph = run(body, inputs="bool[N] x", first=0, start=start, step=1, axes=[1], bound=bound)
    assert graph.count["less_equal"] == (not certain)
    assert (unbroadcast(graph.values[-1]).shape[0] == 1) == certain


@pytest.mark.parametrize(("start", "stop", "step", "whole"), [(4, 8, 1, True), (2, 6, 1, False), (0, 8, 2, False)])
def test_only_a_whole_part_is_picked_from_a_concat(start, stop, step, whole):
    body = "n = Neg(x) c = Concat<axis=1>(x, n) y = Slice(c, start, stop, axes, step)"
    assert run(body, start=[start], stop=[stop], axes=[1], step=[step]).count["concat"] == (not whole)
