"""How the cpu schedule shares a kernel's tasks among work-groups."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuep.codegen.writer import Writer
from gpuep.ir.indexing import Index, unflatten
from gpuep.ir.sizes import Shape, Size, ceil_divide, product

_GROUPS_PER_UNIT = 32  # Enough for the cores to finish together.
_TINY = 4096  # Elements that are not worth waking a second thread for.


def group_count(writer: Writer, work: Size) -> int:
    return 1 if isinstance(work, int) and work <= _TINY else _GROUPS_PER_UNIT * writer.target.compute_units


@contextmanager
def share(writer: Writer, count: Size, groups: int) -> Iterator[Size]:
    """A loop over this work-group's part of `count` tasks. The grid is thus the same for every size."""
    tasks = writer.index(count)
    last = writer.name("last")
    writer.line(f"const index_t {last} = (i64){tasks} * (GROUP + 1) / {groups};")
    with writer.loop("task", count, f"(i64){tasks} * GROUP / {groups}", last) as task:
        yield task


@contextmanager
def chunks(writer: Writer, outer: Shape, length: Size, chunk: int, groups: int) -> Iterator[tuple[Index, str, str]]:
    """Tasks of an outer index and a range of the inner one."""
    with share(writer, product(outer) * ceil_divide(length, chunk), groups) as task:
        *index, part = unflatten(task, (*outer, ceil_divide(length, chunk)))
        start = writer.index(part * chunk)
        yield writer.named(index, outer), start, f"least({start} + {chunk}, {writer.index(length)})"
