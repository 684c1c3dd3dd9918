"""The inputs of one stage: which of their sizes are symbols, and how a later run finds the symbols' values."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from gpuep.ir import guards
from gpuep.ir.builder import Builder
from gpuep.ir.dtypes import INT32, INT64, DType
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size, evaluator, substitute, symbols
from gpuep.ops.registry import Opaque
from gpuep.plan.tensor import to_host

# What sizes are expected to be: numbers for fixed ones, and labels for those that vary.
Pattern = tuple[int | str | None, ...]
# Tensors by name; a sequence is a list, a map a dict, and an empty optional None.
Tensors = Mapping[str, Any]
Matcher = Callable[[Tensors], tuple[int, ...] | None]

_LARGEST_SYMBOL = 2**30  # Anything larger stands for "to the end".


@dataclass
class Knowledge:
    """What a stage is told about its inputs before it is lowered."""

    patterns: dict[str, Pattern] = field(default_factory=dict)  # Of shapes.
    # The tensors whose content steers the lowering, each with the pattern of that content if one is known.
    reads: dict[str, Pattern | None] = field(default_factory=dict)
    constants: dict[str, Value] = field(default_factory=dict)  # What earlier stages have worked out.
    typed: Collection[str] = ()  # Feeds whose type has been checked. A faulty model or kernel may change any other's.


@dataclass
class Assumptions:
    """What a compiled variant takes for granted about a run's tensors."""

    guards: guards.Guards
    shapes: dict[str, tuple[Size, ...]] = field(default_factory=dict)
    contents: dict[str, tuple[Size, ...]] = field(default_factory=dict)  # Of integer tensors that hold sizes.
    dtypes: dict[str, DType] = field(default_factory=dict)
    exact: dict[str, bytes] = field(default_factory=dict)
    absent: dict[str, bool] = field(default_factory=dict)  # For what is no tensor, whether it is an empty optional.
    # For each symbol: its tensor, whether it is in the content or the shape, its position there, and its sign.
    sources: list[tuple[str, bool, int, int]] = field(default_factory=list)

    def matcher(self) -> Matcher:
        """A function that gives the symbols' values for a run's tensors, or None if any assumption fails.

        Call it after compiling, since back ends add guards too.
        """
        shaped, counted, exact, absent = list(self.shapes), list(self.contents), self.exact, self.absent
        dtypes = list(self.dtypes.items())
        groups = [*self.shapes.values(), *self.contents.values()]
        lengths = [len(group) for group in groups]
        expected = evaluator([size for group in groups for size in group], list(self.guards.hints))
        sources = [
            (len(shaped) + counted.index(name) if is_content else shaped.index(name), position, sign)
            for name, is_content, position, sign in self.sources
        ]
        holds = self.guards.checker()

        @lru_cache(maxsize=1024)
        def solve(*observed: tuple[int, ...]) -> tuple[int, ...] | None:
            if [len(group) for group in observed] != lengths:
                return None
            sizes = tuple(observed[group][position] * sign for group, position, sign in sources)
            if not all(0 < size <= _LARGEST_SYMBOL for size in sizes) or not holds(sizes):
                return None
            return sizes if expected(*sizes) == tuple(number for group in observed for number in group) else None

        def match(tensors: Tensors) -> tuple[int, ...] | None:
            try:
                observed = [tensors[name].shape for name in shaped]
            except AttributeError:  # An optional that held a tensor is empty now.
                return None
            if dtypes and any(tensors[name].dtype != dtype for name, dtype in dtypes):
                return None
            if counted:
                observed += [tuple(to_host(tensors[name]).ravel().tolist()) for name in counted]
            if exact and any(_content(tensors[name]) != content for name, content in exact.items()):
                return None
            if absent and any((tensors[name] is None) != empty for name, empty in absent.items()):
                return None
            return solve(*observed)

        return match


def _content(tensor: Any) -> bytes:
    array = to_host(tensor)
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()


class Inputs:
    def __init__(self, builder: Builder, tensors: Tensors, knowledge: Knowledge, solved: Mapping[str, Size]) -> None:
        self.builder, self.tensors, self.knowledge, self.solved = builder, tensors, knowledge, solved
        self.assumptions = Assumptions(builder.guards)
        self.names: dict[Value, str] = {}  # For each input value, the tensor that it stands for.
        self._symbols: dict[Any, Size] = {}
        self._made: dict[str, Size] = {}

    def declare(self, name: str) -> Value | Opaque:
        tensor = self.tensors[name]
        if tensor is None or isinstance(tensor, list | dict):
            self.assumptions.absent[name] = tensor is None
            return Opaque(name, tensor is None)
        if name not in self.knowledge.typed:
            self.assumptions.dtypes[name] = tensor.dtype
        if name not in self.knowledge.reads:
            shape = self.assumptions.shapes[name] = self._sizes(name, tensor.shape, is_content=False)
            if 0 in shape:
                return self.builder.add("broadcast", (), shape, tensor.dtype)
            return self.stand_in(name, shape, tensor.dtype)
        self.assumptions.shapes[name] = tensor.shape
        array = to_host(tensor)
        if array.dtype not in (INT32, INT64):
            self.assumptions.exact[name] = _content(array)
            return self.builder.constant(array.copy())
        content = self.assumptions.contents[name] = self._sizes(name, array.ravel().tolist(), is_content=True)
        return self.builder.sizes(np.array(content, object).reshape(array.shape), array.dtype)

    def stand_in(self, name: str, shape: tuple[Size, ...], dtype: DType) -> Value:
        """An input for a tensor that will be there, with this shape, by the time that a plan reads it."""
        value = self.builder.input(shape, dtype)
        self.names[value] = name
        return value

    def _sizes(self, name: str, numbers: Any, is_content: bool) -> tuple[Size, ...]:
        pattern = (self.knowledge.reads if is_content else self.knowledge.patterns).get(name)
        if pattern is None or len(pattern) != len(numbers):
            pattern = (None,) * len(numbers)
        return tuple(
            number if number == label else self._size(number, label, (name, is_content, position))
            for position, (number, label) in enumerate(zip(numbers, pattern, strict=True))
        )

    def _size(self, number: int, label: int | str | None, source: tuple[str, bool, int]) -> Size:
        # 0 and -1 have meanings of their own in a shape.
        if number in (0, -1) or abs(number) > _LARGEST_SYMBOL:
            return number
        sign = 1 if number > 0 else -1
        # Equal labels only suggest equal sizes: the matcher checks every one.
        identity = (label, number) if isinstance(label, str) else source
        if identity not in self._symbols:
            symbol = self.builder.guards.new_symbol(abs(number))
            self.assumptions.sources.append((*source, sign))
            self._made[str(symbol)] = symbol
            solution = self.solved.get(str(symbol), symbol)
            if isinstance(solution, int) or all(each.text in self._made for each in symbols(solution)):
                solution = substitute(solution, self._made)
            else:
                solution = symbol
            self._symbols[identity] = (solution if guards.hint(solution) == abs(number) else symbol) * sign
        return self._symbols[identity]
