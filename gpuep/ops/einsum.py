"""Einsum, as transposes, sums and matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.builder import broadcast_shapes
from gpuep.ir.composites import widen
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size, product
from gpuep.ops.registry import Context, operator
from gpuep.ops.shapes import drop_axes

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    value: Value
    labels: list[str]

    def arrange(self, labels: Sequence[str]) -> Value:
        return p.transpose(self.value, [self.labels.index(label) for label in labels])


def _labels(term: str, rank: int) -> list[str]:
    """One label an axis. Those under an ellipsis are numbered from the right, as broadcasting aligns them."""
    head, ellipsis, tail = term.partition("...")
    hidden = rank - len(head) - len(tail)
    if hidden < 0 or (hidden and not ellipsis):
        raise InvalidArgument(f"the term {term!r} does not fit a tensor of rank {rank}")
    return [*head, *(f".{number}" for number in range(hidden, 0, -1)), *tail]


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    equation = "".join(equation.split())
    left, arrow, right = equation.partition("->")
    if not all(re.fullmatch(_TERM, term) for term in (*left.split(","), right)) or left.count(",") + 1 != len(ranks):
        raise InvalidArgument(f"{equation!r} is not an equation for {len(ranks)} inputs")
    inputs = [_labels(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    hidden = sum(not label.isalpha() for label in counts) if "..." in right else 0
    output = _labels(right, len(right.replace("...", "")) + hidden)
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise InvalidArgument(f"each output label of {equation!r} must be distinct and appear in an input")
    return inputs, output


def _diagonals(term: _Term) -> _Term:
    for label, count in Counter(term.labels).items():
        if count > 1:
            x, labels = term
            others = [axis for axis, each in enumerate(labels) if each != label]
            x = p.transpose(x, [*(axis for axis in range(x.rank) if axis not in others), *others])
            if not all(guards.equal(size, x.shape[0]) for size in x.shape[:count]):
                raise InvalidArgument(f"the axes labelled {label!r} differ in size")
            diagonal = p.gather(x, [p.iota(x.builder, x.shape[0])] * count)
            term = _Term(diagonal, [label, *(labels[axis] for axis in others)])
    return term


def _sum_except(term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    summed = p.cast(p.reduce("add", widen(term.value), axes), term.value.dtype) if axes else term.value
    return _Term(drop_axes(summed, axes), [label for label in term.labels if label in needed])


def _contract(left: _Term, right: _Term, needed: set[str]) -> _Term:
    left = _sum_except(left, {*needed, *right.labels})
    right = _sum_except(right, {*needed, *left.labels})
    sizes: dict[str, Size] = {}
    for term in (left, right):
        for label, size in zip(term.labels, term.value.shape, strict=True):
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
    batch = [label for label in left.labels if label in right.labels and label in needed]
    depth = [label for label in left.labels if label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def matrices(term: _Term, *groups: list[str]) -> Value:
        order = [label for group in (batch, *groups) for label in group]
        stretched = p.broadcast(term.arrange(order), [sizes[label] for label in order])
        return p.reshape(
            stretched, (*stretched.shape[: len(batch)], *(product(map(sizes.__getitem__, g)) for g in groups))
        )

    a, b = matrices(left, rows, depth), matrices(right, depth, columns)
    labels = [*batch, *rows, *columns]
    return _Term(p.reshape(p.matmul(a, b) if depth else a * b, [sizes[label] for label in labels]), labels)


@operator("Einsum")
def einsum(context: Context, *operands: Value, equation: str) -> Value:
    inputs, output = _parse(equation, [operand.rank for operand in operands])
    result, *rest = map(_diagonals, map(_Term, operands, inputs))
    while rest:
        term = rest.pop(0)
        result = _contract(result, term, {*output, *(label for later in rest for label in later.labels)})
    return _sum_except(result, output).arrange(output)
