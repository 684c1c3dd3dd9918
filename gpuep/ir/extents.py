"""How large the integers in a kernel's indices can get."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpuep.ir.graph import Value, is_weight
from gpuep.ir.sizes import Expression, Operation, Size, atoms, product


def extents(values: Iterable[Value]) -> set[Size]:
    """Sizes that bound every index into these values, and every step in working one out."""
    found: set[Size] = set()
    expressions: set[Expression] = set()
    for value in values:
        found.add(value.size)
        if is_weight(value):
            continue
        expressions.update(_expressions((value.shape, *value.attributes.values())))
        if value.primitive == "conv":  # Its padding is addressed, though it is never stored.
            shape, before, after = value.inputs[0].shape, value.attributes["before"], value.attributes["after"]
            padded = (size + low + high for size, low, high in zip(shape[1:], before, after, strict=False))
            found.add(product((shape[0], *padded, shape[-1])))
    # A small size may be the quotient of large ones, as a count of samples times one rate over another is.
    for atom in {atom for size in expressions for atom in atoms(size)}:
        if isinstance(atom, Operation):
            found |= {atom.left, -atom.left, atom.right, -atom.right}
    return found


def _expressions(setting: Any) -> Iterator[Expression]:
    if isinstance(setting, Expression):
        yield setting
    elif isinstance(setting, tuple):
        for part in setting:
            yield from _expressions(part)
