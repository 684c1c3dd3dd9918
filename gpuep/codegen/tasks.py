"""Independent tasks, spread over a device in the way of its schedule."""

from collections.abc import Callable

from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.gpu_writer import THREADS, GpuWriter
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.fuse import Group
from gpuep.ir.indexing import Index, unflatten
from gpuep.ir.sizes import Shape, Size, ceil_divide, product
from gpuep.plan.steps import Launch


def for_each(
    assembly: Assembly, group: Group, kind: str, grid: Shape, body: Callable[[Writer, Index], None], cost: Size = 1
) -> Launch:
    """A kernel that runs the body once for each index of the grid. `cost` is about how many elements one touches."""
    count = product(grid)
    if assembly.target.schedule == "cpu":
        writer = Writer(assembly, group)
        groups = group_count(writer, count * cost)
        with share(writer, count, groups) as task:
            body(writer, writer.named(unflatten(task, grid), grid))
        return writer.finish(kind, groups, 1)
    writer = GpuWriter(assembly, group)
    with writer.thread_each(grid) as index:
        body(writer, writer.named(index, grid))
    return writer.finish(kind, ceil_divide(count, THREADS), THREADS)
