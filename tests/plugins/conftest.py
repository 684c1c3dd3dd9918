"""Providers that exist for one test."""

import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import gpuep

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def compiling_example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "compiling_ep.py")))


@pytest.fixture
def plug(monkeypatch):
    """Register a provider that `make(name, options)` starts, and return its name."""
    names = []

    def register(make):
        class Factory(gpuep.EpFactory):
            name = f"Test{len(names)}ExecutionProvider"

            def get_supported_devices(self, hardware):
                return [gpuep.OrtEpDevice(self, hardware.cpu)]

            def create_provider(self, device, options):
                return make(self.name, options)

        module = ModuleType(Factory.name)
        module.__file__, module.create_ep_factories = None, lambda: [Factory()]
        monkeypatch.setitem(sys.modules, Factory.name, module)
        gpuep.register_execution_provider_library(Factory.name, Factory.name)
        names.append(Factory.name)
        return Factory.name

    yield register
    for name in names:
        gpuep.unregister_execution_provider_library(name)


@pytest.fixture
def with_kernels(plug):
    """Register a provider from pairs of a builder and the function that creates its kernel."""

    def register(*kernels, device=None):
        class Provider(gpuep.ExecutionProvider):
            def get_kernel_registry(self):
                registry = gpuep.KernelRegistry()
                for builder, create in kernels:
                    registry.add_kernel(builder.set_execution_provider(self.name).build(), create)
                return registry

        Provider.device = device
        return plug(Provider)

    return register
