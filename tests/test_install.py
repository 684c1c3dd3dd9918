"""The package as a user gets it: installed outside the checkout, it runs a real model."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from benchmarks.models import Model, published
from benchmarks.sessions import onnxruntime_session
from tests.support import relative_error, require

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    finished = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert finished.returncode == 0, finished.stdout
    return finished.stdout


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # By way of a source distribution.
    [built] = (source / "dist").glob("*.whl")
    return built


def git_url(source):
    require(shutil.which("git"), "git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "backend"), [(wheel, "opencl"), (git_url, "cpu")])
def test_an_installed_copy_runs_minilm(package, backend, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*venv*", "*.onnx")
    )
    shutil.copy(ROOT / ".gitignore", source)

    # The new environment borrows this one's libraries, to save downloading them. It does not read their .pth files,
    # through which an editable install would lead back to the checkout.
    venv.create(environment)
    python, site = environment / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = ["install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", package(source)]
    run(python, "-m", "pip", *install, cwd=tmp_path)
    shutil.rmtree(source)
    for name in ("gpuep", "gpuep_cuda", "gpuep_numpy", "gpuep_opencl"):
        assert (site / name / "py.typed").exists()
    assert run(python, "-c", "import gpuep; print(gpuep.__file__)", cwd=tmp_path).startswith(str(site))

    path, feed = published("minilm"), Model("minilm").feed(2, 12)
    np.savez(tmp_path / "in.npz", **feed)
    options = ["--provider", backend, "--input", "in.npz", "--output", "out.npz"]
    run(environment / "bin/gpuep", "run", path, *options, cwd=tmp_path)
    [expected] = onnxruntime_session(path).run(None, feed)
    assert relative_error(np.load(tmp_path / "out.npz")["last_hidden_state"], expected) < 1e-4
