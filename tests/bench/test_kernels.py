"""Profiles and comparisons, which both look at single kernels."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import gpuep
from benchmarks.models import Model
from gpuep import bench
from tests.bench.models import FEED, NUMPY, OPENCL, layers, parse
from tests.cuda.double import card, cuda, session_on_cuda  # noqa: F401 - fixtures


def profiled(runtime, provider, folder):
    options = runtime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "run")
    session = runtime.InferenceSession(layers().SerializeToString(), options, providers=[provider])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(session.run, [None] * 2, [FEED] * 2))
    assert session.get_profiling_start_time_ns() > 10**18
    path = Path(session.end_profiling())
    assert re.fullmatch(r"run_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d+\.json", path.name) and session.end_profiling() == ""
    return json.loads(path.read_text())


def test_a_profile_has_onnxruntimes_form(provider, tmp_path):
    ours, theirs = profiled(gpuep, provider, tmp_path), profiled(onnxruntime, NUMPY, tmp_path)

    def names(events, category):
        return sorted(event["name"] for event in events if event["cat"] == category)

    assert names(ours, "Session") == names(theirs, "Session")
    assert {frozenset(event) for event in ours} == {frozenset(event) for event in theirs}
    last, expected = (next(it for it in events if it["name"] == "make_y_kernel_time") for events in (ours, theirs))
    assert last["args"]["provider"] == provider[0] and names(ours, "Node").count(last["name"]) >= 2
    for key in "op_name", "node_index", "output_size", "output_type_shape":
        assert last["args"][key] == expected["args"][key], key
    assert last["args"]["parameter_size"] == "4096"  # onnxruntime leaves out the weights that it has packed.


def test_the_work_of_a_kernel(provider):
    text = """(float[N, 8, 10, 10] x) => (float[N, 16, 8, 8] y) {y = Conv(x, weight)}"""
    session = gpuep.InferenceSession(parse(text, weight=np.ones((16, 8, 3, 3))), providers=[provider])
    kernels = bench.profile(session, {"x": np.ones((2, 8, 10, 10), np.float32)}, seconds=0).kernels
    assert sum(kernel.flops for kernel in kernels) == pytest.approx(2 * (2 * 16 * 8 * 8) * (8 * 3 * 3))
    assert sum(kernel.bytes for kernel in kernels) >= 4 * (2 * 8 * 10 * 10 + 16 * 8 * 3 * 3 + 2 * 16 * 8 * 8)


def test_a_lookup_counts_only_the_rows_that_it_reads():
    model = parse("(int64[3] rows) => (float[3, 8] y) {y = Gather(table, rows)}", table=np.arange(8000).reshape(-1, 8))
    [kernel] = bench.profile(gpuep.InferenceSession(model, providers=[OPENCL]), {"rows": np.arange(3)}, 0).kernels
    assert (kernel.flops, kernel.bytes) == (0, 2 * 3 * 8 * 4 + 3 * 8)


def test_the_profile_command(command):
    table, status = command("profile layers.onnx --provider opencl --shape x=3x32 --each --trace trace.json")
    assert status == 0 and "GFLOP/s and" in table and "make_c, make_d" in table
    assert any(event["name"] == "make_c_kernel_time" for event in json.loads(Path("trace.json").read_text()))


@pytest.mark.parametrize("provider", ["opencl", "opencl-gpu"], indirect=True)
@pytest.mark.parametrize("against", ["numpy", "onnxruntime"])
def test_a_wrong_kernel_is_found_in_the_usual_fusion(provider, against, wrong_kernel):
    session = gpuep.InferenceSession(layers(), providers=[provider])
    found = bench.compare(layers(), session, FEED, against)
    assert not found.agrees and {"make_c", "make_d"} <= set(found.first_kernel.nodes)
    assert [kernel.name for kernel in found.kernels] == [kernel.name for kernel in session.explain(FEED).kernels]
    assert [(it.agrees, it.own_error < 1e-5) for it in found.kernels] == [(True, True), (False, False), (False, True)]


@pytest.mark.parametrize("name", ["gpt2", "resnet50"])
def test_no_kernel_of_a_right_model_diverges(name):
    model = Model(name, tiny=True)
    path = model.export()
    found = bench.compare(path, gpuep.InferenceSession(path, providers=[OPENCL]), model.feed(2, 19))
    assert found.agrees and len(found.kernels) > 5 and max(kernel.error for kernel in found.kernels) < 1e-4


def test_the_kernel_where_half_precision_loses_its_digits():
    text = """(float[N, 32] x) => (float[N, 32] y) {
        a = MatMul(x, same)
        b = Add(a, offset)
        c = Abs(b)
        y = MatMul(c, steps)
    }"""
    model = parse(text, same=np.eye(32), offset=1000, steps=np.eye(32) - np.roll(np.eye(32), 1, 0))
    found = bench.compare(model, gpuep.InferenceSession(model, providers=[(OPENCL, {"precision": "fp16"})]), FEED)
    assert not found.agrees and found.first_kernel.nodes[0] == "make_y" and "mostly inherited" in str(found)


def test_where_no_kernel_is_wrong_the_node_that_differs_from_onnxruntime_is_found():
    model = parse("(float[N, 32] x) => (float[N, 32] y) {a = Neg(x)\n b = RandomUniformLike(a)\n y = Add(a, b)}")
    found = bench.compare(model, gpuep.InferenceSession(model, providers=[OPENCL]), FEED, "onnxruntime")
    assert found.first_kernel is None and found.first_node.name == "make_b"


def test_the_compare_command(command, request):
    report, status = command("compare layers.onnx --json")
    assert status == 0 and report["agrees"] and report["provider"] != NUMPY and report["first_kernel"] is None
    request.getfixturevalue("wrong_kernel")
    table, status = command("compare layers.onnx --provider opencl")
    assert status == 1 and "The first kernel to diverge is number 2" in table and "its own" in table


def test_cuda_is_profiled_and_compared_with_its_libraries(cuda):  # noqa: F811 - a fixture
    session = session_on_cuda(layers())
    for _ in range(4):  # By now the run is a captured graph, which watching must get round.
        session.run(None, FEED)
    kernels = bench.profile(session, FEED, seconds=0).kernels
    assert [kernel.name for kernel in kernels] == [it.library or it.name for it in session.explain(FEED).kernels]
    found = bench.compare(layers(), session, FEED)
    assert found.agrees and found.first_kernel is None and len(found.kernels) == len(kernels)
