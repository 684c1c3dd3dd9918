"""ONNX's node tests. numpy runs all of them; a device runs a seeded share, or all with GPUEP_NODE_TESTS=all."""

import os
import random

import pytest

from tests import onnx_nodes
from tests.conftest import providers

SHARE = 60


def names_for(provider_id):
    names = sorted(onnx_nodes.cases())
    if provider_id == "cpu" or os.environ.get("GPUEP_NODE_TESTS") == "all":
        return names
    return sorted(random.Random(provider_id).sample(names, SHARE))


def parameters():
    for provider_id in providers():
        for name in names_for(provider_id):
            marks = [pytest.mark.card] * provider_id.startswith("card-")
            if cause := onnx_nodes.known_failures(provider_id).get(name):
                marks.append(pytest.mark.xfail(reason=cause, strict="bernoulli" not in name))  # A draw may match.
            yield pytest.param(provider_id, name, marks=marks)


@pytest.mark.parametrize(("provider", "name"), list(parameters()), indirect=["provider"])
def test_node(provider, name):
    case = onnx_nodes.cases()[name]
    onnx_nodes.check(case, onnx_nodes.prepare(case, provider))
