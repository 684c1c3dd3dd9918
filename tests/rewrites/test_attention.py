"""Attention is found however it is spelled, and nothing else is taken for it."""

import numpy as np
import pytest

from gpuep.ir.simplify import unbroadcast
from tests.rewrites.support import rewritten
from tests.text_models import model, normal

LOWEST = float(np.finfo(np.float32).min)
CONSTANTS = {"half": 0.5, "two": 2.0, "zero": 0.0, "lowest": LOWEST, "never": -np.inf, "low": -1e9, "mild": -3.0}
HEADS = "float[B,2,N,4] q, float[B,2,N,4] k, float[B,2,N,4] v, float[B,1,1,N] mask, bool[B,1,N,N] keep"
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t)"
RESULT = "w = Softmax(z) y = MatMul(w, v)"


def run(body, outputs="y", inputs=HEADS, tolerance=2e-5, **weights):
    keep = normal(2, 1, 5, 5) > 0
    keep[0, 0, 2] = False  # A query that may see no key.
    content = model(inputs, body, outputs, **CONSTANTS, **weights)
    return rewritten(content, tolerance, {"keep": keep} if "keep" in inputs else {}, B=2, N=5)


@pytest.mark.parametrize(
    "between",
    [
        "z = Identity(s)",
        "z = Div(s, two)",
        "a = Mul(half, s) z = Add(mask, a)",
        "a = Add(s, mask) z = Mul(a, half)",
        "a = Add(s, mask) z = Add(a, mask)",
        "z = Where(keep, s, lowest)",
        "z = Where(keep, never, s)",
        "z = Where(keep, s, low)",
        "a = Where(keep, s, lowest) b = Div(a, two) z = Add(b, mask)",
        "m = Where(keep, zero, never) a = Add(s, m) z = Max(a, lowest)",
    ],
)
def test_scales_and_masks_become_part_of_attention(between):
    count = run(f"{SCORES} {between} {RESULT}").count
    assert (count["attention"], count["matmul"], count["softmax"]) == (1, 0, 0)


def test_scales_on_query_and_key_are_taken_in():
    graph = run(f"a = Mul(q, half) t = Transpose<perm=[0,1,3,2]>(k) b = Mul(t, half) z = MatMul(a, b) {RESULT}")
    assert [each.attributes["scale"] for each in graph.all("attention")] == [0.25]
    assert not graph.count["multiply"]


def test_a_guard_against_rows_with_no_key_is_kept():
    guarded = "w = Softmax(z) n = IsNaN(w) g = Where(n, zero, w) y = MatMul(g, v)"
    graph = run(f"{SCORES} m = Where(keep, zero, never) z = Add(s, m) {guarded}")
    assert [each.attributes["safe"] for each in graph.all("attention")] == [True]
    assert not graph.outputs[0][0, :, 2].any()


def test_softmax_may_be_spelled_out():
    softmax = "m = ReduceMax(s, last) d = Sub(s, m) e = Exp(d) r = ReduceSum(e, last) w = Div(e, r)"
    assert run(f"{SCORES} {softmax} y = MatMul(w, v)", last=[-1]).count["attention"] == 1


def test_batch_and_heads_may_be_one_axis():
    body = f"t = Transpose<perm=[0,2,1]>(k) z = MatMul(q, t) {RESULT}"
    assert run(body, inputs="float[6,N,4] q, float[6,N,4] k, float[6,N,3] v").count["attention"] == 1


def test_half_attention_may_do_its_softmax_in_float32():
    body = f"{SCORES} z = Cast<to=1>(s) w = Softmax(z) h = Cast<to=10>(w) y = MatMul(h, v)"
    inputs = "float16[B,2,N,4] q, float16[B,2,N,4] k, float16[B,2,N,4] v"
    assert run(body, inputs=inputs, tolerance=5e-3).count["attention"] == 1


@pytest.mark.parametrize(("axis", "times", "stored_heads"), [(2, [1, 1, 3, 1, 1], 2), (1, [1, 3, 1, 1, 1], 6)])
def test_heads_are_shared_only_where_consecutive_ones_repeat(axis, times, stored_heads):
    repeat = "{0}5 = Unsqueeze({0}2, axis) {0}6 = Expand({0}5, times) {0} = Reshape({0}6, merged)"
    body = f"{repeat.format('k')} {repeat.format('v')} {SCORES} z = Identity(s) {RESULT}"
    inputs = "float[B,6,N,4] q, float[B,2,N,4] k2, float[B,2,N,4] v2"
    (attention,) = run(body, inputs=inputs, axis=[axis], times=times, merged=[0, 6, -1, 4]).all("attention")
    assert attention.inputs[1].shape[1] == stored_heads


@pytest.mark.parametrize(("constant", "operands"), [("zero", 3), ("lowest", 4)])
def test_a_mask_of_zeros_is_dropped(constant, operands):
    (attention,) = run(f"{SCORES} z = Add(s, {constant}) {RESULT}").all("attention")
    assert len(attention.inputs) == operands


def test_a_padding_mask_keeps_its_size():
    (attention,) = run(f"{SCORES} z = Add(s, mask) {RESULT}").all("attention")
    assert unbroadcast(attention.inputs[3]).shape[1:3] == (1, 1)


@pytest.mark.parametrize(
    ("rest", "outputs"),
    [
        (f"z = Add(s, mask) {RESULT}", "y, w"),
        (f"z = Add(s, mask) {RESULT}", "y, s"),
        (f"z = Add(s, mask) {RESULT} other = Neg(z)", "y, other"),
        ("w = Softmax<axis=2>(s) y = MatMul(w, v)", "y"),
        ("w = Softmax(s) u = Transpose<perm=[0,1,3,2]>(w) y = MatMul(u, v)", "y"),
        ("w = Softmax(s) u = Add(w, mask) y = MatMul(u, v)", "y"),
        ("w = Softmax(s) n = IsNaN(w) g = Where(n, two, w) y = MatMul(g, v)", "y"),
        (f"z = Mul(s, mask) {RESULT}", "y"),
        (f"z = Add(s, s) {RESULT}", "y"),
        (f"z = Tanh(s) {RESULT}", "y"),
        (f"z = Where(keep, s, mild) {RESULT}", "y"),
        (f"z = Max(s, zero) {RESULT}", "y"),
        (f"z = Where(keep, s, mask) {RESULT}", "y"),
    ],
)
def test_what_only_resembles_attention_stays(rest, outputs):
    assert not run(f"{SCORES} {rest}", outputs).count["attention"]
