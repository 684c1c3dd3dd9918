"""Lowers to primitives as many nodes as can be without a look at tensor data, and finds each one's provider."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuep import errors
from gpuep.ir import guards
from gpuep.ir.builder import Builder
from gpuep.ir.dtypes import BOOL, INT32, INT64, Array
from gpuep.ir.fold import known_content
from gpuep.ir.graph import VIEWS, Value, is_weight, topological
from gpuep.ir.sizes import Size
from gpuep.model.inputs import Inputs, Knowledge, Tensors
from gpuep.model.placement import Place, Placer
from gpuep.ops.node import Node
from gpuep.ops.registry import Context, Expansion, Lowered, Opaque, Steered, TensorList, find
from gpuep.providers.kernels import NodeInfo, tensor_type

SEED = "\0seed"  # Names that start with NUL are gpuep's own.
_MOST_STEERING_ELEMENTS = 32


@dataclass(frozen=True)
class Weights:
    arrays: Mapping[str, Array]
    overridable: Collection[str] = ()


@dataclass(eq=False)
class Task:
    """What has to be done for one node on each run."""

    node: Node
    place: Place
    inputs: tuple[str, ...]
    results: dict[str, Lowered | None]  # By output. None where only running the node can tell.
    steered: bool = False
    is_question: bool = False  # Its result is what the node needs to know before it can be lowered.

    @property
    def is_primitive(self) -> bool:
        return not self.steered and self.place.kernel is None and self.place.group is None


class _Question(Exception):
    """The node has to wait for a value's content."""

    def __init__(self, name: str, value: Value) -> None:
        self.name, self.value = name, value


def function_of(node: Node) -> Callable[..., Any] | None:
    if function := find(node):
        return function
    from gpuep.model.schemas import schema_function  # Imports onnx.

    return schema_function(node)


def is_free(lowered: Lowered | None) -> bool:
    """Whether compiling has worked something out, so that no provider has to."""
    if isinstance(lowered, Value):
        return lowered.key is not None or lowered.primitive == "sizes" or 0 in lowered.shape
    if isinstance(lowered, TensorList):
        return all(map(is_free, lowered.elements))
    return lowered is not None and lowered.absent


def part_name(sequence: str, position: int) -> str:
    return f"\0{position} of {sequence}"


class Lowering(Context):
    """One pass over a stage's nodes, for one set of tensors."""

    def __init__(
        self, tensors: Tensors, weights: Weights, knowledge: Knowledge, placer: Placer, solved: Mapping[str, Size]
    ) -> None:
        self.builder = Builder()
        self.inputs = Inputs(self.builder, tensors, knowledge, solved)
        self.tensors, self.weights, self.knowledge, self.placer = tensors, weights, knowledge, placer
        self.values: dict[str, Lowered] = {}
        self.tasks: list[Task] = []
        self.settled: list[Node] = []  # Those that cost a run nothing.
        self.waiting: list[Node] = []
        self.answers: dict[Node, list[str]] = {}  # The tensors that a node has asked to read so far.
        self.outdated = False  # The stage has learnt more about its inputs, and is to be lowered again.
        self._accepted: set[Value] = set()
        self._seed = self.inputs.stand_in(SEED, (), np.dtype(np.uint64))

    def has(self, name: str) -> bool:
        return (
            name in self.values
            or name in self.tensors
            or name in self.weights.arrays
            or name in self.knowledge.constants
        )

    def value(self, name: str) -> Lowered:
        if name not in self.values:
            if name in self.tensors:
                self.values[name] = self.inputs.declare(name)
            elif name in self.knowledge.constants:
                self.values[name] = self._adopt(self.knowledge.constants[name])
            else:
                self.values[name] = self.builder.constant(self.weights.arrays[name], key=f"initializer {name}")
        return self.values[name]

    def _adopt(self, constant: Value) -> Value:
        """The same constant in this graph. It keeps its key, so providers do not store it twice."""
        own: dict[Value, Value] = {}
        for each in topological([constant]):
            if each.primitive == "constant":
                own[each] = self.builder.constant(each.attributes["array"], key=each.key)
            else:
                inputs = [own[operand] for operand in each.inputs]
                own[each] = self.builder.add(each.primitive, inputs, each.shape, each.dtype, **each.attributes)
        return own[constant]

    def lower(self, nodes: Sequence[Node]) -> None:
        pending = list(reversed(nodes))
        while pending:
            node = pending.pop()
            if node.op_type == "Constant" and not self.weights.arrays.keys().isdisjoint(node.outputs):
                continue
            if all(map(self.has, filter(None, node.inputs))):
                pending += reversed(self._lower(node))
            else:
                self.waiting.append(node)

    def _lower(self, node: Node) -> Sequence[Node]:
        """Returns the nodes that take its place, if any do."""
        try:
            results = self._call(node)
        except _Question as question:
            if not self._give_to_kernel(node, self.placer.home):
                self._ask(node, question)
            return ()
        except errors.GpuepError:
            if not self._give_to_kernel(node, len(self.placer.providers) - 1):
                raise
            return ()
        if results is None:
            place = self.placer.place(node, partial(self.describe, node), None)
            self._add(node, place, dict.fromkeys(filter(None, node.outputs)))
        elif not isinstance(results, Expansion | Steered):
            self._accept(node, results)
        elif self._give_to_kernel(node, self.placer.home):
            pass
        elif isinstance(results, Expansion):
            self.settled.append(node)
            return results.nodes
        elif all(map(self.has, node.captures)):
            self._add(node, Place(self.placer.home), dict.fromkeys(filter(None, node.outputs)), steered=True)
        else:
            self.waiting.append(node)
        return ()

    def _add(self, node: Node, place: Place, results: dict[str, Lowered | None], **kind: bool) -> None:
        inputs = (*node.inputs, *(node.captures if kind.get("steered") else ()))
        self.tasks.append(Task(node, place, tuple(filter(None, inputs)), results, **kind))

    def _give_to_kernel(self, node: Node, last_rank: int, outputs: Mapping[str, Lowered] | None = None) -> bool:
        if node.captures or not self.placer.has_kernel(node):
            return False
        place = self.placer.place(node, partial(self.describe, node, outputs), None)
        if place.rank <= last_rank:
            self._add(node, place, dict.fromkeys(filter(None, node.outputs)))
        return place.rank <= last_rank

    def _ask(self, node: Node, question: _Question) -> None:
        self.waiting.append(node)
        if steering := self._steering_inputs(question.value):
            self.knowledge.reads |= dict.fromkeys(steering)
            self.outdated = True
            return
        place = self._place(node, {question.name: question.value}, kernels=False)
        self._add(node, place, {question.name: question.value}, is_question=True)

    def _call(self, node: Node) -> dict[str, Lowered] | Expansion | Steered | None:
        arguments = [self.value(name) if name else None for name in node.inputs]
        if (function := function_of(node)) is None:
            return None
        self.node, self.builder.origins = node, (node.name,)
        self.answers.pop(node, None)
        while arguments and arguments[-1] is None:
            arguments.pop()
        try:
            results = function(self, *arguments, **node.attributes)
        except errors.GpuepError as error:
            raise type(error)(f"{node}: {error}") from None
        except (TypeError, ValueError, IndexError, KeyError, AttributeError, ArithmeticError) as error:
            try:
                inspect.signature(function).bind(self, *arguments, **node.attributes)
            except TypeError as mismatch:
                raise errors.InvalidGraph(f"{node} has the wrong inputs or attributes: {mismatch}") from None
            shapes = [
                f"{each.dtype}{guards.hints(each.shape)}" if isinstance(each, Value) else "what is no tensor"
                for each in arguments
                if each is not None
            ]
            raise errors.Fail(f"{node} cannot run on {', '.join(shapes)}: {error}") from error
        if isinstance(results, Expansion | Steered):
            return results
        results = [results] if isinstance(results, Lowered) else results
        outputs = {name: result for name, result in zip(node.outputs, results, strict=False) if name and result}
        if len(outputs) < sum(map(bool, node.outputs)):
            raise errors.InvalidGraph(f"{node} lists more outputs than the operator has")
        return outputs

    def _accept(self, node: Node, outputs: dict[str, Lowered]) -> None:
        # The primitives only move strings, so even constant ones are converted by a kernel.
        touched = (*outputs.values(), *(self.values.get(name) for name in node.inputs))
        has_text = any(isinstance(each, Value) and each.dtype.hasobject for each in touched)
        if has_text and self._give_to_kernel(node, len(self.placer.providers) - 1, outputs):
            return
        if all(map(is_free, outputs.values())):
            self.values |= outputs
            self.settled.append(node)
            return
        place = self._place(node, outputs)
        if place.kernel is not None and not all(isinstance(each, Value) for each in outputs.values()):
            self._add(node, place, dict.fromkeys(outputs))
            return
        self._add(node, place, {**outputs})
        self.values |= outputs
        if place.kernel is not None or place.rank != self.placer.home:
            for name in outputs:
                self.seal(name)

    def _place(self, node: Node, outputs: Mapping[str, Lowered], kernels: bool = True) -> Place:
        results = [value for value in _tensors(outputs.values()) if not is_free(value)]
        reached = topological(results, lambda value: value in self._accepted or is_weight(value))
        work = [value for value in reached if value not in self._accepted and value.primitive != "input"]
        place = self.placer.place(node, partial(self.describe, node, outputs), work, kernels)
        if place.kernel is None and place.rank == self.placer.home:
            self._accepted.update(work)
            if not work and {*_tensors(map(self.values.get, node.inputs))}.issuperset(results):
                return Place(place.rank)  # Handing a tensor on is no work that anyone has refused.
        return place

    def seal(self, name: str) -> None:
        """From now on a result is an input, so that no reader's plan takes over the work behind it."""

        def stand_in(name: str, value: Value) -> Value:
            return value if is_free(value) else self.inputs.stand_in(name, value.shape, value.dtype)

        lowered = self.values[name]
        if isinstance(lowered, Value):
            self.values[name] = stand_in(name, lowered)
        elif isinstance(lowered, TensorList):
            elements = (stand_in(part_name(name, at), element) for at, element in enumerate(lowered.elements))
            self.values[name] = TensorList(tuple(elements))

    def repeat(self, task: Task) -> None:
        """Lower a task again, on inputs that have been sealed since."""
        try:
            outputs = self._call(task.node)
        except _Question as question:
            outputs = {question.name: question.value}
        assert isinstance(outputs, dict) and outputs.keys() == task.results.keys()
        self.values |= outputs

    def describe(self, node: Node, outputs: Mapping[str, Lowered | None] | None = None) -> NodeInfo:
        weights = self.weights
        return NodeInfo(
            node.name,
            node.op_type,
            node.domain,
            node.opset,
            node.inputs,
            node.outputs,
            node.attributes,
            tuple(self._type(self.values.get(name)) for name in node.inputs),
            tuple(self._type((outputs or {}).get(name)) for name in node.outputs),
            {
                position: weights.arrays[name]
                for position, name in enumerate(node.inputs)
                if name in weights.arrays and name not in weights.overridable
            },
        )

    def _type(self, lowered: Lowered | None) -> str | None:
        if isinstance(lowered, Opaque):
            return "optional" if lowered.absent else _type_of(self.tensors[lowered.name])
        return (
            None
            if lowered is None
            else _type_of(list(lowered.elements) if isinstance(lowered, TensorList) else lowered)
        )

    def seed(self) -> Value:
        return self._seed

    def sizes(self, value: Value) -> list[Size]:
        return [int(entry) if isinstance(entry, np.generic) else entry for entry in self._content(value).flat]

    def array(self, value: Value) -> Array:
        content = self._content(value)
        if content.dtype == value.dtype:
            return content
        return np.array([guards.concrete(entry) for entry in content.flat], value.dtype).reshape(content.shape)

    def _content(self, value: Value) -> Array:
        answers = self.answers.setdefault(self.node, [])
        answers.append(name := f"\0read {len(answers)} for {self.node.outputs}")
        if name in self.tensors:
            answer = self.value(name)
            assert isinstance(answer, Value)
            value = answer
        if 0 in value.shape:
            return np.empty(guards.hints(value.shape), value.dtype)
        if (content := known_content(value)) is None:
            raise _Question(name, value)
        return content

    def _steering_inputs(self, value: Value) -> set[str]:
        """The inputs that a value follows from by shape arithmetic alone, which are cheaper to read than a result."""
        inputs = [value]
        if value.primitive != "input":
            reached = topological([value], lambda each: not _is_shape_arithmetic(each))
            if not all(each.key is not None or _is_shape_arithmetic(each) for each in reached):
                return set()
            inputs = [each for each in reached if each.primitive == "input"]
        names = {self.inputs.names[each] for each in inputs}
        return names if all(name in self.tensors for name in names) else set()


def _tensors(items: Iterable[Lowered | None]) -> list[Value]:
    flat = (value for each in items for value in (each.elements if isinstance(each, TensorList) else [each]))
    return [value for value in flat if isinstance(value, Value)]


def _type_of(content: Any) -> str:
    if isinstance(content, list):
        return f"seq({_type_of(content[0])})" if content and not isinstance(content[0], dict) else "seq"
    return "map" if isinstance(content, dict) else tensor_type(content.dtype)


def _is_shape_arithmetic(value: Value) -> bool:
    # Reading an input fixes its length, and a boolean one's content too, so these are read only as single numbers.
    varies = value.primitive == "input" and (value.dtype == BOOL or not isinstance(value.size, int))
    most = 1 if varies else _MOST_STEERING_ELEMENTS
    return (
        value.dtype in (INT32, INT64, BOOL)
        and value.rank <= 1
        and guards.hint(value.size) <= most
        and value.primitive in VIEWS | {"input", "sizes", "elementwise", "cast", "gather"}
    )
