"""The catalog. Installs go to a stand-in for the installer, or take local wheels into a new environment."""

import asyncio
import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

import gpuep
from gpuep import ExecutionProviderCertification as Certification
from gpuep import ExecutionProviderReadyResultState as Status
from gpuep import ExecutionProviderReadyState as State
from gpuep.providers import installer
from tests.selection.drivers import Card, Computer
from tests.selection.helpers import CPU, CUDA, OPENCL, Policy, choice, laptop, layer, nvidia, options_with
from tests.selection.test_plugins import LIBRARY, NPU

catalog = gpuep.ExecutionProviderCatalog.get_default()


def find(name):
    return next(provider for provider in catalog.find_all_providers() if provider.name == name)


def states():
    return {provider.name: provider.ready_state for provider in catalog.find_all_providers()}


@pytest.fixture(autouse=True)
def installs(monkeypatch, tmp_path):
    """A stand-in for pip. It records its arguments, and fails if the file `offline` exists."""
    log = tmp_path / "installs"
    log.touch()
    script = f"""if 1:
        import json, os, sys
        print(json.dumps(sys.argv[1:]), file=open({str(log)!r}, "a"))
        print(*sys.argv[1:], sep="\\n")
        sys.exit("no route to the index" if os.path.exists({str(tmp_path / "offline")!r}) else 0)"""
    monkeypatch.setattr(installer, "command", lambda package: [sys.executable, "-S", "-c", script])
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def bare(describe, monkeypatch):
    """Describes a card whose CUDA wheels are missing until an install succeeds."""

    def start(card=None, **facts):
        computer, install = describe(nvidia(card or Card("rtx", 1), cupy=False, nvrtc=None, **facts)), installer.install

        def install_and_provide(package, extra, report):
            install(package, extra, report)
            computer.cupy, computer.nvrtc = True, int(extra.removeprefix("cuda"))

        monkeypatch.setattr(installer, "install", install_and_provide)

    return start


def package_files(name, source=None, provider=None, metadata=""):
    info = f"{name}-1.0.dist-info"
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{metadata}",
        f"{name}.py": source or "",
    }
    return files | ({f"{info}/entry_points.txt": f"[gpuep.providers]\n{provider} = {name}\n"} if provider else {})


@pytest.fixture
def add_package(describe, monkeypatch, tmp_path):
    describe(laptop(npu=True))
    modules = []

    def add(name, *details):
        modules.append(name)
        for path, text in package_files(name, *details).items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / name)

    yield add
    for name in modules:
        sys.modules.pop(name, None)


def test_only_providers_with_hardware_here_are_listed(describe):
    describe(Computer(driver=None))
    assert states() == {OPENCL: State.NOT_PRESENT, CPU: State.READY}
    assert (find(CPU).certification, find(CPU).package_id) == (Certification.CERTIFIED, f"gpuep=={gpuep.__version__}")


def test_nothing_but_ensuring_installs(bare, installs):
    bare()
    assert states() == {CUDA: State.NOT_PRESENT, OPENCL: State.READY, CPU: State.READY}
    assert not find(CUDA).try_register()
    assert [provider.name for provider in catalog.register_certified_async().get()] == [OPENCL, CPU]
    assert find(OPENCL).ensure_ready_async().get().status == Status.SUCCESS
    assert choice(gpuep.InferenceSession(layer())) == "opencl:rtx"
    assert installs() == []


@pytest.mark.parametrize(
    ("driver", "capability", "release"), [(13000, (8, 9), 13), (12040, (8, 9), 12), (13000, (6, 1), 12)]
)
def test_ensuring_installs_the_extra_that_fits(bare, installs, driver, capability, release):
    bare(Card("rtx", 1, capability=capability), driver=("550", driver))
    heard, operation = [], find(CUDA).ensure_ready_async()
    operation.progress = lambda source, percent: heard.append(percent)
    assert operation.get() == gpuep.ExecutionProviderReadyResult(Status.SUCCESS)
    assert heard == sorted(heard) and heard[-1] == 100
    (arguments,) = installs()
    assert any(each.startswith(f"cupy-cuda{release}x") for each in arguments)
    assert not any("gpuep" in each or "extra" in each for each in arguments)
    assert find(CUDA).try_register() and choice(gpuep.InferenceSession(layer())) == "cuda:rtx"


def test_the_bulk_call_can_be_awaited_and_racing_calls_install_once(bare, installs):
    async def race():
        return await asyncio.gather(*(catalog.ensure_and_register_certified_async() for _ in range(2)))

    bare()
    assert [[provider.name for provider in each] for each in asyncio.run(race())] == [[CUDA, OPENCL, CPU]] * 2
    assert len(installs()) == 1 and gpuep.get_available_providers() == [CUDA, OPENCL, CPU]


def test_a_failed_install_is_a_status_and_can_be_tried_again(bare, tmp_path):
    bare()
    (tmp_path / "offline").touch()
    result = find(CUDA).ensure_ready_async().get()
    assert result.status == Status.FAILURE and isinstance(result.extended_error, gpuep.Fail)
    assert "no route to the index" in result.diagnostic_text
    with pytest.warns(UserWarning, match="no route to the index"):
        assert [provider.name for provider in catalog.ensure_and_register_certified_async().get()] == [OPENCL, CPU]
    (tmp_path / "offline").unlink()
    assert find(CUDA).ensure_ready_async().get().status == Status.SUCCESS


def test_nothing_is_installed_where_it_cannot_help(bare, installs):
    bare(driver=None)
    result = find(CUDA).ensure_ready_async().get()
    assert result.status == Status.FAILURE and "Install NVIDIA's driver" in result.diagnostic_text
    assert installs() == []


def test_a_new_opencl_driver_needs_a_restart(describe, monkeypatch):
    describe(Computer(driver=None))
    monkeypatch.setattr(installer, "requirements", lambda package, extra: [extra])  # It is empty off x86.
    assert "gpuep[opencl-cpu] is installed" in find(OPENCL).ensure_ready_async().get().diagnostic_text


def test_an_unregistered_built_in_provider_returns_to_its_place(describe):
    describe(laptop())
    gpuep.unregister_execution_provider_library(CUDA)
    assert find(CUDA).ready_state == State.NOT_READY
    catalog.register_certified_async().get()
    assert gpuep.get_available_providers() == [CUDA, OPENCL, CPU]


def test_a_plugin_is_neither_imported_nor_registered_unasked(add_package):
    add_package("npu_plugin", LIBRARY, NPU)
    plugin = find(NPU)
    catalog.ensure_and_register_certified_async().get()
    assert (plugin.ready_state, plugin.certification) == (State.NOT_READY, Certification.UNCERTIFIED)
    assert not plugin.try_register()
    with pytest.raises(gpuep.EPFail, match="installed but not registered"):
        gpuep.InferenceSession(layer(), providers=[NPU])
    assert (
        "ensure_ready"
        in gpuep.get_hardware_device_ep_incompatibility_details(NPU, gpuep.get_hardware_devices()[0])["notes"]
    )
    assert "npu_plugin" not in sys.modules

    assert plugin.ensure_ready_async().get().status == Status.SUCCESS
    assert plugin.ready_state == State.READY and NPU not in gpuep.get_all_providers()
    gpuep.register_execution_provider_library(plugin.name, plugin.library_path)
    assert plugin.try_register() and [device.ep_name for device in gpuep.get_ep_devices()].count(NPU) == 1
    assert gpuep.InferenceSession(layer(), options_with(Policy.PREFER_NPU)).get_providers() == [NPU, CPU]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent_driver", "No module named 'absent_driver'"),
        ("CONTRACT_VERSION = 0", "Upgrade the library"),
        (LIBRARY, f"declares Broken, but its library defines {NPU}"),
        (LIBRARY.replace(NPU, "Broken").replace("npus = [", "npus = 1 / 0 or ["), "ZeroDivisionError"),
    ],
    ids=["import", "version", "name", "devices"],
)
def test_a_broken_plugin_leaves_the_others_working(add_package, source, words):
    add_package("broken_plugin", source, "Broken")
    add_package("npu_plugin", LIBRARY, NPU)
    results = {provider.name: provider.ensure_ready_async().get() for provider in catalog.find_all_providers()}
    assert words in results.pop("Broken").diagnostic_text
    assert {result.status for result in results.values()} == {Status.SUCCESS}
    assert find(NPU).try_register() and not find("Broken").try_register()


def test_a_plugin_cannot_pass_for_a_built_in_provider(add_package):
    add_package("other_cuda", LIBRARY.replace(NPU, CUDA), CUDA)
    other = catalog.find_all_providers()[-1]
    assert (other.name, other.certification, other.ready_state) == (CUDA, Certification.UNCERTIFIED, State.NOT_READY)
    other.ensure_ready_async().get()
    with pytest.warns(UserWarning, match="another library"):
        assert not other.try_register()


def test_a_faulty_progress_function_does_not_stop_the_work(bare):
    bare()
    operation = find(CUDA).ensure_ready_async()
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        operation.progress = lambda source, percent: 1 / 0
    assert operation.get().status == Status.SUCCESS


def test_requirements_follow_markers_and_nested_extras(add_package):
    needs = ["always", 'a>=1; extra == "gpu"', 'b; extra == "gpu" and os_name == "x"', 'c[d]; extra == "more"']
    needs += ['Some_Plugin[more,gpu]; extra == "gpu"', 'e; extra == "other"', 'f; os_name != "x"']
    add_package("some_plugin", None, None, "".join(f"Requires-Dist: {each}\n" for each in needs))
    assert installer.requirements(distribution("some_plugin"), "gpu") == ["a>=1", "c[d]"]


def test_the_driver_of_intels_wheel_joins_the_systems(add_package, monkeypatch, tmp_path):
    add_package("intel_opencl_rt")
    (tmp_path / "intel_opencl_rt/intel_opencl_rt-1.0.dist-info/RECORD").write_text("../libintelocl.so,,")
    (driver := tmp_path.resolve() / "libintelocl.so").touch()
    monkeypatch.setenv("OCL_ICD_FILENAMES", "other.so")
    gpuep.get_hardware_devices()
    assert os.environ["OCL_ICD_FILENAMES"].split(os.pathsep)[:2] == ["other.so", str(driver)]


NEEDS_RUNTIME = """
import importlib.util
import gpuep

class Factory(gpuep.EpFactory):
    name, create_provider = "NpuExecutionProvider", None

    def missing_extra(self, hardware):
        return None if importlib.util.find_spec("vendor_runtime") else "runtime"

    def get_supported_devices(self, hardware):
        return [] if self.missing_extra(hardware) else [gpuep.OrtEpDevice(self, hardware.cpu)]

def create_ep_factories():
    return [Factory()]
"""
APPLICATION = """
import gpuep

plugin = gpuep.ExecutionProviderCatalog.get_default().find_all_providers()[-1]
result = plugin.ensure_ready_async().get()
print(result.status.name, result.diagnostic_text, plugin.try_register(), gpuep.get_available_providers()[-1])
"""


def write_wheel(folder, name, *details):
    files = package_files(name, *details)
    files[f"{name}-1.0.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{name}-1.0.dist-info/RECORD"] = ""
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def test_pip_installs_a_plugins_extra_into_the_running_environment(tmp_path, monkeypatch):
    def python(*arguments):
        finished = subprocess.run(
            [environment / "bin/python", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    venv.create(environment := tmp_path / "environment")
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    write_wheel(tmp_path, "vendor_runtime")
    write_wheel(
        tmp_path,
        "npu_plugin",
        NEEDS_RUNTIME,
        NPU,
        'Provides-Extra: runtime\nRequires-Dist: vendor_runtime; extra == "runtime"',
    )
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    python("-m", "pip", "install", "--disable-pip-version-check", "npu_plugin")
    assert not (site / "vendor_runtime.py").exists()
    assert python("-c", APPLICATION).split() == ["SUCCESS", "True", NPU]
    assert (site / "vendor_runtime.py").exists()
