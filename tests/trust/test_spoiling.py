"""A quick share of the spoiled node tests."""

import shutil
from collections import Counter

import pytest

from tests.support import require
from tests.trust.spoiling import failures


@pytest.mark.parametrize(("path", "count"), [("cpu", 2500), ("opencl", 30), ("oclgrind-gpu", 15)])
def test_a_spoiled_model_gives_a_result_or_an_error_of_gpuep_s(path, count):
    if path.startswith("oclgrind"):
        require(shutil.which("oclgrind"), "oclgrind")
    outcomes = Counter()
    found = list(failures(path, range(count), outcomes))
    assert not found, "\n\n".join(found)
    assert outcomes["results"] and outcomes["refusals"]
