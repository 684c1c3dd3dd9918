"""matmul and conv as one thing: a batch of matrix products whose left rows may be windows."""

from dataclasses import dataclass

from gpuep.codegen import scalars
from gpuep.codegen.writer import Writer
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import INT32, DType, arithmetic_type, is_float
from gpuep.ir.graph import Value
from gpuep.ir.indexing import Index, flatten
from gpuep.ir.sizes import Shape, Size


@dataclass(frozen=True)
class Product:
    value: Value
    batch: Shape
    rows: Shape
    left: Value  # [*batch, *rows, *taps, depth]
    right: Value  # [*batch, taps * depth, columns]

    @property
    def bias(self) -> tuple[Value, ...]:
        return self.value.inputs[2:]

    @property
    def columns(self) -> Size:
        return self.right.shape[-1]

    @property
    def sum_type(self) -> DType:
        dtype = self.left.dtype
        return arithmetic_type(dtype) if is_float(dtype) or dtype.itemsize >= 4 else INT32

    def finish(self, writer: Writer, batch: Index, row: Index, column: Size, total: str) -> None:
        """Add the bias to one sum, and run the rest of the kernel on it."""
        if self.value.primitive == "conv":  # Its batch, if it has one, is the groups.
            batch, column = (), flatten((*batch, column), (*self.batch, self.columns))
        element = writer.assign(total, self.value.dtype)
        for bias in self.bias:
            element = writer.assign(
                scalars.apply("add", [element, writer.read(bias, (column,))], bias.dtype), bias.dtype
            )
        writer.bind(self.value, element)
        writer.store_root((*batch, *row, column))


def padded_input(conv: Value) -> Value:
    return p.pad(conv.inputs[0], (0, *conv.attributes["before"], 0), (0, *conv.attributes["after"], 0))


def windows(conv: Value) -> Value:
    kernel = conv.inputs[1].shape[:-2]
    return p.window(padded_input(conv), kernel, conv.attributes["strides"], conv.attributes["dilations"])


def as_product(value: Value) -> Product:
    left, right = value.inputs[:2]
    if value.primitive == "matmul":
        return Product(value, value.shape[: right.rank - 2], value.shape[right.rank - 2 : -1], left, right)
    left, groups = windows(value), value.attributes["groups"]
    if groups == 1:
        return Product(value, (), value.shape[:-1], left, p.reshape(right, (-1, value.shape[-1])))
    left = p.move_axis(p.reshape(left, (*left.shape[:-1], groups, -1)), -2, 0)
    right = p.move_axis(p.reshape(right, (-1, groups, value.shape[-1] // groups)), 1, 0)
    return Product(value, (groups,), value.shape[:-1], left, right)
