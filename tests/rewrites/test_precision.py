"""The option `precision`: what is narrowed, what stays in float32, and what happens at the ends of float16's range."""

import ml_dtypes
import numpy as np
import pytest

import gpuep
from benchmarks.models import Model
from tests.conftest import providers
from tests.rewrites.support import NUMPY, Rewritten
from tests.support import relative_error
from tests.text_models import as_written, feed_for, model, normal

HALVES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
TOLERANCES = {"fp16": 3e-3, "bf16": 3e-2}  # A few roundings to 11 and to 8 bits.
on_devices = pytest.mark.parametrize("provider", [name for name in providers() if name != "cpu"], indirect=True)
in_halves = pytest.mark.parametrize("precision", HALVES)


def at(precision, provider):
    return provider[0], {**provider[1], "precision": precision}


def run(content, feed, precision, provider):
    return gpuep.InferenceSession(content, providers=[at(precision, provider)]).run(None, feed)[0]


def product(weights, body="y = MatMul(x, w)"):
    return model(f"float[N,{len(weights)}] x", body, w=weights)


@on_devices
@in_halves
def test_operands_are_rounded_and_sums_are_not(provider, precision):
    x, w = abs(normal(5, 4096)), abs(normal(4096, 8))
    rounded = [each.astype(HALVES[precision]).astype(np.float64) for each in (x, w)]
    result = run(product(w), {"x": x}, precision, provider)
    assert result.dtype == np.float32
    assert relative_error(result, rounded[0] @ rounded[1]) < 2e-6 < relative_error(result, x.astype(np.float64) @ w)


@on_devices
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("tf32", 2e-3)])
def test_float32_operands_stay_in_memory_as_they_are(provider, precision, tolerance):
    x, w = normal(5, 16), normal(16, 8)
    graph = Rewritten(product(w), {"x": x}, at(precision, provider))
    assert not graph.count["cast"]
    assert relative_error(graph.outputs[0], x.astype(np.float64) @ w) < tolerance


@in_halves
def test_numpy_always_computes_in_float32(precision):
    x, w = normal(5, 16), normal(16, 8)
    assert relative_error(run(product(w), {"x": x}, precision, (NUMPY, {})), x.astype(np.float64) @ w) < 1e-6


@on_devices
def test_statistics_may_pass_float16s_range(provider):
    # The squares of these activations are far beyond 65504.
    w = normal(16, 16) * 300
    content = model(
        "float[5,16] x", "p = MatMul(x, w) n = LayerNormalization(p, g) y = MatMul(n, w)", w=w, g=normal(16)
    )
    feed = feed_for(content)
    assert relative_error(run(content, feed, "fp16", provider), as_written(content).run(None, feed)[0]) < 3e-3


@on_devices
@in_halves
@pytest.mark.parametrize("outputs", ["y", "y, w"], ids=["fused", "unfused"])
def test_a_mask_of_float32s_lowest_number_gives_no_nan(provider, precision, outputs):
    body = """m = Mul(hidden, lowest) t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) z = Add(s, m)
        w = Softmax(z) y = MatMul(w, v)"""
    inputs = "float[2,1,6,8] q, float[2,1,9,8] k, float[2,1,9,8] v, float[2,1,1,9] hidden"
    content = model(inputs, body, outputs, lowest=np.finfo(np.float32).min)
    feed = feed_for(content) | {"hidden": np.float32([[0] * 4 + [1] * 5, [1] * 9]).reshape(2, 1, 1, 9)}
    result = run(content, feed, precision, provider)
    assert relative_error(result, as_written(content).run(None, feed)[0]) < TOLERANCES[precision]


@on_devices
@pytest.mark.parametrize(("scale", "body"), [(1e6, "y = MatMul(x, w)"), (1e3, "p = MatMul(x, w) y = MatMul(p, w)")])
def test_an_activation_beyond_float16_warns_and_runs_again_in_float32(provider, scale, body):
    content = product(normal(16, 16) * 100, body)
    session = gpuep.InferenceSession(content, providers=[at("fp16", provider)])
    feed = {"x": normal(5, 16) * scale}
    expected = as_written(content).run(None, feed)[0]
    with pytest.warns(Warning, match="beyond float16's range.*precision=fp32 from now on"):
        assert relative_error(session.run(None, feed)[0], expected) < 1e-6
    assert relative_error(run(content, feed, "bf16", provider), expected) < TOLERANCES["bf16"]


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
@pytest.mark.parametrize(
    "weights", [normal(16, 8) * 1e6, normal(16, 8) * 1e-7, normal(3, 8)], ids=["huge", "tiny", "shallow"]
)
def test_a_product_that_float16_would_spoil_stays_in_float32(provider, weights):
    x = normal(5, len(weights))
    assert relative_error(run(product(weights), {"x": x}, "fp16", provider), x.astype(np.float64) @ weights) < 1e-6


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
def test_an_output_that_a_product_also_reads_is_not_rounded(provider):
    content, x = model("float[5,16] x", "e = Tanh(x) y = MatMul(e, w)", "e, y", w=normal(16, 8)), normal(5, 16)
    assert relative_error(run(content, {"x": x}, "fp16", provider), np.tanh(x)) < 1e-6


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
@pytest.mark.parametrize(("queries", "dtype"), [(1, np.float32), (9, np.float16)])
def test_a_cache_is_not_converted_for_one_query(provider, queries, dtype):
    body = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) w = Softmax(s) y = MatMul(w, v)"
    content = model("float[1,2,N,8] q, float[1,2,20,8] k, float[1,2,20,8] v", body)
    (attention,) = Rewritten(content, feed_for(content, N=queries), at("fp16", provider)).all("attention")
    assert attention.inputs[1].dtype == dtype


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
@pytest.mark.parametrize(("name", "precision"), [("bert", "fp16"), ("resnet50", "fp16"), ("gpt2", "bf16")])
def test_whole_models(provider, name, precision):
    architecture = Model(name, tiny=True)
    path, feed = architecture.export(), architecture.feed(2, 9)
    graph = Rewritten(path, feed, at(precision, provider))
    assert {each.inputs[1].dtype.type for each in graph.all("matmul") + graph.all("conv")} == {HALVES[precision]}
    assert relative_error(graph.outputs[0], as_written(path).run(None, feed)[0]) < TOLERANCES[precision]
