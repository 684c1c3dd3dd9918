"""Check what a caller feeds and asks for against a model's signature."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuep.errors import InvalidArgument, MissingInput

if TYPE_CHECKING:
    from gpuep.model.model import Model, Signature

Feeds = dict[str, Any]


class Gate:
    """Turns a caller's feed into what a program expects. A warm call costs two comparisons an input."""

    def __init__(self, model: Model) -> None:
        self._inputs = {signature.name: signature for signature in (*model.inputs, *model.overridable)}
        self._required = {signature.name for signature in model.inputs if not signature.type.startswith("optional")}
        self._outputs = tuple(signature.name for signature in model.outputs)
        self._output_set = frozenset(self._outputs)
        self._passed: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}

    def feeds(self, given: Mapping[str, Any]) -> Feeds:
        if type(given) is not dict and not isinstance(given, Mapping):
            raise TypeError(f"The feed must be a dict from input names to arrays, not {type(given).__name__}.")
        feeds = dict(given)
        for name, value in given.items():
            if type(value) is not np.ndarray or self._passed.get(name) != (value.dtype, value.shape):
                feeds[name] = self._admit(name, value)
        if not self._required <= feeds.keys():
            missing = [describe(self._inputs[name]) for name in self._inputs if name in self._required - feeds.keys()]
            raise MissingInput(f"The feed lacks the required input {', '.join(missing)}.")
        return feeds

    def outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if isinstance(names, str | Mapping):
            raise TypeError("run takes a list of output names, or None for all, and then the feed.")
        if not names:
            return self._outputs
        if not self._output_set.issuperset(names):
            raise unknown_name("output", next(name for name in names if name not in self._output_set), self._outputs)
        return tuple(names)

    def _admit(self, name: str, value: Any) -> Any:
        signature = self._inputs.get(name)
        if signature is None:
            raise unknown_name("input", name, self._inputs)
        if signature.dtype is None:
            return value
        array = _as_array(signature, signature.dtype, value)
        declared = signature.shape
        if declared is not None:
            if len(declared) != array.ndim:
                raise _misfit(signature, array, f"rank {array.ndim} instead of {len(declared)}")
            for axis, (wanted, size) in enumerate(zip(declared, array.shape, strict=True)):
                if isinstance(wanted, int) and wanted != size:
                    raise _misfit(signature, array, f"{size} instead of {wanted} on axis {axis}")
        self._passed[name] = array.dtype, array.shape
        return array


def describe(signature: Signature) -> str:
    shape = "" if signature.shape is None else f" {list(signature.shape)}"
    return f"{signature.name!r} ({signature.type}{shape})"


def unknown_name(role: str, name: object, known: Collection[str]) -> InvalidArgument:
    hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(str(name), known, n=1))
    return InvalidArgument(f"The model has no {role} {name!r}.{hint} Its {role}s are {list(known)}.")


def _misfit(signature: Signature, array: NDArray[Any], detail: str) -> InvalidArgument:
    return InvalidArgument(f"Input {describe(signature)} was fed shape {list(array.shape)}: {detail}.")


def _as_array(signature: Signature, dtype: np.dtype[Any], value: Any) -> NDArray[Any]:
    try:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
        elif isinstance(value, list | tuple | bool | int | float | str):
            array = _from_python(value, dtype)
        elif hasattr(value, "__dlpack__"):
            on_host = value.__dlpack_device__()[0] == 1
            array = np.from_dlpack(value) if on_host else np.from_dlpack(value, device="cpu")
        elif hasattr(value, "__array__"):
            array = np.asarray(value)
        else:
            raise TypeError("expected an array, a scalar or a nested list")
    except (TypeError, ValueError, OverflowError, BufferError, RuntimeError) as error:
        raise InvalidArgument(
            f"Input {describe(signature)} cannot take this {type(value).__name__}: {error}"
        ) from error
    is_text = dtype.kind == "O" and array.dtype.kind in "UT"
    if is_text or (not array.dtype.isnative and array.dtype.newbyteorder() == dtype):
        return array.astype(dtype)
    if array.dtype != dtype:
        raise InvalidArgument(
            f"Input {describe(signature)} was fed {array.dtype}, but needs {dtype}. Convert it with .astype('{dtype}')."
        )
    return array


def _from_python(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Python's numbers have no width, so they take the input's. A fraction never becomes an integer."""
    natural = np.array(value)
    allowed = {"b": "b", "i": "biu", "u": "biu", "O": "UO"}.get(dtype.kind, "biuf")
    return np.array(value, dtype) if natural.dtype.kind in allowed or natural.size == 0 else natural
