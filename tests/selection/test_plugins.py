"""Provider libraries, which use the same contract as the built-in providers."""

import numpy as np
import pytest

import gpuep
from tests.selection.helpers import CPU, CUDA, EXPECTED, FEED, Policy, choice, laptop, layer, options_with

NPU = "NpuExecutionProvider"
LIBRARY = """
import gpuep

class Factory(gpuep.EpFactory):
    name, vendor = "NpuExecutionProvider", "Intel"

    def get_supported_devices(self, hardware):
        npus = [device for device in hardware if device.type == gpuep.OrtHardwareDeviceType.NPU]
        return [gpuep.OrtEpDevice(self, device, ep_options={"mode": "burst"}) for device in npus]

    def get_virtual_devices(self):
        device = gpuep.OrtHardwareDevice(gpuep.OrtHardwareDeviceType.NPU, "Intel", metadata={"is_virtual": "1"})
        return [gpuep.OrtEpDevice(self, device, {"target": "npu:next"})]

    def create_provider(self, device, options):
        from gpuep_numpy.provider import NumpyProvider

        return NumpyProvider(options)

def create_ep_factories():
    return [Factory()]
"""


@pytest.fixture
def library(describe, tmp_path):
    describe(laptop(npu=True))
    path = tmp_path / "library.py"
    path.write_text(LIBRARY)
    return path


@pytest.mark.parametrize(
    ("policy", "expected"),
    [(Policy.DEFAULT, CUDA), (Policy.PREFER_NPU, NPU), (Policy.MAX_EFFICIENCY, NPU), (Policy.MIN_OVERALL_POWER, NPU)],
)
def test_policies_find_a_plugins_npu(library, policy, expected):
    gpuep.register_execution_provider_library("npu", library)
    assert gpuep.InferenceSession(layer(), options_with(policy)).get_providers() == [expected, CPU]


def test_registering_twice_duplicates_nothing_and_unregistering_spares_sessions(library):
    for _ in range(2):
        gpuep.register_execution_provider_library("npu", str(library))
    gpuep.register_execution_provider_library(CPU, gpuep.get_ep_devices()[0].ep_metadata["library_path"])
    (device,) = [device for device in gpuep.get_ep_devices() if device.ep_name == NPU]
    assert device.ep_metadata["library_path"] == str(library)
    session = gpuep.InferenceSession(layer(), providers=[(NPU, {"mode": "quiet"})])
    assert session.get_provider_options()[NPU] == {"mode": "quiet", "precision": "fp32", "device_id": "0"}
    gpuep.unregister_execution_provider_library("npu")
    assert NPU not in gpuep.get_available_providers()
    np.testing.assert_allclose(session.run(None, FEED)[0], EXPECTED, atol=1e-4)
    with pytest.raises(gpuep.Fail, match="No provider library"):
        gpuep.unregister_execution_provider_library("npu")


def test_a_virtual_registration_lists_targets_that_no_policy_picks(library):
    gpuep.register_execution_provider_library("npu.virtual", library)
    assert gpuep.get_virtual_device("npu:next") in gpuep.get_ep_devices()
    (device,) = gpuep.InferenceSession(layer(), options_with(Policy.PREFER_NPU)).get_input_epdevices()
    assert (device.ep_name, device.device.is_virtual) == (NPU, False)


def test_a_plugin_that_fails_to_list_devices_hides_no_other(library):
    library.write_text(LIBRARY.replace("npus = [", "npus = 1 / 0 or ["))
    gpuep.register_execution_provider_library("npu", library)
    assert choice(gpuep.InferenceSession(layer(), options_with(Policy.PREFER_NPU))) == "cuda:rtx"
    details = gpuep.get_hardware_device_ep_incompatibility_details(NPU, gpuep.get_hardware_devices()[0])
    assert details["reasons_bitmask"] == 2**31 and "ZeroDivisionError" in details["notes"]
    with pytest.raises(gpuep.EPFail, match="ZeroDivisionError"):
        gpuep.InferenceSession(layer(), providers=[NPU])


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("npu", None, "Cannot load"),
        ("npu", "def broken(", "SyntaxError"),
        ("npu", "raise SystemExit(3)", "SystemExit"),
        ("npu", LIBRARY + "CONTRACT_VERSION = 2", "version 2 of the plugin contract.*Upgrade gpuep"),
        ("npu", LIBRARY.replace("[Factory()]", "[Factory(), Factory()]"), "a name of its own"),
        ("npu", "", "must define create_ep_factories"),
        ("npu", "def create_ep_factories(): return [3]", "must return EpFactory"),
        ("npu", LIBRARY.replace(NPU, CUDA), "another library has registered"),
        (CUDA, LIBRARY, "registered for another library"),
    ],
)
def test_a_bad_library_is_refused(library, name, text, words):
    library.unlink() if text is None else library.write_text(text)
    with pytest.raises(gpuep.Fail, match=words):
        gpuep.register_execution_provider_library(name, library)
    assert len(gpuep.get_all_providers()) == 3


@pytest.mark.parametrize("name", ["libonnxruntime_providers_qnn.so", "/opt/libep.so.1", "example_ep.dll"])
def test_a_native_library_is_told_what_is_supported(library, name):
    with pytest.raises(gpuep.Fail, match=r"native library.*Python file or module"):
        gpuep.register_execution_provider_library("native", name)


def test_a_package_by_its_folder(library, tmp_path):
    (tmp_path / "package").mkdir()
    library.rename(tmp_path / "package" / "devices.py")
    (tmp_path / "package" / "__init__.py").write_text("from .devices import create_ep_factories")
    gpuep.register_execution_provider_library("npu", tmp_path / "package")
    assert NPU in gpuep.get_available_providers()


def test_a_file_is_read_afresh_once_it_was_unregistered(library):
    gpuep.register_execution_provider_library("npu", library)
    gpuep.unregister_execution_provider_library("npu")
    library.write_text(LIBRARY.replace(NPU, "RenamedExecutionProvider"))
    gpuep.register_execution_provider_library("npu", library)
    assert gpuep.get_all_providers()[3:] == ["RenamedExecutionProvider"]
