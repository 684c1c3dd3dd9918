"""The Ray predictor. `ray.init` contacts outside addresses, so a cluster starts only in its own network namespace."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuep
from gpuep.ray import Predictor
from tests.pipelines.ray_job import ROWS, TABLE, words_of
from tests.selection.helpers import CPU, EXPECTED, FEED, layer, parse
from tests.support import require

ROOT = Path(__file__).parents[2]
# The PID namespace ends every process of the cluster with the job, however that ends.
ISOLATED = ["unshare", "-n", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_a_predictor_keeps_the_columns_that_it_does_not_read():
    result = Predictor(layer().SerializeToString(), providers=[CPU])({**FEED, "id": np.arange(2)})
    assert list(result) == ["id", "y"]
    np.testing.assert_allclose(result["y"], EXPECTED, atol=1e-4)


def test_an_output_without_rows_is_refused():
    model = parse("total (float[n] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    with pytest.raises(gpuep.InvalidArgument, match="'y' does not have one entry for each of the 3 rows"):
        Predictor(model.SerializeToString(), providers=[CPU])({"x": np.ones(3, "f")})


def test_the_embedding_job_survives_a_killed_actor(tmp_path):
    require(importlib.util.find_spec("ray"), "Ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"} | {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(ROOT),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [*ISOLATED, sys.executable, "-m", "tests.pipelines.ray_job", tmp_path]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert job.returncode == 0, job.stderr[-4000:]

    results = sorted(json.loads((tmp_path / "results.json").read_text()))
    assert [row for row, _ in results] == list(range(ROWS))
    sums = np.array([TABLE[words_of(row)].sum(axis=0) for row in range(ROWS)])
    expected = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    np.testing.assert_allclose([vector for _, vector in results], expected, atol=1e-5)
    gpus = {path.name: path.read_text() for path in tmp_path.glob("actor-*")}
    del gpus[f"actor-{(tmp_path / 'killed').read_text()}"]
    assert sorted(gpus.values()) in (["0"], ["1"], ["0", "1"]), "the surviving actors each have a GPU of their own"
