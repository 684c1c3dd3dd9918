"""Enqueues a plan's kernels one by one."""

from weakref import ref

import pyopencl as cl

from gpuep.plan.device import Frame, Launcher
from gpuep.plan.steps import Plan
from gpuep_opencl.device import driver_call


class KernelLauncher(Launcher):
    @driver_call
    def __init__(self, queue: cl.CommandQueue, plan: Plan, program: cl.Program | None) -> None:
        self._queue, self._plan = queue, plan
        # A kernel object holds its arguments, so each launch on each queue has its own.
        self._kernels = [cl.Kernel(program, launch.kernel.name) for launch in plan.launches if program]
        self._frame: ref[Frame] | None = None
        self._launches: list[tuple[cl.Kernel, tuple[int], tuple[int]]] = []

    def _bind(self, frame: Frame) -> None:
        self._frame, self._launches = None, []
        for kernel, launch, groups in zip(self._kernels, self._plan.launches, frame.layout.groups, strict=True):
            blocks = [*(frame.blocks[buffer] for buffer in launch.buffers), frame.sizes, frame.status]
            for position, block in enumerate(blocks):
                kernel.set_arg(position, block.handle)
            self._launches.append((kernel, (groups * launch.kernel.threads,), (launch.kernel.threads,)))
        self._frame = ref(frame)

    @driver_call
    def launch(self, frame: Frame, sizes: tuple[int, ...], index: int) -> None:
        if self._frame is None or self._frame() is not frame:
            self._bind(frame)
        cl.enqueue_nd_range_kernel(self._queue, *self._launches[index])

    @driver_call
    def launch_all(self, frame: Frame, sizes: tuple[int, ...]) -> None:
        if self._frame is None or self._frame() is not frame:
            self._bind(frame)
        queue = self._queue
        for kernel, grid, group in self._launches:
            cl.enqueue_nd_range_kernel(queue, kernel, grid, group)
