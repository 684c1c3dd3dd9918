"""A user's own kernels, inside the plans of the built-in providers."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

import gpuep
from gpuep.ops import custom, registry
from gpuep.runtime.assembly import Assembler
from tests.control.helpers import floats, parse, spy, strict_session, virtual_session
from tests.cuda.double import card, cuda, session_on_cuda  # noqa: F401
from tests.plugins.conftest import EXAMPLES

CPU, OPENCL = "CPUExecutionProvider", "OpenCLExecutionProvider"
# A group for each row, which checks no bounds on its own number and strides by the grid's size.
ROWS_OPENCL = """
float twice(float x) { return 2 * x; }  // A helper { that two nodes share.
__kernel void rows(__global const float* x, __global float* y, int columns, float scale) {
  __local float parts[8];
  float sum = 0;
  for (int i = get_local_id(0); i < columns; i += 8) sum += x[get_group_id(0) * columns + i];
  parts[get_local_id(0)] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(0)) return;
  for (int i = 1; i < 8; i++) sum += parts[i];
  y[get_group_id(0)] = twice(sum) * scale + get_num_groups(0);
}"""
ROWS_CUDA = """extern "C" {
__device__ float twice(float x) { return 2 * x; }
__global__ void other(float* x) {}
__global__ void rows(const float* x, float* y, int columns, float scale) {
  __shared__ float parts[8];
  float sum = 0;
  for (int i = threadIdx.x; i < columns; i += 8) sum += x[blockIdx.x * columns + i];
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int i = 1; i < 8; i++) sum += parts[i];
  y[blockIdx.x] = twice(sum) * scale + gridDim.x;
}
}"""
ROWS = """g (float[N, M] x) => (float[N] a, float[M] b) {
    turned = Transpose(x)
    a = com.example.Rows<scale = 0.5>(x)
    b = com.example.Rows<scale = 2.0>(turned)
}"""


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    table = registry.operators()
    before = set(table)
    monkeypatch.setattr(custom, "_registered", set())
    yield
    for key in set(table) - before:
        del table[key]


def register_rows(**changes):
    settings = {
        "numpy": lambda x, scale: 2 * x.sum(1) * scale + len(x),
        "opencl": ROWS_OPENCL,
        "cuda": SimpleNamespace(code=ROWS_CUDA, name="rows"),  # What gpuep reads of a cupy.RawKernel.
        "output": lambda x, scale: (x.shape[:1], x.dtype),
        "arguments": lambda x, scale: (x.shape[1], scale),
        "groups": lambda x, scale: x.shape[0],
        "threads": 8,
    }
    gpuep.register_custom_op("Rows", "com.example", **settings | changes)


def test_the_example_runs_inside_one_plan(provider, monkeypatch):
    session = strict_session(parse(runpy.run_path(str(EXAMPLES / "custom_op.py"))["MODEL"].partition(">")[2]), provider)
    compiled = spy(monkeypatch, Assembler, "_compile")
    for x in (floats(5), floats(1000)):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], x + abs(x) + np.sin(2 * x) ** 2 / 2, atol=1e-5)
    explanation = session.explain()
    assert len(compiled) <= 1 == len(explanation.plans) and not explanation.host_nodes


def test_a_kernel_may_share_memory_and_choose_its_grid(provider):
    register_rows()
    session = strict_session(parse(ROWS), provider)
    for x in (floats(19, 21), floats(17, 3), floats(2, 0)):
        a, b = session.run(None, {"x": x})
        np.testing.assert_allclose(a, x.sum(1) + len(x), atol=1e-4)
        np.testing.assert_allclose(b, 4 * x.sum(0) + x.shape[1], atol=1e-4)


def test_a_raw_kernel_compiles_into_a_cuda_plan():
    register_rows()
    explanation = virtual_session(parse(ROWS)).explain(shapes={"x": (4, 5)})
    own = [launch for launch in explanation.kernels if launch.name.startswith("custom_")]
    assert len(explanation.plans) == 1 and len(own) == 2 and all(launch.binary_bytes for launch in own)


def test_a_provider_with_no_kernel_leaves_the_node_to_one_that_has():
    register_rows(opencl=None)
    explanation = gpuep.InferenceSession(parse(ROWS), providers=[OPENCL]).explain()
    reasons = {each.reason for each in explanation.placements if each.node in explanation.host_nodes}
    assert reasons == {f"{OPENCL} was given no opencl kernel for this custom operator"}
    register_rows(numpy=None)
    with pytest.raises(gpuep.NotImplemented, match="no numpy function"):
        gpuep.InferenceSession(parse(ROWS), providers=[CPU]).run(None, {"x": floats(2, 2)})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"numpy": None, "opencl": None, "cuda": None}, "at least one"),
        ({"opencl": "void helper() {}"}, "defines 0"),
        ({"opencl": "__kernel void k(int n, __global float* x) {}"}, "pointers first"),
        ({"opencl": ROWS_OPENCL.replace("float* x", "double* x")}, "that tensor is float32"),
        ({"arguments": lambda x, scale: (1,)}, "2 numbers"),
        ({"arguments": lambda x, scale: (1, "0; evil()")}, "must be a number"),
        ({"numpy": lambda x, scale: x}, r"returned float32\[2, 2\]"),
        ({"numpy": lambda x, scale: x.sort()}, "read-only"),
    ],
)
def test_a_mistake_is_named(changes, words):
    with pytest.raises(gpuep.GpuepError, match=words):
        register_rows(**changes)
        gpuep.InferenceSession(parse(ROWS), providers=[CPU]).run(None, {"x": floats(2, 2)})


def test_a_built_in_operator_cannot_be_replaced():
    with pytest.raises(gpuep.InvalidArgument, match="has Relu already"):
        gpuep.register_custom_op("Relu", "", numpy=abs)


def test_the_cuda_kernels_give_the_same_results(cuda):  # noqa: F811
    register_rows()
    session = session_on_cuda(parse(ROWS))
    for x in (floats(19, 21), floats(17, 20)):
        a, b = session.run(None, {"x": x})
        np.testing.assert_allclose(a, x.sum(1) + len(x), atol=1e-4)
        np.testing.assert_allclose(b, 4 * x.sum(0) + x.shape[1], atol=1e-4)
