"""Independent tasks, spread over a device in the way of its schedule."""

from collections.abc import Callable

from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.fuse import Group
from gpuep.ir.indexing import Index, unflatten
from gpuep.ir.sizes import Shape, Size, ceil_divide, product
from gpuep.plan.steps import Launch

THREADS = 256


def for_each(
    assembly: Assembly, group: Group, kind: str, grid: Shape, body: Callable[[Writer, Index], None], cost: Size = 1
) -> Launch:
    """A kernel that runs the body once for each index of the grid. `cost` is about how many elements one touches."""
    writer, count = Writer(assembly, group), product(grid)
    if assembly.target.schedule == "cpu":
        groups = group_count(writer, count * cost)
        with share(writer, count, groups) as task:
            body(writer, writer.named(unflatten(task, grid), grid))
        return writer.finish(kind, groups, 1)
    task = writer.define("task", f"(index_t)GROUP * {THREADS} + THREAD", count)
    with writer.block(f"if ({task} < {writer.index(count)})"):
        body(writer, writer.named(unflatten(task, grid), grid))
    return writer.finish(kind, ceil_divide(count, THREADS), THREADS)
