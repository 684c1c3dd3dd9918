"""Evaluates decision trees. A block of rows walks a block of trees together, one level a step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.host.lookup import Lookup
from gpuep.host.scores import as_rows
from gpuep.ir.dtypes import Array

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)

_DEEPEST = 10_000
_BLOCK_ROWS, _BLOCK_WALKERS = 1024, 2**14  # Small enough for the processor's cache.


@dataclass(frozen=True)
class Nodes:
    """Branches and leaves of all trees, with one entry each in every array."""

    modes: Array
    features: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: Sequence[Array] = ()  # For each MEMBER node.


@dataclass(frozen=True)
class Votes:
    """What leaves add to targets. A leaf may have any number of entries."""

    leaves: Array
    targets: Array
    weights: Array


class Forest:
    def __init__(self, nodes: Nodes, roots: Array, votes: Votes, target_count: int, aggregate: str) -> None:
        is_leaf, own = nodes.modes == LEAF, np.arange(nodes.modes.size)
        # Each test becomes "at most" or "equal", and a leaf leads to itself.
        flipped = np.isin(nodes.modes, (GTE, GT, NEQ))
        children = np.where(flipped, [nodes.if_true, nodes.if_false], [nodes.if_false, nodes.if_true])
        self._children = np.where(is_leaf, own, children).T.ravel()
        self._features = np.where(is_leaf, 0, nodes.features)
        self._missing_passes = (nodes.missing_is_true.astype(bool) | (nodes.modes == NEQ)) != flipped
        self._thresholds = {dtype: _inclusive(nodes, dtype) for dtype in (np.float32, np.float64)}
        self._is_leaf, self._roots = is_leaf, roots
        for name, indices, count in (
            ("node", np.concatenate([self._children, roots, votes.leaves]), own.size),
            ("feature", self._features, 2**31),
            ("target", votes.targets, target_count),
        ):
            if indices.size and not 0 <= indices.min() <= indices.max() < count:
                raise ValueError(f"it refers to a {name} that does not exist")
        self._width = int(self._features.max(initial=0)) + 1
        self._shallowest, self._deepest = self._depths()
        self._is_equality = np.isin(nodes.modes, (EQ, NEQ)) if np.isin(nodes.modes, (EQ, NEQ)).any() else None
        self._sets = _Sets(nodes) if (nodes.modes == MEMBER).any() else None
        self._totals = _Totals(votes, own.size, target_count, aggregate)

    def _depths(self) -> tuple[int, int]:
        level, depths = self._roots, []
        for depth in range(_DEEPEST):
            if self._is_leaf[level].any():
                depths.append(depth)
            level = np.unique(self._children.reshape(-1, 2)[level[~self._is_leaf[level]]])
            if not level.size:
                return min(depths, default=0), depth
        raise ValueError(f"a tree has a cycle, or more than {_DEEPEST:,} levels")

    def __call__(self, x: Array) -> Array:
        """The trees' aggregate, as [rows, targets]."""
        x = as_rows(x)
        if x.shape[1] < self._width:
            raise InvalidArgument(f"its trees read {self._width} features, but the input has {x.shape[1]}")
        dtype = np.float64 if x.dtype == np.float64 else np.float32
        result = self._totals.start(len(x), dtype)
        for start in range(0, len(x), _BLOCK_ROWS):
            block = np.ascontiguousarray(x[start : start + _BLOCK_ROWS], dtype)
            step, has_missing = _BLOCK_WALKERS // len(block), bool(np.isnan(block).any())
            for first in range(0, self._roots.size, step):
                leaves = self._walk(block, self._roots[first : first + step], has_missing)
                self._totals.add(result[start : start + _BLOCK_ROWS], leaves)
        return self._totals.finish(result, self._roots.size)

    def _walk(self, block: Array, roots: Array, has_missing: bool) -> Array:
        """The leaf that each row reaches in each tree, as [trees, rows]."""
        flat, thresholds = block.reshape(-1), self._thresholds[block.dtype.type]
        nodes, offsets = roots.repeat(len(block)), np.tile(np.arange(0, block.size, block.shape[1]), roots.size)
        leaves, places = np.empty_like(nodes), np.arange(nodes.size)
        # Indices were checked at the start, and "wrap" is numpy's quickest mode.
        for depth in range(self._deepest):
            if depth >= self._shallowest and depth % 2 == 0:
                unfinished = ~self._is_leaf.take(nodes, mode="wrap")
                if np.count_nonzero(unfinished) < 0.6 * nodes.size:
                    leaves[places] = nodes
                    going = np.flatnonzero(unfinished)
                    nodes, offsets, places = nodes.take(going), offsets.take(going), places.take(going)
                    if not going.size:
                        break
            cells = self._features.take(nodes, mode="wrap")
            cells += offsets
            values, limits = flat.take(cells, mode="wrap"), thresholds.take(nodes, mode="wrap")
            passes = values <= limits
            if self._is_equality is not None:
                passes &= (values == limits) | ~self._is_equality.take(nodes, mode="wrap")
            if self._sets is not None:
                self._sets.test(nodes, values, passes)
            if has_missing:
                passes |= np.isnan(values) & self._missing_passes.take(nodes, mode="wrap")
            nodes += nodes
            nodes += passes
            nodes = self._children.take(nodes, mode="wrap")
        leaves[places] = nodes
        return leaves.reshape(roots.size, -1)


def _inclusive(nodes: Nodes, dtype: type[np.floating]) -> Array:
    """Thresholds of a type, for which "at most" or "equal" decides every value of that type as the node's test does."""
    exact = nodes.thresholds.astype(np.float64)
    with np.errstate(over="ignore"):
        near = exact.astype(dtype)
        below = np.where(near == -np.inf, np.nan, np.nextafter(near, dtype(-np.inf)))
    lowered = np.where(np.isin(nodes.modes, (LT, GTE)), near >= exact, near > exact)
    return np.where(np.isin(nodes.modes, (EQ, NEQ)) & (near != exact), np.nan, np.where(lowered, below, near))


class _Sets:
    """The tests of MEMBER nodes."""

    def __init__(self, nodes: Nodes) -> None:
        self._applies = nodes.modes == MEMBER
        owners = np.flatnonzero(self._applies).repeat([len(each) for each in nodes.members])
        members = np.concatenate(nodes.members).astype(np.float64)
        self._values = Lookup(np.unique(members))
        self._pairs = Lookup(self._pair(owners, members))

    def _pair(self, nodes: Array, values: Array) -> Array:
        pairs: Array = nodes * (self._values.missing + 1) + self._values(values)
        return pairs

    def test(self, nodes: Array, values: Array, passes: Array) -> None:
        chosen = np.flatnonzero(self._applies.take(nodes))
        passes[chosen] = self._pairs(self._pair(nodes[chosen], values[chosen])) != self._pairs.missing


class _Totals:
    """Combines the votes of the leaves that were reached."""

    def __init__(self, votes: Votes, node_count: int, target_count: int, aggregate: str) -> None:
        self._target_count, self._is_average = target_count, aggregate == "AVERAGE"
        self._combine: np.ufunc = {"MIN": np.fmin, "MAX": np.fmax}.get(aggregate, np.add)
        self._nothing = 0 if self._combine is np.add else np.nan
        self._targets, columns = None, votes.targets
        if target_count > 1 and np.bincount(votes.leaves).max(initial=0) <= 1:  # Boosting: one target a leaf.
            self._targets, columns = np.zeros(node_count, np.int64), np.zeros_like(columns)
            self._targets[votes.leaves] = votes.targets
        width = target_count if self._targets is None else 1
        self._weights = np.full((node_count, width), self._nothing, votes.weights.dtype)
        self._combine.at(self._weights, (votes.leaves, columns), votes.weights)

    def start(self, rows: int, dtype: type[np.floating]) -> Array:
        return np.full((rows, self._target_count), self._nothing, dtype)

    def add(self, totals: Array, leaves: Array) -> None:
        """Trees are added in order, so that ties between classes round as they do in ONNX Runtime."""
        weights = self._weights.take(leaves, axis=0).astype(totals.dtype, copy=False)
        if self._targets is None:
            self._combine(weights[0], totals, out=weights[0])
            self._combine.reduce(weights, axis=0, out=totals)
        else:
            cells = self._targets.take(leaves) + np.arange(0, totals.size, self._target_count)
            self._combine.at(totals.reshape(-1), cells.reshape(-1), weights.reshape(-1))

    def finish(self, totals: Array, tree_count: int) -> Array:
        if self._combine is not np.add:
            totals[np.isnan(totals)] = 0
        return totals / max(tree_count, 1) if self._is_average else totals
