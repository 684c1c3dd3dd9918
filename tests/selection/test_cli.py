"""The gpuep command, on a described laptop."""

import json
import time

import numpy as np
import onnx
import pytest

from gpuep import cli
from gpuep.cli import output
from tests.selection.drivers import Card
from tests.selection.helpers import CPU, CUDA, EXPECTED, FEED, OPENCL, laptop, layer, parse


@pytest.fixture
def computer(describe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "layer.onnx")
    np.savez("feed.npz", **FEED)
    return describe(laptop())


@pytest.fixture
def gpuep(computer, capsys):
    """Run a command line, and return what it printed, or its message if it is meant to fail."""

    def call(line, fails=False):
        with pytest.raises(SystemExit) as ended:
            cli.main(line.split())
        assert bool(ended.value.code) == fails, ended.value.code
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed or ended.value.code

    return call


def test_devices(computer, gpuep):
    computer.cupy = False
    report = gpuep("devices --json")
    assert [device["type"] for device in report["hardware"]] == ["GPU", "GPU", "CPU"]
    assert report["ep_devices"][1]["memory"] == {"DEFAULT": "OpenCL", "HOST_ACCESSIBLE": "OpenCLMapped"}
    assert [pair["reasons"] for pair in report["unusable"] if pair["fixable"]] == [["MISSING_DEPENDENCY"]]
    table = gpuep("devices")
    assert all(words in table for words in ("integrated GPU", "8.0 GiB", "pip install 'gpuep[cuda13]'"))
    assert "sm_90" not in table and "cuda:sm_90" in gpuep("devices --virtual")


def test_doctor_checks_each_device_whatever_the_environment_says(computer, gpuep, monkeypatch):
    monkeypatch.setenv("GPUEP_PROVIDER", "cpu")
    assert "5 of 5 devices passed" in gpuep("doctor")
    assert len(set(computer.runs)) == 5


def test_doctor_goes_on_past_a_failure_and_names_each_fix(computer, gpuep):
    computer.cards[0].broken_in, computer.nvrtc = ("run",), None
    computer.platforms["Intel"].append(Card("lost", 9, broken_in=("opencl",)))
    report = gpuep("doctor --json", fails=True)
    assert [check["ok"] for check in report["checks"]] == [True, True, False, True]
    assert [gap["remedy"] for gap in report["gaps"]] == ["Run: pip install 'gpuep[cuda13]'"]
    assert "described failure" in report["faults"][0]


def test_run_reads_and_writes_arrays(gpuep):
    assert f"Ran on {CUDA}, rtx" in gpuep("run layer.onnx --input feed.npz --output out.npz")
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved["y"], EXPECTED, atol=1e-4)


def test_run_saves_any_name_and_counts_what_is_not_finite(gpuep):
    onnx.save(parse("odd (float[2] x) => (float[2] file) { file = Div(x, x) }"), "odd.onnx")
    np.savez("zero.npz", x=np.array([0, 2], "f"))
    (summary,) = gpuep("run odd.onnx --input zero.npz --output out.npz --json")["outputs"]
    assert (summary["mean"], summary["not_finite"]) == (1, 1)
    with np.load("out.npz") as saved:
        assert saved.files == ["file"]


@pytest.mark.parametrize(
    ("flags", "provider", "device"),
    [
        ("--provider opencl", OPENCL, "rtx"),
        (f"--provider {CPU}", CPU, "cpu"),
        ("--policy min-overall-power", OPENCL, "iris"),
    ],
)
def test_flags_choose_the_device_and_overrule_the_environment(gpuep, monkeypatch, flags, provider, device):
    monkeypatch.setenv("GPUEP_PROVIDER", "cuda")
    report = gpuep(f"run layer.onnx --shape x=3x64 --json {flags}")
    assert (report["provider"], report["device"].split()[0], report["outputs"][0]["shape"]) == (
        provider,
        device,
        [3, 64],
    )


def test_explain(computer, gpuep):
    report = gpuep("explain layer.onnx --target cuda:sm_90 --precision fp16 --json")
    assert report["devices"][0]["device"] == "virtual sm_90"
    assert report["launches"] == len(report["kernels"]) > 0 and report["host_nodes"] == []
    assert all(kernel["nodes"] and ("library" in kernel) != ("binary_bytes" in kernel) for kernel in report["kernels"])
    computer.refused = ("matmul",)
    table = gpuep("explain layer.onnx")
    assert all(words in table for words in ("Nodes on the host", "has no matmul", "comes first", "1 nodes on the host"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run missing.onnx", "missing.onnx"),
        ("run feed.npz", "not an ONNX model"),
        ("run layer.onnx --input missing.npz", "missing.npz"),
        ("run layer.onnx --input layer.onnx", "not an .npz file"),
        ("run layer.onnx --shape x=2,64", "NAME=1x3x224x224"),
        ("run layer.onnx --shape x=2x3", "3 instead of 64"),
        ("run layer.onnx --shape z=2x64", "no input 'z'"),
        ("run layer.onnx --shape x=2x64 --input feed.npz", "already holds x"),
        ("run layer.onnx --output nowhere/out.npz", "no folder"),
        ("run layer.onnx --provider cdua", f"Did you mean '{CUDA}'"),
        ("run layer.onnx --policy fast", "MAX_PERFORMANCE"),
        ("run layer.onnx --precision fp8", "fp32, tf32"),
        ("run layer.onnx --policy default --provider cpu", "only one"),
        ("explain layer.onnx --target sm_90", "cuda:sm_90"),
        ("run hf://owner/model.onnx", "hf://owner/repo/file.onnx"),
    ],
)
def test_a_failure_is_one_line(gpuep, line, words):
    message = gpuep(line, fails=True)
    assert message.startswith("error: ") and words in message and "\n" not in message


def test_hub_models_come_with_their_external_data(gpuep, monkeypatch, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "remote/onnx").mkdir(parents=True)
    onnx.save(layer(), tmp_path / "remote/onnx/model.onnx", save_as_external_data=True, location="model.data")

    def download(repository, name):
        content = (tmp_path / {"owner/repo": "remote"}[repository] / name).read_bytes()
        path = tmp_path / "hub-cache" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return str(path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    report = gpuep("run hf://owner/repo/onnx/model.onnx --input feed.npz --json")
    assert report["outputs"][0]["max"] == pytest.approx(EXPECTED.max(), rel=1e-5)
    assert "Cannot download other.onnx from owner/repo" in gpuep("run hf://owner/repo/other.onnx", fails=True)


def test_long_work_shows_progress_on_stderr_only(capsys, monkeypatch):
    with output.progress("Quick"):
        pass
    monkeypatch.setattr(output, "_QUIET_SECONDS", 0)
    with output.progress("Slow"):
        deadline = time.monotonic() + 10
        while not (captured := capsys.readouterr()).err and time.monotonic() < deadline:
            time.sleep(0.01)
    assert (captured.out, captured.err.strip()) == ("", "Slow...")
