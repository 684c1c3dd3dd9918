"""Which convolutions and attentions go to cuDNN, and the tensors that describe each."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import BFLOAT16, FLOAT32, HALVES
from gpuep.ir.graph import Value
from gpuep.ir.simplify import unbroadcast
from gpuep.plan.steps import Claim, LibraryCall
from gpuep_cuda import cudnn_graphs
from gpuep_cuda.cudnn_graphs import ALIGNMENT, Attention, Convolution, Problem
from gpuep_cuda.epilogue import Epilogue, Reader, longest_chain
from gpuep_cuda.matmul import is_plain_product
from gpuep_cuda.vendor import Declined, Routine, Vendor, View, dense_strides, is_dense, laid_out

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice

# A mask this low swallows any score. cuDNN scales scores by log2(e) and subtracts the scaled peak with a fused
# multiply-add, which overflows for float32's lowest number and is exact only for a power of two.
_MASKED, _EXACTLY_MASKED = -(2.0**29), -(2.0**40)
_ONE_QUERY = "cuDNN gains nothing on one query, which is bound by reading the cache"


@dataclass(frozen=True)
class _Transposed:
    """An attention whose result is stored with its axes in this order."""

    operation: Attention
    order: tuple[int, ...]

    def __str__(self) -> str:
        return str(self.operation)


class Cudnn(Vendor):
    name = "cuDNN"
    detail_types = (Attention, Convolution, Epilogue, _Transposed)
    lock = threading.RLock()  # A handle serves one thread and one stream at a time.

    def __init__(self, architecture: int, precision: str) -> None:
        self._architecture, self._precision = architecture, precision

    def claim(self, value: Value, sole_reader: Reader) -> Claim | str | None:
        if value.primitive not in ("conv", "attention") or is_plain_product(value):
            return None
        try:
            claim = (self._convolution if value.primitive == "conv" else self._attention)(value, sole_reader)
            cudnn_graphs.frontend()
        except Declined as reason:
            return str(reason)
        return claim

    def _convolution(self, value: Value, sole_reader: Reader) -> Claim:
        dtype, settings = value.inputs[0].dtype, value.attributes
        if dtype not in (FLOAT32, *HALVES) or (dtype == BFLOAT16 and self._architecture < 80):
            raise Declined(f"cuDNN is not used for {dtype} convolutions on this card")
        if value.rank > 5:
            raise Declined("cuDNN convolves along at most three axes")
        if not all(isinstance(amount, int) for amount in (*settings["before"], *settings["after"])):
            raise Declined("the padding changes with the input's size")
        if (chain := longest_chain(value, sole_reader, (dtype,), lambda _: ("relu",))) is None:
            raise Declined(f"cuDNN stores the result of a {dtype} convolution only as {dtype}")
        image = laid_out(value.inputs[0], _is_packed)
        weights = laid_out(p.move_axis(value.inputs[1], -1, 0), _is_packed)
        epilogue, others = chain.epilogue(value)
        if not epilogue.bias and epilogue != Epilogue() and isinstance(features := value.shape[-1], int):
            # Every fused convolution that cuDNN has precompiled adds a bias.
            epilogue, others = replace(epilogue, bias=True), [value.builder.constant([0] * features, dtype), *others]
        geometry = (settings[name] for name in ("strides", "dilations", "before", "after"))
        return Claim(self.name, chain.result, (image, weights, *others), Convolution(epilogue, *geometry))

    def _attention(self, value: Value, sole_reader: Reader) -> Claim:
        query, dtype = value.inputs[0], value.inputs[0].dtype
        if dtype not in HALVES or self._architecture < 80:
            raise Declined("cuDNN's attention needs half precision and compute capability 8.0")
        if query.shape[2] == 1:
            raise Declined(_ONE_QUERY)
        if not all(
            isinstance(size, int) and size % 8 == 0 and size <= 256 for size in (query.shape[3], value.shape[3])
        ):
            raise Declined("cuDNN's attention needs a head size that is a multiple of 8, up to 256")
        link, order, stored = value, tuple(range(4)), None
        while True:
            if link.dtype == dtype:
                stored = link, order
            reader = sole_reader(link)
            if reader and reader.primitive == "transpose" and reader.attributes["order"][3] == 3:
                order = tuple(order[axis] for axis in reader.attributes["order"])
            elif not (reader and reader.primitive == "cast" and (link.dtype, reader.dtype) == (FLOAT32, dtype)):
                break
            link = reader
        if stored is None:
            raise Declined(f"cuDNN stores the result of a {dtype} attention only as {dtype}")
        operands = [laid_out(operand, _has_aligned_rows) for operand in value.inputs[:3]]
        operands += [_bias(mask, value.attributes["safe"]) for mask in value.inputs[3:]]
        details = _Transposed(Attention(value.attributes["scale"]), stored[1])
        return Claim(self.name, stored[0], tuple(operands), details)

    def describe(self, call: LibraryCall, views: Sequence[View]) -> Problem:
        details = call.claim.details
        if isinstance(details, Convolution):
            if not all(map(_is_packed, views)):
                raise Declined(f"cuDNN needs dense operands that are aligned to {ALIGNMENT} bytes")
            return Problem(*_convolution_tensors(details, views), tf32=self._precision == "tf32")
        *operands, result = views
        if not all(map(_has_aligned_rows, operands[:3])):
            raise Declined(f"cuDNN's attention needs dense rows that are aligned to {ALIGNMENT} bytes")
        if operands[0].shape[2] == 1:
            raise Declined(_ONE_QUERY)
        if not all(_is_packed(mask) and mask.shape[3] == operands[1].shape[2] for mask in operands[3:]):
            raise Declined("cuDNN needs a mask with an element for each key")
        strides = dense_strides(result.shape)
        back = [details.order.index(axis) for axis in range(4)]
        result = View(result.dtype, tuple(result.shape[axis] for axis in back), tuple(strides[axis] for axis in back))
        masks = [View(mask.dtype, mask.shape, dense_strides(mask.shape)) for mask in operands[3:]]
        return Problem(details.operation, (*map(_with_all_strides, operands[:3]), *masks, result))

    def routines(self, problem: Problem, device: CudaDevice) -> Iterator[Routine]:
        return cudnn_graphs.routines(problem, device)

    def version(self) -> int:
        return int(cudnn_graphs.frontend().backend_version())


def _bias(mask: Value, safe: bool) -> Value:
    """The mask, before it is broadcast, in float32 and in dense memory of its own. All layers share it."""
    mask = p.cast(unbroadcast(mask), FLOAT32)
    is_masked = p.apply("less", mask, _MASKED)
    if safe:  # A row of nothing but -inf has to give zeros.
        is_masked = p.apply("and", is_masked, p.apply("less", -math.inf, mask))
    return p.apply("where", is_masked, _EXACTLY_MASKED, mask)


def _is_packed(view: View) -> bool:
    return is_dense(view.shape, view.strides) and view.alignment >= ALIGNMENT


def _has_aligned_rows(view: View) -> bool:
    steps = [stride for size, stride in zip(view.shape[:3], view.strides, strict=False) if size != 1]
    aligned = all(step > 0 and step * view.dtype.itemsize % ALIGNMENT == 0 for step in steps)
    return aligned and view.strides[3] == 1 and view.alignment >= ALIGNMENT


def _with_all_strides(view: View) -> View:
    """cuDNN checks the stride of an axis of size 1 too, so it gets that of an outermost axis."""
    axes = list(zip(view.shape, view.strides, strict=True))
    outermost = max(size * stride for size, stride in axes if size != 1)
    return View(view.dtype, view.shape, tuple(outermost if size == 1 else stride for size, stride in axes))


def _convolution_tensors(conv: Convolution, views: Sequence[View]) -> tuple[Convolution, tuple[View, ...]]:
    """cuDNN names the channels second wherever they lie, and has no convolution along a single axis."""
    image, weights = views[0].shape, views[1].shape
    if len(image) == 3:
        image, weights = ((shape[0], 1, *shape[1:]) for shape in (image, weights))
        conv = Convolution(conv.epilogue, (1, *conv.strides), (1, *conv.dilations), (0, *conv.before), (0, *conv.after))
    axes = zip(image[1:], weights[1:], conv.strides, conv.dilations, conv.before, conv.after, strict=False)
    space = [(size + low + high - (taps - 1) * gap - 1) // step + 1 for size, taps, step, gap, low, high in axes]
    result, bias = (image[0], *space, weights[0]), (*[1] * (len(image) - 1), weights[0])
    shapes = [image, weights, *[bias] * conv.epilogue.bias, *[result] * conv.epilogue.residual, result]

    def channels_second(items: tuple[int, ...]) -> tuple[int, ...]:
        return (items[0], items[-1], *items[1:-1])

    dtype = views[0].dtype
    return conv, tuple(View(dtype, channels_second(shape), channels_second(dense_strides(shape))) for shape in shapes)
