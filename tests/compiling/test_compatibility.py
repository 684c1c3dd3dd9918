"""The four verdicts, asked for and at load; and files of earlier releases."""

from pathlib import Path

import pyopencl as cl
import pytest

import gpuep
from gpuep.providers import stamps
from tests.compiling.helpers import EXAMPLES, check, compilations, layer, options_for
from tests.cuda.double import CUDA, card  # noqa: F401
from tests.selection.helpers import CPU, OPENCL

Verdict = gpuep.OrtCompiledModelCompatibility
judge = gpuep.get_model_compatibility_for_ep_devices
SAVED = Path(__file__).parent / "saved"


def devices(name):
    return [device for device in gpuep.get_ep_devices() if device.ep_name == name][:1]


def test_the_stamp_is_read_without_the_payload(compiled):
    side_file, model = compiled
    side_file.unlink()
    info = gpuep.get_compatibility_info_from_model(model, OPENCL)
    assert info == gpuep.get_compatibility_info_from_model_bytes(model.read_bytes(), OPENCL)
    assert gpuep.get_compatibility_info_from_model(model, CUDA) is None
    assert judge(devices(OPENCL), info) == Verdict.EP_SUPPORTED_OPTIMAL
    assert judge(devices(CPU), info) == judge(devices(OPENCL), "another maker's") == Verdict.EP_NOT_APPLICABLE
    for wrong in [], devices(CPU) + devices(OPENCL):
        with pytest.raises(RuntimeError, match="all of one provider"):
            judge(wrong, info)
    with pytest.raises(RuntimeError, match=side_file.name):
        gpuep.get_compatibility_info_from_model(side_file, OPENCL)


UPGRADES = {
    "driver": (cl.Device, "driver_version", "99.0"),
    "device": (cl.Device, "name", "A later one"),
    "gpuep": (stamps, "VERSION", "99.0"),
}


@pytest.mark.parametrize("changed", UPGRADES)
def test_a_model_rebuilds_itself_after_an_upgrade(changed, compiled, monkeypatch):
    model = compiled[-1]
    monkeypatch.setattr(*UPGRADES[changed])
    info = gpuep.get_compatibility_info_from_model(model, OPENCL)
    assert judge(devices(OPENCL), info) == Verdict.EP_SUPPORTED_PREFER_RECOMPILATION
    with pytest.warns(UserWarning, match=f"out of date.*{changed} was"), compilations() as started:
        check(gpuep.InferenceSession(model))
    assert started
    with pytest.raises(gpuep.InvalidGraph, match="out of date"):
        gpuep.InferenceSession(model, options_for(None, session__fail_on_suboptimal_compiled_model="1"))
    fresh = gpuep.ModelCompiler(options_for(), model, examples=EXAMPLES).compile_to_bytes()
    check(gpuep.InferenceSession(fresh, options_for(None, session__disable_model_compile="1")))


def test_another_precision_compiles_again(compiled):
    with pytest.warns(UserWarning, match="precision was 'fp32' and is 'fp16'"):
        gpuep.InferenceSession(compiled[-1], providers=[(OPENCL, {"precision": "fp16"})])


def test_another_architecture_is_unsupported(card):  # noqa: F811
    older, options = gpuep.get_virtual_device("cuda:sm_80"), gpuep.SessionOptions()
    options.add_provider_for_devices([older], {})
    content = gpuep.ModelCompiler(options, layer(), examples=EXAMPLES).compile_to_bytes()
    info = gpuep.get_compatibility_info_from_model_bytes(content, CUDA)
    assert judge([older], info) == Verdict.EP_SUPPORTED_OPTIMAL
    assert judge([older, *devices(CUDA)], info) == Verdict.EP_UNSUPPORTED
    with pytest.raises(gpuep.InvalidGraph, match="compiled for 'sm_80', and this device is 'sm_90'"):
        gpuep.InferenceSession(content)
    check(gpuep.InferenceSession(gpuep.ModelCompiler(options_for((CPU, {})), content).compile_to_bytes()))


def test_another_provider_is_refused(compiled):
    with pytest.raises(gpuep.NotImplemented, match=f"compiled for '{OPENCL}', but .* gives {CPU}"):
        gpuep.InferenceSession(compiled[-1], providers=[CPU])


@pytest.mark.filterwarnings("ignore:The compiled model is out of date")
@pytest.mark.parametrize("name", ["version-1.onnx", "version-1-embedded.onnx"])
def test_a_model_from_an_earlier_release_runs(name):
    """Users have files like these. Never write them again. The driver's binary is left out: it would be stale."""
    session = gpuep.InferenceSession(SAVED / name)
    assert session.get_providers()[0] == OPENCL
    check(session, rows=5)
