"""Integer polynomials over symbols. They describe dynamic sizes, and the indices inside generated kernels.

`==` compares spelling. To ask a question about values, use `gpuep.ir.guards`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

OPERATIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max}


@dataclass(frozen=True)
class Symbol:
    """An unknown integer from `low` up to, but not including, `limit`. Only loop variables have a limit."""

    text: str
    low: int = 1
    limit: Size | None = None
    owner: Any = field(default=None, compare=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.text)


@dataclass(frozen=True)
class Operation:
    """What a polynomial cannot express. A divisor is always positive."""

    name: str
    left: Size
    right: Size

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def text(self) -> str:
        if self.name in ("min", "max"):
            return f"{self.name}({self.left}, {self.right})"
        return f"(({self.left}) {self.name} ({self.right}))"

    @cached_property
    def low(self) -> int | None:
        if self.name == "%":
            return 0
        left, right = lowest(self.left), lowest(self.right)
        if left is None or right is None:
            return (right if left is None else left) if self.name == "max" else None
        if self.name != "//" or isinstance(self.right, int):
            return OPERATIONS[self.name](left, right)
        return min(left, 0)


Atom: TypeAlias = Symbol | Operation
Monomial: TypeAlias = tuple[Atom, ...]


class Expression:
    """A sum of products of atoms, in a canonical order. Never a plain number: those stay `int`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError("a symbolic size has no truth value; use gpuep.ir.guards")

    def __repr__(self) -> str:
        return render(self, lambda atom: atom.text)

    def __add__(self, other: Size) -> Size:
        return _collect((*self.terms, *terms_of(other))) if isinstance(other, Size) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Size):
            return NotImplemented
        return _collect(
            (tuple(sorted(left + right, key=_text)), a * b) for left, a in self.terms for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]


Size: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Size, ...]
_text = operator.attrgetter("text")


def of(atom: Atom) -> Expression:
    return Expression((((atom,), 1),))


def as_atom(size: Size) -> Atom | None:
    if isinstance(size, Expression) and len(size.terms) == 1 and size.terms[0][1] == 1 == len(size.terms[0][0]):
        return size.terms[0][0][0]
    return None


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expression) else (((), size),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    return Expression(tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms_of(size))


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(left: Size, right: Size) -> Size:
    if is_nonnegative(right - left):
        return left
    return right if is_nonnegative(left - right) else of(Operation("min", left, right))


def maximum(left: Size, right: Size) -> Size:
    if is_nonnegative(right - left):
        return right
    return left if is_nonnegative(left - right) else of(Operation("max", left, right))


def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Long division: `size == quotient * divisor + rest`, where no term of the rest holds the divisor."""
    leading, factor = terms_of(divisor)[0]
    quotient: Size = 0
    while True:
        for monomial, coefficient in terms_of(size):
            if (
                coefficient
                and coefficient % factor == 0
                and all(monomial.count(a) >= leading.count(a) for a in leading)
            ):
                others = list(monomial)
                for atom in leading:
                    others.remove(atom)
                step = _collect([(tuple(others), coefficient // factor)])
                quotient, size = quotient + step, size - step * divisor
                break
        else:
            return quotient, size


def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    quotient, rest = _split(size, divisor)
    if isinstance(divisor, int):
        # A constant within [0, divisor) keeps most dividends provably non-negative, which C's division needs.
        carry = dict(terms_of(rest)).get((), 0) // divisor
        quotient, rest = quotient + carry, rest - carry * divisor
    elif not is_nonnegative(rest):
        quotient, rest = 0, size
    if rest == 0 or (is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest)):
        return quotient, rest
    if isinstance(divisor, int):
        # (32 i + j) // 64 is i // 2 when j < 32.
        for factor in sorted({math.gcd(coefficient, divisor) for _, coefficient in terms_of(rest)} - {1}, reverse=True):
            high, low = _split(rest, factor)
            if is_nonnegative(low) and is_nonnegative(factor - 1 - low):
                smaller = divisor // factor
                return quotient + high // smaller, high % smaller * factor + low
    remainder = of(Operation("%", rest, divisor))
    if isinstance(inner := as_atom(rest), Operation) and inner.name == "//":
        return quotient + inner.left // (inner.right * divisor), remainder
    return quotient + of(Operation("//", rest, divisor)), remainder


def lowest(size: Size) -> int | None:
    """A number that the size is never below, if one is easy to find."""
    result = 0
    for monomial, coefficient in terms_of(size):
        for atom in monomial:
            if coefficient < 0 or atom.low is None or (atom.low < 0 and len(monomial) > 1):
                return None
            coefficient *= atom.low
        result += coefficient
    return result


def _highest(atom: Atom) -> Size:
    """The atom's greatest value in terms of sizes alone; the atom itself if it is not bounded by a loop."""
    if isinstance(atom, Symbol):
        return of(atom) if atom.limit is None else atom.limit - 1
    if atom.name == "%":
        return atom.right - 1
    if atom.name == "//" and is_nonnegative(atom.left) and lowest(atom.left) is not None:
        return map_atoms(atom.left, _highest) // atom.right
    return atom.right if atom.name == "min" and any(s.limit is not None for s in symbols(atom.left)) else of(atom)


def is_nonnegative(size: Size) -> bool:
    """True only when that is proven for every value of the symbols."""
    if (low := lowest(size)) is not None:
        return low >= 0
    terms = terms_of(size)
    if any(atom.low is None or atom.low < 0 for monomial, _ in terms for atom in monomial):
        return False
    worst = total(
        coefficient * product(_highest(atom) if coefficient < 0 else of(atom) for atom in monomial)
        for monomial, coefficient in terms
    )
    if any(atom.low is None for monomial, _ in terms_of(worst) for atom in monomial):
        return False
    # Measured from each atom's lowest value, a polynomial with no negative coefficient cannot be negative.
    return all(coefficient >= 0 for _, coefficient in terms_of(map_atoms(worst, lambda a: of(a) + (a.low or 0))))


def map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    return total(coefficient * product(map(replace, monomial)) for monomial, coefficient in terms_of(size))


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace symbols, by name, and simplify."""

    def replace(atom: Atom) -> Size:
        if isinstance(atom, Symbol):
            return values.get(atom.text, of(atom))
        left, right = substitute(atom.left, values), substitute(atom.right, values)
        if atom.name in ("min", "max"):
            return (minimum if atom.name == "min" else maximum)(left, right)
        return left // right if atom.name == "//" else left % right

    return size if isinstance(size, int) else map_atoms(size, replace)


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom, nested ones too."""
    for monomial, _ in terms_of(size):
        for atom in monomial:
            yield atom
            if isinstance(atom, Operation):
                yield from atoms(atom.left)
                yield from atoms(atom.right)


def symbols(size: Size) -> Iterator[Symbol]:
    return (atom for atom in atoms(size) if isinstance(atom, Symbol))


def render(size: Size, render_atom: Callable[[Atom], str]) -> str:
    """Text that is valid in both C and Python, given that the atoms' is."""
    parts = []
    for monomial, coefficient in terms_of(size):
        factors = [render_atom(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        parts.append(("- " if coefficient < 0 else "+ ") + " * ".join(factors))
    text = " ".join(parts)
    return text[2:] if text[0] == "+" else "-" + text[2:]


def evaluator(sizes: Sequence[Size], names: Sequence[str]) -> Callable[..., tuple[int, ...]]:
    """A fast function from the values of the named symbols to those of the sizes. gpuep makes up every name."""
    function: Callable[..., tuple[int, ...]] = eval(
        f"lambda {', '.join(names)}: ({''.join(f'{size}, ' for size in sizes)})", {"min": min, "max": max}
    )
    return function
