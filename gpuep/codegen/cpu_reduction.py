"""The cpu schedule of reducing kernels: plain inner loops, which the driver's compiler vectorises."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from gpuep.codegen.cpu_axes import access_costs, best_axis, first_linear_axis
from gpuep.codegen.cpu_loops import chunks, group_count, share
from gpuep.codegen.cpu_tile import NO_UNROLL
from gpuep.codegen.rows import Rows, combine, identity
from gpuep.codegen.scalars import register_type
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint, hints, less
from gpuep.ir.indexing import Index, unflatten, variable
from gpuep.ir.sizes import Size, ceil_divide, minimum, product
from gpuep.plan.steps import Launch

_MOST_UNROLLED = 16
_TINY_ROW = 3  # A sum across a vector's lanes costs more than such a row.
_LONGEST_KEPT_ROW = 8192


def write(assembly: Assembly, group: Group) -> Launch:
    writer, given = Writer(assembly, group), Rows(group)
    costs = access_costs(writer, given.shape, lambda trial, index: trial.read(group.reductions[0].inputs[0], index))
    if _at_most(product(given.reduced), _TINY_ROW):
        costs = {axis: cost for axis, cost in costs.items() if axis not in given.axes} or costs
    rows = Rows(group, best_axis(writer, costs, given.shape))
    groups = group_count(writer, product(rows.shape))
    if rows.contiguous:
        _along_rows(writer, rows, groups)
    elif len(group.reductions) == 1 and not rows.spreads and _at_most(rows.reduced[-1], _MOST_UNROLLED):
        _small_windows(writer, rows, groups)
    else:
        _across_rows(writer, rows, groups)
    return writer.finish("reduce", groups, 1)


def _along_rows(writer: Writer, rows: Rows, groups: int) -> None:
    """A task is one row, and a vector is a piece of it."""
    length = product(rows.reduced)
    kept_rows: dict[Value, str] = {}

    def read_first(trial: Writer, reduced: Index) -> None:
        outer = tuple(variable(f"kept{axis}", size) for axis, size in enumerate(rows.kept))
        trial.read(rows.group.reductions[0].inputs[0], rows.index(outer, reduced))

    axis = first_linear_axis(writer, rows.reduced, read_first)
    inner_length = product(rows.reduced[axis:])

    # A few runs are added up side by side, since a sum across the lanes ends each vectorised loop.
    split = 0 if _at_most(product(rows.reduced[:axis]), _MOST_UNROLLED) else axis

    def sweep(kept: Index) -> Iterator[tuple[Index, Size]]:
        with (
            writer.loops("outer", rows.reduced[:split]) as outer,
            writer.loop("inner", inner_length, pragma="VECTORIZE") as inner,
        ):
            for value, array in kept_rows.items():
                writer.bind(value, f"{array}[{inner}]")
            for run in np.ndindex(*hints(rows.reduced[split:axis])):
                yield rows.index(kept, (*outer, *run, *unflatten(inner, rows.reduced[axis:]))), inner

    with share(writer, product(rows.kept), groups) as task:
        kept = unflatten(task, rows.kept)
        for value in rows.group.reductions:
            source, total, kind = value.inputs[0], writer.name("total"), register_type(value.dtype)
            sign = {"maximum": "", "minimum": "-"}.get(value.attributes["function"]) if kind == "float" else None
            keeps = length == inner_length and isinstance(length, int) and length <= _LONGEST_KEPT_ROW
            if keeps := keeps and rows.is_read_again(value):
                writer.line(f"{kind} {total}_row[{length}];")
            writer.line(f"{kind} {total} = {identity(value)};" if sign is None else f"int {total} = INT_MIN;")
            for index, inner in sweep(kept):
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
            for index, _ in sweep(kept):
                writer.store_root(index)
        else:
            writer.store_root(rows.index(kept))


def _across_rows(writer: Writer, rows: Rows, groups: int) -> None:
    """A task is a run of neighbouring rows, and a vector has one element of each."""
    axis = max(axis for axis, size in enumerate(rows.kept) if size != 1)
    length, trailing = rows.kept[axis], (0,) * (len(rows.kept) - axis - 1)
    chunk = 16 * writer.target.vector_width
    totals: dict[Value, str] = {}
    with chunks(writer, rows.kept[:axis], length, chunk, groups) as (outer, start, stop):

        @contextmanager
        def lanes() -> Iterator[tuple[Index, str]]:
            with writer.loop("lane", length, start, stop, pragma="VECTORIZE") as lane:
                for value, array in totals.items():
                    writer.bind(value, f"{array}[{lane} - {start}]")
                yield (*outer, lane, *trailing), f"{lane} - {start}"

        for value in rows.group.reductions:
            writer.line(f"{register_type(value.dtype)} {(array := writer.name('totals'))}[{chunk}];")
            writer.line(f"for (int lane = 0; lane < {chunk}; lane++) {array}[lane] = {identity(value)};")
            with writer.loops("reduced", rows.reduced) as reduced, lanes() as (kept, slot):
                writer.line(combine(value, f"{array}[{slot}]", writer.read(value.inputs[0], rows.index(kept, reduced))))
            totals[value] = array
        with writer.loops("reduced", rows.reduced if rows.spreads else ()) as reduced, lanes() as (kept, _):
            writer.store_root(rows.index(kept, reduced))


def _small_windows(writer: Writer, rows: Rows, groups: int) -> None:
    """Pools, depthwise convs and the like. A vector has one element of each row, and the taps are unrolled.

    Several positions are summed side by side, so that they share the loads of their inputs and weights.
    """
    (value,) = rows.group.reductions
    axes = [axis for axis, size in enumerate(rows.kept) if size != 1]
    kept = (1, *(rows.kept[axis] for axis in axes))
    *outer_shape, width, length = kept
    split = next(axis for axis in range(len(rows.reduced)) if _at_most(product(rows.reduced[axis:]), _MOST_UNROLLED))
    looped, unrolled = rows.reduced[:split], rows.reduced[split:]
    is_looped = product(looped) != 1
    wanted = 8 if is_looped and hint(width) >= 16 else 4
    count = wanted if any(each.primitive == "window" for each in rows.group.members) and not less(width, wanted) else 1
    kind, chunk, strip = register_type(value.dtype), 16 * writer.target.vector_width, 8 * count
    writer.line(f"{kind} totals[{count}][{chunk}];")
    with chunks(writer, (*outer_shape, ceil_divide(width, strip)), length, chunk, groups) as (task, start, stop):
        *outer, part = task
        stop_of_strip = writer.index(minimum(part * strip + strip, width))
        with writer.loop("next", width, writer.index(part * strip), stop_of_strip, count, NO_UNROLL) as position:
            # The last positions overlap those before them.
            (first,) = writer.named([minimum(position, width - count)], [width - count + 1])

            def index(offset: Size, lane: Size, tap: Index | None = None) -> Index:
                places = dict(zip(axes, (*outer, first + offset, lane)[1:], strict=True))
                return rows.index(tuple(places.get(axis, 0) for axis in range(len(rows.kept))), tap)

            def add_taps(lane: Size, outer_tap: Index, initial: Callable[[int], str]) -> list[str]:
                totals = [writer.name("total") for _ in range(count)]
                writer.line(f"{kind} {', '.join(f'{name} = {initial(n)}' for n, name in enumerate(totals))};")
                for tap, (offset, total) in itertools.product(np.ndindex(*hints(unrolled)), enumerate(totals)):
                    element = writer.read(value.inputs[0], index(offset, lane, (*outer_tap, *tap)))
                    writer.line(combine(value, total, element))
                return totals

            lanes = partial(writer.loop, "lane", length, start, stop, pragma="VECTORIZE")
            if is_looped:
                with lanes() as lane:
                    writer.line(
                        "".join(f"totals[{n}][{lane} - {start}] = " for n in range(count)) + f"{identity(value)};"
                    )
                with writer.loops("tap", looped, NO_UNROLL) as outer_tap, lanes() as lane:
                    for offset, total in enumerate(add_taps(lane, outer_tap, f"totals[{{}}][{lane} - {start}]".format)):
                        writer.line(f"totals[{offset}][{lane} - {start}] = {total};")
                with writer.loop("offset", count, pragma=NO_UNROLL) as offset_at, lanes() as lane:
                    writer.bind(value, f"totals[{offset_at}][{lane} - {start}]")
                    writer.store_root(index(offset_at, lane))
                return
            with lanes() as lane:
                for offset, total in enumerate(add_taps(lane, (0,) * split, lambda _: identity(value))):
                    with writer.block():
                        writer.bind(value, total)
                        writer.store_root(index(offset, lane))


def _at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit
