"""What the image operators share: the channels-last layout, and the geometry of a sliding kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.guards import hints
from gpuep.ir.sizes import Shape, Size, ceil_divide, maximum


def channels_last(x: Value) -> Value:
    return p.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return p.move_axis(x, -1, 1)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector laid along one axis of a tensor of this rank, ready to broadcast."""
    return p.reshape(vector, p.with_size((1,) * rank, axis, vector.size))


@dataclass(frozen=True)
class Geometry:
    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        """How far the dilated kernel reaches along each axis."""
        return tuple((taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True))


def split_padding(totals: Sequence[Size], auto_pad: str) -> tuple[Shape, Shape]:
    """Halves for the two ends. SAME_UPPER puts an odd element at the end, and everything else at the start."""
    smaller, larger = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def geometry(
    space: Sequence[Size],
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Geometry:
    """Fill in ONNX's defaults, and work out automatic padding."""
    rank = len(space)
    strides, dilations = tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InvalidArgument(f"auto_pad is NOTSET, VALID, SAME_UPPER or SAME_LOWER, not {auto_pad!r}")
    if not pads or auto_pad == "VALID":
        pads = (0,) * 2 * rank
    if {len(kernel), len(strides), len(dilations), len(pads) / 2} != {rank} or min((*strides, 1)) < 1:
        raise InvalidArgument(
            f"kernel {hints(kernel)}, strides {list(strides)}, dilations {list(dilations)} and pads {list(pads)} "
            f"do not fit {rank} spatial axes"
        )
    given = Geometry(tuple(kernel), strides, dilations, tuple(pads[:rank]), tuple(pads[rank:]))
    if not auto_pad.startswith("SAME"):
        return given
    totals = [
        maximum((ceil_divide(size, stride) - 1) * stride + span - size, 0)
        for size, stride, span in zip(space, strides, given.spans, strict=True)
    ]
    return Geometry(given.kernel, strides, dilations, *split_padding(totals, auto_pad))
