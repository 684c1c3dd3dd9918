import pytest

from tests.compiling.helpers import compile_layer


@pytest.fixture(autouse=True)
def no_cache(monkeypatch, tmp_path):
    """Whatever is not compiled again must then have come from the compiled model."""
    monkeypatch.setenv("GPUEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("GPUEP_CACHE_LIMIT", "0")
    monkeypatch.setenv("GPUEP_DEBUG", "")


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    return {path.name: path.read_bytes() for path in compile_layer(tmp_path_factory.mktemp("compiled") / "layer.onnx")}


@pytest.fixture
def compiled(originals, tmp_path):
    """The paths of a side file and its model, compiled for OpenCL in another folder."""
    for name, content in originals.items():
        (tmp_path / name).write_bytes(content)
    return [tmp_path / name for name in originals]
