"""If, Loop and Scan. An If becomes the branch that it takes; the turns of a loop are steered by the host."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from gpuep import errors
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ops.node import Node, Subgraph
from gpuep.ops.registry import GLUE, Context, Expansion, Lowered, Steered, operator
from gpuep.ops.shapes import insert_axes
from gpuep.ops.slices import reverse_axis

_expansions: WeakKeyDictionary[Node, dict[bool, Expansion]] = WeakKeyDictionary()


def glue(parent: Node, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> Node:
    """A node of gpuep's own, which does a part of its parent's work."""
    return Node(parent.name, op_type, GLUE, 1, tuple(inputs), (output,), attributes)


def _expand(node: Node, case: bool, make: Callable[[], Sequence[Node]]) -> Expansion:
    """The same nodes every time, so that what is compiled for them is found again."""
    known = _expansions.setdefault(node, {})
    if case not in known:
        known[case] = Expansion(tuple(make()))
    return known[case]


def _copies(node: Node, sources: Sequence[str], targets: Sequence[str]) -> list[Node]:
    return [glue(node, "Same", [source], target) for source, target in zip(sources, targets, strict=False) if target]


@operator("If")
def branch(context: Context, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Expansion:
    node = context.node
    if not len(then_branch.outputs) == len(else_branch.outputs) == len(node.outputs):
        raise errors.InvalidGraph("each branch must have as many outputs as the node")
    if not guards.equal(condition.size, 1):
        raise errors.InvalidArgument(f"the condition has shape {guards.hints(condition.shape)}, and not one element")
    holds = bool(context.array(condition).item())
    taken = then_branch if holds else else_branch
    return _expand(node, holds, lambda: [*taken.nodes, *_copies(node, taken.outputs, node.outputs)])


@operator("Loop")
@operator("Loop", domain=GLUE)
@operator("SequenceMap")
def loop(context: Context, *inputs: Lowered | None, body: Subgraph) -> Steered:
    return Steered()


@operator("Scan")
def scan_batches(
    context: Context, lengths: Value | None, *inputs: Value, body: Subgraph, num_scan_inputs: int, directions: Any = ()
) -> Expansion:
    """Before opset 9 every tensor has a batch axis, and each of its entries is scanned on its own."""
    if lengths is not None:
        raise errors.NotImplemented("sequence_lens is not supported; export the model with opset 9 or later")
    node = context.node

    def make() -> list[Node]:
        names = tuple(f"\0entry {at} of {node.outputs}" for at in range(len(inputs) + len(node.outputs)))
        settings = {"body": body, "num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        inner = Node(node.name, "Scan", GLUE, 1, names[: len(inputs)], names[len(inputs) :], settings, node.captures)
        entry = Subgraph(inner.inputs, inner.outputs, (inner,), node.captures)
        settings = {"body": entry, "num_scan_inputs": len(inputs)}
        return [replace(inner, inputs=node.inputs[1:], outputs=node.outputs, attributes=settings)]

    return _expand(node, True, make)


@operator("Scan", since=9)
@operator("Scan", domain=GLUE)
def scan(
    context: Context,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Expansion:
    """A Loop whose body starts by taking one element of each scanned input."""
    node, states = context.node, len(inputs) - num_scan_inputs
    if not 0 <= states < len(inputs) == len(body.inputs) or not states <= len(node.outputs) <= len(body.outputs):
        raise errors.InvalidGraph("its inputs and outputs do not fit num_scan_inputs and those of its body")
    axes = scan_input_axes or [0] * num_scan_inputs
    lengths = [x.shape[p.normalize_axis(axis, x.rank)] for x, axis in zip(inputs[states:], axes, strict=True)]
    if not all(guards.equal(length, lengths[0]) for length in lengths):
        raise errors.InvalidArgument(f"the scanned inputs differ in length: {guards.hints(lengths)}")
    count, turn, going = (f"\0{role} of {node.outputs}" for role in ("count", "turn", "going"))
    stacks = [f"\0stack {at} of {node.outputs}" for at in range(len(node.outputs) - states)]

    def make() -> list[Node]:
        sources, directions = node.inputs[states:], scan_input_directions or [0] * num_scan_inputs
        elements = [
            glue(node, "Element", [source, turn], name, axis=axis, reverse=reverse)
            for source, name, axis, reverse in zip(sources, body.inputs[states:], axes, directions, strict=True)
        ]
        captures = (*sources, *node.captures)
        graph = Subgraph(
            (turn, going, *body.inputs[:states]), (going, *body.outputs), (*elements, *body.nodes), captures
        )
        carried = (count, "", *node.inputs[:states]), (*node.outputs[:states], *stacks)
        zeros = [0] * len(stacks)
        layouts = zip(
            stacks, node.outputs[states:], scan_output_axes or zeros, scan_output_directions or zeros, strict=True
        )
        return [
            glue(node, "Length", sources[:1], count, axis=axes[0]),
            Node(node.name, "Loop", GLUE, 1, *carried, {"body": graph}, captures),
            *(
                glue(node, "Arrange", [stack], name, axis=axis, reverse=reverse)
                for stack, name, axis, reverse in layouts
            ),
        ]

    return _expand(node, True, make)


@operator("Same", domain=GLUE)
def same(context: Context, x: Lowered) -> Lowered:
    return x


@operator("Length", domain=GLUE)
def length(context: Context, x: Value, *, axis: int) -> Value:
    return context.builder.sizes(x.shape[axis])


@operator("Element", domain=GLUE)
def element(context: Context, x: Value, turn: Value, *, axis: int, reverse: int) -> Value:
    if x.shape[axis] == 0:  # No turn is run, and only the shapes of the results are of interest.
        return p.full(context.builder, p.with_size(x.shape, axis), 0, x.dtype)
    return p.gather(x, [-1 - turn if reverse else turn], axis)


@operator("Arrange", domain=GLUE)
def arrange(context: Context, stack: Value, *, axis: int, reverse: int) -> Value:
    return p.move_axis(reverse_axis(stack, 0) if reverse else stack, 0, axis)


@operator("Lift", domain=GLUE)
def lift(context: Context, x: Value, *, axis: int) -> Value:
    return insert_axes(x, [axis])


@operator("Join", domain=GLUE)
def join(context: Context, *parts: Value, axis: int) -> Value:
    return p.concat(parts, axis)
