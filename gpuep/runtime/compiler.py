"""ModelCompiler."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntFlag
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuep import errors
from gpuep.runtime.options import GraphOptimizationLevel, SessionOptions
from gpuep.runtime.values import OrtValue

if TYPE_CHECKING:
    from onnx import ModelProto

PathLike = str | os.PathLike[str]
Example = Mapping[str, Any]  # For some or all inputs, an array or a shape.
_CHUNK_BYTES = 2**22


class OrtCompileApiFlags(IntFlag):
    NONE = 0
    ERROR_IF_NO_NODES_COMPILED = 1
    ERROR_IF_OUTPUT_FILE_EXISTS = 2


class NothingCompiled(errors.Fail):
    """Under ERROR_IF_NO_NODES_COMPILED."""


@dataclass(frozen=True)
class OrtExternalInitializerInfo:
    """Where a weight lies outside its model."""

    filepath: str
    file_offset: int
    byte_size: int

    def __post_init__(self) -> None:
        if not self.filepath or operator.index(self.file_offset) < 0 or operator.index(self.byte_size) < 0:
            raise errors.InvalidRequest(f"{self} needs a path, and an offset and a size that are not negative.")


LocationFunction = Callable[[str, OrtValue, OrtExternalInitializerInfo | None], OrtExternalInitializerInfo | None]


@dataclass(frozen=True)
class Order:
    """What to compile, and in which form."""

    source: str | bytes | ModelProto
    options: SessionOptions
    wish: Any
    config: Mapping[str, str]
    embed: bool = False
    weights_file: Path | None = None
    threshold: int = 1024
    flags: int = 0
    locate: LocationFunction | None = None
    examples: Sequence[Example] = ()


class ModelCompiler:
    """Compiles a model for the providers of `sess_options`, so that its first run compiles nothing.

    Each of `examples` gives arrays or shapes for the inputs. Dynamic axes stay dynamic: an example also serves every
    other shape that needs the same kernels. With none, batches of 1 and 4 are used, with 64 on the other axes.
    """

    def __init__(
        self,
        sess_options: SessionOptions,
        input_model_path_or_bytes: PathLike | bytes | ModelProto,
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: PathLike | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = OrtCompileApiFlags.NONE,
        graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_DISABLE_ALL,
        get_initializer_location_func: LocationFunction | None = None,
        *,
        examples: Sequence[Example] = (),
    ) -> None:
        """`graph_optimization_level` has no effect: the graph is stored as it is, and kernels are always optimised."""
        from onnx import ModelProto

        source: Any = input_model_path_or_bytes
        if not isinstance(sess_options, SessionOptions):
            raise TypeError(f"The first argument must be a gpuep.SessionOptions, not {type(sess_options).__name__}.")
        if not isinstance(source, str | os.PathLike | bytes | ModelProto):
            raise TypeError(f"A model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}.")
        if isinstance(source, str | bytes) and not source:
            raise errors.InvalidRequest("The input model's path or bytes are empty.")
        if external_initializers_file_path and get_initializer_location_func:
            raise errors.InvalidRequest(
                "Give external_initializers_file_path or get_initializer_location_func, but not both."
            )
        if get_initializer_location_func is not None and not callable(get_initializer_location_func):
            raise TypeError("get_initializer_location_func must be callable.")
        if not isinstance(examples, Sequence) or not all(isinstance(example, Mapping) for example in examples):
            raise TypeError("examples must be a list of dictionaries, each from input names to arrays or shapes.")
        self._order = Order(
            os.path.abspath(source) if isinstance(source, str | os.PathLike) else source,
            sess_options,
            *sess_options.snapshot(),
            bool(embed_compiled_data_into_model),
            Path(external_initializers_file_path) if external_initializers_file_path else None,
            operator.index(external_initializers_size_threshold),
            operator.index(flags),
            get_initializer_location_func,
            tuple(examples),
        )
        self._stand_in: Path | None = None
        self.written_files: list[Path] = []  # By the last call. The model is the last of them.

    def set_ep_context_binary_information(self, output_directory: PathLike, model_name: PathLike) -> None:
        """Where the side files of `compile_to_bytes` and `compile_to_stream` go. Without it they embed the payload."""
        if not os.fspath(output_directory) or not Path(model_name).name:
            raise errors.InvalidRequest("Give a folder and the name of the compiled model.")
        self._stand_in = Path(output_directory, Path(model_name).name).absolute()

    def compile_to_file(self, output_model_path: PathLike | None = None) -> None:
        """By default `<input stem>_ctx.onnx`, beside the input."""
        from gpuep.runtime.compilation import produce

        path = _output_path(self._order.source, output_model_path)
        _, self.written_files = produce(self._order, path, is_file=True)

    def compile_to_bytes(self) -> bytes:
        from gpuep.runtime.compilation import produce

        content, self.written_files = produce(self._order, self._stand_in, is_file=False)
        return content

    def compile_to_stream(self, write_fn: Callable[[bytes], object]) -> None:
        if not callable(write_fn):
            raise TypeError(f"write_fn must be callable, not {write_fn!r}.")
        content = self.compile_to_bytes()
        try:
            for start in range(0, len(content), _CHUNK_BYTES):
                write_fn(content[start : start + _CHUNK_BYTES])
        except Exception as error:
            raise errors.Fail(f"write_fn raised {type(error).__name__}: {error}") from error


def _output_path(source: object, given: PathLike | None) -> Path:
    if given is None and isinstance(source, str):
        return Path(source).with_name(f"{Path(source).stem}_ctx.onnx")
    if given is None or not os.fspath(given):
        raise errors.InvalidRequest("The compiled model needs a path. Only a model in a file has a default one.")
    return Path(given).absolute()


def compile_on_load(source: Any, options: SessionOptions, wish: Any, config: Mapping[str, str]) -> None:
    """What the config entry `ep.context_enable` asks for."""
    from gpuep.runtime.compilation import produce

    weights = config.get("ep.context_model_external_initializers_file_name")
    embed, flags = config.get("ep.context_embed_mode") == "1", sum(OrtCompileApiFlags)
    order = Order(source, options, wish, config, embed, Path(weights) if weights else None, 0, flags)
    try:
        produce(order, _output_path(source, config.get("ep.context_file_path") or None), is_file=True)
    except NothingCompiled:
        return
