"""What the host does between plans: it counts the turns of loops, and keeps sequences as lists of tensors.

It never computes with a tensor: bodies, and even the joining of their results, run as stages of their own.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from gpuep.errors import InvalidArgument, InvalidGraph
from gpuep.ops.control import glue
from gpuep.ops.node import Node, Subgraph
from gpuep.ops.sequences import checked_position, part_lengths
from gpuep.plan.tensor import to_host
from gpuep.providers.execution import ExecutionProvider
from gpuep.runtime.steps import Execution, Table, move

_LARGEST_READ = 64  # Elements. A larger tensor is surely data, which belongs on the device.


class Body(Protocol):
    def run(self, tensors: Table, execution: Execution) -> list[Any]: ...

    def foresee(self, tensors: Table) -> list[tuple[list[int], np.dtype[Any]] | None]: ...


# Takes a graph; for some of its inputs, the outer tensor that they will resemble; and the outputs that the host reads.
MakeBody = Callable[[Subgraph, Mapping[str, str], Collection[str]], Body]


class Steering:
    """Subclasses are called with the execution, the tensors that the node's body captures, and the node's inputs."""

    def __init__(self, node: Node, make_body: MakeBody, provider: ExecutionProvider) -> None:
        self.node, self._make_body, self._provider = node, make_body, provider
        self._helpers: dict[str, Body] = {}

    def upload(self, content: Any) -> Any:
        """What every turn reads goes to the device once."""
        is_data = isinstance(content, np.ndarray) and content.size > _LARGEST_READ
        return move(content, self._provider) if is_data else content

    def turn(self, body: Body, tensors: Table, execution: Execution, number: int) -> list[Any]:
        outer = execution.turns
        execution.turns = (*outer, number)
        results = body.run(tensors, execution)
        execution.turns = outer
        return results

    def helper(self, execution: Execution, op_type: str, *inputs: Any, **attributes: Any) -> Any:
        """Run one of gpuep's own operators. Its attributes are the same on every call."""
        names = tuple(f"\0operand {position}" for position in range(len(inputs)))
        if op_type not in self._helpers:
            nodes = (glue(self.node, op_type, names, "\0result", **attributes),)
            self._helpers[op_type] = self._make_body(Subgraph(names, ("\0result",), nodes, ()), {}, ())
        return self.turn(self._helpers[op_type], dict(zip(names, inputs, strict=True)), execution, 0)[0]

    def join(self, execution: Execution, parts: Sequence[Any], axis: int) -> Any:
        """Pairwise, so that one small plan serves any number of parts."""
        if all(isinstance(part, np.ndarray) for part in parts):
            try:
                return np.concatenate(parts, axis, casting="no")
            except (ValueError, TypeError) as error:
                raise InvalidArgument(f"{self.node}: {error}") from None
        while len(parts) > 1:
            pairs = (parts[start : start + 2] for start in range(0, len(parts), 2))
            parts = [self.helper(execution, "Join", *pair, axis=axis) if pair[1:] else pair[0] for pair in pairs]
        return parts[0]

    def position(self, tensor: Any, length: int, last: int) -> int:
        try:
            return checked_position(int(self.scalar(tensor, "the position")), length, last)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.node}: {error}") from None

    def scalar(self, tensor: Any, role: str) -> Any:
        array = to_host(tensor)
        if not isinstance(array, np.ndarray) or array.size != 1:
            raise InvalidArgument(f"{self.node}: {role} must be a tensor of one element")
        return array.item()


class Loop(Steering):
    def __init__(self, node: Node, make_body: MakeBody, provider: ExecutionProvider) -> None:
        super().__init__(node, make_body, provider)
        graph: Subgraph = node.attributes["body"]
        self._inputs, self._carried = graph.inputs, len(graph.inputs) - 2
        self._ranks = (*graph.input_ranks, 0, 0)[:2]
        given = max(len(node.inputs) - 2, 0)
        if given != self._carried or len(graph.outputs) <= max(given, len(node.outputs) - 1):
            raise InvalidGraph(
                f"{node} carries {given} values and has {len(node.outputs)} outputs, which does not fit a body with "
                f"{len(graph.inputs)} inputs and {len(graph.outputs)} outputs"
            )
        scanned = graph.outputs[1 + self._carried :]
        lifts = [
            glue(node, "Lift", (name,), f"\0row {at} of {node.outputs}", axis=0) for at, name in enumerate(scanned)
        ]
        outputs = (*graph.outputs[: 1 + self._carried], *(lift.outputs[0] for lift in lifts))
        like = dict(zip(graph.inputs[2:], node.inputs[2:], strict=True))
        self._body = make_body(replace(graph, nodes=(*graph.nodes, *lifts), outputs=outputs), like, outputs[:1])

    def __call__(
        self, execution: Execution, captured: Table, count: Any = None, condition: Any = None, *carried: Any
    ) -> list[Any]:
        turns = min(execution.most_turns, 2**63 if count is None else self.scalar(count, "the trip count"))
        going = condition is None or self.scalar(condition, "the condition")
        captured = {name: self.upload(content) for name, content in captured.items()}
        captured[self._inputs[1]] = np.ones((1,) * self._ranks[1], np.bool_)

        def tensors(turn: int) -> Table:
            number = np.array(turn, np.int64, ndmin=self._ranks[0])
            return {**captured, self._inputs[0]: number, **dict(zip(self._inputs[2:], carried, strict=True))}

        rows: list[list[Any]] = []
        turn = 0
        while going and turn < turns:
            condition, *results = self.turn(self._body, tensors(turn), execution, turn)
            going, carried = self.scalar(condition, "the body's condition"), tuple(results[: self._carried])
            if scanned := results[self._carried :]:
                rows.append(scanned)
            turn += 1
        if rows or len(self.node.outputs) <= self._carried:
            return [*carried, *(self.join(execution, column, 0) for column in zip(*rows, strict=True))]
        try:
            forms = self._body.foresee(tensors(0))[1 + self._carried :]
        except InvalidArgument:  # The body does not suit these tensors, which may be why it is not run.
            forms = [None] * len(self.node.outputs)
        return [
            *carried,
            *(np.empty([0, *form[0][1:]], form[1]) if form else np.empty(0, np.float32) for form in forms),
        ]


class SequenceMap(Steering):
    def __init__(self, node: Node, make_body: MakeBody, provider: ExecutionProvider) -> None:
        super().__init__(node, make_body, provider)
        self._graph: Subgraph = node.attributes["body"]
        if (len(self._graph.inputs), len(self._graph.outputs)) != (len(node.inputs), len(node.outputs)):
            raise InvalidGraph(f"{node} and its body differ in their numbers of inputs or outputs")
        self._body = make_body(self._graph, {}, ())

    def __call__(self, execution: Execution, captured: Table, *inputs: Any) -> list[Any]:
        named = dict(zip(self._graph.inputs, inputs, strict=True))
        sequences = {name: content for name, content in named.items() if isinstance(content, list)}
        if len(lengths := {len(sequence) for sequence in sequences.values()}) != 1:
            raise InvalidArgument(f"{self.node} needs sequences of one length, not of {sorted(lengths)}")
        shared = {name: self.upload(content) for name, content in (captured | named).items()}
        rows = [
            self.turn(self._body, shared | {name: each[turn] for name, each in sequences.items()}, execution, turn)
            for turn in range(lengths.pop())
        ]
        return [[row[position] for row in rows] for position in range(len(self.node.outputs))]


class SequenceAt(Steering):
    def __call__(self, execution: Execution, captured: Table, sequence: list[Any], position: Any) -> list[Any]:
        return [sequence[self.position(position, len(sequence), len(sequence) - 1)]]


class SequenceInsert(Steering):
    def __call__(
        self, execution: Execution, captured: Table, sequence: list[Any], tensor: Any, position: Any = None
    ) -> list[Any]:
        if sequence and sequence[0].dtype != tensor.dtype:
            raise InvalidArgument(f"{self.node}: a sequence of {sequence[0].dtype} cannot take {tensor.dtype}")
        at = len(sequence) if position is None else self.position(position, len(sequence), len(sequence))
        return [[*sequence[:at], tensor, *sequence[at:]]]


class SequenceErase(Steering):
    def __call__(self, execution: Execution, captured: Table, sequence: list[Any], position: Any = None) -> list[Any]:
        at = self.position(np.array(-1) if position is None else position, len(sequence), len(sequence) - 1)
        return [[*sequence[:at], *sequence[at + 1 :]]]


class SequenceLength(Steering):
    def __call__(self, execution: Execution, captured: Table, sequence: list[Any]) -> list[Any]:
        return [np.array(len(sequence), np.int64)]


class ConcatFromSequence(Steering):
    def __call__(self, execution: Execution, captured: Table, sequence: list[Any]) -> list[Any]:
        axis = self.node.attributes["axis"]
        if not sequence:
            raise InvalidArgument(f"{self.node}: the sequence is empty")
        if self.node.attributes.get("new_axis"):
            sequence = [self.helper(execution, "Lift", element, axis=axis) for element in sequence]
        return [self.join(execution, sequence, axis)]


class SplitToSequence(Steering):
    def __call__(self, execution: Execution, captured: Table, tensor: Any, split: Any = None) -> list[Any]:
        axis, keep = self.node.attributes.get("axis", 0), split is not None or self.node.attributes.get("keepdims", 1)
        tensor, parts, start = self.upload(tensor), [], 0
        try:
            lengths = part_lengths(tensor.shape[axis], 1 if split is None else to_host(split).tolist())
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.node}: {error}") from None
        for length in lengths:
            parts.append(self.helper(execution, "Part", tensor, np.array([start, length]), axis=axis, keep=keep))
            start += length
        return [parts]


def create(node: Node, make_body: MakeBody, provider: ExecutionProvider) -> Callable[..., list[Any]]:
    kinds: dict[str, Any] = {kind.__name__: kind for kind in Steering.__subclasses__()}
    function: Callable[..., list[Any]] = kinds[node.op_type](node, make_body, provider)
    return function
