"""NVRTC, and the virtual devices that need nothing else."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

import gpuep
from benchmarks.models import Model
from tests.cuda.programs import NETWORK, images
from tests.support import require

require(find_spec("cuda"), "NVRTC")


def virtual(model, architecture, **options):
    settings = gpuep.SessionOptions()
    settings.add_provider_for_devices([gpuep.get_virtual_device(f"cuda:sm_{architecture}")], options)
    return gpuep.InferenceSession(model, settings)


@pytest.mark.parametrize(("architecture", "precision"), [(80, "fp32"), (90, "fp16")])
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_every_kernel_compiles_without_spills(name, architecture, precision):
    model = Model(name, tiny=True)
    report = virtual(model.export(), architecture, precision=precision).explain(model.feed(2, 19))
    assert report.host_nodes == ()
    assert {kernel.spilled_bytes for kernel in report.kernels} == {0}
    assert all(bool(kernel.library) != bool(kernel.binary_bytes) for kernel in report.kernels)


def test_spills_are_seen_and_survive_the_cache(monkeypatch, tmp_path):
    from gpuep_cuda import compiler, copier

    monkeypatch.setenv("GPUEP_CACHE_DIR", str(tmp_path))
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
        float kept[80];
        _Pragma("unroll") for (int i = 0; i < 80; i++) kept[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 80; i++) x[i] = kept[79 - i];
    }\n"""
    binary = compiler.compile_source(source + copier.SOURCE, 90)
    assert binary.spilled_bytes["crowded"] > binary.spilled_bytes[copier.NAME] == 0
    assert len(binary.cubin) > sum(binary.code_bytes.values()) > binary.code_bytes["crowded"] > 0
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    assert compiler.compile_source(source + copier.SOURCE, 90) == binary


def test_a_compile_error_shows_the_log():
    from gpuep_cuda import compiler

    with pytest.raises(gpuep.EPFail, match="no_such_name"):
        compiler.compile_source("__global__ void broken() { no_such_name(); }", 90)


def test_a_virtual_device_needs_no_cupy_and_does_not_run():
    with pytest.raises(gpuep.GpuepError, match="compiling only"):
        virtual(NETWORK, 90).run(None, images(5))
    subprocess.run(
        [sys.executable, "-c", "import sys, gpuep_cuda.provider; sys.exit('cupy' in sys.modules)"], check=True
    )
