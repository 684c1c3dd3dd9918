"""Activation functions."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.graph import Operand, Value
from gpuep.ops.elementwise import clamp
from gpuep.ops.registry import Context, choose, operator


def rounded_once(function: Callable[..., Value]) -> Callable[..., Value]:
    """Compute on a narrow first input in float32, and round only the result."""

    @wraps(function)
    def widened(context: Context, x: Value, *inputs: Value | None, **attributes: Any) -> Value:
        return p.cast(function(context, widen(x), *inputs, **attributes), x.dtype)

    return widened


def _below_zero(x: Value, replacement: Operand) -> Value:
    return p.apply("where", p.apply("less", x, 0), replacement, x)


def _softplus(x: Value) -> Value:
    return p.apply("maximum", x, 0) + p.apply("log1p", p.apply("exp", -p.apply("abs", x)))


@operator("Relu")
def relu(context: Context, x: Value) -> Value:
    return p.apply("maximum", x, 0)


@operator("LeakyRelu")
@rounded_once
def leaky_relu(context: Context, x: Value, *, alpha: float = 0.01) -> Value:
    return _below_zero(x, x * alpha)


@operator("PRelu")
def parametric_relu(context: Context, x: Value, slope: Value) -> Value:
    return _below_zero(x, x * slope)


@operator("ThresholdedRelu")
@rounded_once
def thresholded_relu(context: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return p.apply("where", p.apply("less", alpha, x), x, 0)


@operator("Elu")
@rounded_once
def elu(context: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return _below_zero(x, p.apply("expm1", x) * alpha)


@operator("Selu")
@rounded_once
def selu(context: Context, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return elu(context, x, alpha=alpha) * gamma


@operator("Celu")
@rounded_once
def celu(context: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return _below_zero(x, p.apply("expm1", x / alpha) * alpha)


@operator("Gelu")
def gelu(context: Context, x: Value, *, approximate: str = "none") -> Value:
    return p.apply(choose("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}), x)


@operator("GeGLU")
@rounded_once
def gated_gelu(context: Context, gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return gelu(context, gate, approximate=approximate) * widen(x)


@operator("HardSigmoid")
@rounded_once
def hard_sigmoid(context: Context, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clamp(x * alpha + beta, 0, 1)


@operator("HardSwish")
@rounded_once
def hard_swish(context: Context, x: Value) -> Value:
    return x * hard_sigmoid(context, x, alpha=1 / 6)


@operator("Swish")
@rounded_once
def swish(context: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return x * p.apply("sigmoid", x * alpha)


@operator("SwiGLU")
@rounded_once
def gated_swish(context: Context, gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return swish(context, gate, alpha=alpha) * widen(x)


@operator("Softplus")
@rounded_once
def softplus(context: Context, x: Value) -> Value:
    return _softplus(x)


@operator("Softsign")
@rounded_once
def softsign(context: Context, x: Value) -> Value:
    return x / (p.apply("abs", x) + 1)


@operator("Mish")
@rounded_once
def mish(context: Context, x: Value) -> Value:
    return x * p.apply("tanh", _softplus(x))


@operator("Shrink")
@rounded_once
def shrink(context: Context, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    x = x if x.dtype.kind == "f" else p.cast(x, float)
    above = p.apply("where", p.apply("less", lambd, x), x - bias, 0)
    return p.apply("where", p.apply("less", x, -lambd), x + bias, above)
