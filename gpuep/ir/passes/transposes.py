"""Algebra of transposes, for the passes that move them."""

from collections.abc import Sequence

from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size, product

Order = tuple[int, ...]


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def transposition(value: Value) -> Order | None:
    """How a value reorders its operand's axes, if that is all it does.

    The builder spells a transpose that moves only axes of size 1 as a reshape.
    """
    if value.primitive == "transpose":
        order: Order = value.attributes["order"]
        return order
    if value.primitive != "reshape":
        return None
    shape = value.inputs[0].shape
    wide = [axis for axis, size in enumerate(shape) if size != 1]
    if len(shape) != value.rank or [shape[axis] for axis in wide] != [size for size in value.shape if size != 1]:
        return None
    units = [axis for axis in range(value.rank) if axis not in wide]
    return tuple((units if size == 1 else wide).pop(0) for size in value.shape)


def reshape_first(value: Value) -> Value:
    """A reshape of a transpose as a transpose of a reshape, which is possible when it merges only neighbours."""
    if value.primitive != "reshape" or value.inputs[0].primitive != "transpose":
        return value
    source, order = value.inputs[0].inputs[0], value.inputs[0].attributes["order"]
    wide = [axis for axis, size in enumerate(source.shape) if size != 1]
    runs: list[list[int]] = []  # Axes that the transpose keeps together.
    for axis in filter(wide.__contains__, order):
        if runs and wide.index(axis) == wide.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    places: list[int] = []  # For each axis of the result, the first axis of its run.
    covered: Size = 1
    for size in value.shape:
        places.append(places[-1] if not runs else -1 if size == 1 and not places else runs[0][0])
        covered = covered * size
        if runs and covered == product(source.shape[axis] for axis in runs[0]):
            runs, covered = runs[1:], 1
    if runs:
        return value
    stored = inverse(places)
    return p.transpose(p.reshape(source, [value.shape[axis] for axis in stored]), inverse(stored))
