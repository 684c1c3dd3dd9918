"""Limits, reports and giving memory back."""

import gc

import numpy as np
import pytest

import gpuep
from gpuep.plan.pool import shared_pool
from tests.pipelines.helpers import LAYER, assert_layer, needs_device, on, open_session, place, rows
from tests.pipelines.test_values import ep_device


@pytest.fixture(autouse=True)
def device_only(provider):
    needs_device(provider)


def report(session):
    (only,) = session.memory_report().values()
    return only


def test_a_session_works_after_it_has_met_its_limit(provider):
    session = open_session(LAYER, provider, gpu_mem_limit=2**20)
    with pytest.raises(gpuep.OutOfMemory, match=r"would pass the limit of 1,048,576.*gpu_mem_limit"):
        session.run(None, {"x": rows(5000)})
    kept = []
    with pytest.raises(MemoryError):
        for _ in range(20):
            kept += session.run_with_ort_values(None, {"x": rows(500)})
    assert len(kept) > 2 and report(session).total <= 2**20
    assert_layer(kept[-1], rows(500))
    kept.clear()
    assert_layer(session.run(None, {"x": rows(1500)})[0], rows(1500))


def test_a_session_works_after_the_driver_has_refused(provider, monkeypatch):
    session = open_session(LAYER, provider)
    session.run(None, {"x": rows(2)})
    with pytest.raises(gpuep.OutOfMemory):
        gpuep.OrtValue.ortvalue_from_shape_and_type([2**45], np.float32, *place(provider))
    device = session._opened().device
    with monkeypatch.context() as patch, pytest.raises(gpuep.OutOfMemory):
        patch.setattr(device, "allocate", lambda size, pinned, real=device.allocate: real(2**47, pinned))
        session.run(None, {"x": rows(100)})
    assert_layer(session.run(None, {"x": rows(100)})[0], rows(100))


def test_memory_is_flat_over_many_shapes(provider):
    session, x = open_session(LAYER, provider), rows(150)

    def sweep(seed):
        for count in np.random.default_rng(seed).permutation(np.arange(2, 150)):
            session.run_with_ort_values(None, {"x": x[:count]})[0].synchronize()
        return report(session)

    assert sweep(0) == sweep(1)


def test_releasing_and_closing(provider):
    session = open_session(LAYER, provider)
    kept, _ = (session.run_with_ort_values(None, {"x": rows(64)})[0] for _ in range(2))
    del _
    before, pool = report(session), session._opened().runner.started[0].provider.pool
    assert (before.tensors, before.spare) == (64 * 64 * 4,) * 2
    assert before.work >= 2 * before.tensors and before.weights >= 64 * 64 * 4
    session.release_memory()
    after = report(session)
    assert (after.total, after.staging) == (before.weights + before.tensors, 0)
    assert_layer(session.run(None, {"x": kept})[0], rows(64), times=2)
    gc.disable()  # Closing must not have to wait for the collector.
    try:
        session.close()
        assert pool.report().total == before.tensors
    finally:
        gc.enable()
    assert_layer(kept, rows(64))


def test_sessions_share_an_allocator_and_its_limit(provider, monkeypatch):
    sessions = [open_session(LAYER, provider, {"session.use_env_allocators": "1"}) for _ in range(2)]
    monkeypatch.setattr(shared_pool(sessions[0]._opened().device), "limit", None)
    gc.collect()
    gpuep.release_memory(*place(provider))
    limit = gpuep.memory_report(*place(provider)).total + 2**20
    info = ep_device(provider).memory_info(gpuep.OrtDeviceMemoryType.DEFAULT)
    gpuep.create_and_register_allocator_v2(provider[0], info, {}, gpuep.OrtArenaCfg({"max_mem": limit}))
    sessions[0].run(None, {"x": rows(1300)})
    assert report(sessions[0]) == report(sessions[1]) == gpuep.memory_report(*place(provider))
    for attempt in lambda: sessions[1].run(None, {"x": rows(1300)}), lambda: on(provider, rows(2600)):
        with pytest.raises(gpuep.OutOfMemory):
            attempt()
    sessions[0].release_memory()
    assert_layer(sessions[1].run(None, {"x": rows(1300)})[0], rows(1300))


def test_a_large_output_is_used_again_only_when_no_view_of_it_is_left(provider):
    session = open_session(LAYER, provider)
    part = session.run(None, {"x": rows(1100)})[0][5:].T
    (second,) = session.run(None, {"x": rows(1100, seed=1)})
    assert_layer(part.T, rows(1100)[5:])
    address = second.ctypes.data
    del second
    assert session.run(None, {"x": rows(1100)})[0].ctypes.data == address
