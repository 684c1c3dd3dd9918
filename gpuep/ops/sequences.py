"""Sequences and optionals. A sequence whose length is known while compiling leaves no trace in the plan."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size, ceil_divide, total
from gpuep.ops.registry import GLUE, Context, Lowered, Opaque, Steered, TensorList, operator
from gpuep.ops.shapes import insert_axes

_MOST_PARTS = 64  # A longer split is steered by the host, since each part could cost a kernel of its own.


def checked_position(position: int, length: int, last: int) -> int:
    if not -length <= position <= last:
        raise InvalidArgument(f"position {position} is not in a sequence of {length} tensors")
    return position + length if position < 0 else position


def _position(context: Context, position: Value, length: int, last: int) -> int:
    (number,) = context.integers(position)
    return checked_position(number, length, last)


def _is_steered(sequence: Lowered) -> bool:
    if isinstance(sequence, Value) or (isinstance(sequence, Opaque) and sequence.absent):
        raise InvalidArgument("its first input must be a sequence")
    return isinstance(sequence, Opaque)


@operator("SequenceEmpty")
def empty(context: Context, *, dtype: int = 1) -> TensorList:
    return TensorList(())


@operator("SequenceConstruct")
def construct(context: Context, *elements: Value) -> TensorList:
    if len(dtypes := {str(element.dtype) for element in elements}) > 1:
        raise InvalidArgument(f"a sequence holds tensors of one type, not {' and '.join(sorted(dtypes))}")
    return TensorList(elements)


@operator("SequenceAt")
def at(context: Context, sequence: TensorList, position: Value) -> Value | Steered:
    if _is_steered(sequence):
        return Steered()
    return sequence.elements[_position(context, position, len(sequence.elements), len(sequence.elements) - 1)]


@operator("SequenceInsert")
def insert(context: Context, sequence: TensorList, x: Value, position: Value | None = None) -> TensorList | Steered:
    if _is_steered(sequence):
        return Steered()
    elements = sequence.elements
    index = _position(context, position, len(elements), len(elements)) if position else len(elements)
    return construct(context, *elements[:index], x, *elements[index:])


@operator("SequenceErase")
def erase(context: Context, sequence: TensorList, position: Value | None = None) -> TensorList | Steered:
    if _is_steered(sequence):
        return Steered()
    elements = sequence.elements
    index = _position(context, position or context.builder.constant(-1), len(elements), len(elements) - 1)
    return TensorList((*elements[:index], *elements[index + 1 :]))


@operator("SequenceLength")
def length(context: Context, sequence: TensorList) -> Value | Steered:
    return Steered() if _is_steered(sequence) else context.builder.sizes(len(sequence.elements))


@operator("ConcatFromSequence")
def concat(context: Context, sequence: TensorList, *, axis: int, new_axis: int = 0) -> Value | Steered:
    if _is_steered(sequence):
        return Steered()
    if not sequence.elements:
        raise InvalidArgument("the sequence is empty")
    return p.concat([insert_axes(each, [axis]) if new_axis else each for each in sequence.elements], axis)


def part_lengths(size: Any, split: Any) -> list[Any]:
    """`split` is the length of every part but the last, or a list of all the lengths."""
    if not isinstance(split, list):
        if not guards.less(0, split):
            raise InvalidArgument(f"parts cannot have the length {guards.hint(split)}")
        count = guards.concrete(ceil_divide(size, split))
        return [*[split] * (count - 1), size - split * (count - 1)][:count]
    if any(guards.less(length, 0) for length in split) or not guards.equal(total(split), size):
        raise InvalidArgument(f"cannot split {guards.hint(size)} elements into parts of {guards.hints(split)}")
    return split


def _part(x: Value, axis: int, start: Size, length: Size, keep: bool) -> Value:
    part = p.narrow(x, axis, start, length)
    return part if keep else p.reshape(part, p.with_size(x.shape, axis))


@operator("SplitToSequence")
def split_to_sequence(
    context: Context, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList | Steered:
    size = x.shape[p.normalize_axis(axis, x.rank)]
    lengths: Sequence[Size]
    if split is not None and split.rank:
        if not isinstance(split.size, int) or split.size > _MOST_PARTS:
            return Steered()
        lengths = part_lengths(size, context.sizes(split))
    else:
        (step,) = context.sizes(split) if split else [1]
        if isinstance(step, int) and step > 0 and not (isinstance(size, int) and size <= step * _MOST_PARTS):
            return Steered()
        if guards.less(step * _MOST_PARTS, size):
            return Steered()
        lengths = part_lengths(size, step)
    starts = accumulate(lengths, lambda start, length: start + length, initial=0)
    keep = bool(keepdims or split)
    return TensorList(tuple(_part(x, axis, *span, keep) for span in zip(starts, lengths, strict=False)))


@operator("Part", domain=GLUE)
def part(context: Context, x: Value, span: Value, *, axis: int, keep: bool) -> Value:
    start, length = context.sizes(span)
    return _part(x, axis, start, length if keep else 1, keep)


@operator("Optional")
def optional(context: Context, content: Lowered | None = None, *, type: Any = None) -> Lowered:
    return content or Opaque("", absent=True)


def _is_absent(content: Lowered | None) -> bool:
    return content is None or (isinstance(content, Opaque) and content.absent)


@operator("OptionalHasElement")
def has_element(context: Context, content: Lowered | None = None) -> Value:
    return context.builder.constant(not _is_absent(content))


@operator("OptionalGetElement")
def get_element(context: Context, content: Lowered) -> Lowered:
    if _is_absent(content):
        raise InvalidArgument("the optional is empty")
    return content
