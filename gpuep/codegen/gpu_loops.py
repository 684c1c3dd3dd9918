"""The gpu schedule of pointwise and reducing kernels. Neighbouring threads touch neighbouring memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuep.codegen.rows import Rows, combine, identity
from gpuep.codegen.scalars import register_type
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint
from gpuep.ir.indexing import Index, unflatten
from gpuep.ir.sizes import Size, ceil_divide, product
from gpuep.plan.steps import Launch

THREADS = 256
UNROLL = '_Pragma("unroll")'
_WARP = 32
_MOST_KEPT = 16  # Elements of a row that one thread keeps in registers.


def _threads_to_fill(target: Target) -> int:
    return target.compute_units * 4 * THREADS


def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def pointwise(assembly: Assembly, group: Group) -> Launch:
    writer, count = Writer(assembly, group), product(group.domain)
    # Several loads in flight for each thread are what reaches a card's bandwidth.
    each = 4 if hint(count) >= 4 * _threads_to_fill(assembly.target) else 1
    first = f"(index_t)GROUP * {THREADS * each} + THREAD"
    if each > 1:
        # With no test between them, the loads can all start before the first is used.
        with writer.block(f"if (((index_t)GROUP + 1) * {THREADS * each} <= {writer.index(count)})"):
            for turn in range(each):
                writer.store_root(unflatten(writer.define("at", f"{first} + {turn * THREADS}", count), group.domain))
    stop = f"least({writer.index(count)}, ((index_t)GROUP + 1) * {THREADS * each})"
    with writer.block("else" if each > 1 else ""), writer.loop("at", count, first, stop, THREADS) as position:
        writer.store_root(unflatten(position, group.domain))
    return writer.finish("pointwise", ceil_divide(count, THREADS * each), THREADS)


def _lanes(rows: Rows, target: Target) -> int:
    """How many threads share a row. It follows the sizes at hand, and is right for all others."""
    length, count = hint(product(rows.reduced)), hint(product(rows.kept))
    to_fill = _power_of_two(-(-_threads_to_fill(target) // count))
    if rows.contiguous:
        return min(THREADS, _power_of_two(length // 4), max(_WARP, to_fill, _power_of_two(length // _MOST_KEPT)))
    return min(THREADS // 8, _power_of_two(length // 8), to_fill) if length > 32 else 1


def reduction(assembly: Assembly, group: Group) -> Launch:
    writer, rows = Writer(assembly, group), Rows(group)
    length, count = product(rows.reduced), product(rows.kept)
    lanes = _lanes(rows, assembly.target)
    rows_per_group = THREADS // lanes
    spacing = 1 if rows.contiguous else rows_per_group  # Between the threads of one row.
    slot = f"THREAD / {lanes}" if rows.contiguous else f"THREAD % {rows_per_group}"
    writer.line(f"if ((index_t)GROUP * {rows_per_group} >= {writer.index(count)}) return;")
    writer.line(f"const index_t lane = THREAD / {spacing} % {lanes}, row = (index_t)GROUP * {rows_per_group} + {slot};")
    # Threads past the last row repeat it, since all must reach the barriers.
    kept = unflatten(writer.define("row", f"least(row, {writer.index(count - 1)})", count), rows.kept)
    is_real = f"row < {writer.index(count)}"
    turns = ceil_divide(length, lanes)
    unrolled = isinstance(turns, int) and turns <= _MOST_KEPT
    kept_rows: dict[Value, str] = {}

    @contextmanager
    def sweep() -> Iterator[tuple[Index, Size]]:
        with writer.loop("turn", turns, pragma=UNROLL if unrolled else '_Pragma("unroll 4")') as turn:
            position = writer.define("at", f"{turn} * {lanes} + lane", length)
            with writer.block("" if length % lanes == 0 else f"if ({position} < {writer.index(length)})"):
                for value, array in kept_rows.items():
                    writer.bind(value, f"{array}[{turn}]")
                yield rows.index(kept, unflatten(position, rows.reduced)), turn

    for value in group.reductions:
        total, kind = writer.name("total"), register_type(value.dtype)
        writer.line(f"{kind} {total} = {identity(value)};")
        if keeps := unrolled and rows.is_read_again(value):
            writer.line(f"{kind} {total}_row[{turns}];")
        with sweep() as (index, turn):
            element = writer.read(value.inputs[0], index)
            if keeps:
                writer.line(f"{total}_row[{turn}] = {element};")
            writer.line(combine(value, total, element))
        if keeps:
            kept_rows[value.inputs[0]] = f"{total}_row"
        _combine_lanes(writer, value, total, lanes, spacing)
        writer.bind(value, total)
    if rows.spreads:
        with writer.block(f"if ({is_real})"), sweep() as (index, _):
            writer.store_root(index)
    else:
        with writer.block(f"if ({is_real} && lane == 0)"):
            writer.store_root(rows.index(kept))
    return writer.finish("reduce", ceil_divide(count, rows_per_group), THREADS)


def _combine_lanes(writer: Writer, value: Value, total: str, lanes: int, spacing: int) -> None:
    """Leave the whole row's result in each of its threads."""
    kind = register_type(value.dtype)
    done = 1  # Runs of this many lanes hold the same total.
    if writer.target.dialect == "cuda" and spacing == 1 and kind == "float":
        while done < min(lanes, _WARP):
            writer.line(
                combine(value, total, writer.assign(f"__shfl_xor_sync(0xffffffffu, {total}, {done})", value.dtype))
            )
            done *= 2
    # Each round through shared memory joins up to 16 runs, and has an array of its own to need just one barrier.
    while done < lanes:
        runs, array = min(16, lanes // done), writer.name("partial")
        writer.line(f"SHARED {kind} {array}[{THREADS}];")
        writer.line(f"{array}[THREAD] = {total};")
        writer.line("BARRIER;")
        writer.line(f"{total} = {identity(value)};")
        with writer.loop("run", runs, pragma=UNROLL) as run:
            other = f"{array}[THREAD + ({run} * {done} - lane % {done * runs}) * {spacing}]"
            writer.line(combine(value, total, writer.assign(other, value.dtype)))
        done *= runs
