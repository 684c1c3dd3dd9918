import pytest

from tests.selection import drivers


@pytest.fixture
def describe(monkeypatch, tmp_path):
    """Replace this machine with a described one, and give it an empty cache."""
    monkeypatch.setenv("GPUEP_CACHE_DIR", str(tmp_path / "cache"))
    return lambda computer: drivers.install(computer, monkeypatch, tmp_path / "root")
