"""What libraries written for ONNX Runtime do with a session and its options."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

import gpuep
from tests.pipelines.helpers import LAYER, assert_layer, open_session, rows
from tests.selection.helpers import CPU, FEED, OPENCL


class Wrapper(gpuep.InferenceSession):
    """It takes the private names that a subclass is likely to think of."""

    def __init__(self, path):
        super().__init__(path, providers=gpuep.get_available_providers(), disabled_optimizers=[])
        self._options = self._state = self._config = self._source = self._open = "mine"


def test_a_subclass_finds_onnx_runtimes_private_attributes(tmp_path):
    onnx.save(LAYER, path := tmp_path / "model.onnx")
    session = Wrapper(path)
    assert (session._model_path, session._providers) == (str(path), gpuep.get_available_providers())
    assert "device_id" in session._provider_options[session._providers[0]]
    session.set_providers([CPU])
    assert session._providers == list(session._provider_options) == [CPU]
    twin = pickle.loads(pickle.dumps(session))
    assert twin._state == "mine"
    assert_layer(twin.run(["y"], FEED)[0], FEED["x"])


def run_elsewhere(session):
    return session.get_providers(), session.run(None, FEED)[0]


def test_a_pickled_session_picks_its_device_where_it_lands(monkeypatch):
    monkeypatch.setenv("GPUEP_PROVIDER", "opencl")
    session = gpuep.InferenceSession(LAYER)
    monkeypatch.setenv("GPUEP_PROVIDER", "cpu")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        providers, y = process.submit(run_elsewhere, session).result()
    assert (session.get_providers()[0], providers) == (OPENCL, [CPU])
    assert_layer(y, FEED["x"])


def test_a_session_on_the_callers_stream_is_not_pickled():
    stream = next(one for one in gpuep.get_ep_devices() if one.ep_name == OPENCL).create_sync_stream()
    with pytest.raises(gpuep.Fail, match="user_compute_stream"):
        pickle.dumps(open_session(LAYER, (OPENCL, {}), user_compute_stream=stream.get_handle()))


def test_options_that_change_the_model(tmp_path):
    options = gpuep.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_initializer("w", gpuep.OrtValue.ortvalue_from_numpy(np.eye(64, dtype="f")))
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    session = gpuep.InferenceSession(LAYER.SerializeToString(), options, [CPU])
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 64]
    np.testing.assert_array_equal(session.run(None, FEED)[0], 2 * FEED["x"])
    with pytest.raises(gpuep.InvalidArgument, match="3 instead of 2"):
        session.run(None, {"x": rows(3)})
    assert onnx.load(tmp_path / "saved.onnx") == LAYER
    options.add_external_initializers(["w"], [gpuep.OrtValue.ortvalue_from_numpy(rows(2))])
    with pytest.raises(gpuep.InvalidArgument, match=r"'w' is float32\[64, 64\], not float32\[2, 64\]"):
        gpuep.InferenceSession(LAYER, options, [CPU])


def test_loading_can_be_cancelled():
    options = gpuep.SessionOptions()
    options.set_load_cancellation_flag(True)
    with pytest.raises(gpuep.ModelLoadCanceled):
        gpuep.InferenceSession(LAYER, options, [CPU])


def test_a_native_operator_library_is_refused_with_the_remedy():
    with pytest.raises(gpuep.Fail, match="register_custom_op"):
        gpuep.SessionOptions().register_custom_ops_library("libortextensions.so")


def test_a_run_can_ask_for_its_memory_to_be_given_back():
    session, options = open_session(LAYER, (OPENCL, {})), gpuep.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    assert_layer(session.run(None, FEED, options)[0], FEED["x"])
    assert session.memory_report()[OPENCL].work == 0
