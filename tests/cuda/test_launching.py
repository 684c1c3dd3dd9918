"""Graphs, hot shapes, and the calls to the driver."""

import gc
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuep
from tests.cuda.double import session_on_cuda
from tests.cuda.programs import NETWORK, assert_right, images, normal, program

STEP = program("(float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  s = Softmax(h)  y = Add(x, s) }", w=normal(8, 8))


def test_a_warm_run_is_one_graph_launch_between_two_copies(card):
    session = session_on_cuda(NETWORK)
    for seed in range(3):
        card.counts.clear()
        assert_right(session, NETWORK, images(5, seed))
    assert +card.counts == {"uploads": 1, "graph_launches": 1, "downloads": 1, "host_waits": 1, "calls": 4}
    assert card.executed["cuDNN"] == card.executed["cuBLASLt"] == 3


def test_capturing_never_advances_bound_state_twice(cuda):
    session, reference = session_on_cuda(STEP), gpuep.InferenceSession(STEP, providers=["CPUExecutionProvider"])
    expected = normal(5, 8)
    state, binding = gpuep.OrtValue.ortvalue_from_numpy(expected, "cuda"), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(5):
        session.run_with_iobinding(binding)
        (expected,) = reference.run(None, {"x": expected})
    np.testing.assert_allclose(state.numpy(), expected, atol=1e-4)
    if cuda:
        assert (cuda.executed["cuBLASLt"], cuda.counts["graph_launches"]) == (5, 4)


def test_one_graph_serves_the_sizes_of_a_bucket_with_cublaslt_in_it(cuda):
    session = session_on_cuda(STEP)
    session.run(None, {"x": normal(300, 8)})
    for rows in (129, 131, 140, 130, 133, 137):
        assert_right(session, STEP, {"x": normal(rows, 8)})
    if cuda:
        assert (cuda.counts["captures"], cuda.counts["graph_launches"], cuda.executed["cuBLASLt"]) == (1, 5, 7)


def test_cudnn_builds_plans_only_for_shapes_that_come_again_and_again(card):
    session = session_on_cuda(NETWORK)
    session.run(None, images(9))
    searches = card.cudnn.searches
    for count in (5, 6, 7, 5, 6, 7, 8, 8):
        assert_right(session, NETWORK, images(count))
    assert (card.cudnn.searches, card.executed["cuDNN"]) == (searches, 1)
    assert_right(session, NETWORK, images(8))
    assert (card.cudnn.searches, card.executed["cuDNN"]) == (searches + 1, 2)


def test_a_wide_mix_of_shapes_cannot_keep_building_plans():
    from gpuep_cuda.heat import IDLE_RUNS, MOST_HOT, RUNS_IN_A_ROW, Heat

    heat = Heat()
    assert len({size for _ in range(200) for size in range(100) if heat.count((size,))}) == MOST_HOT
    # The old shapes stop coming, so a new one takes a place in the end.
    assert [heat.count((500,)) for _ in range(IDLE_RUNS)][RUNS_IN_A_ROW :: IDLE_RUNS - RUNS_IN_A_ROW - 1] == [0, 1]


def test_graphs_are_bounded_and_closing_frees_everything(card, monkeypatch):
    from gpuep_cuda import launcher

    monkeypatch.setattr(launcher, "MOST_RECORDINGS", 4)
    session = session_on_cuda(STEP)
    for rows in range(32, 4, -3):
        for _ in range(2):
            session.run(None, {"x": normal(rows, 8)})
    assert card.counts["captures"] > card.live_graphs == 4
    session.close()
    gc.collect()
    assert (card.live_graphs, card.bytes_in_use) == (0, 0)


def test_graphs_can_be_turned_off(card):
    session = session_on_cuda(STEP, graphs=0)
    for _ in range(3):
        assert_right(session, STEP, {"x": normal(5, 8)})
    assert card.counts["captures"] == 0


def test_a_spoiled_capture_costs_only_the_graph(card, monkeypatch):
    session, begin = session_on_cuda(STEP), card.streamBeginCapture

    def begin_and_spoil(*arguments):
        begin(*arguments)
        with pytest.raises(RuntimeError):
            card.deviceSynchronize()  # As another thread of the application might.

    monkeypatch.setattr(card, "streamBeginCapture", begin_and_spoil)
    with pytest.warns(UserWarning, match="launched one by one") as warnings:
        for seed in range(6):
            assert_right(session, STEP, {"x": normal(5, 8, seed=seed)})
    assert (len(warnings), card.executed["cuBLASLt"], card.counts["graph_launches"]) == (1, 6, 0)


def test_threads_share_a_session(cuda):
    session, start = session_on_cuda(NETWORK), threading.Barrier(4)

    def work(count):
        start.wait()
        for seed in range(5):
            assert_right(session, NETWORK, images(count, seed))
        return cuda and cuda.ctxGetCurrent()

    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(work, (5, 5, 6, 9))), "a thread's current device was changed"


def test_many_tensors_on_the_device_move_in_few_launches(cuda):
    arrays = [np.random.default_rng(n).integers(256, size=1 + 777 * n, dtype=np.uint8) for n in range(70)]
    values = [gpuep.OrtValue.ortvalue_from_numpy(array, "cuda") for array in arrays]
    device = values[0].content().device
    blocks = [device.allocate(array.nbytes + 1) for array in arrays]
    # An odd address takes the path without vectors.
    places = [device.borrow(block.address + n % 2, block.size - 1) for n, block in enumerate(blocks)]
    stream = device.new_stream()
    stream.copy_many([(place, value.content().block, place.size) for place, value in zip(places, values, strict=True)])
    for place, array in zip(places, arrays, strict=True):
        stream.download(arrived := np.empty_like(array), place)
        stream.synchronize()
        np.testing.assert_array_equal(arrived, array)
    if cuda:
        assert (cuda.executed["copy_many"], cuda.counts["device_copies"]) == (2, 0)


def test_a_bad_index_fails_that_run_alone_inside_a_graph(cuda):
    text = "(int64[5] i) => (float[5, 8] y) { x = Gather(w, i)  y = MatMul(x, w) }"
    model, good = program(text, w=normal(8, 8)), {"i": np.arange(5)}
    session = session_on_cuda(model)
    for _ in range(3):
        assert_right(session, model, good)
        with pytest.raises(gpuep.InvalidArgument, match="out of"):
            session.run(None, {"i": np.arange(4, 9)})


def test_debugging_memory_gives_each_tensor_an_exact_allocation(card, monkeypatch):
    monkeypatch.setenv("GPUEP_DEBUG", "memory")
    session, sizes, malloc = session_on_cuda(STEP), [], card.malloc
    monkeypatch.setattr(card, "malloc", lambda size: sizes.append(size) or malloc(size))
    for rows in (9, 11, 11):
        assert_right(session, STEP, {"x": normal(rows, 8)})
    assert sizes.count(9 * 32) == sizes.count(11 * 32) == 3


def test_a_full_card_is_out_of_memory(card):
    session = session_on_cuda(STEP)
    card.memory = 2**16
    with pytest.raises(MemoryError, match="out of memory"):
        session.run(None, {"x": normal(4000, 8)})
    assert_right(session, STEP, {"x": normal(5, 8)})


def test_a_host_address_is_refused_before_a_kernel_sees_it(cuda):
    host = normal(5, 8)
    with pytest.raises(gpuep.InvalidArgument, match="not in memory that CUDA allocated"):
        session_on_cuda(STEP).io_binding().bind_input("x", "cuda", 0, np.float32, [5, 8], host.ctypes.data)


def test_a_raw_kernel_runs_inside_the_graph(cuda):
    cupy = pytest.importorskip("cupy")
    source = """extern "C" __global__ void twice(const float* x, float* y, int count) {
        const int at = blockIdx.x * blockDim.x + threadIdx.x;
        if (at < count) y[at] = 2 * x[at];
    }"""
    gpuep.register_custom_op("Twice", "tests.cuda", cuda=cupy.RawKernel(source, "twice"), numpy=lambda x: 2 * x)
    text = "(float[N, 8] x) => (float[N, 8] y) { h = MatMul(x, w)  y = tests.cuda.Twice(h) }"
    model = program(text, w=normal(8, 8))
    session = session_on_cuda(model)
    for rows in (40, 40, 37, 38):
        assert_right(session, model, {"x": normal(rows, 8)})
    if cuda:
        assert cuda.counts["graph_launches"] == 2


def test_the_double_takes_the_arguments_that_cupy_takes(card):
    from cupy.cuda import driver, runtime
    from gpuep_cuda import device

    used = set(re.findall(r"\b(runtime|driver)\.(\w+)", inspect.getsource(device)))
    assert len(used) > 30
    for module, name in used:
        real = getattr({"runtime": runtime, "driver": driver}[module], name)
        if inspect.isroutine(real):
            # Cython writes the signature into the docstring.
            parameters = re.findall(r"(\w+)(=\w+)?[,)]", real.__doc__.partition("\n")[0])
            needed = sum(not default for _, default in parameters)
            assert needed <= len(inspect.signature(getattr(card, name)).parameters) <= len(parameters), name
