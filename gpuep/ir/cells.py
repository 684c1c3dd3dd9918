"""One time step of a recurrent layer, written once for arrays and for values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Apply = Callable[..., Any]  # An elementwise function by name, on arrays or on values.

# Each takes `apply`, the operand, alpha and beta.
_ACTIVATIONS: dict[str, Callable[[Apply, Any, float, float], Any]] = {
    "relu": lambda apply, x, *_: apply("maximum", x, 0),
    "tanh": lambda apply, x, *_: apply("tanh", x),
    "sigmoid": lambda apply, x, *_: apply("sigmoid", x),
    "affine": lambda apply, x, alpha, beta: x * alpha + beta,
    "leakyrelu": lambda apply, x, alpha, _: apply("where", apply("less", x, 0), x * alpha, x),
    "thresholdedrelu": lambda apply, x, alpha, _: apply("where", apply("less", alpha, x), x, 0),
    "scaledtanh": lambda apply, x, alpha, beta: apply("tanh", x * beta) * alpha,
    "hardsigmoid": lambda apply, x, alpha, beta: apply("minimum", apply("maximum", x * alpha + beta, 0), 1),
    "elu": lambda apply, x, alpha, _: apply("where", apply("less", x, 0), apply("expm1", x) * alpha, x),
    "softsign": lambda apply, x, *_: x / (apply("abs", x) + 1),
    "softplus": lambda apply, x, *_: apply("maximum", x, 0) + apply("log1p", apply("exp", -apply("abs", x))),
}


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float = 0.0
    beta: float = 0.0


class Step(NamedTuple):
    """What a cell combines. Every entry has one element for each hidden unit."""

    inputs: Sequence[Any]  # For each gate, the projected input with its biases.
    sums: Sequence[Any]  # For each gate, the product of the hidden state and its weights.
    states: Sequence[Any]  # The hidden state, and an LSTM's memory.
    extras: Sequence[Any]  # An LSTM's three peepholes, or the bias of a GRU's last sum if the reset follows it.


@dataclass(frozen=True)
class Cell:
    """Gates are in ONNX's order: input, output, forget and candidate for LSTM; update, reset and candidate for GRU."""

    kind: Literal["rnn", "gru", "lstm"]
    activations: tuple[Activation, ...]
    clip: float | None = None
    coupled: bool = False  # An LSTM forgets as much as it takes in.
    resets_first: bool = False  # A GRU's last sum is of `reset_state`, so a step has two products in a row.

    @property
    def gates(self) -> int:
        return {"rnn": 1, "gru": 3, "lstm": 4}[self.kind]

    @property
    def first_gates(self) -> int:
        """How many gates have a sum of the hidden state itself."""
        return self.gates - self.resets_first

    @property
    def states(self) -> int:
        return 2 if self.kind == "lstm" else 1

    def _activate(self, apply: Apply, position: int, x: Any) -> Any:
        activation = self.activations[position]
        return _ACTIVATIONS[activation.name](apply, x, activation.alpha, activation.beta)

    def _gate(self, apply: Apply, position: int, x: Any) -> Any:
        if self.clip is not None:
            x = apply("minimum", apply("maximum", x, -self.clip), self.clip)
        return self._activate(apply, position, x)

    def reset_state(self, apply: Apply, step: Step) -> Any:
        return self._gate(apply, 0, step.inputs[1] + step.sums[1]) * step.states[0]

    def advance(self, apply: Apply, step: Step) -> list[Any]:
        """The next states."""
        inputs, sums, states, extras = step
        if self.kind == "rnn":
            return [self._gate(apply, 0, inputs[0] + sums[0])]
        if self.kind == "gru":
            update, last = self._gate(apply, 0, inputs[0] + sums[0]), sums[2]
            if not self.resets_first:
                last = self._gate(apply, 0, inputs[1] + sums[1]) * (last + extras[0])
            return [(1 - update) * self._gate(apply, 1, inputs[2] + last) + update * states[0]]

        def gate(position: int, memory: Any) -> Any:
            total = inputs[position] + sums[position]
            return self._gate(apply, 0, total + extras[position] * memory if extras else total)

        taken = gate(0, states[1])
        kept = 1 - taken if self.coupled else gate(2, states[1])
        memory = kept * states[1] + taken * self._gate(apply, 1, inputs[3] + sums[3])
        return [gate(1, memory) * self._activate(apply, 2, memory), memory]

    def run(
        self,
        apply: Apply,
        inputs: Sequence[Any],
        states: Sequence[Any],
        extras: Sequence[Any],
        multiply: Callable[[Any, int, int], list[Any]],
    ) -> list[Any]:
        """A whole step. `multiply(state, start, stop)` gives the sums of a range of gates."""
        sums = multiply(states[0], 0, self.first_gates)
        if self.resets_first:
            sums += multiply(self.reset_state(apply, Step(inputs, sums, states, extras)), self.first_gates, self.gates)
        return self.advance(apply, Step(inputs, sums, states, extras))
