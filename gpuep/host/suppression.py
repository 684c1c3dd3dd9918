"""NonMaxSuppression."""

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel

_BLOCK = 128  # Candidates whose overlaps are computed together.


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
    sides = np.minimum(one[2:4, :, None], other[2:4, None])
    sides -= np.maximum(one[:2, :, None], other[:2, None])
    np.maximum(sides, 0, out=sides)
    common = sides[0] * sides[1]
    union = one[4, :, None] + other[4]
    union -= common
    common /= union
    result: Array = common > threshold
    return result


def _by_score(scores: Array, candidates: Array) -> Array:
    """Best first, and the earlier of equals. One sort of packed keys is several times quicker than a stable argsort."""
    bits = (np.float32(0) - scores.take(candidates)).view(np.int32)
    keys: Array = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | candidates
    keys.sort()
    return keys & 0xFFFFFFFF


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
        scores = scores.astype(np.float32, copy=False)
        passing = scores == scores if floor is None else scores > floor.reshape(())
        selected = [np.zeros((0, 3), np.int64)]
        with np.errstate(all="ignore"):
            for batch, image in enumerate(boxes):
                geometry = _geometry(image.astype(np.float32, copy=False), bool(center_point_box))
                for label in np.flatnonzero(passing[batch].any(axis=1)).tolist():
                    order = _by_score(scores[batch, label], np.flatnonzero(passing[batch, label]))
                    kept = _select(geometry, order, limit, threshold)
                    selected.append(np.empty((len(kept), 3), np.int64))
                    selected[-1][:, :2], selected[-1][:, 2] = (batch, label), kept
        return np.concatenate(selected)

    return run
