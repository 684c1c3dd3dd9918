"""gpuep bench. Nothing here depends on how fast anything is."""

import itertools
import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest

import gpuep
from gpuep import bench
from gpuep.bench import feeds, timing
from gpuep.bench.accuracy import relative_error
from gpuep.hardware.machine import Machine
from tests.bench.models import FEED, NUMPY, OPENCL, layers, parse

QUICK = {"seconds": 0, "startup": False, "threads": ()}


def test_the_command_reports_every_figure_beside_a_peer(tmp_path):
    onnx.save(layers(), tmp_path / "layers.onnx")
    line = "bench layers.onnx --batch 2,40 --precision fp32 --provider cpu --provider opencl --peer onnxruntime"
    line += " --seconds 0 --threads 2 --json --output saved.json --html page.html"
    # In its own process, because timing onnxruntime leaves the thread flushing denormals.
    finished = subprocess.run([sys.executable, "-m", "gpuep", *line.split()], cwd=tmp_path, capture_output=True)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    assert report == bench.load(tmp_path / "saved.json").to_dict()
    assert report["reference"] == "onnxruntime" and list(report["verdicts"]) == ["x=2x32", "x=40x32"]
    assert all("the speed of onnxruntime" in line for line in report["verdicts"].values())
    assert {result["provider"] for result in report["results"]} == {NUMPY, OPENCL, "onnxruntime"}
    for result in report["results"]:
        latency = result["latency_ms"]
        assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"]
        assert result["relative_error"] < 1e-5 and not result["notes"]
        assert [it["threads"] for it in result["throughput"] if it["runs_per_second"] > 0] == [2]
        assert result["memory_bytes"]["host_peak"] > 2**20
        if result["case"] == "x=2x32":
            assert result["startup_ms"]["load"] > 0 and result["new_shape"]["input_shapes"] == {"x": [3, 32]}
        if not result["peer"]:
            assert result["split_ms"]["compute"] > 0 and sum(result["split_ms"].values()) <= latency["p50"] * 1.001
            assert {node for kernel in result["kernels"] for node in kernel["nodes"]} >= {"make_a", "make_y"}
    assert "<svg" in (tmp_path / "page.html").read_text()


def test_by_default_each_provider_runs_in_each_precision_that_it_has():
    found = {(it.provider, it.precision): it for it in bench.benchmark(layers(), FEED, **QUICK).results}
    assert [key for key in found if key[0] in (NUMPY, OPENCL)] == [
        (provider, precision)
        for provider in dict.fromkeys(device.ep_name for device in gpuep.get_ep_devices())
        for precision in {NUMPY: ["fp32"], OPENCL: ["fp32", "fp16", "bf16"]}.get(provider, [])
    ]
    errors = [found[OPENCL, precision].relative_error for precision in ("fp32", "fp16", "bf16")]
    assert errors == sorted(errors) and errors[0] < 1e-5 < errors[1]


def test_wrong_results_are_not_timed(wrong_kernel, command):
    report, status = command("bench layers.onnx --precision fp32 --seconds 0 --no-startup --json")
    found = {result["provider"]: result for result in report["results"]}
    assert found[NUMPY]["latency_ms"] and found[OPENCL]["latency_ms"] is None
    assert "above the tolerance" in found[OPENCL]["failure"] and "OpenCL fp32" in status


def test_a_precision_that_overflows_is_not_timed_under_its_name():
    with pytest.warns(UserWarning, match="fp32 from now on"):
        report = bench.benchmark(layers(), {"x": FEED["x"] * 1e6}, providers=["opencl"], precisions=["fp16"], **QUICK)
    assert report.results[0].failure == "activations overflow fp16"


def test_an_override_in_the_environment_is_not_timed_under_another_name(monkeypatch):
    monkeypatch.setenv("GPUEP_PROVIDER", "cpu")
    [result, *_] = bench.benchmark(layers(), FEED, providers=["opencl"], precisions=["fp32"], **QUICK).results
    assert "Unset GPUEP_PROVIDER" in result.failure


def test_energy_comes_from_the_meter(monkeypatch):
    monkeypatch.setattr(Machine, "energy_meter", lambda self, device: itertools.count(100, 6).__next__)
    monkeypatch.setattr(timing, "sample", lambda run, seconds, at_least=3: [1.0] * 3)
    [result] = bench.benchmark(layers(), FEED, providers=["cpu"], **QUICK).results
    assert result.energy.joules_per_run == 2 and result.energy.watts > 0


def test_a_sweep_and_a_policy(command):
    table, status = command("bench layers.onnx --sweep x=1x32,5x32 --policy PREFER_CPU --seconds 0 --no-startup")
    assert status == 0 and "x=1x32: CPU fp32" in table and "x=5x32: CPU fp32" in table and "OpenCL" not in table


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--batch 1,none", "--batch takes whole numbers from 1"),
        ("--threads 0", "--threads takes whole numbers from 1"),
        ("--sweep 1x32", "--sweep takes NAME="),
        ("--sweep x=1x32,1x32", "same shapes"),
        ("--sweep x=1x31", "'x'"),
        ("--peer tvm", "The peers are onnxruntime, openvino"),
        ("--precision fp8", "The precisions are"),
        ("--provider cpu --precision fp16", "numpy has only fp32"),
        ("--provider opencll", "Did you mean"),
        ("--provider cpu --policy PREFER_GPU", "Give only one"),
        ("--html nowhere/page.html", "there is no folder"),
        ("--baseline layers.onnx", "is not a report"),
    ],
)
def test_bad_options(command, options, words):
    assert words in command(f"bench layers.onnx {options}")[1]


def test_contenders_take_turns_in_a_changing_order():
    calls = []
    samples = timing.interleave({name: lambda name=name: calls.append(name) for name in "abc"}, rounds=2, seconds=0)
    assert "".join(name for name, _ in itertools.groupby(calls)) == "abcbca"
    assert [len(rounds) for rounds in samples.values()] == [2, 2, 2]


def test_a_thread_that_fails_does_not_leave_the_others_waiting():
    numbers = itertools.count()
    with pytest.raises(ZeroDivisionError):
        timing.runs_per_second(lambda: 1 / next(numbers), threads=3, seconds=0)


def test_axes_that_belong_together_change_together():
    model = parse("(float[B, L] a, float[B, L, 4] b, float[2] c) => (float[2] y) {y = Neg(c)}")
    inputs = gpuep.InferenceSession(model, providers=[NUMPY]).get_inputs()
    feed = {"a": np.zeros((2, 5)), "b": np.zeros((2, 5, 4)), "c": np.zeros(2)}
    assert feeds.shapes_of(feeds.with_batch(inputs, feed, 7)) == {"a": [7, 5], "b": [7, 5, 4], "c": [2]}
    assert [near["b"].shape for near in feeds.neighbours(inputs, feed)] == [(2, 6, 4), (3, 5, 4)]
    with pytest.raises(gpuep.InvalidArgument, match="dynamic first axis"):
        feeds.with_batch(inputs[2:], feed, 7)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (np.array([3.0, 4.5]), np.array([3.0, 4.0]), 0.1),
        (np.array([np.nan, -np.inf, 1]), np.array([np.nan, -np.inf, 2]), 0.5),
        (np.array([np.nan]), np.array([1.0]), math.inf),
        (np.array([np.inf]), np.array([-np.inf]), math.inf),
        (np.ones((1, 2)), np.ones(2), math.inf),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([{"a": 1.0}, {"a": 3.0}], [{"a": 1.0}, {"a": 2.0}], 0.5),
        ([np.ones(1)], [np.ones(1)] * 2, math.inf),
        (None, None, 0),
        (None, np.array(np.nan), math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(actual, expected) == pytest.approx(error)
