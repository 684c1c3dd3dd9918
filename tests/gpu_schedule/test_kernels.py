"""The gpu schedule's kernels give right values, stay within bounds and have no races."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import providers
from tests.cuda.double import card  # noqa: F401
from tests.gpu_schedule.cases import CASES, check
from tests.support import require

ON_GPU_SCHEDULE = [name for name in providers() if name not in ("cpu", "opencl")]


@pytest.mark.parametrize("provider", ON_GPU_SCHEDULE, indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_values(name, provider):
    check(CASES[name], provider)


@pytest.mark.parametrize("name", ["softmax of columns", "causal attention", "decoding in parts"])
def test_warp_shuffles(name, card):  # noqa: F811
    check(CASES[name], ("CUDAExecutionProvider", {"libraries": "0"}))


def test_oclgrind_has_nothing_to_report():
    require(shutil.which("oclgrind"), "Oclgrind")
    command = ["oclgrind", "--data-races", "--uniform-writes", "--local-mem-size", "32768", "--max-wgsize", "256"]
    # Under this setting each tensor has its own allocation, so that an overrun shows.
    environment = os.environ | {"GPUEP_DEBUG": "memory"}
    command += [sys.executable, "-m", "tests.gpu_schedule.cases", *CASES]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    reports = [line for line in result.stderr.splitlines() if not re.fullmatch(r"\d+ warnings? generated\.", line)]
    assert not reports, "\n".join([result.stdout, *reports[:40]])
    assert result.returncode == 0
    assert result.stdout.splitlines() == list(CASES)
