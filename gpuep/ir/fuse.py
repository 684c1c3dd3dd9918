"""Decides which values get memory. Every other value is computed inside the kernel that reads it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpuep.ir.graph import Value, is_weight, topological
from gpuep.ir.indexing import SIMPLE_VIEWS, without_reshape
from gpuep.ir.sizes import Shape

# These compute their elements in an order of their own, and elementwise work can follow in the same kernel.
CONTRACTIONS = frozenset({"matmul", "conv", "attention"})
_POINTWISE = frozenset({"elementwise", "cast", "bitcast"})
_GENERATED = frozenset({"iota", "sizes"})
_INLINABLE = _POINTWISE | _GENERATED | SIMPLE_VIEWS | {"concat", "gather"}
FUSIBLE = _INLINABLE | {"reduce"}
_BIJECTIVE = frozenset({"reshape", "transpose"})
_MOST_OPERANDS = 96  # In one kernel. It bounds the parameter list, the depth of recursion and the time to compile.


@dataclass(frozen=True)
class Step:
    """One change of index between a kernel's root and a value that it reads."""

    identity: Any
    view: Value = field(compare=False)


Path = tuple[Step, ...]
Rows = tuple[Shape, tuple[int, ...]]  # A shape and the axes that are reduced.


@dataclass(eq=False)
class Group:
    """One kernel's work: the root, which it stores, and what it computes on the way."""

    root: Value
    anchor: Value | None = None  # The contraction, or other primitive with a schedule of its own.
    rows: Rows | None = None
    reductions: list[Value] = field(default_factory=list)  # In order. All are over `rows`.
    path: Path = ()  # The reshapes and transposes from the root down to the anchor or the rows.
    members: list[Value] = field(default_factory=list)
    operand_count: int = 0

    @property
    def domain(self) -> Shape:
        """The root's elements as the anchor or the rows arrange them."""
        return _domain(self.root, self.path)


def _domain(root: Value, path: Path) -> Shape:
    return path[-1].view.inputs[0].shape if path else root.shape


def reduced_shape(rows: Rows) -> Shape:
    return tuple(1 if axis in rows[1] else size for axis, size in enumerate(rows[0]))


def is_literal(value: Value) -> bool:
    return value.primitive == "constant" and value.size == 1


def fuse(
    stored: Iterable[Value], outputs: Sequence[Value], operands: Callable[[Value], Sequence[Value]]
) -> list[Group]:
    """The kernels, in order. `operands` gives what a value's kernel reads, and `stored` what must be in memory."""
    order = topological(map(without_reshape, outputs), is_weight, operands)
    order = [value for value in order if value.primitive != "input" and not is_weight(value)]
    required = {without_reshape(value) for value in (*stored, *outputs)}
    homes = _find_homes(order)
    free = _find_free(order)
    reads: dict[Value, set[tuple[Group, Path | None]]] = defaultdict(set)  # A path of None repeats elements.
    groups = []
    for value in reversed(order):
        readers = reads.pop(value, set())
        crowded = any(group.operand_count > _MOST_OPERANDS for group, _ in readers) and value.primitive != "reshape"
        if value in required or (crowded and value.inputs):
            readers = set()
        elif value not in free:
            readers = _join(value, readers, homes.get(value))
        if not readers:
            groups.append(group := Group(value))
            readers = _join(value, {(group, ())}, homes.get(value))
        for group in {group for group, _ in readers}:
            group.members.append(value)
            group.operand_count += len(value.inputs)
        for position, operand in enumerate(operands(value)):
            reads[operand].update((group, _extend(path, value, position)) for group, path in readers)
    return groups[::-1]


def _extend(path: Path | None, value: Value, position: int) -> Path | None:
    """The path to a value's operand."""
    if path is None or value.primitive in _POINTWISE or value.primitive == "reduce":
        return path
    if value.primitive == "gather":
        # With axes after the indexed ones each index is read many times, but then it is a small part of the work.
        return (*path, Step(value, value)) if position else None
    if value.primitive not in _INLINABLE or value.primitive == "window":
        return None
    identity = (value.primitive, value.shape, value.inputs[position].shape, repr(value.attributes), position)
    return (*path, Step(identity, value))


def _find_free(order: list[Value]) -> set[Value]:
    """Values that cost less to compute again in each reader than to store."""
    free: set[Value] = set()
    scalars: set[Value] = set()
    constant: set[Value] = set()
    for value in order:
        if (
            value.size == 1
            and value.primitive in _INLINABLE
            and all(e in scalars or is_literal(e) for e in value.inputs)
        ):
            scalars.add(value)
        # Quantised weights are widened as they are read.
        if (
            value.inputs
            and value.primitive in _INLINABLE
            and all(each.key or each in constant for each in value.inputs)
        ):
            constant.add(value)
        widens = value.primitive == "cast" and value.dtype.itemsize > value.inputs[0].dtype.itemsize
        if value.primitive in SIMPLE_VIEWS | _GENERATED or widens:
            free.add(value)
    return free | scalars | constant


def _find_homes(order: list[Value]) -> dict[Value, Value]:
    """For each value that could be computed at the end of a contraction or reduction, which one."""
    readers: dict[Value, list[Value]] = defaultdict(list)
    for value in order:
        for operand in dict.fromkeys(value.inputs):
            readers[operand].append(value)
    positions = {value: position for position, value in enumerate(order)}
    homes: dict[Value, Value] = {}
    for value in order:
        if value.primitive in CONTRACTIONS or value.primitive == "reduce":
            homes[value] = value
            continue
        candidates = []
        for operand in value.inputs:
            home = homes.get(operand)
            # A row's statistic may be spread over its row, and no further.
            if home and (value.primitive != "broadcast" or value.shape == home.inputs[0].shape):
                followers = _POINTWISE | ({"broadcast", "reduce"} if home.primitive == "reduce" else set())
                kinds = {reader.primitive for reader in readers[operand]}
                if kinds <= followers or (len(readers[operand]) == 1 and kinds <= _BIJECTIVE):
                    candidates.append(home)
        if candidates:
            homes[value] = max(candidates, key=positions.__getitem__)
    return homes


def _join(value: Value, readers: set[tuple[Group, Path | None]], home: Value | None) -> set[tuple[Group, Path | None]]:
    """Make a value part of its one reader's kernel, and return how it is read there; nothing if it needs memory."""
    rows = (home.inputs[0].shape, home.attributes["axes"]) if home and home.primitive == "reduce" else None
    is_statistic = rows is not None and value.shape == reduced_shape(rows)
    if rows is not None and is_statistic:
        # Spreading a row's statistic over the row repeats no work.
        readers = {
            (
                group,
                path[:-1]
                if path and path[-1].view.primitive == "broadcast" and path[-1].view.shape == rows[0]
                else path,
            )
            for group, path in readers
        }
    if len(readers) != 1:
        return set()
    ((group, path),) = readers
    if path is None or any(step.view.primitive == "broadcast" for step in path):
        return set()
    if home is None:
        if value.primitive not in _INLINABLE:
            if value is not group.root:
                return set()
            group.anchor = value
        return readers
    if group.anchor or any(step.view.primitive not in _BIJECTIVE for step in path):
        return set()
    if group.rows and (group.rows, group.path) != (rows, path):
        return set()
    if rows is not None and is_statistic:
        if _domain(group.root, path) not in (rows[0], value.shape):
            return set()
        group.rows, group.path = rows, path
        if value is home:
            group.reductions.insert(0, value)
    elif value is home:
        group.anchor, group.path = value, path
    return readers
