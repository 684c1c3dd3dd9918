"""The primitive `custom`: a user's own operator, which carries its kernels with it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuep.errors import Fail, InvalidRequest
from gpuep.ir.dtypes import Array, DType

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEAD = re.compile(r'(?:extern\s+"C"\s+)?\b(?:__global__|__kernel|kernel)\s+void\s+(\w+)\s*\(([^()]*)\)\s*\{')


@dataclass(frozen=True)
class Source:
    """A kernel in CUDA C++ or OpenCL C, taken apart so that it can be given a plan's parameters."""

    before: str
    pointers: tuple[str, ...]  # Declarations.
    scalars: tuple[str, ...]
    body: str
    after: str

    @classmethod
    def parse(cls, text: str, name: str | None = None) -> "Source":
        text = _COMMENT.sub(" ", text)
        heads = [head for head in _HEAD.finditer(text) if name in (None, head[1])]
        if len(heads) != 1:
            raise InvalidRequest(
                f"The source must define one kernel, as `__kernel void NAME(...)` or `__global__ void NAME(...)`, "
                f"but it defines {len(heads)}."
            )
        head, depth = heads[0], 1
        parameters = [parameter.strip() for parameter in head[2].split(",")]
        count = sum("*" in parameter for parameter in parameters)
        if any("*" in parameter for parameter in parameters[count:]):
            raise InvalidRequest(f"The kernel {head[1]} must take its pointers first, and then its numbers.")
        for end in range(head.end(), len(text)):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            if not depth:
                pointers, scalars = tuple(parameters[:count]), tuple(parameters[count:])
                return cls(text[: head.start()], pointers, scalars, text[head.end() : end], text[end + 1 :])
        raise InvalidRequest(f"The kernel {head[1]} has no closing brace.")


@dataclass(frozen=True, eq=False, repr=False)
class Implementation:
    """The ways to compute one node. The value's other attributes are `arguments`, `groups` and `threads`."""

    title: str
    function: Callable[..., Any] | None
    sources: Mapping[str, Source]  # By dialect.


def evaluate_custom(
    *inputs: Array, implementation: Implementation, shape: tuple[int, ...], dtype: DType, **_: Any
) -> Array:
    if implementation.function is None:
        raise Fail(f"The operator of {implementation.title} has no numpy function.")
    views = [array.view() for array in inputs]
    for view in views:
        view.setflags(write=False)
    try:
        result = np.asarray(implementation.function(*views))
    except Exception as error:
        raise Fail(f"The numpy function of {implementation.title} failed: {error!r}") from error
    if result.shape != shape or result.dtype != dtype:
        raise Fail(
            f"The numpy function of {implementation.title} returned {result.dtype}{list(result.shape)}, "
            f"but the operator's output is {dtype}{list(shape)}."
        )
    return result.copy()  # The function may keep its array, and a provider may write to what it is given.
