"""What the image operators share: the channels-last layout, and the geometry of a sliding kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.builder import Builder
from gpuep.ir.dtypes import INT64, DType
from gpuep.ir.graph import Value
from gpuep.ir.guards import hints, same_shape
from gpuep.ir.sizes import Shape, Size, ceil_divide, maximum


def channels_last(x: Value) -> Value:
    return p.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return p.move_axis(x, -1, 1)


def kernel_first(weights: Value) -> Value:
    """ONNX's [features, channels, *kernel] as [*kernel, channels, features]."""
    return p.transpose(weights, (*range(2, weights.rank), 1, 0))


def along(vector: Value, axis: int, rank: int) -> Value:
    """A vector laid along one axis of a tensor of this rank, ready to broadcast."""
    return p.reshape(vector, p.with_size((1,) * rank, axis, vector.size))


def ramp(builder: Builder, count: Size, axis: int, rank: int, dtype: DType = INT64) -> Value:
    """0, 1, ..., count - 1 along one axis."""
    return along(p.cast(p.iota(builder, count), dtype), axis, rank)


def repeat(x: Value, axis: int, times: Size) -> Value:
    """Each element along an axis, several times in a row."""
    size = x.shape[axis]
    copies = p.broadcast(p.reshape(x, p.with_size(x.shape, axis, size, 1)), p.with_size(x.shape, axis, size, times))
    return p.reshape(copies, p.with_size(x.shape, axis, size * times))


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

    def pad(self, x: Value, fill: float = 0) -> Value:
        """Pad a channels-last tensor."""
        return p.pad(x, (0, *self.before, 0), (0, *self.after, 0), fill)

    def windows(self, x: Value, fill: float = 0) -> Value:
        """[batch, *space, channels] gives [batch, *positions, *kernel, channels]."""
        return p.window(self.pad(x, fill), self.kernel, self.strides, self.dilations)

    def convolve(
        self, x: Value, weights: Value, bias: Value | None = None, groups: int = 1, dtype: DType | None = None
    ) -> Value:
        return p.conv(
            x,
            weights,
            bias,
            strides=self.strides,
            dilations=self.dilations,
            before=self.before,
            after=self.after,
            groups=groups,
            dtype=dtype,
        )


def split_padding(totals: Sequence[Size], auto_pad: str) -> tuple[Shape, Shape]:
    """Halves for the two ends. SAME_UPPER puts an odd element at the end, and everything else at the start."""
    smaller, larger = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def geometry(
    space: Sequence[Size],
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Geometry:
    """Fill in ONNX's defaults, and work out automatic padding."""
    rank = len(space)
    strides, dilations = tuple(strides) or (1,) * rank, tuple(dilations) or (1,) * rank
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise InvalidArgument(f"auto_pad is NOTSET, VALID, SAME_UPPER or SAME_LOWER, not {auto_pad!r}")
    if kernel_shape and not same_shape(kernel_shape, kernel):
        raise InvalidArgument(f"kernel_shape is {list(kernel_shape)}, but the weights have {hints(kernel)}")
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
