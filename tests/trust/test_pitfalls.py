"""Small graphs that optimising runtimes are known to get wrong. The runs of a test share one InferenceSession."""

import numpy as np

import gpuep
from tests.trust.text import open_graph, parse


def floats(content):
    return np.array(content, np.float32)


def test_a_transpose_that_moves_nothing_does_not_transpose_an_operand(provider):
    run = open_graph(
        provider,
        """(float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {1, 0, 0, 2}, float[2] bias = {10, 20}> {
            same = Transpose<perm = [0, 1]>(x)
            product = MatMul(same, w)
            y = Add(product, bias)
        }""",
    )
    assert run(x=floats([[1, 2], [3, 4]])).tolist() == [[11, 24], [13, 28]]


def test_a_cast_in_a_chain_still_loses_the_fraction(provider):
    run = open_graph(provider, "(float[5] x) => (bool[5] y) { whole = Cast<to = 6>(x) y = Cast<to = 9>(whole) }")
    assert run(x=floats([-1.25, -0.9, 0, 0.5, 2])).tolist() == [True, False, False, False, True]


def test_zeros_padded_before_a_max_pool_take_part_in_it(provider):
    run = open_graph(
        provider,
        """(float[1, 1, 4] x) => (float[1, 1, 3] y) <int64[6] pads = {0, 0, 1, 0, 0, 1}> {
            padded = Pad(x, pads)
            y = MaxPool<kernel_shape = [2], strides = [2]>(padded)
        }""",
    )
    assert run(x=floats([[[-1, -4, -2, -8]]])).tolist() == [[[0, -2, 0]]]


def test_the_second_of_two_reshapes_keeps_allowzero(provider):
    run = open_graph(
        provider,
        """(float[0, 2, 6] x) => (float[0, 0, 7] y) <int64[3] first = {3, 4, -1}, int64[3] second = {0, 0, 7}> {
            between = Reshape(x, first)
            y = Reshape<allowzero = 1>(between, second)
        }""",
    )
    assert run(x=np.zeros((0, 2, 6), np.float32)).shape == (0, 0, 7)


def test_row_means_without_their_axis_are_subtracted_from_columns(provider):
    run = open_graph(
        provider,
        "(float[2, 2] x) => (float[2, 2] y) { mean = ReduceMean<axes = [-1], keepdims = 0>(x) y = Sub(x, mean) }",
        opset=13,
    )
    assert run(x=floats([[0, 2], [10, 30]])).tolist() == [[-1, -18], [9, 10]]


def test_a_variance_beyond_float16_does_not_overflow(provider):
    run = open_graph(provider, "(float16[1, 4] x, float16[4] s) => (float16[1, 4] y) { y = LayerNormalization(x, s) }")
    assert run(x=np.float16([[4096, 4096, -4096, -4096]]), s=np.float16([1, 2, 3, 4])).tolist() == [[1, 2, -3, -4]]


def test_softmax_before_opset_13_spans_all_later_axes(provider):
    run = open_graph(provider, "(float[1, 2, 4] x) => (float[1, 2, 4] y) { y = Softmax<axis = 1>(x) }", opset=11)
    assert run(x=np.ones((1, 2, 4), np.float32)).tolist() == [[[0.125] * 4] * 2]


def test_a_shape_that_is_fed_is_read_on_each_run(provider):
    run = open_graph(provider, "(float[12] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    x = np.arange(12, dtype=np.float32)
    for shape in [(3, 4), (4, 3), (-1, 2), (3, 4)]:
        assert run(x=x, shape=np.int64(shape)).tolist() == x.reshape(shape).tolist()


def test_axes_of_one_name_may_differ_in_size(provider):
    run = open_graph(provider, "(float[N, N] x) => (float[?, ?] y) { y = Transpose(x) }")
    for shape in [(3, 3), (2, 5)]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        assert run(x=x).tolist() == x.T.tolist()


def test_a_free_size_broadcasts_when_it_is_one(provider):
    run = open_graph(provider, "(float[A] a, float[B] b) => (float[?] y) { y = Sub(a, b) }")
    assert run(a=floats([5, 7]), b=floats([1, 2])).tolist() == [4, 5]
    assert run(a=floats([5, 7, 9]), b=floats([1])).tolist() == [4, 6, 8]
    assert run(a=floats([5]), b=floats([1, 2, 3])).tolist() == [4, 3, 2]


def test_models_that_differ_only_in_weights_keep_their_own(provider):
    text = "(float[2] x) => (float[2] y) <float[2] w = {%d, 1}> { y = Mul(x, w) }"
    double, triple = (open_graph(provider, text % factor) for factor in (2, 3))
    assert [run(x=floats([1, 5])).tolist() for run in (double, triple, double)] == [[2, 5], [3, 5], [2, 5]]


def test_a_softmax_over_a_repeated_number_counts_each_repeat(provider):
    run = open_graph(
        provider,
        """(float x) => (float[4] y) <int64[1] four = {4}> {
            row = Expand(x, four) peak = ReduceMax(row) shifted = Sub(row, peak) weights = Exp(shifted)
            total = ReduceSum(weights) share = Div(weights, total) log = Log(total) log_share = Sub(shifted, log)
            y = Add(share, log_share)
        }""",
    )
    np.testing.assert_allclose(run(x=floats(3)), [0.25 + np.log(0.25)] * 4, rtol=1e-6)


def test_a_product_may_pass_float16_before_it_is_scaled(provider):
    run = open_graph(
        provider, "(float16[1, 2] a, float16[2, 1] b) => (float16[1, 1] y) { y = Gemm<alpha = 0.25>(a, b) }"
    )
    assert run(a=np.float16([[256, 256]]), b=np.float16([[256], [256]])).tolist() == [[32768]]


def test_a_fused_product_may_pass_float16_before_it_is_scaled(provider):
    node = "y = com.microsoft.FusedMatMul<alpha = 0.25>(a, b)"
    model = parse(f"(float16[1, 2] a, float16[2, 1] b) => (float16[1, 1] y) {{ {node} }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    feed = {"a": np.float16([[256, 256]]), "b": np.float16([[256], [256]])}
    (y,) = gpuep.InferenceSession(model, providers=[provider]).run(None, feed)
    assert (y.dtype, y.tolist()) == (np.float16, [[32768]])
