"""Where a provider keeps what is costly to make: in the compiled model, if there is one, and in the cache."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from gpuep import cache
from gpuep.errors import ModelRequiresCompilation

NO_COMPILING = "session.disable_model_compile"
# Is told when a device's compiler starts, which is what makes a first run slow.
on_compile: ContextVar[Callable[[str], object] | None] = ContextVar("on_compile", default=None)


@dataclass
class Artifacts:
    """An entry's name covers all that it depends on, so one that is out of date is never found."""

    # Names the model, the provider's stamp and its options. None outside an InferenceSession, or with no stamp.
    scope: Callable[[], str] | None = None
    device: str = ""  # Cached entries are for one model of device, though they would suit any of the stamp's target.
    packed: Callable[[str], bytes | None] | None = None  # Reads an entry of the compiled model.
    may_compile: bool = True
    # While a compiled model is being made: what goes into it.
    recorded: dict[str, Callable[[], bytes | memoryview]] | None = None

    def obtain(self, key: object, build: Callable[[], bytes]) -> bytes:
        """What `build` gave for this key, model, stamp and options, in any process. The key needs a stable repr."""
        if self.scope is None:
            return build()
        name = cache.key(self.scope(), key)
        if (content := self.read("plugins", name)) is None:
            self.compiling("a group of nodes")
            self.write("plugins", name, content := build())
        return content

    def read_packed(self, kind: str, name: str) -> bytes | None:
        return self.packed(f"{kind}/{name}") if self.packed else None

    def read(self, kind: cache.Kind, name: str) -> bytes | None:
        content = self.read_packed(kind, name)
        if content is None and self.may_compile:
            content = cache.read(kind, name)
        if content is not None:
            self.record(kind, name, lambda: content)
        return content

    def write(self, kind: cache.Kind, name: str, content: bytes) -> None:
        cache.write(kind, name, content)
        self.record(kind, name, lambda: content)

    def record(self, kind: str, name: str, produce: Callable[[], bytes | memoryview]) -> None:
        if self.recorded is not None:
            self.recorded[f"{kind}/{name}"] = produce

    def check_allowed(self) -> None:
        if not self.may_compile:
            raise ModelRequiresCompilation(
                f"The compiled model has nothing for these inputs and outputs, and {NO_COMPILING} is set. "
                "Compile it again with these shapes among the examples."
            )

    def compiling(self, what: str) -> None:
        """Call before starting a compiler."""
        self.check_allowed()
        if (listener := on_compile.get()) is not None:
            listener(f"compiling {what}")
