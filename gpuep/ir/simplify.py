"""Identities that the builder applies to every new value. None of them changes a result."""

from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size


def unbroadcast(value: Value) -> Value:
    return value.inputs[0] if value.primitive == "broadcast" else value


def simplify(value: Value) -> Value | None:
    rule = _RULES.get(value.primitive)
    return rule(value) if rule else None


def _reshape(value: Value) -> Value | None:
    (source,) = value.inputs
    add = value.builder.add
    if source.shape == value.shape:
        return source
    if source.primitive == "reshape":
        return add("reshape", source.inputs, value.shape, value.dtype)
    if source.primitive != "broadcast":
        return None
    small = source.inputs[0]
    kept = [(size, own) for size, own in zip(source.shape, small.shape, strict=True) if size != 1]
    if small.size == 1:
        shape: list[Size] = [1] * value.rank
    elif [size for size, _ in kept] == [size for size in value.shape if size != 1]:
        own_sizes = (own for _, own in kept)
        shape = [1 if size == 1 else next(own_sizes) for size in value.shape]
    else:
        return None
    return add("broadcast", (add("reshape", (small,), shape, value.dtype),), value.shape, value.dtype)


def _transpose(value: Value) -> Value | None:
    (source,) = value.inputs
    add = value.builder.add
    order = value.attributes["order"]
    moved = [axis for axis in order if source.shape[axis] != 1]
    if moved == sorted(moved):
        return add("reshape", (source,), value.shape, value.dtype)
    if source.primitive == "transpose" and not value.attributes.get("at_run_time"):
        combined = tuple(source.attributes["order"][axis] for axis in order)
        return add("transpose", source.inputs, value.shape, value.dtype, order=combined)
    if source.primitive == "broadcast":
        small = source.inputs[0]
        small = add("transpose", (small,), [small.shape[axis] for axis in order], value.dtype, order=order)
        return add("broadcast", (small,), value.shape, value.dtype)
    return None


def _broadcast(value: Value) -> Value | None:
    (source,) = value.inputs
    if source.shape == value.shape:
        return source
    if source.primitive == "broadcast":
        return value.builder.add("broadcast", source.inputs, value.shape, value.dtype)
    return None


def _slice(value: Value) -> Value | None:
    (source,) = value.inputs
    starts, steps = value.attributes["starts"], value.attributes["steps"]
    if source.shape == value.shape and all(start == 0 for start in starts) and all(step == 1 for step in steps):
        return source
    if source.primitive != "broadcast":
        return None
    small = source.inputs[0]
    kept = [size != 1 for size in small.shape]
    small = value.builder.add(
        "slice",
        (small,),
        [size if keep else 1 for size, keep in zip(value.shape, kept, strict=True)],
        value.dtype,
        starts=tuple(start if keep else 0 for start, keep in zip(starts, kept, strict=True)),
        steps=tuple(step if keep else 1 for step, keep in zip(steps, kept, strict=True)),
    )
    return value.builder.add("broadcast", (small,), value.shape, value.dtype)


def _unchanged(value: Value) -> Value | None:
    source = value.inputs[0]
    return source if (source.shape, source.dtype) == (value.shape, value.dtype) else None


def _compute_before_broadcast(value: Value) -> Value | None:
    """Work on what is repeated is done once, before it is repeated. This is what keeps an attention mask small."""
    sources = [unbroadcast(operand) for operand in value.inputs]
    shape = tuple(
        1 if all(source.shape[axis] == 1 for source in sources) else size for axis, size in enumerate(value.shape)
    )
    if shape == value.shape:
        return None
    builder = value.builder
    small = builder.add(
        value.primitive,
        [builder.broadcast(source, shape) for source in sources],
        shape,
        value.dtype,
        **value.attributes,
    )
    return builder.add("broadcast", (small,), value.shape, value.dtype)


def _cast(value: Value) -> Value | None:
    return _unchanged(value) or _compute_before_broadcast(value)


def uniform_content(value: Value) -> float | None:
    """The number in every element of a small constant, if there is just one."""
    source = unbroadcast(value)
    if source.primitive != "constant" or source.dtype == object or not 0 < source.stored <= 1024:
        return None
    array = source.attributes["array"]
    first: float = array.flat[0].item()
    return first if (array == array.flat[0]).all() else None


def _elementwise(value: Value) -> Value | None:
    function = value.attributes["function"]
    if function == "where" and (condition := uniform_content(value.inputs[0])) is not None:
        return value.inputs[1 if condition else 2]
    if function in ("multiply", "divide") and uniform_content(value.inputs[1]) == 1:
        return value.inputs[0]
    if function == "multiply" and uniform_content(value.inputs[0]) == 1:
        return value.inputs[1]
    return _compute_before_broadcast(value)


_RULES = {
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": _unchanged,
    "concat": _unchanged,
    "cast": _cast,
    "bitcast": _cast,
    "elementwise": _elementwise,
}
