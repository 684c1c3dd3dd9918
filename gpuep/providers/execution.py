"""The half of the provider contract that computes.

A provider takes work in any of three forms: single nodes, for the kernels in its registry; groups of nodes, which it
claims and compiles; and graphs of primitives, which cover nearly every operator.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuep.errors import EPFail
from gpuep.ir.dtypes import DType
from gpuep.ir.graph import Graph, Value
from gpuep.plan.array import DeviceArray
from gpuep.plan.device import Device
from gpuep.plan.pool import shared_pool
from gpuep.plan.report import PlanReport
from gpuep.plan.run import Destination, Run
from gpuep.plan.tensor import Tensor
from gpuep.providers.artifacts import Artifacts
from gpuep.providers.kernels import Kernel, KernelRegistry, NodeInfo


class Executable(ABC):
    """One compiled graph. `run` may be called from many threads at once."""

    @abstractmethod
    def run(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        """Compute the graph's outputs, which belong to the caller.

        `sizes` holds the value of each of the graph's symbols. An input is a numpy array, with any strides, or a
        tensor on any device. Outputs in `graph.resident` may stay on the device; the rest are arrays.
        """

    def run_with(
        self, inputs: Sequence[Tensor], sizes: tuple[int, ...], destinations: Sequence[Destination], run: Run
    ) -> list[Tensor]:
        """The same, for a caller with wishes. An output that does not land at its destination is copied there."""
        return self.run(inputs, sizes)

    @abstractmethod
    def report(self, sizes: tuple[int, ...]) -> PlanReport:
        """What a run at these sizes launches and allocates."""


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that a provider has claimed, in an order in which they can run."""

    nodes: tuple[NodeInfo, ...]
    inputs: tuple[str, ...]  # What the compiled function is given.
    outputs: tuple[str, ...]  # What it returns.
    constants: Mapping[str, Any]  # The weights, which are not among the inputs.
    constant_keys: tuple[str | None, ...] = ()  # One for the content of each.

    @property
    def key(self) -> object:
        """For `artifacts.obtain`: it tells this group from the model's others, the same in every process."""
        nodes = [(node.op_type, node.inputs, node.outputs, node.input_types, node.output_types) for node in self.nodes]
        return nodes, self.inputs, self.outputs, self.constant_keys


class ExecutionProvider:
    """One device, as one InferenceSession uses it. A subclass overrides the parts for the work that it takes."""

    device: Device | None = None  # The memory that it computes in; None for the host's.
    is_virtual = False  # It compiles, but cannot run.
    artifacts = Artifacts()  # An InferenceSession replaces it with that of its model, before anything is compiled.

    def __init__(self, name: str, options: Mapping[str, str]) -> None:
        self.name = name
        self.options = dict(options)

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """New memory on the provider's device, for a kernel's result or for an input that is copied there."""
        assert self.device is not None
        return DeviceArray.empty(shared_pool(self.device), shape, dtype)

    def node_refusal(self, node: NodeInfo) -> str | None:
        """Why this provider declines a node that it would otherwise get, or None."""
        return None

    def get_kernel_registry(self) -> KernelRegistry | None:
        """Asked once. A kernel that fits a node comes before the provider's other ways to run it."""
        return None

    def get_capability(self, nodes: Sequence[NodeInfo]) -> Iterable[Sequence[NodeInfo]]:
        """The groups to claim, from nodes that no earlier provider runs.

        A group is split if a path between two of its nodes leads through a node outside it.
        """
        return ()

    def compile_group(self, group: NodeGroup) -> Kernel:
        """A function from the group's inputs, in this provider's memory, to its output or a tuple of them."""
        raise EPFail(f"{self.name} claims nodes, but defines no compile_group.")

    def refusal(self, value: Value) -> str | None:
        """Why `compile` cannot take a value, or None if it can."""
        return None

    def compile(self, graph: Graph) -> Executable:
        """Compile a graph of primitives. Any assumption about a symbolic size must go through `gpuep.ir.guards`."""
        raise EPFail(f"{self.name} compiles no primitives.")
