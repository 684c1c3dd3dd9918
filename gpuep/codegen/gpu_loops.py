"""The gpu schedule of pointwise and reducing kernels. Neighbouring threads touch neighbouring memory."""

from gpuep.codegen import gpu_reduction
from gpuep.codegen.gpu_writer import THREADS, UNROLL, GpuWriter, footprint, longest_run
from gpuep.codegen.writer import Assembly
from gpuep.ir.fuse import Group
from gpuep.ir.guards import hint
from gpuep.ir.indexing import flatten, unflatten
from gpuep.ir.sizes import ceil_divide, product
from gpuep.plan.steps import Launch

_TILE = 32  # Each side of a tile that is transposed.


def write(assembly: Assembly, group: Group) -> list[Launch]:
    return gpu_reduction.write(assembly, group) if group.reductions else [pointwise(assembly, group)]


def pointwise(assembly: Assembly, group: Group) -> Launch:
    writer, shape = GpuWriter(assembly, group), group.domain
    steps, count = footprint(assembly, group, group.root).steps, product(shape)
    axis = steps.index(1) if 1 in steps else len(shape)
    if axis < len(shape) and min(hint(shape[axis]), hint(product(shape[axis + 1 :]))) >= _TILE // 2:
        return _transpose(writer, axis)
    # Several loads in flight for each thread are what reaches a card's bandwidth, best of all as one vector.
    each = 4 if hint(count) >= 4 * THREADS * assembly.target.compute_units else 1
    run = longest_run(count, each)
    limit, turns = count // run, each // run
    first, end = f"(index_t)GROUP * {THREADS * turns} + THREAD", f"((index_t)GROUP + 1) * {THREADS * turns}"

    def store(text: str) -> None:
        position = writer.define("at", text, limit) * run
        for cell in writer.cells(run, group.root, lambda cell: unflatten(position + cell, shape)):
            writer.store_root(unflatten(position + cell, shape))

    if turns > 1:
        # With no test between them, the loads can all start before the first is used.
        with writer.block(f"if ({end} <= {writer.index(limit)})"):
            for turn in range(turns):
                store(f"{first} + {turn * THREADS}")
    stop = f"least({writer.index(limit)}, {end})"
    with writer.block("else" if turns > 1 else ""), writer.loop("at", limit, first, stop, THREADS) as position:
        store(str(position))
    return writer.finish("pointwise", ceil_divide(limit, THREADS * turns), THREADS)


def _transpose(writer: GpuWriter, axis: int) -> Launch:
    """Read a tile along the axis that is contiguous in the source, and write it along those after it."""
    root = writer.group.root
    sides = (root.shape[axis], product(root.shape[axis + 1 :]))
    grid = (*root.shape[:axis], *(ceil_divide(side, _TILE) for side in sides))
    *outer, tile_row, tile_column = writer.task(grid)
    tile = writer.shared("tile", root.dtype, _TILE * (_TILE + 1))  # The spare element spreads a column over the banks.
    for reading in (True, False):
        with writer.loop("turn", _TILE * _TILE // THREADS, pragma=UNROLL) as turn:
            along = writer.define("along", f"THREAD % {_TILE}", _TILE)
            across = writer.define("across", f"THREAD / {_TILE} + {turn * (THREADS // _TILE)}", _TILE)
            down, aside = (along, across) if reading else (across, along)
            row = writer.define("row", writer.index(tile_row * _TILE + down), sides[0])
            column = writer.define("column", writer.index(tile_column * _TILE + aside), sides[1])
            with writer.block(f"if ({row} < {writer.index(sides[0])} && {column} < {writer.index(sides[1])})"):
                cell, index = (
                    f"{tile}[{down * (_TILE + 1) + aside}]",
                    (*outer, row, *unflatten(column, root.shape[axis + 1 :])),
                )
                if reading:
                    writer.line(f"{cell} = {writer.read(root, index)};")
                else:
                    writer.store(writer.assembly.buffers[root], flatten(index, root.shape), cell)
        if reading:
            writer.line("BARRIER;")
    return writer.finish("transpose", product(grid), THREADS)
