"""Feeds at other sizes, and their names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuep.bench.report import Shapes
from gpuep.errors import InvalidArgument
from gpuep.runtime.metadata import NodeArg

Feed = Mapping[str, Any]


def shapes_of(feed: Feed) -> Shapes:
    return {name: list(value.shape) for name, value in feed.items() if hasattr(value, "shape")}


def labels(feeds: Sequence[Feed]) -> list[str]:
    """The shapes of as few inputs as tell the feeds apart."""
    shapes = list(map(shapes_of, feeds))
    found: list[list[str]] = [[] for _ in feeds]
    for name in dict.fromkeys(name for each in shapes for name in each):
        texts = [f"{name}={'x'.join(map(str, each.get(name, ())))}" for each in shapes]
        longer = [[*label, text] for label, text in zip(found, texts, strict=True)]
        if len(set(map(tuple, longer))) > len(set(map(tuple, found))) or (len(feeds) == 1 and not found[0]):
            found = longer
    if len(set(map(tuple, found))) < len(feeds):
        raise InvalidArgument("Two of the feeds have the same shapes. Each case of a sweep needs its own.")
    return [" ".join(label) or "no inputs" for label in found]


def with_batch(inputs: Sequence[NodeArg], feed: Feed, batch: int) -> Feed:
    """The feed with its rows repeated or dropped, on every first axis that is dynamic."""
    axes = next((axes for axes in _dynamic_axes(inputs, feed) if any(axis == 0 for _, axis in axes)), None)
    if axes is None:
        raise InvalidArgument("No input has a dynamic first axis, so the batch size cannot change.")
    if batch < 1:
        raise InvalidArgument(f"A batch size must be at least 1, not {batch}.")
    return _resized(feed, axes, batch)


def neighbours(inputs: Sequence[NodeArg], feed: Feed) -> Iterator[Feed]:
    """The feed with one dynamic axis longer by one, the last axis first. Not every such feed suits its model."""
    for axes in reversed(_dynamic_axes(inputs, feed)):
        name, axis = axes[0]
        yield _resized(feed, axes, feed[name].shape[axis] + 1)


def _dynamic_axes(inputs: Sequence[NodeArg], feed: Feed) -> list[list[tuple[str, int]]]:
    """Axes that change together: first axes, or those of one name, provided that they have one size."""
    dynamic = [
        (one.name, axis, declared, size)
        for one in inputs
        if isinstance(feed.get(one.name), np.ndarray)
        for axis, (declared, size) in enumerate(zip(one.shape or (), feed[one.name].shape, strict=False))
        if size and not isinstance(declared, int)
    ]
    batch_names = {declared for _, axis, declared, _ in dynamic if axis == 0 and declared}
    groups: dict[object, list[tuple[str, int]]] = {}
    for name, axis, declared, size in dynamic:
        key = 0 if axis == 0 or declared in batch_names else declared or axis
        groups.setdefault((key, size), []).append((name, axis))
    return list(groups.values())


def _resized(feed: Feed, axes: Sequence[tuple[str, int]], size: int) -> Feed:
    resized = dict(feed)
    for name, axis in axes:
        resized[name] = resized[name].take(range(size), axis, mode="wrap")
    return resized
