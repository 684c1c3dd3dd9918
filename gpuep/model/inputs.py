"""The inputs of one stage: which of their sizes are symbols, and how a later run finds the symbols' values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from gpuep.ir import guards
from gpuep.ir.builder import Builder
from gpuep.ir.dtypes import INT32, INT64
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size, evaluator, substitute, symbols
from gpuep.plan.tensor import to_host

# What a tensor's shape is expected to be: numbers for fixed axes, and labels for those that vary.
Pattern = tuple[int | str | None, ...]
Tensors = Mapping[str, Any]

_LARGEST_SYMBOL = 2**30  # Anything larger stands for "to the end".


@dataclass
class Knowledge:
    """What a stage is told about its inputs before it is lowered."""

    patterns: dict[str, Pattern] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)  # Tensors whose content steers the lowering.
    answers: dict[tuple[Any, int], str] = field(default_factory=dict)  # For a node's n-th question, the tensor to read.


class Inputs:
    def __init__(self, builder: Builder, tensors: Tensors, knowledge: Knowledge, solved: Mapping[str, Size]) -> None:
        self.builder, self.tensors, self.knowledge, self.solved = builder, tensors, knowledge, solved
        self.names: dict[Value, str] = {}
        self._shaped: list[str] = []
        self._counted: list[str] = []  # Integer tensors whose elements are sizes.
        self._exact: dict[str, bytes] = {}
        self._shapes: list[tuple[Size, ...]] = []
        self._contents: list[tuple[Size, ...]] = []
        self._symbols: dict[Any, Size] = {}
        self._made: dict[str, Size] = {}
        self._sources: list[tuple[str, bool, int]] = []  # For each symbol: tensor, content or shape, and position.

    def declare(self, name: str) -> Value:
        tensor = self.tensors[name]
        self._shaped.append(name)
        if name in self.knowledge.reads:
            self._shapes.append(tensor.shape)
            array = to_host(tensor)
            if array.dtype not in (INT32, INT64):
                self._exact[name] = array.tobytes()
                return self.builder.constant(array.copy())
            content = [
                self._size(int(entry), None, (name, True, position)) for position, entry in enumerate(array.flat)
            ]
            self._counted.append(name)
            self._contents.append(tuple(content))
            return self.builder.sizes(np.array(content, object).reshape(array.shape), array.dtype)
        pattern = self.knowledge.patterns.get(name)
        if pattern is None or len(pattern) != len(tensor.shape):
            pattern = (None,) * len(tensor.shape)
        shape = tuple(
            size if size == label else self._size(size, label, (name, False, axis))
            for axis, (size, label) in enumerate(zip(tensor.shape, pattern, strict=True))
        )
        self._shapes.append(shape)
        value = self.builder.input(shape, tensor.dtype)
        if 0 in shape:
            return self.builder.add("broadcast", (), shape, tensor.dtype)
        self.names[value] = name
        return value

    def _size(self, number: int, label: int | str | None, source: tuple[str, bool, int]) -> Size:
        if not 0 < number <= _LARGEST_SYMBOL:
            return number
        # Equal labels only suggest equal sizes: `matcher` checks every axis.
        identity = (label, number) if isinstance(label, str) else source
        if identity not in self._symbols:
            symbol = self.builder.guards.new_symbol(number)
            self._sources.append(source)
            self._made[str(symbol)] = symbol
            solution = self.solved.get(str(symbol), symbol)
            if isinstance(solution, int) or all(each.text in self._made for each in symbols(solution)):
                solution = substitute(solution, self._made)
            else:
                solution = symbol
            self._symbols[identity] = solution if guards.hint(solution) == number else symbol
        return self._symbols[identity]

    def matcher(self) -> Callable[[Tensors], tuple[int, ...] | None]:
        """A function that gives the symbols' values for a run's tensors, or None if any assumption fails.

        Call it after compiling, since back ends add guards too.
        """
        shaped, counted, exact = self._shaped, self._counted, self._exact
        groups = [*self._shapes, *self._contents]
        lengths = [len(group) for group in groups]
        expected = evaluator([size for group in groups for size in group], list(self.builder.guards.hints))
        sources = [
            (len(shaped) + counted.index(name) if is_content else shaped.index(name), position)
            for name, is_content, position in self._sources
        ]
        holds = self.builder.guards.checker()

        @lru_cache(maxsize=1024)
        def solve(*observed: tuple[int, ...]) -> tuple[int, ...] | None:
            if [len(group) for group in observed] != lengths:
                return None
            sizes = tuple(observed[group][position] for group, position in sources)
            if not all(0 < size <= _LARGEST_SYMBOL for size in sizes) or not holds(sizes):
                return None
            return sizes if expected(*sizes) == tuple(number for group in observed for number in group) else None

        def match(tensors: Tensors) -> tuple[int, ...] | None:
            observed = [tensors[name].shape for name in shaped]
            if counted:
                observed += [tuple(to_host(tensors[name]).ravel().tolist()) for name in counted]
            if exact and any(to_host(tensors[name]).tobytes() != content for name, content in exact.items()):
                return None
            return solve(*observed)

        return match
