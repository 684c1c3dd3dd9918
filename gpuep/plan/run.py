"""What a caller may ask of one run beyond its results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from gpuep.errors import Fail
from gpuep.plan.tensor import DeviceTensor

# Where an output should go: into this tensor, into new memory on the device (True), or where it would by default.
Destination: TypeAlias = DeviceTensor | Literal[True] | None


@dataclass(slots=True)
class Run:
    # By output name. A wish: the InferenceSession copies whatever an executable has put elsewhere.
    destinations: Mapping[str, Destination] = field(default_factory=dict)
    # Return without waiting even where the plan checks its data. An error then comes when an output is read.
    defer_errors: bool = False
    terminated: Callable[[], bool] = bool

    def check(self) -> None:
        """Called before each stage and each turn of a loop."""
        if self.terminated():
            raise Fail("The run was ended, because RunOptions.terminate is set.")
