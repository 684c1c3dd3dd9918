"""The cpu schedule of attention: an online softmax over blocks of keys, with no score ever leaving the cache.

Everything is held transposed, one query in each vector lane, so that the softmax needs no sum across lanes.
"""

from functools import partial

import numpy as np

from gpuep.codegen import scalars
from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.cpu_tile import NO_UNROLL, Tile, sum_registers, vector_width
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir.dtypes import arithmetic_type
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import concrete
from gpuep.ir.indexing import unflatten
from gpuep.ir.simplify import unbroadcast
from gpuep.ir.sizes import Size, ceil_divide
from gpuep.plan.steps import Launch

_KEYS = 48  # In a block.


def schedule(value: Value, target: Target) -> Schedule:
    return Schedule(value.inputs, partial(_write, value))


def _write(attention: Value, assembly: Assembly, group: Group) -> list[Launch]:
    query, key, value, *masks = attention.inputs
    writer, target, dtype = Writer(assembly, group), assembly.target, arithmetic_type(query.dtype)
    tile = Tile(sum_registers(target) // 3, 2, vector_width(target, dtype), dtype)
    lanes, kind = tile.columns, tile.scalar
    batches, heads, queries, _ = query.shape
    keys, depth, width = key.shape[2], concrete(key.shape[3]), concrete(value.shape[3])
    padded_depth, padded_width = (-(-size // 16) * 16 for size in (depth, width))
    arrays = {"query": padded_depth, "score": _KEYS, "bias": _KEYS, "result": padded_width}
    for name, rows in (arrays | {"staged": max(arrays.values())}).items():
        writer.line(f"{tile.vector} {name}_vectors[{rows * tile.vectors}];")
        writer.line(f"{kind}* {name} = ({kind}*){name}_vectors;")
    writer.line(f"{kind} key[{_KEYS * depth}], value[{_KEYS * padded_width}];")
    writer.line(f"{kind} peak[{lanes}], new_peak[{lanes}], total[{lanes}], fade[{lanes}];")
    grid = (batches, heads, ceil_divide(queries, lanes))
    groups = group_count(writer, attention.size * keys // 16)

    def exp(argument: str) -> str:
        return scalars.apply("exp", [argument], dtype)

    def each_lane(*statements: str) -> None:
        writer.line("VECTORIZE")
        writer.line(f"for (int lane = 0; lane < {lanes}; lane++) {{ {' '.join(statements)} }}")

    with share(writer, batches * heads * grid[2], groups) as task:
        batch, head, block = writer.named(unflatten(task, grid), grid)
        (shared_head,) = writer.named([head // (heads // key.shape[1])], [key.shape[1]])
        first_query = writer.index(block * lanes)

        def load_transposed(array: str, source: Value, start: Size, length: int, stop: str | None = None) -> None:
            with writer.loop("lane", lanes, pragma=NO_UNROLL) as lane:
                # Lanes past the last query repeat it.
                at = writer.define("at", f"least({first_query} + {lane}, {writer.index(queries - 1)})", queries)
                with writer.loop("along", length, stop=stop, pragma="VECTORIZE") as along:
                    element = writer.read(source, (batch, head, at, start + along))
                    writer.line(f"staged[{lane * arrays[array] + along}] = {element};")
            tile.transpose(writer, f"{array}_vectors", "staged_vectors", lanes, arrays[array])

        load_transposed("query", query, 0, depth)
        # Starting above -inf, a row that is masked throughout sums to 0 and not to NaN.
        each_lane(f"peak[lane] = new_peak[lane] = {scalars.literal(np.finfo(dtype).min, dtype)}; total[lane] = 0;")
        with writer.loop("from", keys, step=_KEYS, pragma=NO_UNROLL) as start:
            writer.line(f"const int count = least({_KEYS}, {writer.index(keys - start)});")
            with writer.loop("row", _KEYS, stop=f"(count + {tile.rows - 1}) / {tile.rows} * {tile.rows}") as row:
                at = writer.define("at", f"{start} + least({row}, count - 1)", keys)
                with writer.loop("deep", depth, pragma="VECTORIZE") as deep:
                    writer.line(f"key[{row * depth + deep}] = {writer.read(key, (batch, shared_head, at, deep))};")
                with writer.loop("deep", width, pragma="VECTORIZE") as deep:
                    element = writer.read(value, (batch, shared_head, at, deep))
                    writer.line(f"value[{row * padded_width + deep}] = {element};")
                writer.line(f"for (int at = {width}; at < {padded_width}; at++) value[{row * padded_width} + at] = 0;")
            with writer.loop("row", _KEYS, stop="count", step=tile.rows, pragma=NO_UNROLL) as row:
                writer.line(f"const {kind}* right = query;")
                lefts = [f"key[{(row + offset) * depth} + k]" for offset in range(tile.rows)]
                sums = f"score_vectors + {row * tile.vectors}"
                tile.multiply(writer, lefts, dtype, str(depth), sums, "false", prefetch=False)
            varies = bool(masks) and unbroadcast(masks[0]).shape[2] != 1
            if varies:
                load_transposed("bias", masks[0], start, _KEYS, "count")
            with writer.loop("row", _KEYS, stop="count", pragma=NO_UNROLL) as row:
                score, scale = f"score[{row * lanes} + lane]", scalars.literal(attention.attributes["scale"], dtype)
                biases = (
                    [f"bias[{row * lanes} + lane]"]
                    if varies
                    else [writer.read(mask, (batch, head, 0, start + row)) for mask in masks]
                )
                each_lane(
                    f"{score} = {' + '.join([f'{score} * {scale}', *biases])};",
                    f"new_peak[lane] = {score} > new_peak[lane] ? {score} : new_peak[lane];",
                )
            fade = f"fade[lane] = {exp('peak[lane] - new_peak[lane]')};"
            each_lane(fade, "total[lane] *= fade[lane];", "peak[lane] = new_peak[lane];")
            with writer.loop("row", _KEYS, stop="count", pragma=NO_UNROLL) as row:
                score = f"score[{row * lanes} + lane]"
                each_lane(f"total[lane] += {score} = {exp(f'{score} - peak[lane]')};")
            with writer.loop("deep", padded_width, stop=f"({start} ? {padded_width} : 0)", pragma=NO_UNROLL) as deep:
                each_lane(f"result[{deep * lanes} + lane] *= fade[lane];")
            with writer.loop("deep", padded_width, step=tile.rows, pragma=NO_UNROLL) as deep:
                writer.line(f"const {kind}* right = score;")
                lefts = [f"value[k * {padded_width} + {deep + offset}]" for offset in range(tile.rows)]
                sums = f"result_vectors + {deep * tile.vectors}"
                tile.multiply(writer, lefts, dtype, "count", sums, str(start), prefetch=False)
        tile.transpose(writer, "staged_vectors", "result_vectors", padded_width, lanes)
        with writer.loop("lane", lanes, stop=f"least({lanes}, {writer.index(queries)} - {first_query})") as lane:
            empty = f"total[{lane}] == 0 ? 0 : " if attention.attributes["safe"] else ""
            share_of_each = writer.assign(f"{empty}1 / total[{lane}]", dtype)
            with writer.loop("deep", width, pragma="VECTORIZE") as deep:
                writer.bind(
                    attention, writer.assign(f"staged[{lane * padded_width + deep}] * {share_of_each}", attention.dtype)
                )
                writer.store_root((batch, head, block * lanes + lane, deep))
    return [writer.finish("attention", groups, 1)]
