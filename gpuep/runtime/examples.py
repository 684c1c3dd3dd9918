"""Example inputs, for when a model must be planned or run and nobody gave any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpuep.errors import InvalidArgument
from gpuep.runtime.feeds import Feeds, describe, unknown_name

if TYPE_CHECKING:
    from gpuep.model.model import Signature


def generate(
    inputs: Sequence[Signature], shapes: Mapping[str, Sequence[int]], given: Mapping[str, Any], seed: int = 0
) -> Feeds:
    """`given`, plus a value for each other input. A dynamic axis follows its namesake in a known shape, else is 1."""
    signatures = {signature.name: signature for signature in inputs}
    for name in shapes.keys() - signatures.keys():
        raise unknown_name("input", name, signatures)
    known = {**{name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}, **shapes}
    named = {
        axis: size
        for signature in inputs
        for axis, size in zip(signature.shape or (), known.get(signature.name, ()), strict=False)
        if isinstance(axis, str)
    }
    random, feeds = np.random.default_rng(seed), dict(given)
    for signature in inputs:
        if signature.name in given or signature.type.startswith("optional"):
            continue
        if signature.dtype is None or (signature.shape is None and signature.name not in shapes):
            raise InvalidArgument(f"Cannot make up a value for input {describe(signature)}. Give a feed or its shape.")
        declared = [axis if isinstance(axis, int) else named.get(axis or "", 1) for axis in signature.shape or ()]
        shape = tuple(shapes.get(signature.name, declared))
        try:
            feeds[signature.name] = _values(random, shape, signature.dtype)
        except (ValueError, MemoryError) as error:
            raise InvalidArgument(f"Cannot make up input {signature.name!r} of shape {list(shape)}: {error}") from None
    return feeds


def _values(random: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "O":
        return np.full(shape, "example", dtype)
    if dtype.kind in "biu" and dtype != np.uint8:  # Bytes are usually pixels.
        # 1 is a valid token, segment, length and divisor, and as a mask it hides nothing.
        return np.ones(shape, dtype)
    return np.asarray(random.random(shape, np.float32) * (255 if dtype == np.uint8 else 1)).astype(dtype)
