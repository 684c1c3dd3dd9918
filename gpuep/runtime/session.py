"""InferenceSession."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from gpuep.errors import Fail, GpuepError, InvalidRequest
from gpuep.plan.pool import MemoryReport
from gpuep.providers.factory import OrtEpDevice
from gpuep.providers.memory import OrtDeviceMemoryType, OrtMemoryInfo
from gpuep.providers.notice import warn
from gpuep.runtime import background, compatibility, examples
from gpuep.runtime.binding import IOBinding, keep_apart
from gpuep.runtime.compiler import compile_on_load
from gpuep.runtime.explanation import Explanation, OrtEpAssignedNode, OrtEpAssignedSubgraph
from gpuep.runtime.metadata import ModelMetadata, NodeArg
from gpuep.runtime.opened import Opened, next_seed
from gpuep.runtime.options import Providers, RunOptions, SessionOptions, parse_providers
from gpuep.runtime.values import OrtValue, duplicate

if TYPE_CHECKING:
    from concurrent.futures import Future

    from onnx import ModelProto

    from gpuep.model.model import Model
    from gpuep.runtime.profiling import Profiler


@dataclass(frozen=True)
class _Recipe:
    """All that it takes to build the InferenceSession again, in any process."""

    source: str | bytes | ModelProto
    options: SessionOptions
    wish: Any
    config: dict[str, str]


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
        options = sess_options or SessionOptions()
        wish, config = options.snapshot()
        if requests := parse_providers(providers, provider_options):
            if wish is not None:
                warn("The argument `providers` overrides the providers or policy in the SessionOptions.")
            wish = requests
        source = os.path.abspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else path_or_bytes
        # Libraries read ONNX Runtime's private attributes. gpuep's own are mangled, so that no subclass meets them.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options
        if config.get("ep.context_enable") == "1":
            compile_on_load(source, options, wish, config)
        self.__load(_Recipe(source, options, wish, config))
        if options.optimized_model_filepath:
            _save(source, options.optimized_model_filepath)

    def __load(self, recipe: _Recipe) -> None:
        from gpuep.model.load import load_model  # Importing onnx takes most of a second.

        options, profiler = recipe.options, None
        if options.enable_profiling:
            from gpuep.runtime.profiling import Profiler

            profiler = Profiler(options.profile_file_prefix)
        options.check_cancellation()
        loading = "model_loading_uri" if isinstance(recipe.source, str) else "model_loading_array"
        with profiler.event(loading) if profiler else nullcontext():
            model = load_model(recipe.source, compatibility.origin_of(recipe.config))
            compatibility.check_weights(model)
            model = options.adapt(model)
        options.check_cancellation()
        with profiler.event("session_initialization") if profiler else nullcontext():
            self.__select(model, recipe, profiler)

    def __select(self, model: Model, recipe: _Recipe, profiler: Profiler | None) -> None:
        opened = Opened(model, compatibility.select(model, recipe.wish, recipe.config), profiler)
        self.__opened: Opened | None = opened
        self.__recipe = recipe
        self._providers = InferenceSession.get_providers(self)
        self._provider_options = InferenceSession.get_provider_options(self)

    def _opened(self) -> Opened:
        opened = self.__opened
        if opened is None:
            raise Fail("This InferenceSession is closed. Create a new one.")
        return opened

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Compute the named outputs, or all of them for None."""
        opened = self.__opened or self._opened()
        outputs = opened.gate.outputs(output_names)
        return opened.run(opened.gate.feeds(input_feed), outputs, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but the outputs stay on the device, and the host need not wait for them."""
        opened = self._opened()
        outputs, feeds = opened.gate.outputs(output_names), opened.gate.feeds(input_dict_ort_values)
        results = keep_apart(opened.run(feeds, outputs, run_options, dict.fromkeys(outputs, True)), feeds.values())
        return [OrtValue(one, opened.gate.output_types[name]) for name, one in zip(outputs, results, strict=True)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding.session is not self:
            raise InvalidRequest("This IOBinding belongs to another InferenceSession.")
        iobinding.run(self._opened(), run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: background.Callback | None = None,
        user_data: Any = None,
        run_options: RunOptions | None = None,
    ) -> Future[list[Any]]:
        """Run on another thread, which calls `callback(results, user_data, error)`. `error` is "" on success."""
        return background.submit(self.__task(output_names, input_feed, run_options), callback, user_data)

    def run_stream(
        self,
        output_names: Sequence[str] | None,
        input_feeds: Iterable[Mapping[str, Any]],
        run_options: RunOptions | None = None,
        *,
        depth: int = background.DEPTH,
    ) -> Iterator[list[Any]]:
        """The results for each feed, in order. Up to `depth` runs overlap, and no more feeds than that are held."""
        if depth < 1:
            raise InvalidRequest(f"depth must be at least 1, not {depth}.")
        outputs = self._opened().gate.outputs(output_names)
        return background.in_order((self.__task(outputs, feed, run_options) for feed in input_feeds), depth)

    def __task(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], options: RunOptions | None
    ) -> background.Task:
        """It has a copy of the feed, so the caller may fill its buffers again at once."""
        opened = self._opened()
        outputs = opened.gate.outputs(output_names)
        feeds = {name: duplicate(value) for name, value in opened.gate.feeds(input_feed).items()}
        return partial(opened.run, feeds, outputs, options, None, next_seed(options))

    def explain(
        self, input_feed: Mapping[str, Any] | None = None, *, shapes: Mapping[str, Sequence[int]] | None = None
    ) -> Explanation:
        """Why this device, and what runs where.

        The plan is that for `input_feed`; else for `shapes`; else for the first run's shapes; else for size 1 on each
        dynamic axis. A policy that measures takes `input_feed` as its first real feed.
        """
        opened = self._opened()
        if input_feed is not None:
            feeds = opened.gate.feeds(input_feed)
            opened.settle(feeds, opened.gate.outputs(None))
        elif shapes is not None:
            feeds = opened.gate.feeds(self.example_feed(shapes))
        else:
            feeds = self.example_feed(opened.first_shapes, opened.first_small_feeds)
        try:
            report = opened.runner.program.explain(feeds)
        except GpuepError as error:
            if input_feed is None:
                error.add_note("The inputs were made up. If they do not suit the model, pass explain a feed or shapes.")
            raise
        return Explanation(
            opened.selection.request,
            opened.selection.weighed,
            {name: value.shape for name, value in feeds.items() if hasattr(value, "shape")},
            tuple(report.placements),
            tuple(report.host_nodes),
            tuple(report.plans),
        )

    def example_feed(
        self, shapes: Mapping[str, Sequence[int]] | None = None, given: Mapping[str, Any] | None = None, seed: int = 0
    ) -> dict[str, Any]:
        """`given`, completed with made-up inputs: floats in [0, 1), and integers that are all 1."""
        return examples.generate(self._opened().model.inputs, shapes or {}, given or {}, seed)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        nodes: dict[str, list[OrtEpAssignedNode]] = {}
        for one in self.explain().placements:
            nodes.setdefault(one.provider, []).append(OrtEpAssignedNode(one.node, one.op_type, one.domain))
        return [OrtEpAssignedSubgraph(provider, tuple(assigned)) for provider, assigned in nodes.items()]

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(signature) for signature in self._opened().model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(signature) for signature in self._opened().model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(signature) for signature in self._opened().model.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._opened().model)

    def get_session_options(self) -> SessionOptions:
        return self.__recipe.options

    def get_providers(self) -> list[str]:
        """By priority. Under a policy that measures, the first run may change them."""
        return [started.device.ep_name for started in self._opened().runner.started]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {started.device.ep_name: dict(started.options) for started in self._opened().runner.started}

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        opened = self._opened()
        return [opened.runner.started[0].device] * len(opened.model.inputs)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo | None]:
        return [self._memory_info()] * len(self._opened().model.inputs)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo | None]:
        return [self._memory_info()] * len(self._opened().model.outputs)

    def _memory_info(self) -> OrtMemoryInfo | None:
        return self._opened().runner.started[0].device.memory_info(OrtDeviceMemoryType.DEFAULT)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Choose again. If that fails, the InferenceSession stays as it was."""
        opened, recipe = self._opened(), self.__recipe
        wish = parse_providers(providers, provider_options) or recipe.options.snapshot()[0]
        self.__select(opened.model, replace(recipe, wish=wish), opened.profiler)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """No effect: no provider has such options."""

    def disable_fallback(self) -> None:
        """No effect: a failed run is never retried elsewhere."""

    def enable_fallback(self) -> None:
        """No effect: a failed run is never retried elsewhere."""

    def end_profiling(self) -> str:
        """Write the profile and return its file's name, or "" if none is being taken."""
        opened = self._opened()
        profiler, opened.profiler = opened.profiler, None
        return profiler.end(opened.model.nodes) if profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        profiler = self._opened().profiler
        return profiler.start_time_ns if profiler else 0

    def memory_report(self) -> dict[str, MemoryReport]:
        """What each provider with memory of its own holds."""
        return {name: lanes.pool.report() for name, lanes in self._opened().lanes.items()}

    def release_memory(self) -> None:
        """Give back all device memory but the weights, the outputs in use and the arenas of runs in progress."""
        self._opened().release_memory()

    def close(self) -> None:
        """Let go of the model and its device memory. Runs in progress finish first."""
        opened, self.__opened = self.__opened, None
        self.__recipe, self._model_bytes = replace(self.__recipe, source=b""), None
        if opened is not None:
            opened.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The model's path or bytes and the request. The receiving process chooses and compiles for itself."""
        if self.__opened is None:
            raise Fail("A closed InferenceSession cannot be pickled.")
        if any("user_compute_stream" in one.options for one in self.__opened.runner.started):
            raise Fail("An InferenceSession on a user_compute_stream cannot be pickled: the stream stays behind.")
        return {key: value for key, value in self.__dict__.items() if value is not self.__opened}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__load(self.__recipe)


def _save(source: str | bytes | ModelProto, path: str) -> None:
    import onnx

    if isinstance(source, str | bytes):
        source = onnx.load(source) if isinstance(source, str) else onnx.load_from_string(source)
    onnx.save(source, path)
