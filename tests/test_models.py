"""Whole models, against onnxruntime."""

import functools

import pytest

from benchmarks.models import EXPORTERS, NAMES, Model, published
from benchmarks.sessions import gpuep_session, onnxruntime_session
from tests.support import relative_error

oracle = functools.lru_cache(maxsize=1)(onnxruntime_session)


def assert_matches(session, path, feed):
    outputs = zip(oracle(path).get_outputs(), session.run(None, feed), oracle(path).run(None, feed), strict=True)
    for output, actual, expected in outputs:
        assert actual.dtype == expected.dtype, output.name
        assert relative_error(actual, expected) < 1e-4, output.name


@pytest.mark.parametrize(
    ("name", "provider", "shapes"),
    [
        ("minilm", "cpu", [(1, 12), (3, 50)]),
        ("minilm", "opencl", [(1, 12), (8, 128)]),
        ("minilm", "opencl-gpu", [(1, 12)]),
        ("resnet50", "cpu", [(1,), (2,)]),
        ("resnet50", "opencl", [(1,), (4,)]),
        ("resnet50", "opencl-gpu", [(1,)]),
    ],
    indirect=["provider"],
)
def test_published_model(name, provider, shapes):
    path = published(name)
    session = gpuep_session(path, provider)
    for shape in shapes:
        assert_matches(session, path, Model(name).feed(*shape))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", NAMES)
def test_tiny_architecture(name, exporter, provider):
    model = Model(name, tiny=True)
    path = model.export(exporter)
    session = gpuep_session(path, provider)
    # The first shape comes again, because a device may replay what it recorded for it.
    for shape in [(2, 19), (1, 5), (2, 19), (2, 19)]:
        assert_matches(session, path, model.feed(*shape))


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
def test_an_unseen_shape_compiles_nothing(provider, monkeypatch, capfd):
    monkeypatch.setenv("GPUEP_DEBUG", "graph,source")
    path, model = published("minilm"), Model("minilm")
    session = gpuep_session(path, provider)
    for shape in [(1, 12), (1, 33), (2, 20), (4, 64), (8, 128)]:
        session.run(None, model.feed(*shape))
    assert "KERNEL(" in capfd.readouterr().err, "compiling is not reported, so its absence would prove nothing"

    for shape in [(1, 5), (1, 200), (2, 7), (3, 45), (16, 24)]:
        assert_matches(session, path, model.feed(*shape))
        assert capfd.readouterr().err == "", shape
