"""Operators that users bring for the built-in providers."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument, InvalidGraph, InvalidRequest
from gpuep.ir import guards
from gpuep.ir.custom import Implementation, Source
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Expression, Size, ceil_divide, product
from gpuep.ops.registry import Context, operator, operators

_registered: set[tuple[str, str]] = set()


def register_custom_op(
    op_type: str,
    domain: str,
    *,
    numpy: Callable[..., Any] | None = None,
    opencl: str | None = None,
    cuda: Any = None,
    output: Callable[..., tuple[Sequence[Size], Any]] | None = None,
    arguments: Callable[..., Sequence[Size | float]] | None = None,
    groups: Callable[..., Size] | None = None,
    threads: int = 256,
    since_version: int = 1,
) -> None:
    """Add an operator with one output, for every InferenceSession of this process. It runs inside the plan.

    `numpy` takes the inputs, and the attributes as keywords. `opencl` is a kernel's source, and `cuda` is one or a
    `cupy.RawKernel`; a kernel takes a pointer for each input, one for the output, and then numbers.

    The other functions are called like `numpy`, with objects that have `shape`, `size` and `dtype` for tensors.
    `output` gives the output's shape and type (by default the first input's), `arguments` the kernel's numbers (the
    output's size), and `groups` how many groups of `threads` to launch (enough for a thread an element).
    """
    key = ("" if domain == "ai.onnx" else domain, op_type)
    if key in operators() and key not in _registered:
        raise InvalidRequest(f"gpuep has {op_type} already. Choose another name or domain.")
    if numpy is None and opencl is None and cuda is None:
        raise InvalidRequest("A custom operator needs at least one of numpy, opencl and cuda.")
    if not isinstance(threads, int) or not 1 <= threads <= 1024:
        raise InvalidRequest(f"threads must be from 1 to 1024, not {threads!r}.")
    sources = {} if opencl is None else {"opencl": Source.parse(opencl)}
    if cuda is not None:
        sources["cuda"] = Source.parse(cuda) if isinstance(cuda, str) else Source.parse(cuda.code, cuda.name)

    def lower(context: Context, /, *inputs: Value, **attributes: Any) -> Value:
        if not all(isinstance(each, Value) for each in inputs):
            raise InvalidGraph("every input of a custom operator must be a tensor")
        sizes, dtype = output(*inputs, **attributes) if output else (inputs[0].shape, inputs[0].dtype)
        shape = tuple(map(_size, sizes))
        numbers = tuple(map(_number, arguments(*inputs, **attributes))) if arguments else (product(shape),)
        for dialect, source in sources.items():
            if (len(source.pointers), len(source.scalars)) != (len(inputs) + 1, len(numbers)):
                raise InvalidArgument(
                    f"the {dialect} kernel takes {len(source.pointers)} pointers and {len(source.scalars)} numbers, "
                    f"but the node has {len(inputs)} inputs, an output and {len(numbers)} arguments"
                )
            for declaration, each in zip(source.pointers, (*(x.dtype for x in inputs), np.dtype(dtype)), strict=True):
                _check_pointer(dialect, declaration, each)
        count = _size(groups(*inputs, **attributes)) if groups else ceil_divide(product(shape), threads)
        if 0 not in shape and not guards.less(0, count):
            raise InvalidArgument(f"a kernel cannot be launched with {guards.hint(count)} groups")
        implementation = Implementation(str(context.node), numpy and partial(numpy, **attributes), sources)
        settings = {"implementation": implementation, "arguments": numbers, "groups": count, "threads": threads}
        return context.builder.add("custom", inputs, shape, np.dtype(dtype), at_run_time=True, **settings)

    _registered.add(key)
    operator(op_type, since_version, key[0])(lower)


def _size(size: Any) -> Size:
    if not isinstance(size, Integral | Expression):
        raise InvalidArgument(f"a size must be an integer, not {size!r}")
    return size if isinstance(size, Expression) else int(size)


def _number(number: Any) -> Size | float:
    """Only numbers ever reach a kernel's source."""
    if not isinstance(number, Real | Expression):
        raise InvalidArgument(f"a kernel's argument must be a number, not {number!r}")
    return _size(number) if isinstance(number, Integral | Expression) else float(number)


_C_TYPES = {"float": "f4", "double": "f8", "int": "i4", "uint": "u4", "long": "i8", "ulong": "u8", "half": "f2"}


def _check_pointer(dialect: str, declaration: str, dtype: np.dtype[Any]) -> None:
    """A kernel that is written for another type would read past the tensor's end."""
    words = declaration.partition("*")[0].split()
    named = [np.dtype(_C_TYPES[word]) for word in words if word in _C_TYPES]
    if named and (named[0].itemsize, named[0].kind == "f") != (dtype.itemsize, dtype.kind == "f"):
        raise InvalidArgument(f"the {dialect} kernel takes `{declaration}`, but that tensor is {dtype}")
