"""Runs a whole plan as one launch on a processor, where waking the driver's threads costs more than many a kernel.

The kernels become functions, and each work-group walks a table of steps. It takes its own part of a step first, which
keeps its data in its cache, and then whatever the others have not begun. It only ever waits for work that is under way,
so nothing depends on how many work-groups the driver runs at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from gpuep.ir.dtypes import Array
from gpuep.plan.device import Frame, Launcher
from gpuep.plan.steps import Buffer, Plan
from gpuep_opencl.device import driver_call

_LINE = 16  # Counters in a cache line. Each has a line to itself.
_HEAD = """
#undef KERNEL
#undef GROUP
// Unless told otherwise, LLVM splits the vectors of AVX-512 in two.
#define KERNEL(threads) static __attribute__((noinline, min_vector_width(512))) void
FUNCTION void rest(long turn) {
#if defined(__x86_64__) && defined(__linux__)
  // After a long wait the awaited thread may be in need of this very core, so call sched_yield.
  long call = 24;
  if (turn < 500) __builtin_ia32_pause();
  else __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
#endif
}
"""
# `table` points at the sizes and the status, then has each step's kernel, group count and place of its addresses.
# `counters` has, for each step, the groups that are done and then those that are taken from each worker's part.
_WALKER = """
__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void chain(GLOBAL const i64* table, volatile GLOBAL int* counters, int first_step, int end_step) {{
  const int workers = get_num_groups(0), stride = {line} * (workers + 1);
  GLOBAL const i64* sizes = (GLOBAL const i64*)table[0];
  GLOBAL int* status = (GLOBAL int*)table[1];
  volatile GLOBAL int* done = counters + {line};
  for (int number = first_step; number < end_step; number++, done += stride) {{
    GLOBAL const i64* step = table + 2 + 3 * number;
    GLOBAL const i64* addresses = table + step[2];
    const int groups = step[1];
    for (int turn = 0; turn < workers && *done < groups; turn++) {{
      const int owner = (get_group_id(0) + turn) % workers;
      const int first = (step[1] * owner + workers - 1) / workers;
      const int end = (step[1] * (owner + 1) + workers - 1) / workers;
      volatile GLOBAL int* taken = done + {line} * (owner + 1);
      int count = 0;
      for (int group; first + *taken < end && (group = first + atomic_inc(taken)) < end; count++) {{
        switch (step[0]) {{
{cases}
        }}
      }}
      mem_fence(CLK_GLOBAL_MEM_FENCE);
      if (count) atomic_add(done, count);
    }}
    for (long turn = 0; *done < groups; turn++) rest(turn);
    mem_fence(CLK_GLOBAL_MEM_FENCE);
  }}
  // The last one to leave clears the counters for the next run.
  if (atomic_inc(counters) == workers - 1) for (; done > counters; done -= {line}) done[-{line}] = 0;
}}
"""


def can_chain(plan: Plan) -> bool:
    """A user's own kernel may ask for its place in the grid, and so needs a launch of its own."""
    return all(kernel.source.startswith("KERNEL(1) ") for kernel in plan.kernels)


def chain_source(plan: Plan) -> str:
    counts = {launch.kernel: len(launch.buffers) for launch in plan.launches}
    functions, cases = [], []
    for number, (kernel, count) in enumerate(counts.items()):
        functions.append(kernel.source.replace(f"{kernel.name}(", f"{kernel.name}(const int GROUP, ", 1))
        pointers = "".join(f"(GLOBAL void*)addresses[{position}], " for position in range(count))
        cases.append(f"          case {number}: {kernel.name}(group, {pointers}sizes, status); break;")
    return "\n".join([plan.prelude, _HEAD, *functions, _WALKER.format(line=_LINE, cases="\n".join(cases))])


def _address(array: Array | None) -> int:
    assert array is not None
    return int(array.__array_interface__["data"][0])


@dataclass(frozen=True)
class _Table:
    entries: Array
    buffer: cl.Buffer  # The same memory.
    grid: tuple[int]


class ChainLauncher(Launcher):
    """Every block of its frames lies in memory that the host shares."""

    works_in_place = True

    @driver_call
    def __init__(self, queue: cl.CommandQueue, plan: Plan, program: cl.Program, workers: int) -> None:
        self._queue, self._plan, self._workers = queue, plan, workers
        self._kernel = cl.Kernel(program, "chain")
        counters = np.zeros(_LINE * (1 + len(plan.launches) * (workers + 1)), np.int32)
        self._counters = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=counters)
        self._kernel.set_arg(1, self._counters)
        self._tables: WeakKeyDictionary[Frame, _Table] = WeakKeyDictionary()
        self._bound: tuple[_Table, int, int] | None = None
        self._slots: dict[Buffer, list[int]] = {}  # Where in a table each buffer's address stands.
        buffers = (buffer for launch in plan.launches for buffer in launch.buffers)
        for slot, buffer in enumerate(buffers, 2 + 3 * len(plan.launches)):
            self._slots.setdefault(buffer, []).append(slot)

    @driver_call
    def _table(self, frame: Frame) -> _Table:
        launches, context = self._plan.launches, self._queue.context
        numbers = {kernel: number for number, kernel in enumerate(self._plan.kernels)}
        head, slot = [_address(frame.sizes.host), _address(frame.status.host)], 2 + 3 * len(launches)
        for launch, groups in zip(launches, frame.layout.groups, strict=True):
            head += [numbers[launch.kernel], groups, slot]
            slot += len(launch.buffers)
        entries = cl.fsvm_empty(context, slot, np.dtype(np.int64), alignment=128)
        entries[: len(head)] = head
        for buffer, slots in self._slots.items():
            entries[slots] = _address(frame.blocks[buffer].host)
        shared = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=entries)
        self._tables[frame] = _Table(entries, shared, (min(self._workers, max(frame.layout.groups)),))
        return self._tables[frame]

    @driver_call
    def _enqueue(self, frame: Frame, first: int, end: int) -> None:
        table = self._tables.get(frame) or self._table(frame)
        if self._bound is None or self._bound[0] is not table or self._bound[1:] != (first, end):
            self._kernel.set_arg(0, table.buffer)
            self._kernel.set_arg(2, np.int32(first))
            self._kernel.set_arg(3, np.int32(end))
            self._bound = table, first, end
        cl.enqueue_nd_range_kernel(self._queue, self._kernel, table.grid, (1,))

    def launch(self, frame: Frame, sizes: tuple[int, ...], index: int) -> None:
        self._enqueue(frame, index, index + 1)

    def launch_all(self, frame: Frame, sizes: tuple[int, ...]) -> None:
        self._enqueue(frame, 0, len(self._plan.launches))

    @driver_call
    def run_in_place(self, frame: Frame, sizes: tuple[int, ...], arrays: Mapping[Buffer, Array]) -> None:
        entries = (self._tables.get(frame) or self._table(frame)).entries
        usual = entries.copy()
        try:
            for buffer, array in arrays.items():
                entries[self._slots.get(buffer, [])] = _address(array)
            self.launch_all(frame, sizes)
        finally:  # Also after Ctrl-C, the arrays must outlive the launch.
            self._queue.finish()
            entries[:] = usual
