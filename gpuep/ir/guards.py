"""Questions about symbolic sizes.

Each is answered for the sizes at hand. Unless the answer holds for all sizes it is recorded as a guard, and the
compiled graph then serves only sizes that give the same answer. So prefer arithmetic (`minimum`) to a question.
"""

import math
from collections.abc import Callable, Sequence

from gpuep.ir.sizes import (
    OPERATIONS,
    Atom,
    Expression,
    Size,
    Symbol,
    evaluator,
    is_nonnegative,
    of,
    substitute,
    symbols,
    terms_of,
)


class Guards:
    """The symbols of one graph, their values while it is compiled, and what has been assumed about them."""

    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        self._evaluated: dict[Expression, int] = {}
        self.nonnegative: dict[Size, None] = {}
        self.nonzero: dict[Size, None] = {}
        # Equalities solved for one symbol. Lowering again with them gives a graph that fuses better.
        self.solved: dict[str, Size] = {}

    def new_symbol(self, value: int) -> Expression:
        """A symbol that stands for any positive integer."""
        name = f"s{len(self.hints)}"
        self.hints[name] = value
        return of(Symbol(name, owner=self))

    def evaluate(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._evaluated:
            self._evaluated[size] = sum(factor * math.prod(map(self._atom, atoms)) for atoms, factor in size.terms)
        return self._evaluated[size]

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self.hints[atom.text]
        return OPERATIONS[atom.name](self.evaluate(atom.left), self.evaluate(atom.right))

    def assume_zero(self, size: Size) -> None:
        self.nonnegative[size] = self.nonnegative[-size] = None
        size = substitute(size, self.solved)
        for symbol in sorted(set(symbols(size)), key=lambda symbol: -int(symbol.text[1:])):
            sign = dict(terms_of(size)).get((symbol,))
            if sign not in (1, -1):
                continue
            solution = of(symbol) - size * sign
            if symbol not in symbols(solution) and is_nonnegative(solution - 1):
                update = {symbol.text: solution}
                self.solved = {name: substitute(old, update) for name, old in self.solved.items()} | update
                return

    def checker(self) -> Callable[[Sequence[int]], bool]:
        """A function that tells whether the symbols' values satisfy everything assumed so far."""
        nonnegative = evaluator(list(self.nonnegative), list(self.hints))
        nonzero = evaluator(list(self.nonzero), list(self.hints))

        def check(values: Sequence[int]) -> bool:
            try:
                return min(nonnegative(*values), default=0) >= 0 and all(nonzero(*values))
            except ZeroDivisionError:  # Another guard, the one that keeps this divisor positive, fails too.
                return False

        return check


def _owner(size: Expression) -> Guards:
    guards: Guards = next(symbols(size)).owner
    return guards


def hint(size: Size) -> int:
    """The present value, with no guard: for messages and for choices that affect speed alone."""
    if isinstance(size, int):
        return size
    return _owner(size).evaluate(size)


def hints(sizes: Sequence[Size]) -> list[int]:
    return [hint(size) for size in sizes]


def less(left: Size, right: Size) -> bool:
    margin = right - left - 1
    if isinstance(margin, int):
        return margin >= 0
    answer = hint(margin) >= 0
    assumed = margin if answer else -margin - 1
    if not is_nonnegative(assumed):
        _owner(margin).nonnegative[assumed] = None
    return answer


def equal(left: Size, right: Size) -> bool:
    if left == right:
        return True
    difference = left - right
    if isinstance(difference, int):
        return False
    if hint(difference) == 0:
        _owner(difference).assume_zero(difference)
        return True
    if not is_nonnegative(difference - 1) and not is_nonnegative(-difference - 1):
        _owner(difference).nonzero[difference] = None
    return False


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(equal, left, right))


def concrete(size: Size) -> int:
    """The present value. Every other value compiles again, so this is a last resort."""
    value = hint(size)
    equal(size, value)
    return value
