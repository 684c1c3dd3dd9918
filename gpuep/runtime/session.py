"""InferenceSession."""

from __future__ import annotations

import operator
import os
import random
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gpuep.errors import Fail, GpuepError
from gpuep.providers.factory import OrtEpDevice
from gpuep.providers.memory import OrtDeviceMemoryType, OrtMemoryInfo
from gpuep.providers.notice import warn
from gpuep.providers.selection import NO_FALLBACK, Selection
from gpuep.runtime import examples
from gpuep.runtime.contest import Contest
from gpuep.runtime.explanation import Explanation, OrtEpAssignedNode, OrtEpAssignedSubgraph
from gpuep.runtime.feeds import Feeds, Gate
from gpuep.runtime.metadata import ModelMetadata, NodeArg
from gpuep.runtime.options import Providers, RunOptions, SessionOptions, parse_providers
from gpuep.runtime.runner import Runner

if TYPE_CHECKING:
    from onnx import ModelProto

    from gpuep.model.model import Model

_seeds: random.Random | None = None


def set_seed(seed: int) -> None:
    """Make the random operators of all later runs in this process repeatable."""
    global _seeds
    _seeds = random.Random(operator.index(seed))


class _Open:
    """All that an InferenceSession lets go of when it is closed."""

    def __init__(self, model: Model, selection: Selection) -> None:
        self.model, self.selection, self.gate = model, selection, Gate(model)
        self.runner = Runner(model, selection.started, selection.allow_fallback)
        self.first_shapes: dict[str, tuple[int, ...]] | None = None
        self.first_small_feeds: Feeds = {}
        self._lock = threading.Lock()
        if not selection.allow_fallback:
            self._refuse_host_nodes()

    def _refuse_host_nodes(self) -> None:
        """Fail while the InferenceSession is being built, as ONNX Runtime does, if made-up inputs can show it."""
        try:
            self.runner.program.explain(examples.generate(self.model.inputs, {}, {}))
        except GpuepError as error:
            if NO_FALLBACK in str(error):  # Any other error may be the made-up inputs' fault.
                raise

    def settle(self, feeds: Feeds, outputs: tuple[str, ...]) -> None:
        """Let a policy that measures decide, once."""
        with self._lock:
            if self.selection.contenders:
                self.runner = Contest(self.model, self.selection, feeds, outputs).decide()
                self.selection.started, self.selection.contenders = list(self.runner.started), []

    def remember(self, feeds: Feeds) -> None:
        """Keep enough of a good feed for `explain`: shapes, and values small enough to be shapes themselves."""
        arrays = {name: value for name, value in feeds.items() if isinstance(value, np.ndarray)}
        self.first_small_feeds = {name: value.copy() for name, value in arrays.items() if value.size <= 64}
        self.first_shapes = {
            signature.name: arrays[signature.name].shape for signature in self.model.inputs if signature.name in arrays
        }


class InferenceSession:
    """A model on the best device, or on those that `providers` or `sess_options` name. Threads may share it."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: Any,  # ONNX Runtime takes any keyword.
    ) -> None:
        if sess_options is not None and not isinstance(sess_options, SessionOptions):
            raise TypeError(
                f"The second argument must be a gpuep.SessionOptions, not {type(sess_options).__name__}. "
                "Pass providers by keyword."
            )
        self._options = sess_options or SessionOptions()
        self._wish, self._config = self._options.snapshot()
        if requests := parse_providers(providers, provider_options):
            if self._wish is not None:
                warn("The argument `providers` overrides the providers or policy in the SessionOptions.")
            self._wish = requests
        self._load(path_or_bytes)

    def _load(self, source: str | os.PathLike[str] | bytes | ModelProto) -> None:
        from gpuep.model.load import load_model  # Importing onnx takes most of a second.

        model = load_model(source)
        self._source = os.path.abspath(source) if isinstance(source, str | os.PathLike) else source
        self._open: _Open | None = self._select(model, self._wish)

    def _select(self, model: Model, wish: Any) -> _Open:
        metadata = {key: str(value) for key, value in {**model.custom_metadata, **model.metadata}.items()}
        return _Open(model, Selection(wish, self._config, model.weight_bytes, metadata))

    @property
    def _state(self) -> _Open:
        state = self._open
        if state is None:
            raise Fail("This InferenceSession is closed. Create a new one.")
        return state

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Compute the named outputs, or all of them for None."""
        state = self._state
        outputs, feeds = state.gate.outputs(output_names), state.gate.feeds(input_feed)
        seed = None
        if run_options is not None:
            if run_options.terminate:
                raise Fail("The run was refused, because RunOptions.terminate is set.")
            seed = None if run_options.seed is None else operator.index(run_options.seed)
        if seed is None and _seeds is not None:
            seed = _seeds.getrandbits(31)
        if state.first_shapes is not None:
            return state.runner.run(feeds, outputs, seed)
        state.settle(feeds, outputs)
        results = state.runner.run(feeds, outputs, seed)
        state.remember(feeds)
        return results

    def explain(
        self, input_feed: Mapping[str, Any] | None = None, *, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> Explanation:
        """Why this device, and what runs where.

        The plan is that for `input_feed`; else for `shapes`; else for the first run's shapes; else for size 1 on each
        dynamic axis. A policy that measures takes `input_feed` as its first real feed.
        """
        state = self._state
        if input_feed is not None:
            feeds = state.gate.feeds(input_feed)
            state.settle(feeds, state.gate.outputs(None))
        elif shapes is not None:
            feeds = state.gate.feeds(self.example_feed(shapes))
        else:
            feeds = self.example_feed(state.first_shapes, state.first_small_feeds)
        try:
            report = state.runner.program.explain(feeds)
        except GpuepError as error:
            if input_feed is None:
                error.add_note("The inputs were made up. If they do not suit the model, pass explain a feed or shapes.")
            raise
        return Explanation(
            state.selection.request,
            state.selection.weighed,
            {name: value.shape for name, value in feeds.items() if isinstance(value, np.ndarray)},
            tuple(report.placements),
            tuple(report.host_nodes),
            tuple(report.plans),
        )

    def example_feed(
        self, shapes: Mapping[str, Sequence[int]] | None = None, given: Mapping[str, Any] | None = None, seed: int = 0
    ) -> dict[str, Any]:
        """`given`, completed with made-up inputs: floats in [0, 1), and integers that are all 1."""
        return examples.generate(self._state.model.inputs, shapes or {}, given or {}, seed)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        nodes: dict[str, list[OrtEpAssignedNode]] = {}
        for one in self.explain().placements:
            nodes.setdefault(one.provider, []).append(OrtEpAssignedNode(one.node, one.op_type, one.domain))
        return [OrtEpAssignedSubgraph(provider, tuple(assigned)) for provider, assigned in nodes.items()]

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(signature) for signature in self._state.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(signature) for signature in self._state.model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(signature) for signature in self._state.model.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._state.model)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        """By priority. Under a policy that measures, the first run may change them."""
        return [started.device.ep_name for started in self._state.runner.started]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {started.device.ep_name: dict(started.options) for started in self._state.runner.started}

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        state = self._state
        return [state.runner.started[0].device] * len(state.model.inputs)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo | None]:
        return [self._memory_info()] * len(self._state.model.inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo | None]:
        return [self._memory_info()] * len(self._state.model.outputs)

    def _memory_info(self) -> OrtMemoryInfo | None:
        return self._state.runner.started[0].device.memory_info(OrtDeviceMemoryType.DEFAULT)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Choose again. If that fails, the InferenceSession stays as it was."""
        wish = parse_providers(providers, provider_options) or self._options.snapshot()[0]
        self._open, self._wish = self._select(self._state.model, wish), wish

    def disable_fallback(self) -> None:
        """No effect: a failed run is never retried elsewhere."""

    def enable_fallback(self) -> None:
        """No effect: a failed run is never retried elsewhere."""

    def close(self) -> None:
        """Let go of the model and its device memory. Runs in progress finish first."""
        self._open, self._source = None, b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The model's path or bytes and the request. The receiving process chooses and compiles for itself."""
        if self._open is None:
            raise Fail("A closed InferenceSession cannot be pickled.")
        return {key: value for key, value in self.__dict__.items() if key != "_open"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._load(self._source)
