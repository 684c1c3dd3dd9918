"""The real drivers, as they are."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pyopencl as cl
import pytest
from gpuep_cuda.factory import find_nvrtc

import gpuep
from gpuep.hardware import opencl
from tests.selection.helpers import CPU, CUDA, EXPECTED, FEED, OPENCL, Policy, layer, options_with
from tests.support import require

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def opencl_on_cpu():
    found = [one for one in gpuep.get_ep_devices() if one.ep_name == OPENCL and one.device.type.name == "CPU"]
    require(found, "an OpenCL driver for the CPU")
    return found[0]


def test_the_cpu_is_one_device_under_two_providers(opencl_on_cpu):
    assert gpuep.get_hardware_devices()[-1] is opencl_on_cpu.device is gpuep.get_ep_devices()[0].device
    assert opencl_on_cpu.ep_options["schedule"] == "cpu"
    assert gpuep.get_hardware_device_ep_incompatibility_details(OPENCL, opencl_on_cpu.device)["notes"] is None
    options = gpuep.SessionOptions()
    options.add_provider_for_devices([opencl_on_cpu], {})
    np.testing.assert_allclose(gpuep.InferenceSession(layer(), options).run(None, FEED)[0], EXPECTED, atol=1e-4)


def test_raw_queries_reach_the_driver(opencl_on_cpu):
    device = opencl_on_cpu.handle
    assert int.from_bytes(opencl.raw_info(device, cl.device_info.VENDOR_ID, 4), sys.byteorder) == device.vendor_id
    assert opencl.raw_info(device, cl.device_info.GLOBAL_MEM_SIZE, 1) is None


def test_an_opencl_stream_is_a_queue_on_that_device(opencl_on_cpu):
    stream = opencl_on_cpu.create_sync_stream()
    assert cl.CommandQueue.from_int_ptr(stream.get_handle()).device == opencl_on_cpu.handle


@pytest.mark.card
def test_each_gpu_has_one_identity_and_streams():
    cards = [device for device in gpuep.get_ep_devices() if device.device.type.name == "GPU"]
    if not cards:
        pytest.skip("needs a GPU")
    for device in cards:
        assert device.create_sync_stream().get_handle()
        if device.device.vendor == "NVIDIA":  # A sighting that failed to join would be a device of its own.
            assert "cuda" in device.device.metadata["seen_by"]


def test_a_virtual_device_compiles_and_refuses_to_run():
    require(find_nvrtc(), "NVRTC")
    options = gpuep.SessionOptions()
    options.add_provider_for_devices([gpuep.get_virtual_device("cuda:sm_90")], {})
    session = gpuep.InferenceSession(layer(), options)
    assert session.get_providers() == [CUDA, CPU]
    kernels = session.explain(FEED).kernels
    assert kernels and all(kernel.library or kernel.binary_bytes for kernel in kernels)
    with pytest.raises(gpuep.GpuepError, match="virtual"):
        session.run(None, FEED)


def test_a_second_process_reuses_the_verdict(opencl_on_cpu, tmp_path):
    onnx.save(layer(), tmp_path / "layer.onnx")
    session = gpuep.InferenceSession(tmp_path / "layer.onnx", options_with(Policy.MAX_PERFORMANCE))
    first = session.explain(session.example_feed({"x": (4000, 64)})).devices[0]
    arguments = "run", tmp_path / "layer.onnx", "--shape", "x=4001x64", "--policy", "max_performance", "--json"
    second = json.loads(python("-m", "gpuep", *arguments))
    assert "on the first feed" in first.reason
    assert (second["provider"], second["reason"]) == (
        first.provider,
        first.reason.replace("on the first feed", "in an earlier run"),
    )


FORKING = """
import os, sys
import gpuep
assert not {"onnx", "cupy", "pyopencl", "pynvml"} & sys.modules.keys()
from_file = sys.argv[1]

def in_child(work):
    if (child := os.fork()) == 0:
        try:
            print(work(), flush=True)
        except gpuep.EPFail as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(child, 0)

def run(session):
    return session.run(None, session.example_feed())[0].shape

on_numpy = gpuep.InferenceSession(from_file, providers=["CPUExecutionProvider"])
run(on_numpy), on_numpy.explain()
assert not {"cupy", "pyopencl", "pynvml"} & sys.modules.keys()
in_child(lambda: run(gpuep.InferenceSession(from_file, providers=["OpenCLExecutionProvider"])))
on_opencl = gpuep.InferenceSession(from_file, providers=["OpenCLExecutionProvider"])
in_child(lambda: run(on_numpy))
in_child(lambda: run(on_opencl))
in_child(lambda: gpuep.InferenceSession(from_file, providers=["OpenCLExecutionProvider"]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_drivers_load_only_when_needed_and_a_forked_child_gets_an_error_instead_of_hanging(opencl_on_cpu, tmp_path):
    onnx.save(layer(), tmp_path / "layer.onnx")
    lines = python("-c", FORKING, tmp_path / "layer.onnx").splitlines()
    assert lines[:2] == ["(1, 64)", "(1, 64)"]
    assert ["'spawn'" in line for line in lines[2:]] == [True, True]


def test_the_example_selects_by_policy():
    printed = python("examples/select_device.py", "PREFER_CPU")
    assert f"{CPU} computed [(64, 10)]" in printed and "Request: policy PREFER_CPU" in printed
