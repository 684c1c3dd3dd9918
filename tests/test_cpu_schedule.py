"""Each specialised kernel of the cpu schedule, at sizes that reach its edges."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper, parser

from tests.kernels.nodes import assert_same, node_model, oracle, session_on
from tests.support import relative_error

pytestmark = pytest.mark.parametrize("provider", ["opencl"], indirect=True)
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def integers(dtype, *shape):
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def conv_model(channels, features, kernel, **attributes):
    weights = normal(features, channels // attributes.get("group", 1), *kernel)
    inputs = [normal(1, channels, *kernel), weights, normal(features)]
    return node_model("Conv", inputs, constants=(1, 2), dynamic=(0,), **attributes)[0]


@pytest.mark.parametrize(
    ("channels", "features", "kernel", "attributes"),
    [
        pytest.param(24, 72, (3, 3), {"pads": [1, 1, 1, 1]}, id="winograd"),
        pytest.param(96, 80, (3, 3), {"pads": [0, 1, 2, 0]}, id="winograd in two launches"),
        pytest.param(32, 25, (5,), {"pads": [6, 6], "dilations": [3]}, id="winograd along one axis"),
        pytest.param(3, 20, (3, 4), {"pads": [1, 2, 1, 0], "strides": [2, 1]}, id="few channels"),
        pytest.param(20, 1, (3, 3), {"pads": [1, 1, 1, 1]}, id="one feature"),
        pytest.param(20, 20, (3, 3), {"pads": [1, 1, 1, 1], "group": 20}, id="depthwise"),
        pytest.param(20, 20, (5, 5), {"pads": [2, 2, 2, 2], "group": 20, "strides": [1, 2]}, id="large depthwise"),
    ],
)
def test_convolutions(provider, channels, features, kernel, attributes):
    model = conv_model(channels, features, kernel, **attributes)
    session, reference = session_on(provider, model), oracle(model)
    for batch, *space in ((2, 37, 41), (1, 9, 35), (3, 18, 50)):
        feed = {"input0": normal(batch, channels, *space[-len(kernel) :])}
        assert relative_error(session.run(None, feed)[0], reference.run(None, feed)[0]) < 1e-5


def test_an_infinity_reaches_only_its_own_windows(provider):
    model, x = conv_model(24, 24, (3, 3)), normal(1, 24, 14, 14)
    x[0, 3, 5, 5], x[0, 0, 12, 1] = np.inf, np.nan
    assert_same(session_on(provider, model).run(None, {"input0": x}), oracle(model).run(None, {"input0": x}), 1e-3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_products_of_bytes_are_exact(provider, dtype):
    left, right = integers(dtype, 2, 13, 600), integers(np.int8, 600, 70)
    model, feed = node_model("MatMulInteger", [left, right], constants=(1,), dynamic=(0,))
    assert_same(session_on(provider, model).run(None, feed), [left.astype(np.int32) @ right.astype(np.int32)])


def test_a_convolution_of_bytes_pads_with_zeros(provider):
    inputs = [integers(np.int8, 2, 8, 7, 9), integers(np.int8, 18, 4, 3, 3)]
    model, feed = node_model("ConvInteger", inputs, constants=(1,), pads=[1, 1, 1, 1], group=2)
    floats, float_feed = node_model("Conv", [each.astype(np.float32) for each in inputs], pads=[1, 1, 1, 1], group=2)
    assert_same(session_on(provider, model).run(None, feed), [oracle(floats).run(None, float_feed)[0].astype(np.int32)])


@pytest.mark.parametrize(("axis", "transposed"), [(1, 0), (0, 1)])
def test_quantised_weights_are_widened_inside_the_product(provider, axis, transposed):
    model = parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        product (float[rows, 300] x) => (float[rows, 150] y) {{
            w = DequantizeLinear<axis = {axis}>(stored, scale)
            y = Gemm<transB = {transposed}>(x, w)
        }}""")
    stored, scale, x = integers(np.int8, 300, 150), normal(150), normal(11, 300)
    constants = {"stored": stored.T if transposed else stored, "scale": scale}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    session = session_on(provider, model)
    assert relative_error(session.run(None, {"x": x})[0], x @ (stored * scale)) < 1e-6
    (plan,) = session.explain().plans
    assert len(plan.launches) == 1
    assert plan.weight_bytes < 2 * stored.size


EDGES = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.pi, 1e-30, -1e-30, 3e38, -3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        *((name, getattr(np, name.lower())) for name in ("Log", "Exp", "Sin", "Cos", "Tan", "Atan", "Asin", "Acos")),
        ("Round", np.rint),
        ("Pow", np.power),
        ("Softplus", lambda x: np.logaddexp(x, 0)),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
    ],
)
def test_functions_hold_their_precision_over_all_floats(provider, operator, function):
    patterns = integers(np.uint32, 20000).view(np.float32)
    inputs = [np.concatenate([EDGES, patterns[~(np.abs(patterns) < 1e-37)], normal(20000) * 4], dtype=np.float32)]
    if operator == "Pow":
        bases, exponents = np.meshgrid(EDGES, EDGES)
        inputs = [np.append(bases, inputs[0]), np.append(exponents, normal(inputs[0].size) * 9)]
        inputs = [each.astype(np.float32) for each in inputs]
    model, feed = node_model(operator, inputs)
    with np.errstate(all="ignore"):
        expected = function(*(each.astype(np.float64) for each in inputs)).astype(np.float32)
    np.testing.assert_allclose(session_on(provider, model).run(None, feed)[0], expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(
    ("shape", "order"), [((70, 45), (1, 0)), ((3, 50, 41), (1, 2, 0)), ((50, 2, 41, 2), (1, 3, 0, 2))]
)
def test_transposes(provider, shape, order):
    model, feed = node_model("Transpose", [normal(*shape)], perm=order)
    assert_same(session_on(provider, model).run(None, feed), [feed["input0"].transpose(order)], 0)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_pools_over_a_channels_first_input(provider, operator):
    settings = {"kernel_shape": [3, 2], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    model, _ = node_model(operator, [normal(1, 5, 9, 9)], dynamic=(0,), opset=22, **settings)
    session = session_on(provider, model)
    for shape in (2, 5, 37, 41), (1, 5, 4, 3):
        feed = {"input0": normal(*shape)}
        assert_same(session.run(None, feed), oracle(model).run(None, feed))


PINS = """
import os, sys
if sys.argv[1:]:
    os.sched_setaffinity(0, {int(sys.argv[1])})
import gpuep
gpuep.get_ep_devices()
print(*sorted({core for thread in os.listdir("/proc/self/task") for core in os.sched_getaffinity(int(thread))}))
print(os.environ.get("POCL_AFFINITY"))
"""


def test_no_thread_is_pinned_outside_the_cores_of_the_process(provider):
    cores = sorted(os.sched_getaffinity(0))
    for arguments, allowed in ([], cores), ([str(cores[-1])], cores[-1:]):
        printed = subprocess.check_output([sys.executable, "-c", PINS, *arguments], text=True).split()
        assert printed == [*map(str, allowed), str(os.environ.get("POCL_AFFINITY"))]


def test_a_large_transposed_read_does_not_overflow(provider):
    model, feed = node_model("LRN", [normal(1, 64, 224, 224)], size=5)
    assert_same(session_on(provider, model).run(None, feed), oracle(model).run(None, feed))
