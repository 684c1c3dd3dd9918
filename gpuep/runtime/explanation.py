"""What `InferenceSession.explain` returns."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from gpuep.plan.report import LaunchReport, PlanReport
from gpuep.providers.selection import Weighing

if TYPE_CHECKING:
    from gpuep.runtime.program import Placement


@dataclass(frozen=True)
class Explanation:
    """Which devices were weighed, why each lost, and where every node runs. Print it, or read its fields."""

    request: str
    devices: tuple[Weighing, ...]
    input_shapes: dict[str, tuple[int, ...]]
    placements: tuple[Placement, ...]
    host_nodes: tuple[str, ...]
    plans: tuple[PlanReport, ...]

    @property
    def kernels(self) -> tuple[LaunchReport, ...]:
        return tuple(launch for plan in self.plans for launch in plan.launches)

    @property
    def launches(self) -> int:
        return len(self.kernels)

    @property
    def weight_bytes(self) -> int:
        return sum(plan.weight_bytes for plan in self.plans)

    @property
    def arena_bytes(self) -> int:
        return sum(plan.arena_bytes for plan in self.plans)

    def to_dict(self) -> dict[str, Any]:
        """The same facts, ready for `json.dumps`."""
        return {
            "request": self.request,
            "devices": [asdict(weighing) for weighing in self.devices],
            "input_shapes": self.input_shapes,
            "placements": [asdict(placement) for placement in self.placements],
            "host_nodes": self.host_nodes,
            "launches": self.launches,
            "kernels": [
                {key: value for key, value in asdict(kernel).items() if value is not None} for kernel in self.kernels
            ],
            "weight_bytes": self.weight_bytes,
            "arena_bytes": self.arena_bytes,
        }

    def __str__(self) -> str:
        lines = [f"Request: {self.request}", "Devices:"]
        for one in self.devices:
            where = f" on {one.device}" if one.device else ""
            lines.append(f"  {'*' if one.chosen else '-'} {one.provider}{where}: {one.reason}")
        lines.append("Nodes:")
        host = set(self.host_nodes)
        groups = Counter((one.provider, one.reason) for one in self.placements if one.node not in host)
        lines += [f"  {count} on {provider}: {reason}" for (provider, reason), count in groups.items()]
        lines += [
            f"  {one.node} ({one.op_type}) on {one.provider}: {one.reason}"
            for one in self.placements
            if one.node in host
        ]
        return "\n".join([*lines, self.summary()])

    def summary(self) -> str:
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in self.input_shapes.items())
        return (
            f"At {shapes or 'no inputs'}: {self.launches} launches a run, {len(self.host_nodes)} nodes on the host, "
            f"{self.weight_bytes / 2**20:.1f} MiB of weights, {self.arena_bytes / 2**20:.1f} MiB of arena."
        )


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    op_type: str
    domain: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    ep_name: str
    nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self.nodes)
