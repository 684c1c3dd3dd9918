"""IOBinding and run_with_ort_values."""

import numpy as np
import pytest

import gpuep
from tests.pipelines.helpers import (
    LAYER,
    LOOKUP,
    STAGED,
    assert_layer,
    count_driver_calls,
    deferring,
    needs_device,
    on,
    open_session,
    place,
    rows,
)
from tests.selection.helpers import WEIGHT, parse


@pytest.fixture(scope="module")
def session(provider):
    return open_session(LAYER, provider)


def test_outputs_follow_the_shape_and_are_never_overwritten(session, provider):
    binding, kept = session.io_binding(), {}
    binding.bind_output("y", *place(provider))
    for seed, count in enumerate([2, 2, 5, 2000, 2]):
        binding.bind_cpu_input("x", rows(count, seed))
        session.run_with_iobinding(binding)
        (kept[seed, count],) = binding.get_outputs()
    for (seed, count), value in kept.items():
        assert value.device_name() == place(provider)[0]
        assert_layer(value, rows(count, seed))


def test_a_large_feed_with_strides(session):
    x = rows(4000)[::2]
    assert_layer(session.run(None, {"x": x})[0], x)


def test_raw_pointers(session, provider):
    x, y = on(provider, rows(3)), on(provider, rows(3, seed=1))
    binding = session.io_binding()
    binding.bind_input("x", *place(provider), np.float32, [3, 64], x.data_ptr())
    binding.bind_output("y", *place(provider), 1, (3, 64), y.data_ptr())
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert_layer(y, rows(3))
    assert_layer(binding.copy_outputs_to_cpu()[0], rows(3))


def test_host_pointers_on_any_provider(session):
    x, y = rows(3), np.zeros((3, 64), "f")
    binding = gpuep.IOBinding(session)
    binding.bind_input("x", "cpu", None, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", None, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_layer(y, x)


def test_one_buffer_as_input_and_output(session, provider):
    state, binding = on(provider, rows(2)), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
    assert_layer(state, rows(2), times=3)


def test_a_later_stage_reads_the_input_that_an_output_replaces(provider):
    session, state = open_session(STAGED, provider), on(provider, np.array([1, 0, 3], "f"))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    binding.bind_output("kept")
    session.run_with_iobinding(binding)
    assert [array.tolist() for array in binding.copy_outputs_to_cpu()] == [[-1, 0, -3], [[1, 3]]]


def test_an_output_that_is_the_input_is_a_copy(provider):
    session = open_session(parse("echo (float[n] x) => (float[n] x, float[n] y) { y = Identity(x) }"), provider)
    x = on(provider, np.ones(2, "f"))
    results = session.run_with_ort_values(None, {"x": x})
    x.update_inplace(np.zeros(2, "f"))
    assert [value.numpy().tolist() for value in results] == [[1, 1], [1, 1]]
    assert [array.tolist() for array in session.run(None, {"x": x})] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("own_memory", [False, True])
def test_a_warm_bound_run_allocates_nothing_and_copies_nothing_to_the_host(session, provider, monkeypatch, own_memory):
    needs_device(provider)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", on(provider, rows(7)))
    if own_memory:
        binding.bind_ortvalue_output("y", on(provider, rows(7, seed=1)))
    else:
        binding.bind_output("y", *place(provider))
    session.run_with_iobinding(binding)
    calls = count_driver_calls(monkeypatch, session)
    for _ in range(20):
        session.run_with_iobinding(binding)
    assert not calls
    assert_layer(binding.get_outputs()[0], rows(7))
    assert calls["download"] == 1


def test_a_fault_comes_at_once_or_if_put_off_when_a_result_is_read(session, provider):
    needs_device(provider)
    lookup, good, bad = open_session(LOOKUP, provider), {"i": [1, 2]}, {"i": [1, 64]}
    with pytest.raises(gpuep.InvalidArgument, match="out of range"):
        lookup.run_with_ort_values(None, bad)
    (spoilt,) = lookup.run_with_ort_values(None, bad, deferring())
    (derived,) = session.run_with_ort_values(None, {"x": spoilt})
    fine = [lookup.run_with_ort_values(None, good, deferring())[0] for _ in range(70)]
    for read in spoilt.numpy, derived.synchronize, lambda: session.run(None, {"x": spoilt}):
        with pytest.raises(gpuep.InvalidArgument, match="out of range"):
            read()
    for value in fine:
        np.testing.assert_array_equal(value.numpy(), WEIGHT[1:3])


def test_mistakes(session, provider):
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="no input 'X'"):
        binding.bind_cpu_input("X", rows(1))
    with pytest.raises(ValueError, match="needs element_type and shape"):
        binding.bind_output("y", buffer_ptr=4096)
    with pytest.raises(ValueError, match="cannot lie at address 0"):
        binding.bind_input("x", *place(provider), np.float32, [1, 64], 0)
    binding.bind_cpu_input("x", rows(2))
    with pytest.raises(RuntimeError, match="No output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", on(provider, rows(3)))
    with pytest.raises(RuntimeError, match=r"is float32\[2, 64\], but is bound to float32\[3, 64\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match="no outputs yet"):
        binding.get_outputs()
    with pytest.raises(ValueError, match="another InferenceSession"):
        open_session(LAYER, provider).run_with_iobinding(binding)
