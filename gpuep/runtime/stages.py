"""A model runs as a chain of stages, nearly always one. A stage ends where the host must read data or change provider.

Each stage keeps compiled variants, and a run takes the first whose guards hold.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuep import debug, errors
from gpuep.ir.dtypes import Array
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.graph import Graph, Value
from gpuep.ir.sizes import Size, evaluator
from gpuep.model.inputs import Knowledge, Tensors
from gpuep.model.lower import Lowering, Restart
from gpuep.ops.node import Node
from gpuep.providers.execution import Executable, ExecutionProvider

MOST_VARIANTS = 32
_read_numbers = itertools.count()


@dataclass(frozen=True)
class Setting:
    """What all the stages of a program share."""

    providers: Sequence[ExecutionProvider]
    initializers: Mapping[str, Array]
    allow_fallback: bool


@dataclass
class Variant:
    match: Callable[[Tensors], tuple[int, ...] | None]
    provider: ExecutionProvider
    nodes: list[Node]
    reasons: dict[Node, str]  # Why a node is not on the first provider.
    executable: Executable | None
    inputs: list[str]
    outputs: list[str]
    known: dict[str, Callable[..., Array]] = field(default_factory=dict)  # Outputs that follow from sizes alone.
    successor: "Stage | None" = None

    def run(self, tensors: dict[str, Any], sizes: tuple[int, ...]) -> None:
        if self.executable is not None:
            tensors.update(
                zip(self.outputs, self.executable.run([tensors[name] for name in self.inputs], sizes), strict=True)
            )
        for name, compute in self.known.items():
            tensors[name] = compute(*sizes)


def needed_nodes(nodes: Sequence[Node], wanted: Iterable[str], present: Callable[[str], bool]) -> list[Node]:
    missing = {name for name in wanted if not present(name)}
    kept = []
    for node in reversed(nodes):
        if not missing.isdisjoint(node.outputs):
            kept.append(node)
            missing.update(name for name in (*node.inputs, *node.captures) if name and not present(name))
    return kept[::-1]


class Stage:
    def __init__(self, setting: Setting, nodes: Sequence[Node], wanted: Sequence[str], knowledge: Knowledge) -> None:
        self.setting, self.nodes, self.wanted, self.knowledge = setting, nodes, wanted, knowledge
        self._variants: list[Variant] = []
        self._lock = threading.Lock()

    def select(self, tensors: Tensors) -> tuple[Variant, tuple[int, ...]]:
        variants = self._variants
        for variant in variants:
            if (sizes := variant.match(tensors)) is not None:
                return variant, sizes
        with self._lock:
            if self._variants is variants:
                variant = self._compile(tensors)
                assert variant.match(tensors) is not None
                self._variants = [variant, *variants[: MOST_VARIANTS - 1]]
        return self.select(tensors)

    def _compile(self, tensors: Tensors) -> Variant:
        """Give the stage to the first provider that gets anywhere; a later one takes only what the earlier refused."""
        reasons: dict[Node, str] = {}
        nodes = self.nodes
        for provider in self.setting.providers:
            with debug.timed("lowering"):
                lowering = self._lower(nodes, tensors, provider, reasons)
            exports = self._exports(lowering, provider)
            if not lowering.refused or any(
                value.key is None and value.primitive != "sizes" for value in exports.values()
            ):
                return self._variant(lowering, exports, provider, reasons)
            reasons = {node: f"{provider.name} {reason}" for node, reason in lowering.refused.items()}
            if not self.setting.allow_fallback:
                break
        listed = "; ".join(f"{node}: {reason}" for node, reason in reasons.items())
        advice = "" if self.setting.allow_fallback else ", and session.disable_cpu_ep_fallback is set"
        raise errors.Fail(f"some nodes cannot run on the chosen provider{advice}: {listed}")

    def _lower(
        self, nodes: Sequence[Node], tensors: Tensors, provider: ExecutionProvider, reasons: dict[Node, str]
    ) -> Lowering:
        names = {node.name for node in reasons}

        def refusal(node: Node, value: Value) -> str | None:
            return "belongs to an earlier provider" if names and node.name not in names else provider.refusal(value)

        solved: Mapping[str, Size] = {}
        while True:
            lowering = Lowering(tensors, self.setting.initializers, self.knowledge, refusal, solved)
            try:
                lowering.lower(nodes)
            except Restart:
                solved = {}
                continue
            if solved or not lowering.builder.guards.solved:
                return lowering
            solved = lowering.builder.guards.solved

    def _exports(self, lowering: Lowering, provider: ExecutionProvider) -> dict[str, Value]:
        """The values that the caller or a later stage needs. Constants are not passed on, but lowered again."""
        later = (name for node in lowering.waiting for name in (*node.inputs, *node.captures))
        names = [name for name in later if name in lowering.values and lowering.values[name].key is None]
        names += [name for name in self.wanted if lowering.has(name)]
        exports = {name: lowering.value(name) for name in names if name not in lowering.inputs.tensors}
        return exports | {
            f"\0read {next(_read_numbers)}": value for value in dict.fromkeys(lowering.questions.values())
        }

    def _variant(
        self, lowering: Lowering, exports: dict[str, Value], provider: ExecutionProvider, reasons: dict[Node, str]
    ) -> Variant:
        symbols = list(lowering.builder.guards.hints)
        known = {name: function for name, value in exports.items() if (function := _from_sizes(value, symbols))}
        computed = {name: value for name, value in exports.items() if name not in known}
        successor = self._successor(lowering, exports) if lowering.waiting else None
        host = {*self.wanted, *(successor.knowledge.reads if successor else ())}
        resident = frozenset(position for position, name in enumerate(computed) if name not in host)
        graph = Graph(lowering.builder, (), tuple(computed.values()), resident)
        inputs = tuple(value for value in graph.values() if value.primitive == "input")
        graph = Graph(graph.builder, inputs, graph.outputs, resident)
        debug.report("graph", lambda: f"# lowered\n{graph}\n")
        executable = provider.compile(graph) if computed else None
        names = [lowering.inputs.names[value] for value in inputs]
        return Variant(
            lowering.inputs.matcher(),
            provider,
            lowering.lowered,
            reasons,
            executable,
            names,
            list(computed),
            known,
            successor,
        )

    def _successor(self, lowering: Lowering, exports: dict[str, Value]) -> "Stage":
        answers = {
            question: next(name for name in reversed(exports) if exports[name] is value)
            for question, value in lowering.questions.items()
        }
        # Labels are only compared within a stage, so those of two stages must not meet by accident.
        patterns = {
            name: tuple(size if isinstance(size, int) else f"{id(self)} {size}" for size in value.shape)
            for name, value in (lowering.values | exports).items()
        }
        knowledge = Knowledge(
            self.knowledge.patterns | patterns,
            {
                *self.knowledge.reads,
                *answers.values(),
                *(name for name in exports if exports[name].primitive == "sizes"),
            },
            self.knowledge.answers | answers,
        )
        present = {*lowering.inputs.tensors, *exports}
        nodes = needed_nodes([*lowering.lowered, *lowering.waiting], self.wanted, present.__contains__)
        return Stage(self.setting, nodes, self.wanted, knowledge)


def _from_sizes(value: Value, symbols: list[str]) -> Callable[..., Array] | None:
    """A function of the symbols for a value that needs no device."""
    shape, dtype = evaluator(value.shape, symbols), value.dtype
    if value.size == 0:
        return lambda *sizes: np.empty(shape(*sizes), dtype)
    if value.primitive == "sizes":
        entries = evaluator(value.attributes["entries"], symbols)
        return lambda *sizes: np.array(entries(*sizes), dtype).reshape(shape(*sizes))
    if value.key is not None:
        array = evaluate_constant(value)
        return lambda *sizes: array.copy()
    return None
