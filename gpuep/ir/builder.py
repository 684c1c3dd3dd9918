"""Makes values. Each one is simplified, folded where its content is known, and shared with its equals."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir.dtypes import BOOL, INT64, DType, is_integer
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.fold import SMALL, fold_sizes
from gpuep.ir.functions import COMPARISONS, is_defined
from gpuep.ir.graph import Operand, Value
from gpuep.ir.simplify import simplify
from gpuep.ir.sizes import Expression, Shape, Size, product

# A constant result may be this much larger than what it is made from. Beyond that it is computed on every run.
_GROWTH_FACTOR = 64
_GROWTH_ELEMENTS = 2**20
_MANY_ELEMENTS, _MOST_ELEMENTS = 2**30, 2**48  # Far below where 64-bit indices would wrap.
_MOST_AXES = 64  # As in numpy.


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _is_static(setting: Any) -> bool:
    return all(map(_is_static, setting)) if isinstance(setting, tuple) else not isinstance(setting, Expression)


def _check_limits(shape: Shape) -> None:
    sizes = guards.hints(shape)
    if len(shape) > _MOST_AXES:
        raise InvalidArgument(f"the result would have {len(shape)} axes, and gpuep's limit is {_MOST_AXES}")
    # Small tensors get no guard, which every new shape would have to check. One that grows large compiles again.
    if math.prod(filter(None, sizes)) >= _MANY_ELEMENTS and not guards.less(
        product(size for size in shape if size != 0), _MOST_ELEMENTS
    ):
        raise InvalidArgument(f"a tensor of shape {sizes} is beyond gpuep's limit of 2^48 elements")


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        size: Size = 1
        for other in sizes:
            if size == 1:
                size = other
            elif other == 1:
                continue
            elif guards.equal(size, other):
                size = other if isinstance(other, int) else size
            elif guards.hint(size) == 1 and guards.equal(size, 1):
                size = other
            elif not guards.equal(other, 1):
                raise InvalidArgument(f"shapes {' and '.join(str(guards.hints(s)) for s in shapes)} do not broadcast")
        result.append(size)
    return tuple(result)


class Builder:
    def __init__(self) -> None:
        self.guards = guards.Guards()
        self.origins: tuple[str, ...] = ()
        self._values: dict[Any, Value] = {}
        self._stored = 0  # The elements of all constants.

    def input(self, shape: Sequence[Size], dtype: DType) -> Value:
        return Value(self, "input", (), {}, tuple(shape), dtype, ())

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None, key: str | None = None) -> Value:
        """`key` names the content within its model, which spares hashing a large array."""
        array = np.asarray(content)
        if dtype is not None:
            with np.errstate(all="ignore"):
                array = array.astype(dtype, copy=False)
        if key is None or array.size <= SMALL:
            data = array.tolist() if array.dtype == object else hashlib.blake2b(array.tobytes()).digest()
            key = _digest(array.dtype.type, array.shape, data)
        if key not in self._values:
            attributes = {"array": array}
            self._values[key] = Value(self, "constant", (), attributes, array.shape, array.dtype, (), key, array.size)
            self._stored += array.size
        return self._values[key]

    def sizes(self, content: Any, dtype: DType = INT64) -> Value:
        """A small integer tensor from a size, or from nested lists of sizes."""
        array = np.array(content, dtype=object)
        entries = tuple(array.flat)
        if _is_static(entries):
            # Python's integers do not wrap, and a tensor's do.
            wrapped = np.array([int(entry) % 2**64 for entry in entries], np.uint64)
            return self.constant(wrapped.reshape(array.shape), dtype)
        return self.add("sizes", (), array.shape, dtype, entries=entries)

    def scalar(self, operand: Operand, dtype: DType) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Expression):
            return self.constant(operand, dtype)
        return self.sizes(operand, dtype) if is_integer(dtype) else self.add("cast", (self.sizes(operand),), (), dtype)

    def broadcast(self, value: Value, shape: Sequence[Size]) -> Value:
        """Stretch to a shape, which `broadcast_shapes` has checked."""
        sizes = (1,) * (len(shape) - value.rank) + value.shape
        # A size that is 1 only under a guard is spelled 1 from here on, so that kernels see the broadcast.
        sizes = tuple(
            1 if own == 1 or not guards.equal(own, size) else size for own, size in zip(sizes, shape, strict=True)
        )
        return self.add("broadcast", (self.add("reshape", (value,), sizes, value.dtype),), shape, value.dtype)

    def elementwise(self, function: str, *operands: Operand) -> Value:
        """Apply a function of `gpuep.ir.functions`. Operands broadcast, and numbers take the tensors' type."""
        conditions = 1 if function == "where" else 0
        dtypes = {operand.dtype for operand in operands[conditions:] if isinstance(operand, Value)}
        if len(dtypes) != 1:
            raise InvalidArgument(
                f"{function} needs operands of one type, not {' and '.join(sorted(map(str, dtypes)))}"
            )
        if not is_defined(function, dtype := dtypes.pop()):
            raise InvalidArgument(f"{function!r} is not defined on {dtype} tensors")
        values = [self.scalar(operand, dtype) for operand in operands]
        shape = broadcast_shapes(*(value.shape for value in values))
        inputs = [self.broadcast(value, shape) for value in values]
        return self.add("elementwise", inputs, shape, BOOL if function in COMPARISONS else dtype, function=function)

    def add(
        self, primitive: str, inputs: Sequence[Value], shape: Sequence[Size], dtype: DType, **attributes: Any
    ) -> Value:
        """The one way in for a computed value. The caller has checked the shapes; attributes are tuples and numbers."""
        # Emptiness is decided here, once, so that no kernel meets a size of 0.
        shape = tuple(size if guards.less(0, size) else guards.concrete(size) for size in shape)
        if any(isinstance(size, int) and size <= 0 for size in shape):
            if min(guards.hints(shape)) < 0:
                raise InvalidArgument(f"the result would have the negative shape {guards.hints(shape)}")
            primitive, inputs, attributes = "broadcast", (self.constant(np.zeros((1,) * len(shape), dtype)),), {}
        # repr tells -0.0 from 0.0 and finds NaN equal to itself.
        identity = (primitive, tuple(inputs), shape, dtype.type, repr(attributes))
        if identity not in self._values:
            _check_limits(shape)
            value = Value(self, primitive, tuple(inputs), attributes, shape, dtype, self.origins)
            self._values[identity] = simplify(value) or self._fold(value)
        return self._values[identity]

    def _fold(self, value: Value) -> Value:
        if not _is_static(value.shape):
            return value
        if any(operand.key is None for operand in value.inputs) or not _is_static(tuple(value.attributes.values())):
            return fold_sizes(value) or value
        count = guards.hint(product(value.shape))
        # A constant that is reached on many paths is stored only once.
        value.stored = min(self._stored, sum(operand.stored for operand in value.inputs))
        # The operands count too: the sum of a broadcast is small, but not the work for it.
        largest = max([count, *(guards.hint(operand.size) for operand in value.inputs)])
        if value.primitive not in ("broadcast", "iota") and largest > max(
            _GROWTH_ELEMENTS, _GROWTH_FACTOR * value.stored
        ):
            return value
        if value.attributes.get("at_run_time"):
            return value
        keys = [operand.key for operand in value.inputs]
        value.key = _digest(value.primitive, keys, value.shape, value.dtype.type, value.attributes)
        # A large constant waits until a back end asks for it, so that its intermediate forms never pile up in memory.
        if count <= SMALL and value.primitive != "broadcast":
            return self.constant(np.array(evaluate_constant(value)))
        return value
