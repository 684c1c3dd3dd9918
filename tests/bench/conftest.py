import json
from dataclasses import replace

import onnx
import pytest

from gpuep import cli
from gpuep.providers import compiled
from tests.bench.models import layers


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line beside layers.onnx. Returns what it printed, and its exit status or message."""
    monkeypatch.chdir(tmp_path)
    onnx.save(layers(), "layers.onnx")

    def call(line):
        with pytest.raises(SystemExit) as ended:
            cli.main(line.split())
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed, ended.value.code

    return call


@pytest.fixture
def wrong_kernel(monkeypatch):
    """The kernel generator writes another number wherever a model has 1.25."""
    build_plan = compiled.build_plan

    def spoil(launch):
        return replace(launch, kernel=replace(launch.kernel, source=launch.kernel.source.replace("1.25e+00", "0.25")))

    def build_wrong_plan(*arguments):
        plan, constants = build_plan(*arguments)
        return replace(plan, launches=tuple(map(spoil, plan.launches))), constants

    monkeypatch.setattr(compiled, "build_plan", build_wrong_plan)
