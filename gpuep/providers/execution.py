"""The half of the provider contract that computes: a provider compiles graphs of primitives, and executables run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from gpuep.ir.graph import Graph, Value
from gpuep.plan.report import PlanReport
from gpuep.plan.tensor import Tensor


class Executable(ABC):
    """One compiled graph. `run` may be called from many threads at once."""

    @abstractmethod
    def run(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        """Compute the graph's outputs, which belong to the caller.

        `sizes` holds the value of each of the graph's symbols. An input is a numpy array, with any strides, or a
        tensor that this provider made. Outputs in `graph.resident` may stay on the device; the rest are arrays.
        """

    @abstractmethod
    def report(self, sizes: tuple[int, ...]) -> PlanReport:
        """What a run at these sizes launches and allocates."""


class ExecutionProvider(ABC):
    """One device, as one InferenceSession uses it."""

    def __init__(self, name: str, options: Mapping[str, str]) -> None:
        self.name = name
        self.options = dict(options)

    def refusal(self, value: Value) -> str | None:
        """Why this provider cannot compute a value, or None if it can."""
        return None

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Compile a graph. Any assumption about a symbolic size must go through `gpuep.ir.guards`."""
