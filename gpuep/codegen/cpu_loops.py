"""The cpu schedule of pointwise and reducing kernels: plain inner loops, which the driver's compiler vectorises."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpuep.codegen.rows import Rows, combine, identity
from gpuep.codegen.scalars import register_type
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.indexing import Index, unflatten, variable
from gpuep.ir.sizes import Shape, Size, ceil_divide, of, product, symbols
from gpuep.plan.steps import Launch

_GROUPS_PER_UNIT = 64  # Drivers deal work-groups out in runs, which are uneven when there are few.
_TINY = 4096  # Elements that are not worth waking a second thread for.
_CHUNK = 1024
_LONGEST_KEPT_ROW = 8192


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


def _first_linear_axis(writer: Writer, shape: Shape, body: Callable[[Writer, Index], object]) -> int:
    """From which axis on one loop can cover the shape with no division by its variable."""
    last = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    for axis in range(last):
        trial = Writer(replace(writer.assembly, faults=[]), writer.group)
        outer = tuple(variable(f"outer{each}", size) for each, size in enumerate(shape[:axis]))
        body(trial, (*outer, *unflatten(variable("inner", product(shape[axis:])), shape[axis:])))
        if not any(symbol.text == "inner" for atom in trial.operations for symbol in symbols(of(atom))):
            return axis
    return last


@contextmanager
def _chunks(writer: Writer, outer: Shape, length: Size, chunk: int, groups: int) -> Iterator[tuple[Index, str, str]]:
    """Tasks of an outer index and a range of the inner one."""
    with share(writer, product(outer) * ceil_divide(length, chunk), groups) as task:
        *index, part = unflatten(task, (*outer, ceil_divide(length, chunk)))
        start = writer.index(part * chunk)
        yield writer.named(index, outer), start, f"least({start} + {chunk}, {writer.index(length)})"


def pointwise(assembly: Assembly, group: Group) -> Launch:
    writer, shape = Writer(assembly, group), group.domain
    axis = _first_linear_axis(writer, shape, Writer.store_root)
    length, groups = product(shape[axis:]), group_count(writer, product(shape))
    with (
        _chunks(writer, shape[:axis], length, _CHUNK, groups) as (outer, start, stop),
        writer.loop("inner", length, start, stop, pragma="VECTORIZE") as inner,
    ):
        writer.store_root((*outer, *unflatten(inner, shape[axis:])))
    return writer.finish("pointwise", groups, 1)


def reduction(assembly: Assembly, group: Group) -> Launch:
    writer, rows = Writer(assembly, group), Rows(group)
    groups = group_count(writer, product(rows.shape))
    (_along_rows if rows.contiguous else _across_rows)(writer, rows, groups)
    return writer.finish("reduce", groups, 1)


def _along_rows(writer: Writer, rows: Rows, groups: int) -> None:
    """A task is one row, and a vector is a piece of it."""
    length = product(rows.reduced)
    kept_rows: dict[Value, str] = {}

    def read_first(trial: Writer, reduced: Index) -> None:
        outer = tuple(variable(f"kept{axis}", size) for axis, size in enumerate(rows.kept))
        trial.read(rows.group.reductions[0].inputs[0], rows.index(outer, reduced))

    axis = _first_linear_axis(writer, rows.reduced, read_first)
    inner_length = product(rows.reduced[axis:])

    @contextmanager
    def sweep(kept: Index) -> Iterator[tuple[Index, Size]]:
        with (
            writer.loops("outer", rows.reduced[:axis]) as outer,
            writer.loop("inner", inner_length, pragma="VECTORIZE") as inner,
        ):
            for value, array in kept_rows.items():
                writer.bind(value, f"{array}[{inner}]")
            yield rows.index(kept, (*outer, *unflatten(inner, rows.reduced[axis:]))), inner

    with share(writer, product(rows.kept), groups) as task:
        kept = unflatten(task, rows.kept)
        for value in rows.group.reductions:
            source, total, kind = value.inputs[0], writer.name("total"), register_type(value.dtype)
            sign = {"maximum": "", "minimum": "-"}.get(value.attributes["function"]) if kind == "float" else None
            keeps = length == inner_length and isinstance(length, int) and length <= _LONGEST_KEPT_ROW
            if keeps := keeps and rows.is_read_again(value):
                writer.line(f"{kind} {total}_row[{length}];")
            writer.line(f"{kind} {total} = {identity(value)};" if sign is None else f"int {total} = INT_MIN;")
            with sweep(kept) as (index, inner):
                element = writer.read(source, index)
                if keeps:
                    writer.line(f"{total}_row[{inner}] = {element};")
                if sign is None:
                    writer.line(combine(value, total, element))
                else:
                    key = f"{element} != {element} ? INT_MAX : ordered(as_int({sign}{element}))"
                    writer.line(f"{total} = max({total}, {key});")
            if keeps:
                kept_rows[source] = f"{total}_row"
            writer.bind(
                value, total if sign is None else writer.assign(f"{sign}as_float(ordered({total}))", value.dtype)
            )
        if rows.spreads:
            with sweep(kept) as (index, _):
                writer.store_root(index)
        else:
            writer.store_root(rows.index(kept))


def _across_rows(writer: Writer, rows: Rows, groups: int) -> None:
    """A task is a run of neighbouring rows, and a vector has one element of each."""
    axis = max(axis for axis, size in enumerate(rows.kept) if size != 1)
    length, trailing = rows.kept[axis], (0,) * (len(rows.kept) - axis - 1)
    taps = product(rows.reduced)
    # With a small window, as in a pool or depthwise conv, the totals stay in registers.
    small = isinstance(taps, int) and taps <= 32 and not rows.spreads
    chunk = _CHUNK if small else 16 * writer.target.vector_width
    totals: dict[Value, str] = {}
    with _chunks(writer, rows.kept[:axis], length, chunk, groups) as (outer, start, stop):

        @contextmanager
        def lanes() -> Iterator[tuple[Index, str]]:
            with writer.loop("lane", length, start, stop, pragma="VECTORIZE") as lane:
                for value, array in totals.items():
                    writer.bind(value, f"{array}[{lane} - {start}]")
                yield (*outer, lane, *trailing), f"{lane} - {start}"

        if small:
            with lanes() as (kept, _):
                for value in rows.group.reductions:
                    writer.line(f"{register_type(value.dtype)} {(total := writer.name('total'))} = {identity(value)};")
                    for tap in range(taps if isinstance(taps, int) else 0):
                        element = writer.read(value.inputs[0], rows.index(kept, unflatten(tap, rows.reduced)))
                        writer.line(combine(value, total, element))
                    writer.bind(value, total)
                writer.store_root(rows.index(kept))
            return
        for value in rows.group.reductions:
            writer.line(f"{register_type(value.dtype)} {(array := writer.name('totals'))}[{chunk}];")
            writer.line(f"for (int lane = 0; lane < {chunk}; lane++) {array}[lane] = {identity(value)};")
            with writer.loops("reduced", rows.reduced) as reduced, lanes() as (kept, slot):
                writer.line(combine(value, f"{array}[{slot}]", writer.read(value.inputs[0], rows.index(kept, reduced))))
            totals[value] = array
        with writer.loops("reduced", rows.reduced if rows.spreads else ()) as reduced, lanes() as (kept, _):
            writer.store_root(rows.index(kept, reduced))
