"""ONNX's node tests: loading them, running one, and the ones known to fail."""

import functools
import tomllib
import warnings
from pathlib import Path

import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from gpuep import backend


@functools.cache
def cases():
    with warnings.catch_warnings(action="ignore"):  # Some cases overflow on purpose.
        return {case.name.removeprefix("test_"): case for case in collect_testcases()}


@functools.cache
def known_failures(provider_id):
    """The cause of each case that fails on a provider."""
    groups = tomllib.loads(Path(__file__).with_name("onnx_node_failures.toml").read_text())["failure"]
    return {
        name: group["cause"]
        for group in groups
        if provider_id in group.get("providers", [provider_id])
        for name in group["cases"]
    }


def arrays(items):
    return [onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item for item in items]


def check(case, prepared):
    """Raise unless a prepared model passes the case, by the suite's own comparison."""
    for inputs, expected in case.data_sets:
        actual, expected = prepared.run(arrays(inputs)), arrays(expected)
        Runner.assert_similar_outputs(expected, actual, case.rtol, case.atol)
        # That comparison lets a sequence be too short.
        assert all(
            len(one) == len(other) for one, other in zip(actual, expected, strict=True) if isinstance(other, list)
        )


def prepare(case, provider):
    return backend.prepare(case.model, providers=[provider])
