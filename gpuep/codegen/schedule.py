"""What a primitive with a kernel of its own tells the planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuep.codegen.writer import Assembly
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.plan.steps import Launch


@dataclass(frozen=True)
class Schedule:
    # The values that the kernels read, perhaps packed forms of the inputs. Views among them are computed in place.
    operands: Sequence[Value]
    # Given the group that the primitive anchors, writes its launches. They may use new Buffers as scratch.
    write: Callable[[Assembly, Group], Sequence[Launch]]
    stored: Sequence[Value] = ()  # Values that the kernels address themselves, and so need in memory.
