"""NonMaxSuppression."""

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel

_BLOCK = 128  # Candidates whose overlaps are computed together.
_FEW = 32
_INDEX, _LAST = 2**32 - 1, 2**63 - 2**32  # The low half of a sort key, and a key that follows all others.


def _geometry(boxes: Array, centered: bool) -> Array:
    """Five rows: the low corner, the high corner and the area."""
    first, second = boxes.T[:2], boxes.T[2:]
    if centered:
        low, high, sides = first - second / 2, first + second / 2, second
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
        sides = high - low
    return np.concatenate([low, high, sides[:1] * sides[1:]])


def _overlaps(one: Array, other: Array, threshold: Array) -> Array:
    """For each pair of boxes, whether their intersection over their union passes the threshold."""
    sides = np.minimum(one[2:4, ..., None], other[2:4, ..., None, :])
    sides -= np.maximum(one[:2, ..., None], other[:2, ..., None, :])
    np.maximum(sides, 0, out=sides)
    common = sides[0] * sides[1]
    union = one[4, ..., None] + other[4, ..., None, :]
    union -= common
    common /= union
    result: Array = common > threshold
    return result


def _sort_keys(scores: Array, candidates: Array) -> Array:
    """They put the best first, and the earlier of equals. Sorting them is far quicker than a stable argsort."""
    bits = (np.float32(0) - scores).view(np.int32)
    keys: Array = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | candidates
    return keys


def _select_together(geometry: Array, keys: Array, counts: Array, limit: int, threshold: Array) -> tuple[Array, Array]:
    """For classes with few candidates, all at once. Gives each kept box's place among the classes, and its index."""
    alive = np.arange(counts.max(initial=0)) < counts[:, None]
    table = np.full(alive.shape, _LAST)
    table[alive] = keys
    order = np.sort(table, axis=1) & _INDEX
    boxes = geometry.take(order, 1)
    spared = ~_overlaps(boxes, boxes, threshold)
    for step in range(alive.shape[1] - 1):
        alive[:, step + 1 :] &= spared[:, step, step + 1 :] | ~alive[:, step, None]
    alive &= alive.cumsum(axis=1) <= limit
    return alive.nonzero()[0], order[alive]


def _select(geometry: Array, order: Array, limit: int, threshold: Array) -> list[int]:
    kept: list[int] = []
    start = 0
    while start < order.size and len(kept) < limit:
        block = order[start : start + min(_BLOCK, max(2 * (limit - len(kept)), start, 16))]
        start += block.size
        if kept:
            block = block[~_overlaps(geometry.take(kept, 1), geometry.take(block, 1), threshold).any(axis=0)]
        boxes = geometry.take(block, 1)
        masks = np.packbits(_overlaps(boxes, boxes, threshold), axis=1, bitorder="little")
        content, width, suppressed = masks.tobytes(), masks.shape[1], 0
        for position, index in enumerate(block.tolist()):
            if not suppressed >> position & 1:
                kept.append(index)
                suppressed |= int.from_bytes(content[position * width : (position + 1) * width], "little")
    return kept[:limit]


def _suppress(geometry: Array, scores: Array, passing: Array, limit: int, threshold: Array) -> tuple[Array, Array]:
    """The classes and indices of one image's kept boxes."""
    cells = np.flatnonzero(passing)
    starts = cells.searchsorted(np.arange(len(scores) + 1) * scores.shape[1])
    counts = np.diff(starts)
    keys = _sort_keys(scores.take(cells), cells - (np.arange(len(scores)) * scores.shape[1]).repeat(counts))
    few = np.flatnonzero((counts > 0) & (counts <= _FEW))
    places, kept = _select_together(geometry, keys[(counts <= _FEW).repeat(counts)], counts[few], limit, threshold)
    labels, indices = [few[places]], [kept]
    for label in np.flatnonzero(counts > _FEW).tolist():
        order = np.sort(keys[starts[label] : starts[label + 1]]) & _INDEX
        indices.append(np.array(_select(geometry, order, limit, threshold), np.int64))
        labels.append(np.full_like(indices[-1], label))
    by_class = np.concatenate(labels).argsort(kind="stable")
    return np.concatenate(labels)[by_class], np.concatenate(indices)[by_class]


def non_max_suppression(center_point_box: int = 0) -> Kernel:
    def run(
        boxes: Array, scores: Array, most: Array | None = None, overlap: Array | None = None, floor: Array | None = None
    ) -> Array:
        if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
            raise InvalidArgument(
                "it takes boxes [batch, count, 4] and scores [batch, classes, count], "
                f"not {list(boxes.shape)} and {list(scores.shape)}"
            )
        limit, threshold = 0 if most is None else most.item(), np.array(0 if overlap is None else overlap.item(), "f4")
        if not 0 <= threshold <= 1:
            raise InvalidArgument(f"iou_threshold must be from 0 to 1, not {threshold}")
        selected = [np.zeros((0, 3), np.int64)]
        with np.errstate(all="ignore"):
            for batch, image in enumerate(scores.astype(np.float32, copy=False)):
                geometry = _geometry(boxes[batch].astype(np.float32, copy=False), bool(center_point_box))
                passing = image == image if floor is None else image > floor.reshape(())
                labels, indices = _suppress(geometry, image, passing, limit, threshold)
                selected.append(np.stack([np.full_like(labels, batch), labels, indices], axis=1))
        return np.concatenate(selected)

    return run
