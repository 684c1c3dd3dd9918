"""Norms, softmax, GELU and small powers are found however they are spelled, and look-alikes stay as they are."""

import math

import numpy as np
import pytest

from tests.rewrites.support import rewritten
from tests.text_models import model, normal

CONSTANTS = {
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "half": 0.5,
    "epsilon": 1e-5,
    "last": [-1],
    "first": [0],
    "both": [0, 1],
    "root2": math.sqrt(2),
    "inverse_root2": math.sqrt(0.5),
    "cubic": 0.044715,
    "outer": math.sqrt(2 / math.pi),
    "six": 6.0,
    "minus_half": -0.5,
    "row": normal(6),
}


def run(body, outputs="y", kind="float", tolerance=2e-5):
    return rewritten(model(f"{kind}[N,6] x, {kind}[N,6] z", body, outputs, **CONSTANTS), tolerance, N=6)


CENTER = "m = ReduceMean(x, last) c = Sub(x, m)"
ROOT = "e = Add(v, epsilon) r = Sqrt(e)"
LAYER_NORM = f"{CENTER} s = Pow(c, two) v = ReduceMean(s, last) {ROOT} y = Div(c, r)"


@pytest.mark.parametrize(
    ("body", "axes", "center"),
    [
        (LAYER_NORM, (1,), True),
        (LAYER_NORM.replace("last", "first"), (0,), True),
        (LAYER_NORM.replace("last", "both"), (0, 1), True),
        (f"{CENTER} s = Mul(c, c) t = ReduceSum(s, last) v = Div(t, six) {ROOT} y = Div(c, r)", (1,), True),
        (f"s = Pow(x, two) v = ReduceMean(s, last) {ROOT} i = Reciprocal(r) y = Mul(x, i)", (1,), False),
        ("s = Mul(x, x) v = ReduceMean(s, last) e = Add(epsilon, v) i = Pow(e, minus_half) y = Mul(i, x)", (1,), False),
        # The mean is along another axis, so only what follows it is a norm.
        (LAYER_NORM.replace("ReduceMean(x, last)", "ReduceMean(x, first)"), (1,), False),
    ],
)
def test_a_norm_is_found(body, axes, center):
    graph = run(body)
    assert [(each.attributes["axes"], each.attributes["center"]) for each in graph.all("normalize")] == [(axes, center)]
    assert not graph.count["sqrt"]


def test_a_half_norm_may_be_computed_in_float32():
    body = f"w = Cast<to=1>(x) s = Pow(w, two) v = ReduceMean(s, last) {ROOT} n = Div(w, r) y = Cast<to=10>(n)"
    assert run(body, kind="float16", tolerance=2e-3).count["normalize"] == 1


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (LAYER_NORM, "y, v"),
        (LAYER_NORM + " other = Neg(r)", "y, other"),
        (LAYER_NORM.replace("Div(c, r)", "Div(z, r)"), "y"),
        (LAYER_NORM.replace("Div(c, r)", "Div(x, r)"), "y"),
        (LAYER_NORM.replace("ReduceMean(s", "ReduceSum(s"), "y"),
        (LAYER_NORM.replace("ReduceMean(s", "ReduceMax(s"), "y"),
        (f"{CENTER} s = Mul(c, c) t = ReduceSum(s, last) v = Div(t, three) {ROOT} y = Div(c, r)", "y"),
        (f"{CENTER} s = Mul(c, c) v = ReduceMean(s, last) r = Sqrt(v) e = Add(r, half) y = Div(c, e)", "y"),
        # Without its axis the statistic of a row broadcasts down a column.
        (f"s = Mul(x, x) v = ReduceMean<keepdims=0>(s, last) {ROOT} y = Div(x, r)", "y"),
    ],
)
def test_what_only_resembles_a_norm_stays(body, outputs):
    assert not run(body, outputs).count["normalize"]


SOFTMAX = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) t = ReduceSum(e, last) y = Div(e, t)"


@pytest.mark.parametrize(
    "body",
    [SOFTMAX, SOFTMAX.replace("last", "first"), SOFTMAX.replace("y = Div(e, t)", "i = Div(one, t) y = Mul(i, e)")],
)
def test_softmax_is_found(body):
    count = run(body).count
    assert (count["softmax"], count["exp"]) == (1, 0)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (SOFTMAX, "y, e"),
        (SOFTMAX, "y, m"),
        (SOFTMAX.replace("ReduceMax(x, last)", "ReduceMax(x, first)"), "y"),
        (SOFTMAX.replace("ReduceMax(x", "ReduceMax(z"), "y"),
        (SOFTMAX.replace("ReduceSum", "ReduceSum<keepdims=0>"), "y"),
        ("e = Exp(x) t = ReduceSum(e, last) y = Div(e, t)", "y"),
    ],
)
def test_what_only_resembles_softmax_stays(body, outputs):
    assert not run(body, outputs).count["softmax"]


ERF = "d = Div(x, root2) e = Erf(d) a = Add(e, one)"
GELU = f"{ERF} m = Mul(x, a) y = Mul(m, half)"
TANH = "t = Tanh(i) a = Add(one, t) h = Mul(half, x) y = Mul(h, a)"
GELU_TANH = f"p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) i = Mul(s, outer) {TANH}"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (GELU, "gelu"),
        (f"{ERF} m = Mul(half, a) y = Mul(x, m)", "gelu"),
        (f"{ERF} m = Div(x, two) y = Mul(a, m)", "gelu"),
        ("d = Mul(inverse_root2, x) e = Erf(d) m = Mul(e, half) a = Add(m, half) y = Mul(a, x)", "gelu"),
        (GELU_TANH, "gelu_tanh"),
        (f"p = Mul(cubic, x) q = Mul(p, x) s = Add(one, q) o = Mul(x, outer) i = Mul(o, s) {TANH}", "gelu_tanh"),
    ],
)
def test_gelu_is_found(body, name):
    assert run(body).count == {"input": 1, name: 1}


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (GELU, "y, e"),
        (GELU, "y, a"),
        (GELU.replace("root2", "two"), "y"),
        (GELU.replace("Mul(x, a)", "Mul(z, a)"), "y"),
        (GELU.replace("Add(e, one)", "Sub(e, one)"), "y"),
        (GELU.replace("Add(e, one)", "Add(e, row)"), "y"),
        (GELU.replace("Erf", "Tanh"), "y"),
        (GELU_TANH.replace("three", "two"), "y"),
        (GELU_TANH.replace("cubic", "half"), "y"),
    ],
)
def test_what_only_resembles_gelu_stays(body, outputs):
    assert not {"gelu", "gelu_tanh"} & run(body, outputs).count.keys()


@pytest.mark.parametrize(
    ("exponent", "expands"), [*((each, True) for each in (-1, -0.5, 0.5, 2, 3, 4)), (2.5, False), ([2, 3], False)]
)
def test_only_small_uniform_powers_are_expanded(exponent, expands):
    x = np.array([[-2, 0], [0.3, np.inf], [7, np.nan]], np.float32)
    graph = rewritten(model("float[3,2] x", "y = Pow(x, n)", n=np.float32(exponent)), feed={"x": x})
    assert graph.count["power"] == (not expands)
