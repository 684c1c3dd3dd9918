"""Makes a compiled model: plans the examples, collects what the providers make, and writes it out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

from gpuep import errors
from gpuep.ir.dtypes import Array
from gpuep.model import export
from gpuep.model.export import Files, Location
from gpuep.model.load import Parsed, build_model, parse_model
from gpuep.model.model import Model, Signature
from gpuep.providers import stamps
from gpuep.providers.options import ABOUT_THE_PROCESS
from gpuep.providers.selection import Selection, Started
from gpuep.runtime import examples
from gpuep.runtime.compatibility import check_weights, model_metadata, origin_of
from gpuep.runtime.compiler import Example, NothingCompiled, Order, OrtCompileApiFlags, OrtExternalInitializerInfo
from gpuep.runtime.contest import Contest
from gpuep.runtime.feeds import Feeds, Gate
from gpuep.runtime.runner import Runner
from gpuep.runtime.values import OrtValue

_BATCHES, _LENGTH = (1, 4), 64


def produce(order: Order, path: Path | None, is_file: bool) -> tuple[bytes, list[Path]]:
    """The model, and the files that were written. `path` is the model's, or only tells where its side files go."""
    if isinstance(order.source, str) and not Path(order.source).exists():
        raise errors.InvalidArgument(f"There is no model file at {order.source}. Check the path.")
    parsed = parse_model(order.source, origin_of(order.config))
    original = build_model(parsed)
    check_weights(original)
    order.options.adapt(original)  # Refuses overrides that do not fit.
    source = export.source_of(parsed, *order.options.overrides())
    model = build_model(source)
    with Files(export.input_files(parsed), not order.flags & OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS) as files:
        if path is not None and is_file:
            files.check(path)  # Before the long work.
        locate = _locator(order, model, path, files)
        proto = export.without_weights(source)
        if compiled := _compile(order, model):
            proto = _wrap(order, proto, source, model, compiled, None if order.embed else path, files)
        elif order.flags & OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED:
            raise NothingCompiled("No chosen provider compiles any node of the model: numpy has nothing to compile.")
        export.add_weights(proto, source, model, locate)
        content = _serialized(proto)
        if path is not None and is_file:
            files.create(path).write(content)
    return content, files.paths


def _serialized(proto: onnx.ModelProto) -> bytes:
    try:
        content: bytes = proto.SerializeToString()
        if len(content) < 2**31:
            return content
    except (ValueError, EncodeError):
        pass
    raise errors.Fail("The compiled model passes protobuf's limit of 2 GB. Put its payload and weights in side files.")


def _compile(order: Order, model: Model) -> list[Started]:
    """The providers that have something to store."""
    order.options.check_cancellation()
    selection = Selection(order.wish, order.config, model.weight_bytes, model_metadata(model))
    if not any(map(stamps.stamp_of, selection.contenders or [one.device for one in selection.started])):
        Runner(model, selection.started, selection.allow_fallback)  # Refuses an unknown operator.
        return []
    runner: Runner | None = None

    def plan(example: Example) -> None:
        nonlocal runner
        order.options.check_cancellation()
        feeds = _feeds(model, example)
        runner = runner or _recording_runner(model, selection, feeds)
        runner.program.explain(feeds)

    for example in order.examples:
        plan(example)
    if not order.examples:
        _guess(model.inputs, plan)
    assert runner is not None
    return [started for started in runner.started if started.provider.artifacts.recorded]


def _recording_runner(model: Model, selection: Selection, feeds: Feeds) -> Runner:
    started = selection.started
    if selection.contenders:
        winners = Contest(model, selection, feeds, tuple(each.name for each in model.outputs)).decide().started
        started = [selection.start(one.device) for one in winners]
    runner = Runner(model, started, selection.allow_fallback)
    for one in started:
        if one.provider.artifacts.scope is not None:
            one.provider.artifacts.recorded = {}
    return runner


def _feeds(model: Model, example: Example) -> Feeds:
    tensors = {signature.name for signature in model.inputs if signature.dtype is not None}
    shapes = {name: given for name, given in example.items() if name in tensors and isinstance(given, tuple | list)}
    arrays = {name: given for name, given in example.items() if name not in shapes}
    return Gate(model).feeds(examples.generate(model.inputs, shapes, arrays))


def _guess(inputs: Sequence[Signature], plan: Callable[[Example], None]) -> None:
    """Plan for usual sizes. A size of 1 on every axis, the last resort, would serve hardly any other."""
    batch_axes = {signature.shape[0] for signature in inputs if signature.shape} - {None}

    def attempt(batch: int, length: int) -> errors.GpuepError | None:
        def size(position: int, axis: int | str | None) -> int:
            return axis if isinstance(axis, int) else batch if position == 0 or axis in batch_axes else length

        try:
            plan({each.name: [size(*axis) for axis in enumerate(each.shape)] for each in inputs if each.shape})
        except (errors.InvalidArgument, errors.Fail) as error:
            return error
        return None

    failures = [attempt(batch, _LENGTH) for batch in _BATCHES]
    if all(failures) and (failure := attempt(1, 1)):
        advice = "The inputs were made up. If they do not suit the model, give `examples`, or --shape or --input."
        raise type(failure)(f"{str(failure).rstrip('.')}. {advice}") from failure


def _wrap(
    order: Order,
    inner: onnx.ModelProto,
    source: Parsed,
    model: Model,
    compiled: Sequence[Started],
    beside: Path | None,
    files: Files,
) -> onnx.ModelProto:
    first, entries = compiled[0].device, dict[str, Any]()
    for one in compiled:
        entries |= one.provider.artifacts.recorded or {}
        inner.metadata_props.add(
            key=stamps.METADATA_PREFIX + one.device.ep_name, value=stamps.compatibility_info(one.device)
        )
    manifest = {
        "providers": {one.device.ep_name: _lasting(one.options) for one in compiled},
        "digests": {stamps.build_of(stamps.__name__): model.digest()},
    }
    side_file: tuple[str, BinaryIO] | None = None
    if beside is not None:
        path = beside.with_name(f"{beside.stem}_{first.ep_name}.bin")
        side_file = path.name, files.create(path)
    stamp = stamps.stamp_of(first)
    assert stamp is not None
    return export.wrap(
        inner,
        [tensor.name for tensor in source.proto.graph.initializer],
        entries,
        manifest,
        side_file,
        f"{order.config.get('ep.context_node_name_prefix', '')}{first.ep_name}_0",
        source=first.ep_name,
        hardware_architecture=stamp.target,
        onnx_model_filename=source.path.name if source.path else "",
    )


def _lasting(options: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in options.items() if key not in ABOUT_THE_PROCESS}


def _locator(order: Order, model: Model, path: Path | None, files: Files) -> export.Locate:
    if order.locate is not None:
        return partial(_ask_for_location, order, path)
    wanted = order.weights_file
    if wanted is None and path is not None and model.weight_bytes > export.LARGEST_MODEL // (3 if order.embed else 1):
        wanted = Path(f"{path.name}.data")
    if wanted is None:
        return lambda name, array, earlier: None
    folder = path.parent if path else wanted.absolute().parent
    location = _relative(wanted if path else wanted.absolute(), folder)
    file = files.create(folder / location)
    return lambda name, array, earlier: (
        (location, *export.append_weight(file, array)) if array.nbytes >= max(order.threshold, 1) else None
    )


def _relative(path: Path, folder: Path) -> str:
    """A model names its files from its own folder, so that the folder can be moved."""
    whole = (folder / path).parent.resolve() / path.name
    if not whole.is_relative_to(folder.resolve()):
        raise errors.InvalidArgument(f"{path} must lie in the compiled model's folder, {folder}, or below it.")
    return whole.relative_to(folder.resolve()).as_posix()


def _ask_for_location(
    order: Order, path: Path | None, name: str, array: Array, earlier: Location | None
) -> Location | None:
    assert order.locate is not None
    known = earlier and OrtExternalInitializerInfo(earlier[0], earlier[1], earlier[2] or array.nbytes)
    try:
        answer = order.locate(name, OrtValue.ortvalue_from_numpy(np.array(array)), known)
    except Exception as error:
        raise errors.Fail(f"get_initializer_location_func raised {type(error).__name__}: {error}") from error
    if answer is None:
        return None
    if not isinstance(answer, OrtExternalInitializerInfo):
        raise errors.Fail(
            f"get_initializer_location_func must return None or an OrtExternalInitializerInfo: {answer!r}"
        )
    file = Path(answer.filepath)
    folder = path.parent if path else file.parent if file.is_absolute() else Path.cwd()
    return _relative(file, folder), answer.file_offset, answer.byte_size
