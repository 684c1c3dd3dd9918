"""How far a provider or precision is from a reference, and where it starts to diverge.

The model runs with its usual fusion. Each kernel's result is read back and compared with what numpy computes from
that kernel's definition, so no tensor has to exist in both programs under the same name or layout.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from gpuep.bench import peers
from gpuep.bench.accuracy import relative_error, tolerance_for
from gpuep.bench.contenders import as_source, open_session
from gpuep.bench.feeds import Feed
from gpuep.bench.tables import abridged
from gpuep.errors import Fail, GpuepError, InvalidArgument
from gpuep.ir.composites import decompose
from gpuep.ir.dtypes import FLOAT32, HALVES, Array
from gpuep.ir.evaluate import prepare
from gpuep.ir.graph import Value, topological
from gpuep.plan.trace import Span, Trace
from gpuep.plan.work import concrete, ranked_nodes
from gpuep.providers.factory import CPU
from gpuep.providers.notice import warn
from gpuep.runtime.options import RunOptions
from gpuep.runtime.session import InferenceSession

REFERENCES = ("numpy", "onnxruntime")


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float
    agrees: bool


@dataclass(frozen=True)
class KernelError:
    number: int  # Counts the kernels that were checked, from 1.
    name: str
    nodes: tuple[str, ...]
    error: float  # With all that it inherits from earlier kernels of its plan.
    own_error: float  # Given the operands that it really read.
    agrees: bool


@dataclass(frozen=True)
class NodeError:
    name: str
    op_type: str
    error: float


@dataclass(frozen=True)
class Comparison:
    provider: str
    precision: str
    against: str
    tolerance: float
    outputs: list[OutputError]
    kernels: list[KernelError]
    first_node: NodeError | None = None  # Sought only if onnxruntime disagrees although no kernel diverges.

    @property
    def agrees(self) -> bool:
        return all(output.agrees for output in self.outputs)

    @property
    def first_kernel(self) -> KernelError | None:
        return next((kernel for kernel in self.kernels if not kernel.agrees), None)

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so such an error is None."""

        def plain(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
            return {key: None if isinstance(it, float) and not math.isfinite(it) else it for key, it in pairs}

        first = self.first_kernel and asdict(self.first_kernel, dict_factory=plain)
        return {"agrees": self.agrees, "first_kernel": first, **asdict(self, dict_factory=plain)}

    def __str__(self) -> str:
        worst = max((output.error for output in self.outputs), default=0)
        line = (
            f"{self.provider} in {self.precision} {'agrees with' if self.agrees else 'differs from'} {self.against}: "
            f"the worst relative error is {worst:.1e}, and the tolerance {self.tolerance:.1e}."
        )
        if kernel := self.first_kernel:
            cause = "its own" if kernel.own_error > kernel.error / 2 else "mostly inherited"
            line += (
                f" The first kernel to diverge is number {kernel.number}, {kernel.name}, for {abridged(kernel.nodes)}."
                f" Its error of {kernel.error:.1e} is {cause}."
            )
        elif node := self.first_node:
            line += f" The first node to differ is {node.name} ({node.op_type}), by {node.error:.1e}."
        elif self.kernels:
            line += f" None of the {len(self.kernels)} kernels diverges from its definition."
        return line


def compare(
    model: Any, session: InferenceSession, feed: Feed, against: str = "numpy", tolerance: float | None = None
) -> Comparison:
    """Compare a session of `model` with numpy or onnxruntime in float32."""
    if against not in REFERENCES:
        raise InvalidArgument(f"Unknown reference {against!r}. The references are {', '.join(REFERENCES)}.")
    source, seeded = as_source(model), RunOptions(seed=0)
    session.explain(feed)  # A policy that measures decides now, and not under watch.
    provider = session.get_providers()[0]
    precision = "fp32" if provider == CPU else session.get_provider_options()[provider]["precision"]
    checker = _Checker(precision, tolerance)
    with Trace(inspect=checker.inspect).watch():
        actual = session.run(None, feed, seeded)
    if against == "numpy":
        expected = open_session(source, (CPU, {})).run(None, feed, seeded)
    else:
        expected = _run_onnxruntime(source, feed)
    allowed = tolerance_for(precision, expected) if tolerance is None else tolerance
    errors = zip(session.get_outputs(), map(relative_error, actual, expected), strict=True)
    outputs = [OutputError(output.name, error, error <= allowed) for output, error in errors]
    found = Comparison(provider, precision, against, allowed, outputs, checker.kernels)
    if against == "onnxruntime" and not found.agrees and not found.first_kernel:
        try:
            return replace(found, first_node=_first_node(source, feed, allowed))
        except Exception as error:  # Protobuf's limit of 2 GB, for one.
            warn(f"The nodes could not be compared one by one: {error}")
    return found


class _Checker:
    def __init__(self, precision: str, tolerance: float | None) -> None:
        self.kernels: list[KernelError] = []
        self._precision, self._tolerance = precision, tolerance
        self._actual: dict[Value, Array] = {}
        self._exact: dict[Value, Array] = {}
        self._has_computed = False
        self._decompose = cache(decompose)

    def inspect(self, value: Value, array: Array, span: Span | None) -> None:
        if value in self._exact or (span is None and self._has_computed):  # Another plan, or a loop's next turn.
            self._actual, self._exact = {}, {}
        self._has_computed = span is not None
        if span is None or any(each.primitive == "custom" for each in span.values):  # A plugin's has no definition.
            self._actual[value] = self._exact[value] = array
            return
        own_error, _ = self._check(value, array, self._actual, span.sizes)
        error, self._exact[value] = self._check(value, array, self._exact, span.sizes)
        self._actual = dict(_revealed(value, array, span.sizes)) | self._actual | {value: array}
        nodes = tuple(ranked_nodes(span.values, span.nodes, span.sizes))
        allowed = tolerance_for(self._precision, [array]) if self._tolerance is None else self._tolerance
        self.kernels.append(KernelError(len(self.kernels) + 1, span.name, nodes, error, own_error, error <= allowed))

    def _check(
        self, value: Value, array: Array, known: Mapping[Value, Array], sizes: Mapping[str, int]
    ) -> tuple[float, Array]:
        try:
            with np.errstate(all="ignore"):
                expected = self._evaluate(value, known, sizes)
        except InvalidArgument:  # An index that an earlier kernel got wrong.
            return math.inf, array
        return relative_error(array, expected), expected

    def _evaluate(self, root: Value, known: Mapping[Value, Array], sizes: Mapping[str, int]) -> Array:
        def operands(value: Value) -> Sequence[Value]:
            return [plain] if (plain := self._decompose(value)) is not None else value.inputs

        arrays: dict[Value, Array] = {}
        for value in topological([root], known.__contains__, operands):
            if value in known:
                arrays[value] = known[value]
            elif (plain := self._decompose(value)) is not None:
                arrays[value] = arrays[plain]
            else:
                # Under a half precision the reference stays in float32, so that the rounding shows.
                widens = self._precision in ("fp16", "bf16") and value.dtype in HALVES and value.primitive != "bitcast"
                inputs = [arrays[operand] for operand in value.inputs]
                if value.primitive == "bitcast":
                    inputs = [inputs[0].astype(value.inputs[0].dtype)]
                wide = replace(value, dtype=FLOAT32) if widens else value
                arrays[value] = prepare(wide, lambda size: concrete((size,), sizes)[0])(*inputs)
        return arrays[root]


def _revealed(value: Value, array: Array, sizes: Mapping[str, int]) -> Iterator[tuple[Value, Array]]:
    """A stored value, and those that it is a mere rearrangement of: a later kernel's definition may read those."""
    yield value, array
    source = value.inputs[0] if value.inputs else value
    shape = concrete(source.shape, sizes)
    if value.primitive == "reshape" or (
        value.primitive == "cast" and source.dtype in HALVES and value.dtype == FLOAT32
    ):
        yield from _revealed(source, array.reshape(shape), sizes)
    elif value.primitive == "transpose":
        yield from _revealed(source, array.transpose(np.argsort(value.attributes["order"])), sizes)
    elif value.primitive == "pad":
        starts = concrete(value.attributes["before"], sizes)
        yield from _revealed(source, array[tuple(map(slice, starts, np.add(starts, shape)))], sizes)


def _run_onnxruntime(model: peers.Source, feed: Feed) -> list[Any]:
    try:
        return list(peers.onnxruntime_session(model, CPU, {}, flush_denormals=False).run(None, dict(feed)))
    except GpuepError:
        raise
    except Exception as error:
        raise Fail(f"onnxruntime cannot run this model: {error}") from error


def _first_node(source: peers.Source, feed: Feed, tolerance: float) -> NodeError | None:
    """Where numpy and onnxruntime first differ, when every tensor of the main graph is an output."""
    import onnx

    model = onnx.load(source) if isinstance(source, str) else onnx.load_from_string(source)
    producers = {name: node for node in model.graph.node for name in node.output if name}
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, producers))
    exposed = model.SerializeToString()
    actual = open_session(exposed, (CPU, {})).run(None, feed)
    for name, error in zip(producers, map(relative_error, actual, _run_onnxruntime(exposed, feed)), strict=True):
        if not error <= tolerance:
            return NodeError(producers[name].name or name, producers[name].op_type, error)
    return None
