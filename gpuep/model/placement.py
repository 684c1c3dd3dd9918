"""Which provider gets a node: the first, by priority, that can run it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gpuep import errors
from gpuep.ir.graph import Value
from gpuep.ops.node import Node
from gpuep.ops.registry import GLUE
from gpuep.providers.execution import ExecutionProvider
from gpuep.providers.kernels import KernelDef, NodeInfo


@dataclass(frozen=True)
class Place:
    rank: int  # The provider's position. One past the last if none of them runs the node.
    refusals: tuple[str, ...] = ()  # Why each earlier provider does not.
    kernel: KernelDef | None = None
    group: int | None = None  # Tells apart the groups that providers claim.


def _defines(provider: ExecutionProvider, method: str) -> bool:
    return getattr(type(provider), method) is not getattr(ExecutionProvider, method)


class Placer:
    def __init__(self, providers: Sequence[ExecutionProvider]) -> None:
        self.providers = providers
        self.registries = [provider.get_kernel_registry() for provider in providers]
        self.claimants = [rank for rank, provider in enumerate(providers) if _defines(provider, "get_capability")]
        self._compiles = [_defines(provider, "compile") for provider in providers]
        self._declines = [_defines(provider, "node_refusal") for provider in providers]
        # The provider that has whatever needs no kernel: shape arithmetic, and the steering of loops.
        self.home = self._compiles.index(True)

    def has_kernel(self, node: Node) -> bool:
        """Whether any provider has a kernel for the node's operator and opset, of whatever types."""
        return any(
            definition.covers(node.opset) and definition.execution_provider == provider.name
            for provider, registry in zip(self.providers, self.registries, strict=True)
            if registry is not None
            for definition in registry.definitions(node.domain, node.op_type)
        )

    def place(
        self, node: Node, describe: Callable[[], NodeInfo], work: Sequence[Value] | None, kernels: bool = True
    ) -> Place:
        """`work` is the node in primitives, or None if it has no such form."""
        refusals: list[str] = []
        for rank, (provider, registry) in enumerate(zip(self.providers, self.registries, strict=True)):
            kernel, reason = None, None
            offered = kernels and registry is not None and registry.definitions(node.domain, node.op_type)
            if offered and registry is not None:
                kernel = registry.look_up(describe(), provider.name)
            if kernel is None and work is not None and self._compiles[rank]:
                with blame(provider, "refusal"):
                    reason = next(filter(None, map(provider.refusal, work)), None)
            elif kernel is None and offered:
                types = ", ".join(filter(None, describe().input_types))
                reason = f"has no {node.op_type} kernel for {types} in opset {node.opset}"
            elif kernel is None:
                reason = f"does not claim {node.op_type}" if rank in self.claimants else f"has no {node.op_type} kernel"
            if reason is None and self._declines[rank] and node.domain != GLUE:
                with blame(provider, "node_refusal"):
                    reason = provider.node_refusal(describe())
            if reason is None:
                return Place(rank, tuple(refusals), kernel)
            refusals.append(f"{provider.name} {reason}")
        return Place(len(self.providers), tuple(refusals))


@contextmanager
def blame(provider: ExecutionProvider, method: str) -> Iterator[None]:
    """Name the provider if its own code fails."""
    try:
        yield
    except errors.GpuepError:
        raise
    except Exception as error:
        raise errors.EPFail(f"{provider.name} failed in {method}: {error!r}") from error
