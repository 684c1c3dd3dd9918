"""The tree ensemble operators: from their attributes to a Forest, and from its totals to their outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuep.host import scores
from gpuep.host.forest import LEAF, MEMBER, Forest, Nodes, Votes
from gpuep.host.lookup import Lookup, choose, texts_or_integers
from gpuep.ir.dtypes import Array
from gpuep.providers.kernels import Kernel

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MODES = (*(f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")), "LEAF")


def _integers(attributes: Mapping[str, Any], *names: str) -> list[Array]:
    """Lists that describe the same things, and so must be equally long."""
    lists = [np.array(attributes.get(name, ()), np.int64) for name in names]
    if len({each.shape for each in lists}) > 1:
        raise ValueError(f"{', '.join(names)} differ in length")
    return lists


def _reals(attributes: Mapping[str, Any], name: str) -> Array:
    tensor = attributes.get(f"{name}_as_tensor")
    return np.array(attributes.get(name, ()), np.float32) if tensor is None else np.ravel(tensor)


def _missing_is_true(attributes: Mapping[str, Any], count: int) -> Array:
    return np.array(attributes.get("nodes_missing_value_tracks_true") or [0] * count, bool).reshape(count)


def _numbered_forest(attributes: Mapping[str, Any], prefix: str, target_count: int, aggregate: str) -> Forest:
    """The older operators name a node by its tree's number and its own."""
    names = ("nodes_treeids", "nodes_nodeids", "nodes_featureids", "nodes_truenodeids", "nodes_falsenodeids")
    trees, numbers, features, if_true, if_false = _integers(attributes, *names)
    vote_trees, vote_nodes, targets = _integers(attributes, f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
    codes = {mode: choose("nodes_modes", mode, _MODES) for mode in set(attributes["nodes_modes"])}
    modes = np.fromiter(map(codes.get, attributes["nodes_modes"]), np.int8).reshape(trees.shape)
    find = Lookup((trees << 32) + numbers)
    nodes = Nodes(
        modes,
        features,
        _reals(attributes, "nodes_values").reshape(trees.shape),
        find((trees << 32) + if_true),
        find((trees << 32) + if_false),
        _missing_is_true(attributes, trees.size),
    )
    roots = np.sort(np.unique(trees, return_index=True)[1])
    weights = _reals(attributes, f"{prefix}_weights").reshape(targets.shape)
    return Forest(nodes, roots, Votes(find((vote_trees << 32) + vote_nodes), targets, weights), target_count, aggregate)


def tree_regressor(
    n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **attributes: Any
) -> Kernel:
    choose("aggregate_function", aggregate_function, _AGGREGATES)
    forest = _numbered_forest(attributes, "target", n_targets, aggregate_function)
    base, finish = _reals(attributes, "base_values"), scores.transform(post_transform)
    base = np.broadcast_to(base if base.size else np.float32(0), n_targets)
    return lambda x: finish(forest(x) + base).astype(np.float32, copy=False)


def tree_classifier(
    classlabels_strings: Sequence[str] = (),
    classlabels_int64s: Sequence[int] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> Kernel:
    labels, finish = texts_or_integers(classlabels_strings, classlabels_int64s), scores.transform(post_transform)
    base = _reals(attributes, "base_values")
    base = base if base.size else np.zeros(1, np.float32)
    if labels.size != 2 or len(set(attributes["class_ids"])) > 1:
        forest, base = _numbered_forest(attributes, "class", labels.size, "SUM"), np.broadcast_to(base, labels.size)

        def run(x: Array) -> tuple[Array, Array]:
            totals = forest(x) + base
            return labels[totals.argmax(axis=1)], finish(totals).astype(np.float32, copy=False)

        return run

    # Of two classes only the second has a score: a probability if no leaf is negative, else a margin.
    forest = _numbered_forest(attributes | {"class_ids": [0] * len(attributes["class_ids"])}, "class", 1, "SUM")
    is_probability = bool((_reals(attributes, "class_weights") >= 0).all())

    def run_binary(x: Array) -> tuple[Array, Array]:
        score = forest(x) + base[-1]
        both = scores.two_classes(score, post_transform, is_probability=is_probability)
        return labels.take(score[:, 0] > (0.5 if is_probability else 0)), both.astype(np.float32, copy=False)

    return run_binary


def tree_ensemble(
    nodes_modes: Array,
    nodes_splits: Array,
    leaf_weights: Array,
    tree_roots: Sequence[int],
    n_targets: int | None = None,
    membership_values: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **attributes: Any,
) -> Kernel:
    names = ("nodes_featureids", "nodes_truenodeids", "nodes_trueleafs", "nodes_falsenodeids", "nodes_falseleafs")
    features, if_true, true_is_leaf, if_false, false_is_leaf = _integers(attributes, *names)
    (targets,), branches = _integers(attributes, "leaf_targetids"), features.size
    if nodes_modes.max(initial=0) > MEMBER:
        raise ValueError(f"{nodes_modes.max()} is no mode of a node")

    def with_leaves(column: Array, filling: int = 0) -> Array:
        return np.pad(column.reshape(branches), (0, targets.size), constant_values=filling)

    values = np.zeros(0) if membership_values is None else np.ravel(membership_values)
    sets = [each[~np.isnan(each)] for each in np.split(values, np.flatnonzero(np.isnan(values)))]
    nodes = Nodes(
        with_leaves(nodes_modes, LEAF),
        with_leaves(features),
        with_leaves(nodes_splits),
        with_leaves(if_true + branches * true_is_leaf),
        with_leaves(if_false + branches * false_is_leaf),
        with_leaves(_missing_is_true(attributes, branches)),
        sets[: np.count_nonzero(nodes_modes == MEMBER)],
    )
    weights = leaf_weights.astype(np.promote_types(leaf_weights.dtype, np.float32)).reshape(targets.shape)
    forest = Forest(
        nodes,
        np.array(tree_roots, np.int64),
        Votes(branches + np.arange(targets.size), targets, weights),
        int(targets.max()) + 1 if n_targets is None else n_targets,
        _AGGREGATES[choose("aggregate_function", aggregate_function, range(len(_AGGREGATES)))],
    )
    finish = scores.transform(
        scores.TRANSFORMS[choose("post_transform", post_transform, range(len(scores.TRANSFORMS)))]
    )
    return lambda x: finish(forest(x)).astype(x.dtype, copy=False)
