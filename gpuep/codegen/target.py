"""What the generator knows about a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpuep.plan.steps import Library


@dataclass(frozen=True)
class Target:
    dialect: Literal["cuda", "opencl"]
    schedule: Literal["cpu", "gpu"]
    compute_units: int
    precision: str = "fp32"
    vector_width: int = 1  # Floats in a register, for the cpu schedule.
    float64: bool = True
    libraries: Sequence[Library] = ()
