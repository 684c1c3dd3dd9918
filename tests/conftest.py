"""Fixtures for every test file."""

import functools
import os
import tempfile

import pytest

# onnxruntime, the oracle of many tests, reports usage to its maker unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

NUMPY = "CPUExecutionProvider"
OPENCL = "OpenCLExecutionProvider"


def pytest_configure(config):
    # A test run neither reads nor fills the user's kernel cache, and no setting of theirs steers it.
    cache = tempfile.TemporaryDirectory(prefix="gpuep-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["GPUEP_CACHE_DIR"] = cache.name
    os.environ.pop("GPUEP_PROVIDER", None)
    # Tests replace passes, which a stored plan would not show.
    os.environ["GPUEP_DEBUG"] = os.environ.get("GPUEP_DEBUG", "") + ",replan"


@functools.cache
def providers():
    """Each way to run a model on this machine, by test id. OpenCL is listed even if absent, so that its tests fail."""
    import gpuep

    found = {
        "cpu": (NUMPY, {}),
        "opencl": (OPENCL, {"schedule": "cpu"}),
        "opencl-gpu": (OPENCL, {"schedule": "gpu"}),
    }
    for ep_device in gpuep.get_ep_devices():
        device_id = ep_device.ep_options.get("device_id", "0")
        if ep_device.device.type == gpuep.OrtHardwareDeviceType.GPU:
            kind = ep_device.ep_name.removesuffix("ExecutionProvider").lower()
            found[f"card-{kind}{device_id}"] = (ep_device.ep_name, {"device_id": device_id})
        elif ep_device.ep_name == OPENCL:
            # Beside a card, the cpu schedule still belongs on the processor.
            found["opencl"][1].setdefault("device_id", device_id)
    return found


def pytest_generate_tests(metafunc):
    """Run a test that takes `provider` on all of them, unless it names some: `parametrize(..., indirect=True)`."""
    chosen = any("provider" in str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize"))
    if "provider" in metafunc.fixturenames and not chosen:
        names = [pytest.param(name, marks=[pytest.mark.card] * name.startswith("card-")) for name in providers()]
        metafunc.parametrize("provider", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def provider(request):
    """A (name, options) pair for `providers=[provider]`."""
    return providers()[request.param]
