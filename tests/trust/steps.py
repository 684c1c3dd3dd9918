"""The steps of a random graph. Each takes a draft and a tensor, adds nodes, and returns the result or raises Unfit."""

import math

import numpy as np
from onnx import helper

from tests.trust import bounds
from tests.trust.bounds import FLOATS, Bounded, moved, pointwise, summed, touches_zero
from tests.trust.graphs import (
    BOOL,
    INT32,
    INT64,
    RUNS,
    fixed,
    free_names,
    is_fixed,
    need,
    replay,
    type_code,
    typed,
)


def _cannot_divide(left, right):
    overflows = right.value.dtype.kind == "i" and (right.value == -1) & (left.value == np.iinfo(left.value.dtype).min)
    return (right.value == 0) | (touches_zero(right) & (right.error > 0)) | overflows


def _may_be_equal(left, right):
    slack = left.error + right.error
    return (slack > 0) & (bounds.distance(left.value, right.value) <= slack)


def _cancelling(x):
    return 1 + np.abs(x)


def _is_infinite(x):
    """For a formula that multiplies an infinity by zero, where its limit would be as good an answer."""
    return np.isinf(x.value)


_ARITHMETIC = pointwise(1, keeps_exact=True)
UNARY = {
    **dict.fromkeys(["Neg", "Abs", "Relu", "Floor", "Ceil", "Round", "Sign", "Not", "BitwiseNot"], pointwise()),
    **dict.fromkeys(["Exp", "Tanh", "Atan", "Softsign"], pointwise(16)),
    "Sqrt": pointwise(2),
    "Log": pointwise(16, scale=np.ones_like),
    "LeakyRelu": pointwise(2, coarsest=np.float32),
    "Reciprocal": pointwise(2, undefined=touches_zero),
    "Erf": pointwise(16, coarsest=np.float32),  # The reference has it in float32 only.
    **dict.fromkeys(["Sigmoid", "Elu", "HardSigmoid"], pointwise(16, scale=np.ones_like, coarsest=np.float32)),
    **dict.fromkeys(["Sin", "Cos"], pointwise(16, slope=1, scale=np.ones_like)),
    **dict.fromkeys(
        ["Gelu", "HardSwish"], pointwise(16, slope=1.5, scale=_cancelling, undefined=_is_infinite, coarsest=np.float32)
    ),
    **dict.fromkeys(["IsNaN", "IsInf"], pointwise()),
}
BINARY = {
    **dict.fromkeys(["Add", "Sub", "Mul"], _ARITHMETIC),
    "Div": pointwise(3, undefined=_cannot_divide),
    "Mod": pointwise(undefined=_cannot_divide),
    "Equal": pointwise(undefined=_may_be_equal),
    **dict.fromkeys(["Min", "Max", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"], pointwise()),
    **dict.fromkeys(["And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"], pointwise()),
}
_TESTS = {"IsNaN", "IsInf", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}


def apply(draft, operator, *operands):
    """Numbers become constants of the tensors' type."""
    dtype = next(each.dtype for each in operands if hasattr(each, "runs"))
    inputs = [each if hasattr(each, "runs") else draft.constant(each, dtype) for each in operands]
    return draft.add(operator, inputs, (UNARY | BINARY)[operator], BOOL if operator in _TESTS else dtype)


def convert(draft, x, dtype):
    return draft.add("Cast", [x], bounds.cast, dtype, to=type_code(dtype))


def permute(draft, x, *order):
    return draft.add("Transpose", [x], moved(0), perm=order)


def reduce(draft, operator, x, axes, keepdims=1):
    terms = max(math.prod(x.shape[axis][run] for axis in axes) for run in range(RUNS))
    need(operator == "ReduceSum" or all(min(x.shape[axis]) > 0 for axis in axes))
    need(operator != "ReduceMean" or x.dtype in FLOATS)
    is_mean = operator == "ReduceMean"
    rule = summed(terms, 0, averages=is_mean) if is_mean or operator == "ReduceSum" else bounds.extreme
    return draft.add(operator, [x, draft.given([axes] * RUNS, constant=0.95)], rule, keepdims=keepdims)


def shape_tensor(draft, shape):
    """These sizes: constant, fed, or put together from other tensors' shapes, as exporters do."""
    sources = {size: (each, axis) for each in draft.pool for axis, size in enumerate(each.shape)}
    if all(map(is_fixed, shape)) or not all(is_fixed(size) or size in sources for size in shape) or draft.chance(0.2):
        return draft.given([[size[run] for size in shape] for run in range(RUNS)], constant=0.9)
    parts = []
    for size in shape:
        if is_fixed(size):
            parts.append(draft.constant([size[0]]))
        else:
            source, axis = sources[size]
            whole = draft.add("Shape", [source], bounds.of_shape, INT64)
            parts.append(draft.add("Gather", [whole, draft.constant([axis])], moved(0)))
    return draft.add("Concat", parts, moved(), axis=0)


def reshape_to(draft, x, shape):
    return draft.add("Reshape", [x, shape_tensor(draft, shape)], moved(0), allowzero=1)


def _axis(draft, x):
    need(x.rank)
    return draft.random.randrange(-x.rank, x.rank)


def _broadcasts(left, right):
    pairs = zip(left[::-1], right[::-1], strict=False)
    return all(a == b or 1 in (a, b) for sizes in pairs for a, b in zip(*sizes, strict=True))


def partner(draft, x, dtype=None, grows=True):
    """A tensor that broadcasts with x: an earlier one, which makes shared values, or a new one."""
    dtype = dtype or x.dtype
    earlier = [each for each in draft.pool if each.dtype == dtype and _broadcasts(each.shape, x.shape)]
    if grows and earlier and draft.chance(0.45):
        return draft.pick(*earlier)
    shape = []
    for size in x.shape[draft.pick(0, 0, draft.random.randint(0, x.rank)) :]:
        if grows and size == fixed(1) and draft.chance(0.4):
            size = draft.size()
        elif draft.is_dynamic and draft.chance(0.1):
            size = (*size[:-1], 1)  # It broadcasts in one run only.
        shape.append(fixed(1) if draft.chance(0.3) else size)
    return draft.fresh(shape, dtype, constant=0.6)


def unary(draft, x):
    operator = draft.pick(*UNARY)
    need(operator != "Erf" or x.dtype in FLOATS)
    need(operator != "Softsign" or x.rank)  # The reference fails on a scalar.
    return apply(draft, operator, x)


def binary(draft, x, grows=True):
    operator = draft.pick(*BINARY, *["Add", "Sub", "Mul", "Div"] * 3)
    need(operator != "Mod" or x.dtype not in FLOATS)
    operands = [x, partner(draft, x, grows=grows)]
    return apply(draft, operator, *operands[:: draft.pick(1, 1, -1)])


def power(draft, x):
    need(x.dtype in FLOATS)
    exponent = draft.pick(2, 2, 3, 4, 1, 0.5, -0.5, -1, 1.5, -2)
    # A root may be taken as Sqrt, which differs from C's pow at -inf.
    rule = pointwise(
        16,
        undefined=lambda base, _: (
            (touches_zero(base) & (exponent < 0)) | (np.isneginf(base.value) & (abs(exponent) == 0.5))
        ),
    )
    return draft.add("Pow", [x, draft.constant(exponent, x.dtype)], rule)


def clip(draft, x):
    low = draft.pick(0, 1) if x.dtype.kind in "ub" else draft.pick(-2, 0)
    return draft.add("Clip", [x, *(draft.given([end] * RUNS, x.dtype) for end in (low, low + 3))], pointwise())


def where(draft, x):
    other = partner(draft, x)
    condition = partner(draft, x, BOOL)
    need(_broadcasts(condition.shape, other.shape))
    return draft.add("Where", [condition, *[x, other][:: draft.pick(1, -1)]], bounds.choice, x.dtype)


def cast(draft, x):
    return convert(draft, x, draft.dtype())


def transpose(draft, x):
    need(x.rank > 1)
    return permute(draft, x, *draft.random.sample(range(x.rank), x.rank))


def reshape(draft, x):
    """Splits sizes into factors, may shuffle them, and joins some neighbours."""
    factors = []
    for size in x.shape:
        divisor = draft.pick(*(each for each in (1, 2, 3, 4) if all(run % each == 0 for run in size)))
        factors += [tuple(run // divisor for run in size), fixed(divisor)] if draft.chance(0.5) else [size]
    if draft.chance(0.3):
        draft.random.shuffle(factors)
    shape = []
    for size in factors:
        joins = shape and (draft.chance(0.4) or len(shape) == 5)
        shape.append(tuple(a * b for a, b in zip(shape.pop(), size, strict=True)) if joins else size)
    need(shape)
    inferred = draft.random.randrange(len(shape))
    if all(min(size) > 0 for size in shape) and draft.chance(0.6):
        shape[inferred] = fixed(-1)
        return draft.add("Reshape", [x, shape_tensor(draft, shape)], moved(0))
    return reshape_to(draft, x, shape)


def unsqueeze(draft, x):
    need(x.rank < 5)
    if units := [axis for axis, size in enumerate(x.shape) if size == fixed(1) and draft.chance(0.5)]:
        return draft.add("Squeeze", [x, draft.constant(units)], moved(0))
    return draft.add("Unsqueeze", [x, draft.constant([draft.random.randint(0, x.rank)])], moved(0))


def expand(draft, x):
    shape = [draft.size() if size == fixed(1) else draft.pick(size, fixed(1)) for size in x.shape]
    shape = [draft.size()] * (x.rank < 4 and draft.chance(0.5)) + shape
    need(max(math.prod(size[run] for size in shape) * x.runs[run].value.size for run in range(RUNS)) < 10**6)
    return draft.add("Expand", [x, shape_tensor(draft, shape)], moved(0))


def tile(draft, x):
    need(x.rank)
    return draft.add("Tile", [x, draft.constant([draft.pick(1, 1, 2, 3) for _ in x.shape])], moved(0))


def _onnx_slice(x, starts, ends, axes, steps):
    """ONNX clamps a backward slice's start to the first element, where the reference, like numpy, finds nothing."""
    for start, end, axis, step in zip(starts.tolist(), ends.tolist(), axes, steps, strict=True):
        start = max(start, -x.shape[axis]) if step < 0 else start
        x = np.take(x, np.arange(x.shape[axis])[start:end:step], axis)
    return x


def slice_(draft, x):
    need(x.rank)
    axes = draft.random.sample(range(x.rank), draft.pick(1, min(2, x.rank)))
    steps = [draft.pick(1, 1, 1, 2, 3, -1, -2) for _ in axes]
    near, far = (0, 0, 1, 2, -3, -100), (-1, -2, 3, 5, 100, 2**62)
    varies = draft.is_dynamic and draft.chance(0.2)
    starts = [[draft.pick(*(near if step > 0 else far)) for step in steps] for _ in range(RUNS if varies else 1)]
    ends = [draft.pick(*(far if step > 0 else (*near, -(2**62)))) for step in steps]
    settings = [draft.given((starts * RUNS)[:RUNS], constant=0.9), *map(draft.constant, (ends, axes, steps))]
    return draft.add("Slice", [x, *settings], moved(0), function=_onnx_slice)


def pad(draft, x):
    need(x.rank)
    mode = draft.pick("constant", "constant", "constant", "edge", "reflect", "wrap")
    most = [3 if mode == "constant" else max(0, min(3, min(size) - 1)) for size in x.shape]
    need(mode == "constant" or min(map(min, x.shape)) > 0)
    amounts = draft.given([[draft.pick(0, draft.random.randint(0, each)) for each in most * 2]] * RUNS, constant=0.9)
    fill = [draft.given([draft.pick(0, 1)] * RUNS, x.dtype)] * (mode == "constant")
    return draft.add("Pad", [x, amounts, *fill], moved(0, 2), mode=mode)


def concat(draft, x):
    axis = _axis(draft, x) % x.rank

    def others(tensor):
        return tensor.dtype, tensor.rank, tensor.shape[:axis], tensor.shape[axis + 1 :]

    parts = [x]
    for _ in range(draft.pick(1, 1, 2, 3, 3, 18)):
        shape = [*x.shape[:axis], draft.size(), *x.shape[axis + 1 :]]
        earlier = [each for each in (x, *draft.pool) if others(each) == others(x)]
        parts.append(draft.pick(*earlier) if draft.chance(0.5) else draft.fresh(shape, x.dtype))
    draft.random.shuffle(parts)
    return draft.add("Concat", parts, moved(), axis=axis)


def split(draft, x):
    axis = _axis(draft, x)
    first = draft.random.randint(0, min(x.shape[axis]))
    lengths = draft.given([[first, size - first] for size in x.shape[axis]])
    left, right = draft.add("Split", [x, lengths], moved(0), [x.dtype] * 2, axis=axis)
    draft.pool.append(left)
    return right


def triangle(draft, x):
    need(x.rank > 1)
    return draft.add("Trilu", [x, draft.given([draft.pick(-1, 0, 2)] * RUNS)], moved(0), upper=draft.pick(0, 1))


def _indices(draft, limit, shape, dtype=None):
    need(min(limit) > 0 and max(math.prod(size[run] for size in shape) for run in range(RUNS)) < 3000)
    dtype = dtype or draft.pick(INT64, INT32)
    if all(map(is_fixed, shape)) and draft.chance(0.4):
        return draft.constant(draft.numbers.integers(-min(limit), min(limit), [size[0] for size in shape]), dtype)
    runs = [draft.numbers.integers(-limit[run], limit[run], [size[run] for size in shape]) for run in range(RUNS)]
    return draft.fed(runs, dtype)


def gather(draft, x):
    axis = _axis(draft, x)
    need(x.rank < 5)
    indices = _indices(draft, x.shape[axis], [draft.size() for _ in range(draft.pick(0, 1, 1, 2))])
    return draft.add(
        "Gather", [x, indices], moved(0), function=lambda x, at: np.asarray(np.take(x, at, axis)), axis=axis
    )


def _element_indices(draft, x, axis):
    shape = list(x.shape)
    shape[axis] = draft.size()
    return _indices(draft, x.shape[axis], shape)


def gather_elements(draft, x):
    axis = _axis(draft, x)
    inputs = [x, _element_indices(draft, x, axis)]
    return draft.add(
        "GatherElements", inputs, moved(0), function=lambda x, at: np.take_along_axis(x, at, axis), axis=axis
    )


def scatter(draft, x):
    """Indices repeat, and the last update then wins."""
    need(x.rank and x.dtype != BOOL)
    count, reduction = draft.size(), draft.pick("none", "add")
    rule = summed(max(count) + 1, 0, 2) if reduction == "add" else moved(0, 2)
    if draft.chance(0.5):
        inputs = [x, _indices(draft, x.shape[0], [count, fixed(1)], INT64), draft.fresh([count, *x.shape[1:]], x.dtype)]
        return draft.add("ScatterND", inputs, rule, reduction=reduction)
    axis = _axis(draft, x)
    shape = list(x.shape)
    shape[axis] = count
    inputs = [x, _indices(draft, x.shape[axis], shape), draft.fresh(shape, x.dtype)]
    return draft.add("ScatterElements", inputs, rule, axis=axis, reduction=reduction)


def reduction(draft, x):
    need(x.rank)
    axes = sorted({_axis(draft, x) % x.rank for _ in range(draft.pick(1, 1, 2, 3))})
    operator = draft.pick("ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
    result = reduce(draft, operator, x, axes, draft.pick(0, 1, 1))
    if result.rank == x.rank and x.dtype != BOOL and draft.chance(0.4):
        draft.pool.append(result)
        return apply(draft, draft.pick("Sub", "Mul", "Max"), x, result)
    return result


def running_sum(draft, x):
    axis = _axis(draft, x)
    need(min(x.shape[axis]) > 0)
    settings = {"exclusive": draft.pick(0, 1), "reverse": draft.pick(0, 1)}
    return draft.add("CumSum", [x, draft.constant(axis)], summed(max(x.shape[axis]), 0), **settings)


def order(draft, x):
    axis = _axis(draft, x)
    need(min(map(min, x.shape)) > 0 and not x.runs[0].error.any())
    if draft.chance(0.6):
        settings = {"axis": axis, "keepdims": draft.pick(0, 1), "select_last_index": draft.pick(0, 1)}
        return draft.add(draft.pick("ArgMax", "ArgMin"), [x], bounds.certain, INT64, **settings)
    count, largest = draft.given([[draft.random.randint(1, min(x.shape[axis]))]] * RUNS), draft.pick(0, 1)

    def top(x, count):  # The reference negates, which is wrong for unsigned and for the lowest integers.
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        at = np.take(np.argsort(-ranks if largest else ranks, axis, stable=True), np.arange(count[0]), axis)
        return [np.take_along_axis(x, at, axis), at]

    values, indices = draft.add("TopK", [x, count], bounds.certain, [x.dtype, INT64], top, axis=axis, largest=largest)
    draft.pool.append(values)
    return indices


def nonzero(draft, x):
    """Its result's size depends on data, so the run is cut in two."""
    need(x.rank and not any(run.error.any() for run in x.runs))
    return draft.add("NonZero", [x], bounds.of_shape, INT64)


def positions(draft, x):
    """Shape arithmetic that ends in a Range."""
    need(x.rank and x.dtype != BOOL)
    size = draft.add("Gather", [draft.add("Shape", [x], bounds.of_shape, INT64), draft.constant(-1)], moved(0))
    offset = apply(draft, draft.pick("Sub", "Mul", "Div", "Mod", "Min"), size, draft.pick(2, 3, -2, 5))
    offset = apply(draft, draft.pick("Add", "Sub", "Div", "Mod", "Max"), offset, draft.pick(2, -3, 4))
    steps = draft.add("Range", [offset, apply(draft, "Add", offset, size), draft.constant(1)], bounds.of_shape)
    return apply(draft, "Add", x, convert(draft, steps, x.dtype))


def _same_shape(draft, x):
    """A few steps that keep the type and the shape."""
    y = x
    for _ in range(draft.pick(1, 2, 3)):
        y = draft.pick(unary, clip, running_sum, lambda draft, x: binary(draft, x, grows=False))(draft, y)
    need((y.dtype, y.shape) == (x.dtype, x.shape))
    return y


def branch(draft, x):
    condition = draft.given([draft.chance(0.5) for _ in range(RUNS)], BOOL)
    if not is_fixed(size := draft.pick(*x.shape, fixed(1))) and draft.chance(0.5):
        condition = apply(draft, "Less", shape_tensor(draft, [size]), 5)
    arms = []
    for _ in range(2):
        with draft.aside() as nodes:
            arms.append((nodes, _same_shape(draft, x)))
    reads = [condition.name, *free_names(arms[0][0] + arms[1][0])]

    def evaluate(*values):
        nodes, result = arms[0 if values[0].value.item() else 1]
        return replay(nodes, zip(reads, values, strict=True))[result.name]

    then, otherwise = (helper.make_graph([n.proto for n in nodes], "arm", [], [typed(y)]) for nodes, y in arms)
    proto = helper.make_node("If", [condition.name], ["y"], then_branch=then, else_branch=otherwise)
    return draft.attach(proto, reads, evaluate, [x.dtype])[0]


def loop(draft, x):
    """It carries a tensor, and stacks each turn's."""
    turns = draft.given(
        [draft.pick(1, 2, 3)] * RUNS if draft.chance(0.5) else [draft.pick(1, 2, 3) for _ in range(RUNS)]
    )
    turn, going = draft.fed([0] * RUNS), draft.fed([True] * RUNS, BOOL)
    with draft.aside():
        state = draft.add("Identity", [x], moved())
    with draft.aside() as nodes:
        result = _same_shape(draft, state)
        if x.dtype != BOOL and draft.chance(0.5):
            result = apply(draft, "Add", result, convert(draft, turn, x.dtype))
        outputs = [draft.add("Identity", [each], moved()) for each in (going, result, result)]
    own = [turn, going, state]
    reads = [turns.name, x.name, *(name for name in free_names(nodes) if name not in [each.name for each in own])]

    def evaluate(*values):
        known, history = dict(zip(reads, values, strict=True)), [values[1]]
        for number in range(values[0].value.item()):
            carried = [bounds.exact(np.array(number)), going.runs[0], history[-1]]
            history.append(
                replay(nodes, known | dict(zip([each.name for each in own], carried, strict=True)))[result.name]
            )
        return [history[-1], Bounded(*map(np.stack, zip(*history[1:], strict=True)))]

    body = helper.make_graph([node.proto for node in nodes], "body", map(typed, own), map(typed, outputs))
    for scalar in body.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    proto = helper.make_node("Loop", [turns.name, "", x.name], ["last", "all"], body=body)
    last, stacked = draft.attach(proto, reads, evaluate, [x.dtype] * 2)
    draft.pool.append(stacked)
    return last


STEPS = {
    unary: 14,
    binary: 16,
    power: 2,
    clip: 1,
    where: 3,
    cast: 5,
    transpose: 6,
    reshape: 6,
    unsqueeze: 2,
    expand: 2,
    tile: 1,
    slice_: 5,
    pad: 4,
    concat: 4,
    split: 2,
    triangle: 1,
    gather: 3,
    gather_elements: 1,
    scatter: 2,
    reduction: 8,
    running_sum: 1.5,
    order: 3,
    nonzero: 0.5,
    positions: 1,
    branch: 2,
    loop: 2,
}
