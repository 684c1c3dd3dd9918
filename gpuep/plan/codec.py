"""Writes a plan as JSON and reads it back. Reading builds only the listed types, and checks each field's.

The text is a table of rows, `[tag, *arguments]`. In an argument a list is a tuple, and `{"@": n}` is the n-th object:
first those that both sides have at hand, then one for each earlier row.
"""

import base64
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from gpuep import errors
from gpuep.ir import sizes
from gpuep.ir.builder import Builder
from gpuep.ir.cells import Activation, Cell
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value, topological
from gpuep.ir.sizes import Expression, Operation, Shape, Size, Symbol
from gpuep.plan.steps import Buffer, Claim, Kernel, Launch, LibraryCall, Plan, Strided

_RECORDS = (Plan, Launch, Kernel, Buffer, LibraryCall, Claim, Strided, Cell, Activation)
_PLAIN = (type(None), bool, int, float, str)
_ERRORS = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, errors.GpuepError)
}


class Unstorable(Exception):
    """Something in a plan is not plain data."""


class Unreadable(Exception):
    """The text is not what `encode` writes."""


def encode(content: object, at_hand: Sequence[object] = (), records: Iterable[type] = ()) -> bytes:
    """`records` are further dataclasses that may occur."""
    encoder = _Encoder(at_hand, {*_RECORDS, *records})
    root = encoder.argument(content)
    return json.dumps([encoder.rows, root], separators=(",", ":")).encode()


class _Encoder:
    def __init__(self, at_hand: Sequence[object], records: set[type]) -> None:
        self.rows: list[list[Any]] = []
        self._first, self._records = len(at_hand), records
        self._numbers: dict[object, int] = {id(item): number for number, item in enumerate(at_hand)}
        self._alive: list[object] = []  # So that no id is used twice.

    def argument(self, item: Any) -> Any:
        if type(item) in _PLAIN:
            return item
        if type(item) is tuple:
            return [self.argument(part) for part in item]
        if isinstance(item, np.integer):
            return int(item)
        identity = (type(item), item) if isinstance(item, Expression | Symbol | Operation | np.dtype) else id(item)
        if identity not in self._numbers:
            # Graphs can be too deep for recursion.
            for each in topological([item], self._has) if isinstance(item, Value) else [item]:
                if not self._has(each):
                    self.rows.append(self.argument(self._row(each)))
                    self._numbers[identity if each is item else id(each)] = self._first + len(self.rows) - 1
                    self._alive.append(each)
        return {"@": self._numbers[identity]}

    def _has(self, item: object) -> bool:
        return id(item) in self._numbers

    def _row(self, item: Any) -> tuple[Any, ...]:
        match item:
            case Value():
                form = item.shape, item.dtype, item.origins, item.key, item.stored
                return "value", item.primitive, item.inputs, tuple(item.attributes.items()), *form
            case Expression():
                return "expression", item.terms
            case Symbol(limit=None):
                return "symbol", item.text
            case Operation():
                return "operation", item.name, item.left, item.right
            case Group():  # The rest of it served only to write the kernel.
                return "group", item.root, tuple(item.members)
            case list() | frozenset():
                return type(item).__name__, tuple(item if isinstance(item, list) else sorted(item))
            case np.dtype() if not item.hasobject:
                return "dtype", item.name
            case np.ndarray() | np.generic():
                tag = "array" if isinstance(item, np.ndarray) else "scalar"
                return tag, item.dtype, item.shape, base64.b64encode(item.tobytes()).decode()
            case type() if item in _ERRORS.values():
                return "error", item.__name__
            case _ if type(item) in self._records:
                return type(item).__name__, *(getattr(item, field.name) for field in fields(item))
        raise Unstorable(f"it holds a {type(item).__name__}")


def decode(text: bytes, builder: Builder, at_hand: Sequence[object] = (), records: Iterable[type] = ()) -> Any:
    """Values and symbols become the builder's."""
    objects, makers = list(at_hand), _makers(builder) | {kind.__name__: _record(kind) for kind in (*_RECORDS, *records)}

    def argument(item: Any) -> Any:
        if type(item) is list:
            return tuple([argument(part) for part in item])
        return objects[item["@"]] if type(item) is dict else item

    try:
        rows, root = json.loads(text)
        for tag, *arguments in rows:
            objects.append(makers[tag](*argument(arguments)))
        return argument(root)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise Unreadable(repr(error)) from error


def _makers(builder: Builder) -> dict[str, Callable[..., Any]]:
    # Sizes are later turned into Python by `evaluator`, so no text of the writer's may get into one.
    symbols = {name: Symbol(name, owner=builder.guards) for name in builder.guards.hints}
    operations = {name: name for name in ("//", "%", "min", "max")}
    terms = tuple[tuple[tuple[sizes.Atom, ...], int], ...]

    def value(primitive: str, inputs: Any, attributes: Any, shape: Any, dtype: Any, origins: Any, *key: Any) -> Value:
        inputs, shape = checked(inputs, tuple[Value, ...]), checked(shape, Shape)
        return Value(builder, primitive, inputs, dict(attributes), shape, checked(dtype, np.dtype), origins, *key)

    def array(dtype: Any, shape: Any, content: str) -> Any:
        return np.frombuffer(base64.b64decode(content), checked(dtype, np.dtype)).reshape(shape)

    return {
        "value": value,
        "expression": lambda given: Expression((checked(given, terms)[0], *given[1:])),
        "symbol": symbols.__getitem__,
        "operation": lambda name, *sides: Operation(operations[name], *checked(sides, tuple[Size, Size])),
        "group": lambda root, members: Group(checked(root, Value), members=list(checked(members, tuple[Value, ...]))),
        "list": list,
        "frozenset": frozenset,
        "dtype": _dtype,
        "array": array,
        "scalar": lambda *arguments: array(*arguments)[()],
        "error": _ERRORS.__getitem__,
    }


def _dtype(name: str) -> np.dtype[Any]:
    dtype = np.dtype(np.sctypeDict[name])
    if dtype.hasobject:
        raise TypeError("objects are no plain data")
    return dtype


@cache
def _record(kind: type) -> Callable[..., Any]:
    hints = get_type_hints(kind)
    fits = _test(tuple[*(hints[field.name] for field in fields(kind))])  # type: ignore[misc]

    def make(*arguments: Any) -> Any:
        if not fits(arguments):
            raise TypeError(f"a field of {kind.__name__} has the wrong type")
        return kind(*arguments)

    return make


def checked(item: Any, hint: Any) -> Any:
    if not _test(hint)(item):
        raise TypeError(f"expected {hint}")
    return item


@cache
def _test(hint: Any) -> Callable[[Any], bool]:
    """A function that tells whether an object is of an annotation's type."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda item: True
    if origin is Literal:
        return lambda item: isinstance(item, str) and item in arguments
    if origin is type:
        return lambda item: isinstance(item, type) and issubclass(item, arguments[0])
    if origin in (None, np.dtype):
        kind = (int, float) if hint is float else origin or hint
        return lambda item: isinstance(item, kind)
    tests = [_test(each) for each in arguments if each is not ...]
    if origin in (Union, UnionType):
        return lambda item: any(test(item) for test in tests)
    if origin is tuple and ... not in arguments:
        return lambda item: (
            type(item) is tuple
            and len(item) == len(tests)
            and all(test(x) for test, x in zip(tests, item, strict=True))
        )
    return lambda item: isinstance(item, origin) and all(map(tests[0], item))
