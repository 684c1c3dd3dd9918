"""The fixtures `card` and `cuda`. Import them into a test file or a conftest.py.

`card` makes this machine one whose CUDA device 0 is the double of tests/cuda/card.py. All of gpuep above CuPy's
bindings runs unchanged. `cuda` runs a test twice: on the double and, marked `card`, on a real CUDA device.
"""

import shutil
from importlib.util import find_spec

import pytest

import gpuep
from tests.support import require

CUDA = "CUDAExecutionProvider"


def install(monkeypatch):
    """Returns the card, with the libraries' stand-ins as its `cublaslt` and `cudnn`."""
    require(shutil.which("g++"), "g++")
    require(find_spec("cupy") and find_spec("cudnn"), "the extra cuda13")
    from gpuep_cuda import compiler, cublaslt, cudnn_graphs, device

    from gpuep.hardware import cuda as discovery
    from gpuep.hardware import nvml
    from tests.cuda import emulator, libraries
    from tests.cuda.card import Card
    from tests.selection import drivers

    def keep_source(source, architecture, artifacts=None):
        names = emulator.kernel_names(source)
        return compiler.Binary(source.encode(), dict.fromkeys(names, 1), dict.fromkeys(names, 0))

    card = Card()
    card.loaders = {"library": cublaslt.library, "frontend": cudnn_graphs.frontend}
    card.cublaslt = libraries.CublasLt(card, cublaslt.library())
    card.cudnn = libraries.Cudnn(card, cudnn_graphs.frontend())
    computer = drivers.Computer([drivers.Card("test double", bus=0xD0, capability=(9, 0), units=132)])
    monkeypatch.setattr(discovery, "load_driver", lambda: drivers.Libcuda(computer))
    monkeypatch.setattr(nvml, "survey", lambda found: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    drivers.new_process(monkeypatch)
    monkeypatch.setattr(device, "_devices", {})
    monkeypatch.setattr(device, "runtime", card)
    monkeypatch.setattr(device, "driver", card)
    monkeypatch.setattr(compiler, "compile_source", keep_source)
    monkeypatch.setattr(cublaslt, "library", lambda: card.cublaslt)
    monkeypatch.setattr(cudnn_graphs, "frontend", lambda: card.cudnn)
    return card


@pytest.fixture
def card(monkeypatch):
    card = install(monkeypatch)
    yield card
    card.finish()


@pytest.fixture(params=["double", pytest.param("card", marks=pytest.mark.card)])
def cuda(request):
    """The double, or None on a real card."""
    if request.param == "double":
        return request.getfixturevalue("card")
    if not any(found.ep_name == CUDA for found in gpuep.get_ep_devices()):
        pytest.skip("needs a CUDA device")
    return None


def session_on_cuda(model, **options):
    """It fails rather than leave work to the host."""
    settings = gpuep.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return gpuep.InferenceSession(model, settings, providers=[(CUDA, {k: str(v) for k, v in options.items()})])
