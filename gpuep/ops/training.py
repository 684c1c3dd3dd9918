"""The optimisers of ai.onnx.preview.training."""

from collections.abc import Callable, Sequence

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ops.registry import Context, choose, operator

_DOMAIN = "ai.onnx.preview.training"


def _each_tensor(
    update: Callable[..., Sequence[Value]], inputs: Sequence[Value], states: int, norm_coefficient: float
) -> list[Value]:
    """Call `update(rate, step, tensor, gradient, *states)`. Inputs and outputs are grouped by role, not by tensor."""
    rate, step, *tensors = inputs
    count, extra = divmod(len(tensors), states + 2)
    if extra or not count:
        raise InvalidArgument(f"each tensor needs {states + 2} inputs, which {len(tensors)} do not divide into")
    results = []
    for position in range(count):
        x, gradient, *kept = tensors[position::count]
        results.append(update(p.cast(rate, x.dtype), p.cast(step, x.dtype), x, gradient + x * norm_coefficient, *kept))
    return [result for role in zip(*results, strict=True) for result in role]


@operator("Adagrad", domain=_DOMAIN)
def adagrad(
    context: Context, *inputs: Value, decay_factor: float = 0.0, epsilon: float = 1e-6, norm_coefficient: float = 0.0
) -> list[Value]:
    def update(rate: Value, step: Value, x: Value, gradient: Value, squares: Value) -> tuple[Value, ...]:
        squares = squares + gradient * gradient
        return x - rate / (1 + step * decay_factor) * gradient / (p.apply("sqrt", squares) + epsilon), squares

    return _each_tensor(update, inputs, 1, norm_coefficient)


@operator("Momentum", domain=_DOMAIN)
def momentum(
    context: Context, *inputs: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    def update(rate: Value, step: Value, x: Value, gradient: Value, velocity: Value) -> tuple[Value, ...]:
        velocity = velocity * alpha + p.apply("where", p.apply("less", 0, step), gradient * beta, gradient)
        direction = choose("mode", mode, {"standard": velocity, "nesterov": gradient + velocity * alpha})
        return x - rate * direction, velocity

    return _each_tensor(update, inputs, 1, norm_coefficient)


@operator("Adam", domain=_DOMAIN)
def adam(
    context: Context,
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def update(rate: Value, step: Value, x: Value, gradient: Value, mean: Value, squares: Value) -> tuple[Value, ...]:
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        unbiased = rate * p.apply("sqrt", 1 - p.apply("power", beta, step)) / (1 - p.apply("power", alpha, step))
        rate = p.apply("where", p.apply("less", 0, step), unbiased, rate)
        return (x - rate * mean / (p.apply("sqrt", squares) + epsilon)) * (1 - norm_coefficient_post), mean, squares

    return _each_tensor(update, inputs, 2, norm_coefficient)
