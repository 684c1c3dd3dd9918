"""`install_as_onnxruntime()` and `gpuep exec`. Each program gets a process, since this one has the real onnxruntime."""

import os
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import onnx
import pytest

ROOT = Path(__file__).parents[1]
MODEL = """
    <ir_version: 10, opset_import: ["": 18, "unused.domain": 1]>
    square (float[rows, 2] x) => (float[rows, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
"""


@pytest.fixture
def launch(tmp_path):
    """Run a program, saved as program.py beside model.onnx, with these arguments to Python."""
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

    def launch(source, *arguments, status=0):
        (tmp_path / "program.py").write_text(dedent(source))
        finished = subprocess.run(
            [sys.executable, *(arguments or ["program.py"])],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert finished.returncode == status, finished.stderr
        return finished.stdout.splitlines() if status == 0 else finished.stderr

    return launch


def test_clients_find_what_they_import(launch):
    launch("""
        import importlib.metadata, sys
        import numpy as np
        import gpuep

        gpuep.install_as_onnxruntime()
        import onnxruntime
        gpuep.install_as_onnxruntime()
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.transformers.io_binding_helper import TypeHelper

        assert InferenceSession is onnxruntime.InferenceSession is gpuep.InferenceSession
        assert InvalidArgument is gpuep.InvalidArgument
        assert tuple(map(int, onnxruntime.__version__.split("."))) > (1, 23)
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__ != gpuep.__version__
        session = InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
        assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.float32, "y": np.float32}
        assert TypeHelper.get_output_type(session, "y") == "tensor(float)"
        assert "torch" not in sys.modules
    """)


def test_type_helper_translates_for_torch():
    import torch

    from gpuep.compat.alias.onnxruntime.transformers.io_binding_helper import TypeHelper

    for name, dtype in {"double": torch.float64, "bool": torch.bool, "bfloat16": torch.bfloat16}.items():
        assert TypeHelper.ort_type_to_torch_type(f"tensor({name})") is dtype
        assert TypeHelper.torch_type_to_numpy_type(dtype) is TypeHelper.ort_type_to_numpy_type(f"tensor({name})")
    with pytest.raises(ValueError, match="not a tensor type"):
        TypeHelper.ort_type_to_torch_type("seq(tensor(float))")


def test_installing_too_late_is_an_error(launch):
    assert "imported already" in launch("import onnxruntime, gpuep; gpuep.install_as_onnxruntime()", status=1)


def test_exec_overrules_the_provider_in_child_processes_too(launch):
    program = """
        import multiprocessing, sys
        import numpy as np
        import onnxruntime

        def work():
            session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
            print(session.get_providers()[0], session.run(None, {"x": np.ones((1, 2), np.float32)})[0], flush=True)

        if __name__ == "__main__":
            print(sys.argv[1:], flush=True)
            child = multiprocessing.get_context("spawn").Process(target=work)
            child.start()
            child.join()
    """
    lines = launch(program, "-m", "gpuep", "exec", "--provider", "opencl", "program.py", "--provider", "x", "--help")
    assert lines == ["['--provider', 'x', '--help']", "OpenCLExecutionProvider [[4. 6.]]"]


def test_exec_runs_a_module_and_keeps_its_status(launch):
    program = "import onnxruntime, sys; print(onnxruntime.Fail.__module__, *sys.argv[1:], file=sys.stderr); sys.exit(7)"
    assert launch(program, "-m", "gpuep", "exec", "-m", "program", "-m", "voice", status=7) == "gpuep.errors -m voice\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent.py"], "no script at absent.py"), (["--provider", "opncl", "program.py"], "Did you mean 'OpenCL")],
)
def test_exec_refuses_before_the_program_starts(launch, arguments, message):
    assert message in launch("raise SystemExit(0)", "-m", "gpuep", "exec", *arguments, status=1)


def test_the_installed_quantiser_still_works(launch):
    program = """
        import numpy as np, onnxruntime
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic("model.onnx", "small.onnx")
        session = onnxruntime.InferenceSession("small.onnx")
        print(type(session).__module__, session.run(None, {"x": np.ones((1, 2), np.float32)})[0].round())
    """
    assert launch(program, "-m", "gpuep", "exec", "program.py") == ["gpuep.runtime.session [[4. 6.]]"]


def test_the_example_in_the_manual(launch):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/drop-in.md").read_text(), re.DOTALL)
    assert launch(example) == ["True"]
