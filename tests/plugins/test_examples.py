"""The example plugins, run as a user would."""

import subprocess
import sys

import pytest

from tests.plugins.conftest import EXAMPLES


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        (["kernel_ep.py"], ["[2. 0. 6.]", "3 on ExampleKernelExecutionProvider", "has no Sub kernel"]),
        (["compiling_ep.py"], ["0.41421", "ExampleCompilingExecutionProvider ('Mul_0', 'Add_1')"]),
        (["custom_op.py", "CPUExecutionProvider"], ["0.4134", "0 nodes on the host"]),
    ],
)
def test_an_example_runs(command, lines):
    arguments = [sys.executable, "-W", "error", EXAMPLES / command[0], *command[1:]]
    printed = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert [line for line in lines if line not in printed] == []
