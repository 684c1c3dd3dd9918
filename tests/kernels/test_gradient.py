"""Gradient, against central differences of the same graph."""

import numpy as np
import onnx
import pytest

import gpuep
from tests.kernels.nodes import session_on

HOST = ("CPUExecutionProvider", {})
UNARY = [
    *("Neg", "Abs", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh"),
    *("Atanh", "Erf", "Sigmoid", "Gelu", "Floor", "Elu", "Softplus", "Reciprocal", "Softmax", "LogSoftmax"),
    *("ReduceMax", "ReduceProd", "ReduceMean", "Transpose", "GlobalMaxPool"),
]
GRAPHS = {
    **{name: f"t = {name}(x)" for name in UNARY},
    **{name: f"t = {name}(x, w)" for name in ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "MatMul")},
    "Acosh": "e = Exp(x)\nt = Acosh(e)",
    "Mod": "t = Mod<fmod=1>(x, w)",
    "GeluTanh": 't = Gelu<approximate="tanh">(x)',
    "Conv": "t = Conv<pads=[2, 1], strides=[2]>(x, k, b)",
    "GroupedConv": "t = Conv<group=4>(x, g)",
    "MaxPool": "t = MaxPool<kernel_shape=[2]>(x)",
    "Concat": "t = Concat<axis=1>(x, x)",
    "Gather": "t = Gather<axis=1>(x, picks)",
    "ScatterND": "u = Sin(x)\nt = ScatterND(x, swap, u)",
    "CumSum": "t = CumSum<reverse=1>(x, one)",
    "LayerNormalization": "t = LayerNormalization(x, b)",
    "SecondOrder": 'a = Pow(x, w)\nt = ai.onnx.preview.training.Gradient<xs=["x"], zs=["w"], y="a">(x, w)',
}
SHAPES = {"x": (2, 4, 4), "w": (4, 4), "k": (4, 4, 3), "g": (4, 1, 2), "b": (4,)}


def model(nodes):
    def declare(prefix):
        return ", ".join(f"double{list(shape)} {prefix}{name}" for name, shape in SHAPES.items())

    names = ", ".join(SHAPES)
    slopes = ", ".join(f"d{name}" for name in SHAPES)
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 22, "ai.onnx.preview.training": 1]>
        graph ({declare("")}) => (double y, {declare("d")})
        <int64[3] picks = {{3, 0, 3}}, int64[2, 1] swap = {{1, 0}}, int64 one = {{1}}> {{
            {nodes}
            s = Sin(t)
            y = ReduceSum<keepdims=0>(s)
            {slopes} = ai.onnx.preview.training.Gradient<xs={str(list(SHAPES)).replace("'", '"')}, y="y">({names})
        }}""").SerializeToString()


def check(provider, nodes):
    random = np.random.default_rng(0)
    feeds = {name: random.uniform(0.1, 0.9, shape) for name, shape in SHAPES.items()}
    _, *slopes = session_on(provider, model(nodes)).run(None, feeds)
    forward = session_on(HOST, model(nodes))
    for (name, array), slope in zip(feeds.items(), slopes, strict=True):
        step = random.normal(0, 1e-6, array.shape)
        (high,), (low,) = (forward.run(["y"], feeds | {name: array + sign * step}) for sign in (1, -1))
        assert (slope * step).sum() == pytest.approx((high - low) / 2, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize("name", GRAPHS)
def test_matches_central_differences(name):
    check(HOST, GRAPHS[name])


def test_runs_on_the_device(provider):
    check(provider, "c = Conv(x, k, b)\nt = Softmax(c)")


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [("t = CumProd(x, one)", "NotImplemented", "no derivative"), ("t = Sin(dx)", "InvalidGraph", "its own result")],
)
def test_refusals_name_their_cause(nodes, error, message):
    with pytest.raises(getattr(gpuep.errors, error), match=message):
        check(HOST, nodes)
