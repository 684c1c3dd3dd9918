"""The providers that suit this machine, installed or not, under Windows ML's names."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from gpuep.errors import Fail
from gpuep.providers import libraries, names
from gpuep.providers.notice import warn
from gpuep.providers.operation import AsyncOperation, Report
from gpuep.providers.registry import Registry, registry

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint

_ensuring = threading.Lock()  # Two installers must not share one environment.


class ExecutionProviderReadyState(IntEnum):
    READY = 0
    NOT_READY = 1
    NOT_PRESENT = 2


class ExecutionProviderReadyResultState(IntEnum):
    IN_PROGRESS = 0
    SUCCESS = 1
    FAILURE = 2


class ExecutionProviderCertification(IntEnum):
    UNKNOWN = 0
    CERTIFIED = 1
    UNCERTIFIED = 2


@dataclass(frozen=True)
class ExecutionProviderReadyResult:
    status: ExecutionProviderReadyResultState
    extended_error: Exception | None = None
    diagnostic_text: str = ""


class CatalogProvider:
    """One provider in the catalog. It holds no state of its own, so it never goes stale."""

    def __init__(self, point: EntryPoint, certification: ExecutionProviderCertification) -> None:
        assert point.dist is not None
        self.name, self.certification = point.name, certification
        self._module = point.value.partition(":")[0].strip()
        self._package: Distribution = point.dist

    @property
    def package_id(self) -> str:
        return f"{self._package.name}=={self._package.version}"

    @property
    def library_path(self) -> str:
        """The library's file once it is imported, and before that its module's name."""
        return libraries.location(self._module)

    @property
    def ready_state(self) -> ExecutionProviderReadyState:
        states = ExecutionProviderReadyState
        if self._is_registered():
            return states.READY if registry().devices(self.name) else states.NOT_PRESENT
        return states.READY if (self.name, self._module) in registry().ensured else states.NOT_READY

    def ensure_ready_async(self) -> AsyncOperation[ExecutionProviderReadyResult]:
        """Install what the provider lacks and load it, without registering it."""
        return AsyncOperation(self._ensure)

    def try_register(self) -> bool:
        """Register the provider if it is ready. It never installs, and registering again changes nothing."""
        if self.ready_state != ExecutionProviderReadyState.READY:
            return False
        try:
            registry().register(self.name, self._module)
        except Fail as error:
            warn(str(error))
            return False
        return True

    def __repr__(self) -> str:
        return f"<{self.name} of {self.package_id}>"

    def _is_registered(self) -> bool:
        return registry().library_path(self.name) == self.library_path

    def _suits_machine(self) -> bool:
        current = registry()
        return not self._is_registered() or bool(current.devices(self.name) or current.gaps(self.name))

    def _ensure(self, report: Report, *, may_install: bool = True) -> ExecutionProviderReadyResult:
        try:
            with _ensuring:
                if self.ready_state != ExecutionProviderReadyState.READY:
                    self._prepare(report, may_install)
        except Exception as error:
            text = str(error) if isinstance(error, Fail) else f"{self.name} raised {type(error).__name__}: {error}"
            return ExecutionProviderReadyResult(ExecutionProviderReadyResultState.FAILURE, error, text)
        return ExecutionProviderReadyResult(ExecutionProviderReadyResultState.SUCCESS)

    def _prepare(self, report: Report, may_install: bool) -> None:
        from gpuep.providers import installer

        trial = self._trial()
        if may_install and (extra := trial.factory(self.name).missing_extra(trial.machine)):
            installer.install(self._package, extra, report)
            trial = self._trial()
            if not trial.devices(self.name):
                raise Fail(
                    f"{self._package.name}[{extra}] is installed, but {self.name} finds no device in this process. "
                    "Restart the program, since drivers load only once. If that does not help, run `gpuep doctor`."
                )
        if not trial.devices(self.name):
            raise Fail(f"{self.name} has no device here. {trial.absence(self.name)}")
        if self._is_registered():
            registry().renew(self.name)
        registry().ensured.add((self.name, self._module))

    def _trial(self) -> Registry:
        """The library in a registry of its own, where no InferenceSession sees it."""
        trial = Registry(registry().machine)
        trial.register(self.name, self._module)
        if self.name not in trial.names():
            raise Fail(f"{self.package_id} declares {self.name}, but its library defines {', '.join(trial.names())}.")
        return trial


class ExecutionProviderCatalog:
    @classmethod
    def get_default(cls) -> ExecutionProviderCatalog:
        return cls()

    def find_all_providers(self) -> list[CatalogProvider]:
        """The built-in providers that have hardware here, then every installed plugin. No plugin is imported."""
        kind = ExecutionProviderCertification.UNCERTIFIED
        return [*self._certified(), *(CatalogProvider(point, kind) for point in libraries.plugins())]

    def register_certified_async(self) -> AsyncOperation[list[CatalogProvider]]:
        """Register the certified providers that need no install, and give those."""
        return AsyncOperation(lambda report: self._register_certified(report, may_install=False))

    def ensure_and_register_certified_async(self) -> AsyncOperation[list[CatalogProvider]]:
        """Install what the certified providers lack, then register them. One that fails is left out, with a warning."""
        return AsyncOperation(lambda report: self._register_certified(report, may_install=True))

    def _certified(self) -> list[CatalogProvider]:
        points = sorted(libraries.built_in(), key=lambda point: names.BUILT_IN.index(point.name))
        providers = (CatalogProvider(point, ExecutionProviderCertification.CERTIFIED) for point in points)
        return [provider for provider in providers if provider._suits_machine()]

    def _register_certified(self, report: Report, may_install: bool) -> list[CatalogProvider]:
        providers = self._certified()
        for done, provider in enumerate(providers):

            def report_share(percent: float, done: int = done) -> None:
                report((100 * done + percent) / len(providers))

            result = provider._ensure(report_share, may_install=may_install)
            if may_install and result.extended_error:
                warn(result.diagnostic_text)
        return [provider for provider in providers if provider.try_register()]
