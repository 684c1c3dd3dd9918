"""Finds the elementwise work after a matmul or conv that a library can do before it stores the result."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, HALVES, DType
from gpuep.ir.graph import Value
from gpuep.ir.indexing import as_strided
from gpuep.ir.passes.matching import number
from gpuep_cuda.vendor import is_dense, laid_out

Reader = Callable[[Value], Value | None]


@dataclass(frozen=True)
class Epilogue:
    """`activation(product + residual + bias)`. A call's operands are the two factors, the bias, then the residual."""

    bias: bool = False
    residual: bool = False
    activation: str | None = None

    def __str__(self) -> str:
        parts = ["bias"] * self.bias + ["residual"] * self.residual + [self.activation]
        return "".join(f"+{part}" for part in parts if part)


@dataclass(frozen=True)
class Chain:
    result: Value
    residual: Value | None = None
    activation: str | None = None

    def epilogue(self, product: Value) -> tuple[Epilogue, list[Value]]:
        """What to ask of the library, and the operands after the factors, which all have the result's type."""
        biases = [p.cast(bias, self.result.dtype) for bias in product.inputs[2:]]
        operands = [laid_out(bias, lambda view: is_dense(view.shape, view.strides)) for bias in biases]
        if self.residual is not None:
            operands.append(self.residual)
        return Epilogue(bool(biases), self.residual is not None, self.activation), operands


def longest_chain(
    product: Value, sole_reader: Reader, dtypes: Container[DType], activations: Callable[[DType], Container[str]]
) -> Chain | None:
    """`dtypes` are those that the library can store, and `activations` those that it has for each."""
    fitting = [
        chain
        for chain in _chains(product, sole_reader)
        if chain.result.dtype in dtypes
        and (chain.residual is None or chain.residual.dtype == chain.result.dtype)
        and (chain.activation is None or chain.activation in activations(chain.result.dtype))
    ]
    return fitting[-1] if fitting else None


def _chains(product: Value, sole_reader: Reader) -> Iterator[Chain]:
    """Every place at which the library might stop, the earliest first."""
    chain, link = Chain(product), product
    yield chain
    while reader := sole_reader(link):
        others = [operand for operand in reader.inputs if operand is not link]
        is_new = chain.activation is None
        if reader.primitive == "reshape" or _widens(reader):
            link = reader  # No place to stop: either is free in the kernel that reads it.
            continue
        if reader.primitive == "cast" and link.dtype == FLOAT32 and reader.dtype in HALVES:
            yield replace(chain, result=reader)
            if not reader.attributes.get("checked"):  # The model itself rounds here, not the option `precision`.
                return
            link = reader
            continue
        if reader.operation == "add" and is_new and chain.residual is None and others and _is_in_full(others[0]):
            chain = Chain(reader, others[0].inputs[0] if _widens(others[0]) else others[0])
        elif reader.operation == "maximum" and is_new and others and number(others[0]) == 0:
            chain = Chain(reader, chain.residual, "relu")
        elif reader.operation in ("gelu", "gelu_tanh") and is_new:
            chain = Chain(reader, chain.residual, reader.operation)
        else:
            return
        yield chain
        link = reader


def _widens(value: Value) -> bool:
    return value.primitive == "cast" and value.dtype == FLOAT32 and value.inputs[0].dtype in HALVES


def _is_in_full(value: Value) -> bool:
    """Whether it will lie in memory as the result does, at all sizes."""
    strided = as_strided(value.inputs[0] if _widens(value) else value)
    return strided is None or is_dense(value.shape, strided[2])
