"""What `explain` learns from an executable."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LaunchReport:
    """One kernel launch or library call."""

    name: str
    nodes: tuple[str, ...]
    library: str | None = None
    binary_bytes: int | None = None
    spilled_bytes: int | None = None
    note: str | None = None  # For instance, why a library left the work to a generated kernel.


@dataclass(frozen=True)
class PlanReport:
    launches: tuple[LaunchReport, ...]
    weight_bytes: int
    arena_bytes: int
