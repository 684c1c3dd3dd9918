"""Values, and graphs of them. `gpuep.ir.primitives` says what each primitive means."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gpuep.ir.dtypes import DType
from gpuep.ir.sizes import Shape, Size, product

if TYPE_CHECKING:
    from gpuep.ir.builder import Builder

# Each element of a view is an element of an input, or padding, at a place that its index alone decides.
VIEWS = frozenset({"reshape", "transpose", "broadcast", "slice", "pad", "concat", "window"})


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor and the primitive that computes it. Values are immutable, and equal computations share one."""

    builder: Builder
    primitive: str
    inputs: tuple[Value, ...]
    attributes: dict[str, Any]
    shape: Shape
    dtype: DType
    origins: tuple[str, ...]  # The ONNX nodes that it came from.
    # Set when the value follows from constants alone: a name for its content, the same in every graph of a model.
    key: str | None = None
    stored: int = 0  # The number of elements in those constants.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def operation(self) -> str:
        """The name of an elementwise function, else that of the primitive."""
        name: str = self.attributes["function"] if self.primitive == "elementwise" else self.primitive
        return name

    def __repr__(self) -> str:
        return f"{self.operation}: {self.dtype}{list(self.shape)}"

    def __add__(self, other: Operand) -> Value:
        return self.builder.elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self + other

    def __sub__(self, other: Operand) -> Value:
        return self.builder.elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.elementwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self * other

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.elementwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.elementwise("divide", other, self)

    def __neg__(self) -> Value:
        return self.builder.elementwise("negative", self)


Operand = Value | Size | float


def topological(
    roots: Iterable[Value],
    is_leaf: Callable[[Value], bool] = lambda value: False,
    operands: Callable[[Value], Sequence[Value]] = lambda value: value.inputs,
) -> list[Value]:
    """Everything that the roots depend on, inputs first. Iterative, since graphs can be very deep."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if not is_leaf(value):
                stack.extend((operand, False) for operand in reversed(operands(value)))
    return order


def is_weight(value: Value) -> bool:
    """Whether a back end computes the value once and keeps it. What is large but trivial to generate is not kept."""
    return value.key is not None and value.primitive not in ("broadcast", "iota")


@dataclass(frozen=True)
class Graph:
    builder: Builder
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    # Positions of the outputs that the same provider reads next, which need not come back to the host.
    resident: frozenset[int] = field(default_factory=frozenset)

    @property
    def symbols(self) -> list[str]:
        return list(self.builder.guards.hints)

    def values(self) -> list[Value]:
        """The values of a run, in order. Weights are leaves."""
        return topological(self.outputs, is_weight)

    def users(self) -> dict[Value, list[Value | None]]:
        """The distinct readers of each value; None stands for the caller, who reads an output."""
        users: dict[Value, list[Value | None]] = {}
        for value in self.values():
            users[value] = []
            if not is_weight(value):
                for operand in dict.fromkeys(value.inputs):
                    users[operand].append(value)
        for output in dict.fromkeys(self.outputs):
            users[output].append(None)
        return users

    def __str__(self) -> str:
        numbers = {value: f"%{number}" for number, value in enumerate(self.values())}
        lines = []
        for value, number in numbers.items():
            if is_weight(value):
                content = value.attributes["array"].item() if value.primitive == "constant" and value.size == 1 else ""
                lines.append(f"{number} = weight({content}): {value.dtype}{list(value.shape)}")
                continue
            arguments = [numbers[operand] for operand in value.inputs]
            arguments += [f"{name}={setting}" for name, setting in value.attributes.items() if name != "function"]
            lines.append(f"{number} = {value.operation}({', '.join(arguments)}): {value.dtype}{list(value.shape)}")
        return "\n".join([*lines, f"return {', '.join(numbers[output] for output in self.outputs)}"])
