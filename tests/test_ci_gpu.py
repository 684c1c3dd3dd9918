"""ci/gpu, as far as it runs with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu, measure

SCRIPT = Path(__file__).parent.parent / "ci" / "gpu"


def run(output, *options, **environment):
    command = [sys.executable, SCRIPT, output, *options]
    status = subprocess.run(command, env=os.environ | environment, stdout=subprocess.DEVNULL).returncode
    return status, (output / "report.md").read_text()


def test_cpu_mode_passes_every_step(tmp_path):
    status, report = run(tmp_path, "--cpu", "--minutes", "30")
    assert status == 0, report
    for step in ("install", "devices", "tests", "memcheck", "racecheck", "benchmark"):
        assert f"| {step} | passed |" in report
    assert "no GPU and no sanitizer" in report
    [result] = json.loads((tmp_path / "benchmark.json").read_text())
    assert result["flops"] > 0 and result["floor_ms"] > 0
    assert list(result["contenders"]) == ["gpuep opencl", "torch eager", "onnxruntime"]
    assert all(timed["on_device_ms"] > 0 and timed["host_to_host_ms"] > 0 for timed in result["contenders"].values())


def test_a_full_run_with_no_gpu_fails_and_goes_on_past_a_failure(tmp_path):
    wheels, no_drivers = tmp_path / "wheels", tmp_path / "vendors"
    wheels.mkdir()
    no_drivers.mkdir()
    (wheels / "broken-1.0-py3-none-any.whl").write_text("not a wheel")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(no_drivers)}

    status, report = run(tmp_path, "--only", "devices", **hidden)
    assert status == 1
    assert "| install | passed |" in report and "No provider can use a GPU here, so" in report.splitlines()[-2], report

    status, report = run(tmp_path, "--only", "devices", "--wheels", wheels, **hidden)
    assert status == 1
    assert "| install | failed" in report and "| devices | failed" in report


def test_a_step_is_stopped_at_its_time_limit(tmp_path):
    status, report = run(tmp_path, "--cpu", "--only", "devices", "--minutes", "0")
    assert status == 1
    assert "| install | ran out of time |" in report


@pytest.mark.parametrize("wrong", [[1.0, 2.001], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_wrong_output_is_refused_before_timing(wrong):
    right = np.array([1.0, 2.0])
    with pytest.raises(ValueError):
        measure.check([right, np.array(wrong)], [right, right])


def test_the_report_gives_ratios_and_failures():
    times = {"gpuep cuda": 1, "gpuep opencl": 0.1, "torch eager": 6, "torch reduce-overhead": 3, "tensorrt": 0.5}
    contenders = {name: {"on_device_ms": time, "host_to_host_ms": time + 1} for name, time in times.items()}
    contenders["torch max-autotune"] = {"failure": "no compiler"}
    results = [
        {"case": "first", "device": "a card", "floor_ms": 0.05, "contenders": contenders},
        {"case": "second", "failure": "ran out of time"},
    ]
    lines = gpu.report(results).splitlines()
    ratios = [line.replace("|", " ").split()[-3:] for line in lines if line.startswith("| first")]
    assert ratios == [["6.00x", "3.00x", "0.50x"], ["3.50x", "2.00x", "0.75x"]]
    assert gpu.failures(results) == ["first, torch max-autotune: no compiler", "second, not timed: ran out of time"]
