"""Lowers to primitives as many nodes as one provider can run without a look at tensor data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpuep import errors
from gpuep.ir import guards
from gpuep.ir.builder import Builder
from gpuep.ir.dtypes import INT32, INT64, Array
from gpuep.ir.fold import known_content
from gpuep.ir.graph import VIEWS, Value, is_weight, topological
from gpuep.ir.sizes import Size
from gpuep.model.inputs import Inputs, Knowledge, Tensors
from gpuep.ops.node import Node
from gpuep.ops.registry import Context, Expansion, find

SEED = "\0seed"  # Names that start with NUL are gpuep's own.
_MOST_STEERING_ELEMENTS = 32


class _Blocked(Exception):
    """The node has to wait for data."""


class Restart(Exception):
    """The stage knows more about its inputs now, and is to be lowered again."""


class Lowering(Context):
    """One pass over a stage's nodes, for one set of tensors."""

    def __init__(
        self,
        tensors: Tensors,
        initializers: Mapping[str, Array],
        knowledge: Knowledge,
        refusal: Callable[[Node, Value], str | None],
        solved: Mapping[str, Size],
    ) -> None:
        self.builder = Builder()
        self.inputs = Inputs(self.builder, tensors, knowledge, solved)
        self.initializers, self.knowledge, self.refusal = initializers, knowledge, refusal
        self.values: dict[str, Value] = {}
        self.lowered: list[Node] = []
        self.waiting: list[Node] = []
        self.refused: dict[Node, str] = {}
        self.questions: dict[tuple[Node, int], Value] = {}  # What the waiting nodes need to read.
        self._accepted: set[Value] = set()
        self._question_count = 0

    def has(self, name: str) -> bool:
        return name in self.values or name in self.inputs.tensors or name in self.initializers

    def value(self, name: str) -> Value:
        if name not in self.values:
            if name in self.inputs.tensors:
                self.values[name] = self.inputs.declare(name)
            else:
                self.values[name] = self.builder.constant(self.initializers[name], key=f"initializer {name}")
        return self.values[name]

    def lower(self, nodes: Sequence[Node]) -> None:
        pending = list(reversed(nodes))
        while pending:
            node = pending.pop()
            try:
                if not all(self.has(name) for name in node.inputs if name):
                    raise _Blocked
                results = self._call(node)
                if isinstance(results, Expansion):
                    pending += reversed(results.nodes)
                else:
                    self._accept(node, [results] if isinstance(results, Value) else results)
            except _Blocked:
                self.waiting.append(node)

    def _call(self, node: Node) -> Any:
        function = find(node)
        assert function is not None
        self.node, self._question_count, self.builder.origins = node, 0, (node.name,)
        arguments = [self.value(name) if name else None for name in node.inputs]
        while arguments and arguments[-1] is None:
            arguments.pop()
        try:
            return function(self, *arguments, **node.attributes)
        except errors.GpuepError as error:
            raise type(error)(f"{node}: {error}") from None
        except (TypeError, ValueError, IndexError, KeyError, AttributeError, ZeroDivisionError) as error:
            try:
                inspect.signature(function).bind(self, *arguments, **node.attributes)
            except TypeError as mismatch:
                raise errors.InvalidGraph(f"{node} has the wrong inputs or attributes: {mismatch}") from None
            shapes = [f"{each.dtype}{guards.hints(each.shape)}" for each in arguments if each is not None]
            raise errors.Fail(f"{node} cannot run on {', '.join(shapes)}: {error}") from error

    def _accept(self, node: Node, results: Sequence[Value | None]) -> None:
        outputs = {name: result for name, result in zip(node.outputs, results, strict=False) if name and result}
        if len(outputs) < sum(map(bool, node.outputs)):
            raise errors.InvalidGraph(f"{node} lists more outputs than the operator has")
        self._check(node, list(outputs.values()))
        self.values |= outputs
        self.lowered.append(node)

    def _check(self, node: Node, results: list[Value]) -> None:
        # Constants and shape arithmetic are worked out while compiling, whatever the provider can do.
        work = [value for value in results if value.key is None and value.primitive != "sizes"]
        fresh = topological(work, lambda value: value in self._accepted or is_weight(value))
        for value in fresh:
            if reason := self.refusal(node, value):
                self.refused[node] = reason
                raise _Blocked
        self._accepted.update(fresh)

    def seed(self) -> Value:
        return self.value(SEED)

    def sizes(self, value: Value) -> list[Size]:
        return [int(entry) if isinstance(entry, np.generic) else entry for entry in self._content(value).flat]

    def array(self, value: Value) -> Array:
        content = self._content(value)
        if content.dtype == value.dtype:
            return content
        return np.array([guards.concrete(entry) for entry in content.flat], value.dtype).reshape(content.shape)

    def _content(self, value: Value) -> Array:
        question = (self.node, self._question_count)
        self._question_count += 1
        if question in self.knowledge.answers:
            value = self.value(self.knowledge.answers[question])
        if (content := known_content(value)) is not None:
            return content
        if steering := self._steering_inputs(value):
            self.knowledge.reads |= steering
            raise Restart
        self._check(self.node, [value])
        self.questions[question] = value
        raise _Blocked

    def _steering_inputs(self, value: Value) -> set[str]:
        """The inputs that a value follows from by shape arithmetic alone, which are cheaper to read than a result."""
        if value.primitive == "input":
            return {self.inputs.names[value]}
        names = set()
        for each in topological([value], lambda each: not _is_shape_arithmetic(each)):
            if each.key is None and not _is_shape_arithmetic(each):
                return set()
            if each.primitive == "input":
                names.add(self.inputs.names[each])
        return names


def _is_shape_arithmetic(value: Value) -> bool:
    return (
        value.dtype in (INT32, INT64)
        and value.rank <= 1
        and guards.hint(value.size) <= _MOST_STEERING_ELEMENTS
        and value.primitive in VIEWS | {"input", "sizes", "elementwise", "cast", "gather"}
    )
