"""Exchange with pyopencl.array on the caller's context and queue."""

import threading
from contextlib import contextmanager

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import gpuep
from tests.pipelines.helpers import LAYER, assert_layer, count_driver_calls, open_session, rows
from tests.pipelines.test_values import ep_device

pytestmark = pytest.mark.parametrize("provider", ["opencl", "opencl-gpu"], indirect=True, scope="session")


@pytest.fixture
def queue(provider):
    context = cl.Context([ep_device(provider).handle])  # On Intel's driver a queue does not keep its context.
    yield cl.CommandQueue(context)


@contextmanager
def held_back(queue):
    """Later work on the queue starts when the block ends. A host that waits for it fails the test."""
    gate, late = cl.UserEvent(queue.context), threading.Event()
    cl.enqueue_barrier(queue, [gate])
    rescue = threading.Timer(30, lambda: (late.set(), gate.set_status(cl.command_execution_status.COMPLETE)))
    rescue.start()
    try:
        yield
    finally:
        rescue.cancel()
        assert not late.is_set(), "the host waited"
        gate.set_status(cl.command_execution_status.COMPLETE)


def test_an_input_is_read_when_it_is_ready_and_the_host_does_not_wait(provider, queue, monkeypatch):
    session = open_session(LAYER, provider, user_compute_stream=queue.int_ptr)
    other = cl.CommandQueue(queue.context)
    x, real, later = (cl.array.to_device(other, rows(5, seed)) for seed in range(3))
    session.run(None, {"x": x})
    calls = count_driver_calls(monkeypatch, session)
    with held_back(other):
        cl.enqueue_copy(other, x.data, real.data)
        (y,) = session.run_with_ort_values(None, {"x": x})
        cl.enqueue_copy(other, x.data, later.data)  # This must not overtake the run.
        shared = y.to_pyopencl(cl.CommandQueue(queue.context))
    assert calls.keys() <= {"allocate"}
    assert_layer(shared.get(), rows(5, seed=1))


def test_runs_take_their_turn_on_the_callers_queue(provider, queue):
    session = open_session(LAYER, provider, user_compute_stream=queue.int_ptr)
    both = cl.array.to_device(queue, rows(6))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", both[:3])
    binding.bind_ortvalue_output("y", both[3:])
    session.run_with_iobinding(binding)
    assert_layer(both.get()[3:], rows(6)[:3])
    with held_back(queue):
        (y,) = session.run_with_ort_values(None, {"x": rows(3)})
        assert not y.content().block.written.done()
    assert_layer(y, rows(3))


def test_an_array_of_another_context_is_copied_with_a_warning(provider, queue):
    with pytest.warns(UserWarning, match="travels through the host.*user_compute_stream"):
        assert_layer(open_session(LAYER, provider).run(None, {"x": cl.array.to_device(queue, rows(2))})[0], rows(2))


def test_what_cannot_be_shared_is_refused(provider, queue):
    session = open_session(LAYER, provider, user_compute_stream=queue.int_ptr)
    x = cl.array.to_device(queue, rows(4))
    with pytest.raises(gpuep.InvalidArgument, match="C-contiguous"):
        session.run(None, {"x": x[::2]})
    with pytest.raises(gpuep.InvalidArgument, match="has 1024 bytes, and the tensor needs 1280"):
        session.io_binding().bind_input("x", "opencl", int(provider[1].get("device_id", 0)), 1, [5, 64], x.data.int_ptr)
    with pytest.raises(BufferError, match="to_pyopencl"):
        np.from_dlpack(gpuep.OrtValue.from_dlpack(x))
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    with pytest.raises(gpuep.InvalidArgument, match="in order"):
        open_session(LAYER, provider, user_compute_stream=unordered.int_ptr)


@pytest.mark.parametrize("count", [4096, 10_000, 30_000])
def test_tensors_of_megabytes_reach_their_place_in_the_arena(provider, count):
    session = open_session(LAYER, provider)
    x = np.random.default_rng(0).standard_normal((count, 64), np.float32)
    for fed in x, gpuep.OrtValue.ortvalue_from_numpy(x, "opencl", int(provider[1].get("device_id", 0))):
        assert_layer(session.run_with_ort_values(None, {"x": fed})[0].numpy(), x)
