"""One run's queue, arena and kernel objects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from gpuep.errors import EPFail
from gpuep.ir.dtypes import Array, DType
from gpuep.plan.memory import Layout
from gpuep.plan.steps import Buffer, Plan
from gpuep.plan.tensor import DeviceTensor, Tensor, to_host
from gpuep.providers.compiled import RunState


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise EPFail(f"the OpenCL driver failed: {error}") from error


@dataclass(eq=False)
class Memory:
    """A buffer that allows weak references."""

    buffer: cl.Buffer


def _bytes(array: Array) -> Array:
    """Python's buffer protocol knows no bfloat16."""
    return array.reshape(-1).view(np.uint8)


class OpenCLTensor(DeviceTensor):
    def __init__(self, queue: cl.CommandQueue, shape: tuple[int, ...], dtype: DType) -> None:
        self.queue, self.shape, self.dtype = queue, shape, dtype
        self.buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, int(np.prod(shape)) * dtype.itemsize)

    def numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        with driver_errors():
            cl.enqueue_copy(self.queue, _bytes(array), self.buffer)
        return array


class OpenCLState(RunState):
    def __init__(
        self, context: cl.Context, plan: Plan, program: cl.Program | None, weights: Mapping[str, Memory]
    ) -> None:
        self._context, self._plan, self._weights = context, plan, weights
        self._queue = cl.CommandQueue(context)
        self._largest_allocation = context.devices[0].max_mem_alloc_size
        # A kernel object holds its arguments, so each launch of each state has its own.
        self._kernels = [cl.Kernel(program, launch.kernel.name) for launch in plan.launches if program]
        self._sizes_buffer = self._allocate(8 * max(1, len(plan.symbols)))
        self._status = np.zeros(1, np.int32)
        self._status_buffer = self._allocate(4)
        cl.enqueue_copy(self._queue, self._status_buffer, self._status)
        self._arena: cl.Buffer | None = None
        self._layout: Layout | None = None
        self._sizes: tuple[int, ...] = ()
        self._memory: dict[Buffer, cl.Buffer] = {}
        self._launches: list[tuple[cl.Kernel, tuple[int], tuple[int]]] = []

    def _allocate(self, size: int) -> cl.Buffer:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    def _bind(self, layout: Layout) -> None:
        self._memory = {}
        if layout.separate or layout.arena_bytes > self._largest_allocation:
            self._arena = None
            self._memory = {buffer: self._allocate(size) for buffer, (_, size) in layout.places.items()}
        elif layout.places:
            if self._arena is None or self._arena.size < layout.arena_bytes:
                self._arena = None  # Freed first, so that the two never have to fit together.
                self._arena = self._allocate(layout.arena_bytes)
            self._memory = {buffer: self._arena.get_sub_region(*place) for buffer, place in layout.places.items()}
        self._launches = []
        for kernel, launch, groups in zip(self._kernels, self._plan.launches, layout.groups, strict=True):
            arguments = [*map(self._find, launch.buffers), self._sizes_buffer, self._status_buffer]
            for position, argument in enumerate(arguments):
                kernel.set_arg(position, argument)
            self._launches.append((kernel, (groups * launch.kernel.threads,), (launch.kernel.threads,)))
        self._layout = layout

    def _find(self, buffer: Buffer) -> cl.Buffer:
        return self._memory[buffer] if buffer.weight is None else self._weights[buffer.weight].buffer

    def run(
        self, layout: Layout, inputs: Sequence[Tensor], sizes: tuple[int, ...], output_shapes: Sequence[tuple[int, ...]]
    ) -> tuple[list[Tensor], int]:
        queue, plan = self._queue, self._plan
        transfers = []  # Dropping a transfer's event would wait for it.
        with driver_errors():
            if layout is not self._layout:
                self._bind(layout)
            if sizes != self._sizes:
                transfers.append(
                    cl.enqueue_copy(queue, self._sizes_buffer, np.array(sizes, np.int64), is_blocking=False)
                )
                self._sizes = sizes
            for buffer, tensor in zip(plan.inputs, inputs, strict=True):
                if isinstance(tensor, OpenCLTensor) and tensor.queue.context == self._context:
                    cl.enqueue_copy(queue, self._memory[buffer], tensor.buffer, byte_count=tensor.buffer.size)
                else:
                    dense = _bytes(np.ascontiguousarray(to_host(tensor)))
                    transfers.append(cl.enqueue_copy(queue, self._memory[buffer], dense, is_blocking=False))
            for kernel, grid, group in self._launches:
                cl.enqueue_nd_range_kernel(queue, kernel, grid, group)
            outputs: list[Tensor] = []
            for position, (buffer, shape) in enumerate(zip(plan.outputs, output_shapes, strict=True)):
                if position in plan.resident:
                    outputs.append(kept := OpenCLTensor(queue, shape, buffer.dtype))
                    cl.enqueue_copy(queue, kept.buffer, self._find(buffer), byte_count=kept.buffer.size)
                else:
                    outputs.append(array := np.empty(shape, buffer.dtype))
                    transfers.append(cl.enqueue_copy(queue, _bytes(array), self._find(buffer), is_blocking=False))
            if plan.faults:
                transfers.append(cl.enqueue_copy(queue, self._status, self._status_buffer, is_blocking=False))
            queue.finish()
            if status := int(self._status[0]):
                cl.enqueue_copy(queue, self._status_buffer, np.zeros(1, np.int32))
        return outputs, status
