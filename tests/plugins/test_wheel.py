"""A plugin as its users get it: built as a wheel, and installed into an environment of its own."""

import json
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models import Model, published
from benchmarks.sessions import onnxruntime_session
from tests.plugins.conftest import EXAMPLES
from tests.support import relative_error
from tests.test_install import run

NAME = "ExampleKernelExecutionProvider"
PROJECT = f"""
[project]
name = "example-npu"
version = "1.0"
entry-points."gpuep.providers".{NAME} = "example_npu"

[tool.setuptools]
py-modules = ["example_npu", "kernel_ep"]
"""
LIBRARY = """
import gpuep
import kernel_ep

class Factory(kernel_ep.Factory):
    def get_supported_devices(self, hardware):
        return [gpuep.OrtEpDevice(self, gpuep.OrtHardwareDevice(gpuep.OrtHardwareDeviceType.NPU, "Example"))]

def create_ep_factories():
    return [Factory()]
"""


def test_an_installed_plugin_runs_its_part_of_minilm(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    source.mkdir()
    shutil.copy(EXAMPLES / "kernel_ep.py", source)
    (source / "example_npu.py").write_text(LIBRARY)
    (source / "pyproject.toml").write_text(PROJECT)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)

    # The new environment borrows this one's packages, gpuep among them, to save downloading them.
    venv.create(environment)
    python, site = environment / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", *(source / "dist").glob("*.whl"), cwd=tmp_path)
    shutil.rmtree(source)

    # OpenCL has all of MiniLM's operators, so one more output gives numpy a part.
    model, feed = onnx.load(published("minilm")), Model("minilm").feed(2, 12)
    model.graph.node.append(onnx.helper.make_node("Unique", ["input_ids"], ["vocabulary"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("vocabulary", onnx.TensorProto.INT64, [None]))
    model = onnx.version_converter.convert_version(model, 13)  # Where the example's kernels start.
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **feed)
    printed = run(python, Path(__file__).with_name("wheel_user.py"), "model.onnx", "in.npz", "out.npz", cwd=tmp_path)

    seen = json.loads(printed.splitlines()[-1])
    nodes = seen.pop("nodes")
    assert seen == {
        "certification": "UNCERTIFIED",
        "before": ["NOT_READY", False],
        "ensured": ["SUCCESS", "READY"],
        "available": [False, True, True],
        "picked": NAME,
    }
    assert nodes[NAME] > 10 and nodes["OpenCLExecutionProvider"] > 100 and nodes["CPUExecutionProvider"] == 1
    expected = onnxruntime_session(tmp_path / "model.onnx").run(None, feed)
    errors = [relative_error(*pair) for pair in zip(np.load(tmp_path / "out.npz").values(), expected, strict=True)]
    print(nodes, errors)
    assert max(errors) < 1e-4
