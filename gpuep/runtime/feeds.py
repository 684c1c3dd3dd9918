"""Check what a caller feeds and asks for against a model's signature."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuep.errors import InvalidArgument, InvalidRequest, MissingInput
from gpuep.plan.array import DeviceArray
from gpuep.plan.tensor import DeviceTensor, Tensor, to_host
from gpuep.runtime.places import adopt
from gpuep.runtime.values import OrtValue

if TYPE_CHECKING:
    from gpuep.model.model import Model, Signature

Feeds = dict[str, Any]
_TENSORS = (np.ndarray, DeviceArray)


class Gate:
    """Turns a caller's feed into what a program expects. A warm call costs two comparisons an input."""

    def __init__(self, model: Model) -> None:
        self._inputs = {signature.name: signature for signature in (*model.inputs, *model.overridable)}
        self._required = {signature.name for signature in model.inputs if not _is_optional(signature)}
        self.output_types = {signature.name: signature.type for signature in model.outputs}
        self._outputs = tuple(signature.name for signature in model.outputs)
        self._output_set = frozenset(self._outputs)
        self._passed: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}

    def feeds(self, given: Mapping[str, Any]) -> Feeds:
        if type(given) is not dict and not isinstance(given, Mapping):
            raise TypeError(f"The feed must be a dict from input names to arrays, not {type(given).__name__}.")
        feeds, passed = dict(given), self._passed
        for name, value in given.items():
            if type(value) is OrtValue:
                value = feeds[name] = value.content()
            if type(value) not in _TENSORS or passed.get(name) != (value.dtype, value.shape):
                feeds[name] = value = _admit(self.input(name), value)
                if type(value) in _TENSORS and not value.dtype.hasobject and self._inputs[name].dtype is not None:
                    passed[name] = value.dtype, value.shape
        if not feeds.keys() >= self._required:
            missing = [describe(self._inputs[name]) for name in self._inputs if name in self._required - feeds.keys()]
            raise MissingInput(f"The feed lacks the required input {', '.join(missing)}.")
        return feeds

    def input(self, name: str) -> Signature:
        if name not in self._inputs:
            raise unknown_name("input", name, self._inputs)
        return self._inputs[name]

    def outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if names is None:
            return self._outputs
        if type(names) is not list and isinstance(names, str | Mapping):
            raise TypeError("run takes a list of output names, or None for all, and then the feed.")
        wanted = tuple(names)
        if not self._output_set.issuperset(wanted):
            raise unknown_name("output", next(name for name in wanted if name not in self._output_set), self._outputs)
        return wanted or self._outputs


def _is_optional(signature: Signature) -> bool:
    return signature.type.startswith("optional")


def _admit(signature: Signature, value: Any) -> Any:
    """A sequence becomes a list, a map a dict, and an optional its content or None."""
    if isinstance(value, OrtValue):
        value = value.content()
    element = signature.element
    if element is None:
        return _tensor(signature, value)
    if _is_optional(signature):
        return None if value is None else _admit(element, value)
    if signature.key is None and isinstance(value, list | tuple):
        # Models declare the shape of a sequence's elements loosely.
        loose = replace(element, shape=None)
        return [to_host(_admit(loose, each)) for each in value]
    if signature.key is not None and isinstance(value, Mapping):
        keys = _as_array(signature, signature.key, list(value)).tolist()
        if element.dtype is None:
            return {key: _admit(element, each) for key, each in zip(keys, value.values(), strict=True)}
        return dict(zip(keys, _as_array(signature, element.dtype, list(value.values())), strict=True))
    needed = "a list" if signature.key is None else "a dict"
    raise InvalidArgument(f"Input {describe(signature)} needs {needed}, not this {type(value).__name__}.")


def _tensor(signature: Signature, value: Any) -> Tensor:
    tensor = _convert(signature, signature.dtype, value)
    declared = signature.shape
    if declared is not None:
        if len(declared) != len(tensor.shape):
            raise _misfit(signature, tensor, f"rank {len(tensor.shape)} instead of {len(declared)}")
        for axis, (wanted, size) in enumerate(zip(declared, tensor.shape, strict=True)):
            if isinstance(wanted, int) and wanted != size:
                raise _misfit(signature, tensor, f"{size} instead of {wanted} on axis {axis}")
    return tensor


def describe(signature: Signature) -> str:
    shape = "" if signature.shape is None else f" {list(signature.shape)}"
    return f"{signature.name!r} ({signature.type}{shape})"


def unknown_name(role: str, name: object, known: Collection[str]) -> InvalidRequest:
    hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(name), known, n=1))
    return InvalidRequest(f"The model has no {role} {name!r}.{hint} Its {role}s are {list(known)}.")


def _misfit(signature: Signature, array: Tensor, detail: str) -> InvalidArgument:
    return InvalidArgument(f"Input {describe(signature)} was fed shape {list(array.shape)}: {detail}.")


def _as_array(signature: Signature, dtype: np.dtype[Any], value: list[Any]) -> NDArray[Any]:
    return to_host(_convert(signature, dtype, value))


def _convert(signature: Signature, dtype: np.dtype[Any] | None, value: Any) -> Tensor:
    tensor: Tensor | None
    try:
        if isinstance(value, np.ndarray | np.generic):
            tensor = np.asarray(value)
        elif isinstance(value, list | tuple | bool | int | float | str | bytes):
            tensor = np.array(value) if dtype is None else _from_python(value, dtype)
        elif (tensor := value if isinstance(value, DeviceTensor) else adopt(value)) is None:
            if not hasattr(value, "__array__"):
                raise TypeError("expected an array, a scalar or a nested list")
            tensor = np.asarray(value)
        if dtype is not None and dtype.hasobject and isinstance(tensor, np.ndarray) and tensor.dtype.kind in "OSUT":
            return _text(tensor)
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise InvalidRequest(f"Input {describe(signature)} cannot take this {type(value).__name__}: {error}") from error
    if isinstance(tensor, np.ndarray) and not tensor.dtype.isnative:
        tensor = tensor.astype(tensor.dtype.newbyteorder())
    if dtype is not None and tensor.dtype != dtype:
        raise InvalidArgument(
            f"Input {describe(signature)} was fed {tensor.dtype}, but needs {dtype}. "
            f"Convert it with .astype('{dtype}')."
        )
    return tensor


def _text(array: NDArray[Any]) -> NDArray[Any]:
    """An object array of `str`. Bytes are UTF-8."""
    items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"it holds {item!r}, which is no string")
    return np.array(items, object).reshape(array.shape)


def _from_python(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Python's numbers have no width, so they take the input's. A fraction never becomes an integer."""
    natural = np.array(value, object if dtype.hasobject else None)
    allowed = {"b": "b", "i": "biu", "u": "biu", "O": "O"}.get(dtype.kind, "biuf")
    return np.array(value, dtype) if natural.dtype.kind in allowed or natural.size == 0 else natural
