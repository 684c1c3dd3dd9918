"""No feed makes a kernel trap or leave its tensors, and no integer in an index overflows."""

import ctypes
import math
import mmap

import numpy as np
import pytest

from gpuep.errors import InvalidArgument
from tests.cuda.double import CUDA, card  # noqa: F401
from tests.trust.text import open_graph

X = np.arange(12, dtype=np.float32).reshape(4, 3)
BAD_INDICES = [4, -5, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]
# Each reads x, and an index `at` of this shape into its first axis.
INDEXING = {
    "Gather": ((2,), "picked = Gather(x, at)"),
    "Gather before a sum": ((2,), "picked = Gather(x, at) sum = ReduceSum(picked)"),
    "Gather before a product": ((2,), "picked = Gather(x, at) t = Transpose(x) product = MatMul(picked, t)"),
    "GatherElements": ((2, 3), "picked = GatherElements(x, at)"),
    "GatherND": ((2, 1), "picked = GatherND(x, at)"),
    "ScatterElements": ((4, 3), 'picked = ScatterElements<reduction = "add">(x, at, x)'),
    "ScatterND": ((4, 1), "picked = ScatterND(x, at, x)"),
    "a loss": ((3,), "t = Transpose(x) picked = NegativeLogLikelihoodLoss(t, at)"),
}


def check_bad_indices(provider, case):
    shape, nodes = INDEXING[case]
    last = nodes.rpartition(" = ")[0].split()[-1] if "<" not in nodes else "picked"
    run = open_graph(provider, f"(float[4, 3] x, int64{list(shape)} at) => (float[] y) {{ {nodes} y = Neg({last}) }}")
    good = np.full(shape, 3)
    expected = run(x=X, at=good)
    for index in BAD_INDICES:
        bad = good.copy()
        bad.flat[-1] = index
        with pytest.raises(InvalidArgument, match=r"'to_picked'.*an index is out of range"):
            run(x=X, at=bad)
        np.testing.assert_array_equal(run(x=X, at=good), expected)


@pytest.mark.parametrize("case", INDEXING)
def test_a_bad_index_names_its_node_and_spoils_no_later_run(case, provider):
    check_bad_indices(provider, case)


@pytest.mark.parametrize("case", ["Gather before a product", "ScatterND"])
def test_a_bad_index_on_the_cuda_double(case, card):  # noqa: F811
    check_bad_indices((CUDA, {}), case)


def test_an_index_made_from_nan_is_out_of_range(provider):
    run = open_graph(provider, "(float[4, 3] x, float[1] f) => (float[] y) { at = Cast<to = 7>(f) y = Gather(x, at) }")
    for number in (np.inf, -1e30):
        with pytest.raises(InvalidArgument, match="out of range"):
            run(x=X, f=np.float32([number]))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integer_division_never_traps(dtype, provider):
    run = open_graph(
        provider,
        f"""({dtype}[3] a, {dtype}[3] b) => ({dtype}[9] y) {{
            quotient = Div(a, b) modulus = Mod(a, b) rest = Mod<fmod = 1>(a, b)
            y = Concat<axis = 0>(quotient, modulus, rest)
        }}""",
    )
    lowest = np.iinfo(dtype).min
    result = run(a=np.array([7, 7, lowest], dtype), b=np.array([2, 0, -1]).astype(dtype))
    assert result.tolist() == [3, 0, lowest, 1, 0, 0, 1, 0, 0]


def test_a_quotient_of_sizes_is_right_when_its_dividend_passes_32_bits(provider):
    run = open_graph(
        provider,
        """(float[N] x) => (float[1] y) <int64 rate = {44101}, int64 old_rate = {16000}> {
            samples = Shape(x) scaled = Mul(samples, rate) count = Div(scaled, old_rate)
            real = Cast<to = 1>(count) peak = ReduceMax(x) y = Add(real, peak)
        }""",
    )
    for samples in (100, 160_000):
        assert run(x=np.zeros(samples, np.float32)).tolist() == [samples * 44101 // 16000]


def test_a_short_range_may_span_more_than_31_bits(provider):
    run = open_graph(provider, "(int64 start, int64 stop, int64 step) => (int64[?] y) { y = Range(start, stop, step) }")
    for start, stop, step in [(-1, 9, 3), (-(2**30), 2**30, 2**29)]:
        result = run(start=np.array(start), stop=np.array(stop), step=np.array(step))
        assert result.tolist() == list(range(start, stop, step))


@pytest.mark.parametrize("provider", ["opencl", "opencl-gpu"], indirect=True)
def test_padding_that_is_never_stored_may_pass_32_bits(provider):
    node = f"y = Conv<pads = [0, {2**32}], strides = [{2**30}]>(x, w)"
    run = open_graph(provider, f"(float[1, 16, N] x, float[4, 16, 1] w) => (float[] y) {{ {node} }}")
    result = run(x=np.ones((1, 16, 3), np.float32), w=np.ones((4, 16, 1), np.float32))
    assert result.tolist() == [[[16, 0, 0, 0, 0]] * 4]


def test_arithmetic_on_sizes_wraps_as_on_any_tensor(provider):
    run = open_graph(
        provider,
        """(float[N] x) => (int32[1] y) <int32 billion = {1000000000}, int32 three = {3}> {
            shape = Shape(x) size = Cast<to = 6>(shape) product = Mul(size, billion) y = Div(product, three)
        }""",
    )
    for size in (2, 6):
        assert run(x=np.zeros(size, np.float32)).tolist() == [size * 10**9 % 2**32 // 3]


@pytest.mark.parametrize("provider", ["opencl", "opencl-gpu"], indirect=True)
def test_a_view_of_more_than_2_to_the_32_elements_is_indexed_rightly(provider):
    run = open_graph(
        provider,
        """(int64[R, 1] rows, int64[C] columns, int64[3] at) => (int64[3] y) <int64[1] flat = {-1}> {
            count = Shape(columns) height = Shape<end = 1>(rows) shape = Concat<axis = 0>(height, count)
            table = Expand(rows, shape) line = Reshape(table, flat) y = Gather(line, at)
        }""",
    )
    for size in (7, 100_003):
        at = np.array([size + 1, size * size // 2, size * size - 1])
        result = run(rows=np.arange(size)[:, None], columns=np.arange(size), at=at)
        assert result.tolist() == (at // size).tolist()


def fenced(shape, dtype):
    """Ones, between pages that nothing may read. On a processor, kernels read a large feed where it lies."""
    size, fence = math.prod(shape) * np.dtype(dtype).itemsize, 2**20
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * fence), np.uint8)
    for start in 0, fence + size:
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), fence, 0)
    array = memory[fence:-fence].view(dtype).reshape(shape)
    array[...] = 1
    return array


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("uint8", np.uint8)])
@pytest.mark.parametrize("view", ["Identity", "Transpose"])
def test_a_vectorised_loop_does_not_read_through_its_mask(provider, name, dtype, view):
    body = f"<int64[4] amounts = {{3, 11, 3, 11}}> {{ seen = {view}(x) y = Pad(seen, amounts) }}"
    run = open_graph(provider, f"({name}[65536, 23] x) => ({name}[] y) {body}")
    assert run(x=fenced((65536, 23), dtype)).sum() == 65536 * 23
