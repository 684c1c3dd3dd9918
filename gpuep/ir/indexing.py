"""Views as arithmetic on indices."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from gpuep.ir.graph import VIEWS, Value
from gpuep.ir.sizes import (
    Atom,
    Expression,
    Operation,
    Shape,
    Size,
    Symbol,
    atoms,
    is_nonnegative,
    map_atoms,
    of,
    product,
    substitute,
    symbols,
    terms_of,
    total,
)

Index = tuple[Size, ...]
SIMPLE_VIEWS = VIEWS - {"concat"}  # Those with one input.


def variable(name: str, limit: Size) -> Size:
    """A loop variable."""
    return 0 if limit == 1 else of(Symbol(name, 0, limit))


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset. Coordinates that were split off one number join up again."""
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position

    def expand(atom: Atom) -> Size:
        is_remainder = isinstance(atom, Operation) and atom.name == "%"
        return atom.left - atom.left // atom.right * atom.right if is_remainder else of(atom)  # type: ignore[union-attr]

    def operations(size: Size) -> int:
        return sum(isinstance(atom, Operation) for atom in atoms(size))

    def subtractions(size: Size) -> int:
        return sum(coefficient < 0 for monomial, coefficient in terms_of(size) if monomial)

    # A quotient that does not cancel leaves a difference of huge terms, which would overflow in a kernel.
    joined = map_atoms(offset, expand)
    return (
        joined if operations(joined) < operations(offset) and subtractions(joined) <= subtractions(offset) else offset
    )


def unflatten(offset: Size, shape: Sequence[Size]) -> Index:
    """The coordinates of an offset that lies within the shape."""
    index: list[Size] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            index.append(0)
        elif all(size == 1 for size in shape[:axis]):
            index.append(offset)
        else:
            index.append(offset % shape[axis])
            offset //= shape[axis]
    return tuple(reversed(index))


def _reshaped(index: Index, shape: Shape, target: Shape) -> Index:
    """Runs of axes that hold the same elements are converted one by one, which keeps the others simple."""
    result: list[Size] = []
    start = 0
    for end in range(1, len(shape) + 1):
        count = product(shape[start:end])
        for stop in range(len(result), len(target) + 1):
            if product(target[len(result) : stop]) == count:
                result += unflatten(flatten(index[start:end], shape[start:end]), target[len(result) : stop])
                start = end
                break
    return (*result, *unflatten(flatten(index[start:], shape[start:]), target[len(result) :]))


def source_index(view: Value, index: Index) -> Index:
    """Where in its input a simple view finds an element."""
    source, settings = view.inputs[0], view.attributes
    match view.primitive:
        case "reshape":
            return _reshaped(index, view.shape, source.shape)
        case "transpose":
            return tuple(index[settings["order"].index(axis)] for axis in range(view.rank))
        case "broadcast":
            return tuple(0 if size == 1 else position for position, size in zip(index, source.shape, strict=True))
        case "slice":
            return tuple(s + i * step for s, i, step in zip(settings["starts"], index, settings["steps"], strict=True))
        case "pad":
            return tuple(position - before for position, before in zip(index, settings["before"], strict=True))
    space = source.rank - 2
    steps = zip(index[1:], settings["strides"], index[1 + space :], settings["dilations"], strict=False)
    return (index[0], *(position * stride + tap * dilation for position, stride, tap, dilation in steps), index[-1])


def view_index(view: Value, index: Index) -> Index:
    """The inverse of `source_index`, for a reshape or transpose."""
    if view.primitive == "reshape":
        return _reshaped(index, view.inputs[0].shape, view.shape)
    return tuple(index[axis] for axis in view.attributes["order"])


def inside_padding(pad: Value, index: Index) -> list[Size]:
    """Sizes that are all non-negative exactly where a pad shows its input."""
    margins = [
        margin
        for position, size, padded in zip(source_index(pad, index), pad.inputs[0].shape, pad.shape, strict=True)
        if size != padded
        for margin in (position, size - 1 - position)
    ]
    return [margin for margin in margins if not is_nonnegative(margin)]


@dataclass(frozen=True)
class Location:
    base: Value
    offset: Size
    margins: list[Size]  # The element is padding if any of these is negative.


def locate(value: Value, index: Index, stored: Container[Value] = ()) -> Location:
    """Follow simple views down to the value that holds an element."""
    margins = []
    while (
        value.primitive in SIMPLE_VIEWS
        and value not in stored
        and (value.key is None or value.primitive == "broadcast")
    ):
        if value.primitive == "pad":
            margins += inside_padding(value, index)
        value, index = value.inputs[0], source_index(value, index)
    return Location(value, flatten(index, value.shape), margins)


def stride(offset: Size, position: Size) -> Size | None:
    """How far an offset moves with a loop variable, if it moves evenly."""
    if not isinstance(position, Expression):
        return 0
    name = str(position)
    if any(isinstance(a, Operation) and any(s.text == name for s in symbols(of(a))) for a in atoms(offset)):
        return None
    return substitute(offset, {name: 1}) - substitute(offset, {name: 0})


def every_index(value: Value) -> Index:
    return tuple(variable(f"axis{axis}", size) for axis, size in enumerate(value.shape))


def as_strided(value: Value, stored: Container[Value] = ()) -> tuple[Value, Size, Shape] | None:
    """The base, offset and strides of a value that has them."""
    index = every_index(value)
    location = locate(value, index, stored)
    strides = [stride(location.offset, position) for position in index]
    known = tuple(step for step in strides if step is not None)
    if location.margins or len(known) < len(strides):
        return None
    return location.base, location.offset - total(i * step for i, step in zip(index, known, strict=True)), known


def without_reshape(value: Value) -> Value:
    """The value whose memory this one shares."""
    return value.inputs[0] if value.primitive == "reshape" and value.key is None else value
