"""Attention with a few queries, which is bound by reading the keys and values: a work-group for each query.

Where that leaves the device idle, the keys are shared out in parts, and a second kernel joins the results.
"""

import numpy as np

from gpuep.codegen import scalars
from gpuep.codegen.gpu_writer import THREADS, GpuWriter, groups_to_fill, longest_run, power_of_two
from gpuep.codegen.writer import Assembly
from gpuep.ir.dtypes import arithmetic_type
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import hint
from gpuep.ir.indexing import flatten
from gpuep.ir.sizes import Size, ceil_divide, product
from gpuep.plan.steps import Buffer, Launch

_MOST_PARTS = 16
_LEAST_PART = 64


def masked_score(attention: Value, total: str, mask: str | None) -> str:
    scale = scalars.literal(attention.attributes["scale"], arithmetic_type(attention.inputs[0].dtype))
    return f"{total} * {scale}" + (f" + {mask}" if mask else "")


def share_of_each(attention: Value, total: str) -> str:
    """What a row's weights are multiplied by, given their sum."""
    return f"{total} == 0 ? 0 : 1 / {total}" if attention.attributes["safe"] else f"1 / {total}"


def write(attention: Value, assembly: Assembly, group: Group) -> list[Launch]:
    _, key, value, *_ = attention.inputs
    writer, dtype = GpuWriter(assembly, group), arithmetic_type(key.dtype)
    kind, keys, rows, width = scalars.register_type(dtype), key.shape[2], attention.shape[:3], attention.shape[3]
    # A cache grows without a new compile, so its present length says nothing.
    most_parts = min(_MOST_PARTS, keys // THREADS) if isinstance(keys, int) else _MOST_PARTS
    parts = max(1, min(most_parts, groups_to_fill(assembly.target) // hint(product(rows))))
    # For the values, `lanes` threads lie along a row and each sums a run of it.
    run = longest_run(width, 4)
    lanes = min(THREADS, power_of_two(hint(width) // run))
    grid = (*rows, ceil_divide(width, lanes * run), parts)
    batch, head, row, tile, part = writer.task(grid)
    (shared_head,) = writer.worked_out((head // (rows[1] // key.shape[1]),))
    place = writer.define("place", f"{writer.index(tile * lanes)} + THREAD % {lanes}", width // run)
    column = writer.define("at", f"least({place}, {writer.index(width // run - 1)})", width // run) * run
    weights, sums = writer.shared("weights", dtype, THREADS), [f"sums[{cell}]" for cell in range(run)]
    writer.line(f"const index_t span = greatest({_LEAST_PART}, {writer.index(ceil_divide(keys, parts))});")
    writer.line(f"const index_t stop = least({writer.index(keys)}, {writer.index(part + 1)} * span);")
    # Starting above -inf, a row that is masked throughout sums to 0 and not to NaN.
    writer.line(f"{kind} peak = {scalars.literal(np.finfo(dtype).min, dtype)}, total = 0, sums[{run}] = {{0}};")
    with writer.loop("start", keys, f"{writer.index(part)} * span", "stop", THREADS) as start:
        writer.line(f"{kind} score = {scalars.literal(-np.inf, dtype)};")
        at = writer.define("at", f"{start} + THREAD", keys)
        with writer.block(f"if ({at} < stop)"):
            _score(writer, attention, batch, head, shared_head, row, at)
        writer.line(f"{kind} new_peak = fmax(peak, score);")
        writer.join("maximum", dtype, ["new_peak"], THREADS)
        fade = writer.assign(scalars.apply("exp", ["peak - new_peak"], dtype), dtype)
        weight = writer.assign(scalars.apply("exp", ["score - new_peak"], dtype), dtype)
        writer.line(f"peak = new_peak; total = total * {fade} + {weight}; {weights}[THREAD] = {weight};")
        writer.line(" ".join(f"{each} *= {fade};" for each in sums))
        writer.line("BARRIER;")
        first, last = f"{start} + THREAD / {lanes}", f"least(stop, {start} + {THREADS})"
        with writer.loop("key", keys, first, last, THREADS // lanes, '_Pragma("unroll 4")') as at:
            for cell in writer.cells(run):
                element = writer.read(value, (batch, shared_head, at, column + cell))
                writer.line(f"{sums[cell]} += {weights}[{at - start}] * {element};")
    writer.join("add", dtype, ["total"], THREADS)
    writer.join("add", dtype, sums, THREADS // lanes, lanes)
    partials, statistics = Buffer((*rows, parts, width), dtype), Buffer((*rows, parts, 2), dtype)
    with writer.block(f"if (THREAD < {lanes} && {place} < {writer.index(width // run)})"):
        share = writer.assign(share_of_each(attention, "total"), dtype)
        for cell in writer.cells(run):
            if parts == 1:
                writer.bind(attention, writer.assign(f"{sums[cell]} * {share}", attention.dtype))
                writer.store_root((batch, head, row, column + cell))
            else:
                writer.store(partials, flatten((batch, head, row, part, column + cell), partials.shape), sums[cell])
    if parts == 1:
        return [writer.finish("attention_row", product(grid), THREADS)]
    with writer.block(f"if ({place} == 0 && THREAD == 0)"):
        for cell, name in enumerate(("peak", "total")):
            writer.store(statistics, flatten((batch, head, row, part, cell), statistics.shape), name)
    first_launch = writer.finish("attention_row", product(grid), THREADS)
    return [first_launch, _join_parts(GpuWriter(assembly, group), attention, partials, statistics)]


def _score(
    writer: GpuWriter, attention: Value, batch: Size, head: Size, shared_head: Size, row: Size, at: Size
) -> None:
    query, key, _, *masks = attention.inputs
    run = longest_run(key.shape[3], 8)
    writer.line("score = 0;")
    with writer.loop("deep", key.shape[3] // run, pragma='_Pragma("unroll 4")') as deep:
        for cell in writer.cells(run):
            left = writer.read(query, (batch, head, row, deep * run + cell))
            writer.line(f"score += {left} * {writer.read(key, (batch, shared_head, at, deep * run + cell))};")
    mask = writer.read(masks[0], (batch, head, row, at)) if masks else None
    writer.line(f"score = {masked_score(attention, 'score', mask)};")


def _join_parts(writer: GpuWriter, attention: Value, partials: Buffer, statistics: Buffer) -> Launch:
    dtype, parts = partials.dtype, partials.shape[3]
    with writer.thread_each(attention.shape) as (*row, column):

        def load(buffer: Buffer, part: Size, cell: Size) -> str:
            return writer.load(buffer, flatten((*row, part, cell), buffer.shape))

        writer.line(f"{scalars.register_type(dtype)} peak = {load(statistics, 0, 0)}, total = 0, sum = 0;")
        with writer.loop("part", parts, "1") as part:
            writer.line(f"peak = fmax(peak, {load(statistics, part, 0)});")
        with writer.loop("part", parts) as part:
            fade = writer.assign(scalars.apply("exp", [f"{load(statistics, part, 0)} - peak"], dtype), dtype)
            writer.line(f"total += {fade} * {load(statistics, part, 1)};")
            writer.line(f"sum += {fade} * {load(partials, part, column)};")
        writer.bind(attention, writer.assign(f"sum * ({share_of_each(attention, 'total')})", attention.dtype))
        writer.store_root((*row, column))
    return writer.finish("attention_parts", ceil_divide(attention.size, THREADS), THREADS)
