"""Whole models through the CUDA provider, against onnxruntime."""

import functools

import pytest

from benchmarks.models import Model
from benchmarks.sessions import onnxruntime_session
from tests.cuda.double import session_on_cuda
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings("error:A CUDA graph could not be captured")
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3}
oracle = functools.cache(lambda name: onnxruntime_session(Model(name, tiny=True).export()))


def check(session, name, shape, precision="fp32"):
    feed = Model(name, tiny=True).feed(*shape)
    for actual, expected in zip(session.run(None, feed), oracle(name).run(None, feed), strict=True):
        assert relative_error(actual, expected) < TOLERANCES[precision], shape


@pytest.mark.parametrize(
    ("name", "precision"),
    [("minilm", "fp32"), ("resnet50", "fp32"), ("bert", "fp16"), ("resnet50", "fp16")],
)
def test_model(cuda, name, precision):
    session = session_on_cuda(Model(name, tiny=True).export(), precision=precision)
    # A hot shape, for as long as a capture is tried, and a cold one, which cuDNN leaves to the generated kernels.
    for shape in [*[(2, 19)] * 4, (3, 9), (3, 9)]:
        check(session, name, shape, precision)
    libraries = {kernel.library for kernel in session.explain(Model(name, tiny=True).feed(2, 19)).kernels}
    assert libraries == {None, "cuBLASLt", "cuDNN"} - ({"cuDNN"} if name == "minilm" else set())
    if cuda:
        assert cuda.counts["graph_launches"] == 4


@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_generated_kernels_alone(cuda, name):
    session = session_on_cuda(Model(name, tiny=True).export(), libraries=0)
    for shape in [(2, 19), (2, 19)]:
        check(session, name, shape)
    if cuda:
        assert not {"cuBLASLt", "cuDNN"} & set(cuda.executed)


def test_decoding_replays_graphs_although_every_shape_is_new(cuda):
    session = session_on_cuda(Model("gpt2", tiny=True).export())
    lengths = range(64, 96)
    for length in lengths:
        check(session, "gpt2", (5, length))
    if cuda:
        assert cuda.counts["graph_launches"] >= len(lengths) * 2 // 3
        assert cuda.counts["captures"] <= len(lengths) // 4
        assert cuda.executed["cuBLASLt"] == 9 * len(lengths)
