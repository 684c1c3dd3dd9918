"""Loss functions."""

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import INT64
from gpuep.ir.graph import Value
from gpuep.ir.passes.log_softmax import log_probabilities
from gpuep.ops.indexing import element_indices
from gpuep.ops.registry import Context, choose, operator


def _total(x: Value) -> Value:
    return p.reshape(p.reduce("add", x, range(x.rank)), ())


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    context: Context,
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    if not guards.same_shape(target.shape, p.with_size(x.shape, 1)):
        raise InvalidArgument(f"targets of shape {guards.hints(target.shape)} do not fit {guards.hints(x.shape)}")
    classes = p.cast(target, INT64)
    ignored = None if ignore_index is None else p.apply("equal", classes, ignore_index)

    def masked(each: Value) -> Value:
        return p.apply("where", ignored, 0, each) if ignored else each

    classes = masked(classes)
    picked = p.gather(x, element_indices(x, p.reshape(classes, p.with_size(x.shape, 1, 1)), 1))
    picked = widen(p.reshape(picked, target.shape))
    weights = masked(widen(p.gather(weight, [classes])) if weight else p.full(x.builder, target.shape, 1, picked.dtype))
    losses = -masked(picked) * weights
    results = {"none": losses, "sum": _total(losses), "mean": _total(losses) / _total(weights)}
    return p.cast(choose("reduction", reduction, results), x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    context: Context,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    logarithms = log_probabilities(widen(scores), [1])
    loss = negative_log_likelihood(context, logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return p.cast(loss, scores.dtype), p.cast(logarithms, scores.dtype)
