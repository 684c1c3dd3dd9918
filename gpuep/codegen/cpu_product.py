"""The cpu schedule of matmul and conv: a tile of sums in vector registers, against a right side packed in panels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.product import Product, as_product, padded_input
from gpuep.codegen.scalars import STORAGE_TYPES
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import BFLOAT16, FLOAT16, DType
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import concrete, hint
from gpuep.ir.indexing import Index, every_index, flatten, locate, stride, unflatten, without_reshape
from gpuep.ir.sizes import Size, ceil_divide, maximum, minimum, product
from gpuep.plan.steps import Launch

_BLOCK_ROWS = 96  # Rows that share one pass over a panel.
_BLOCK_BYTES = 32768  # Of a panel, worked on while they are in the first-level cache.
_TAIL_ROWS = 2
_VECTOR_NAMES = {"float": "float", "double": "double", "i32": "int", "u32": "uint", "i64": "long", "u64": "ulong"}


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers."""

    rows: int
    vectors: int
    width: int
    dtype: DType

    @staticmethod
    def fit(target: Target, dtype: DType, columns: Size) -> "Tile":
        width = max(2, target.vector_width * 4 // dtype.itemsize)
        registers = 12 if target.vector_width == 8 else 24  # AVX2 has 16 in all; AVX-512 and NEON have 32.
        choices = range(registers // 6, 0, -1)
        vectors = choices[0]
        if isinstance(columns, int):
            # Narrow tiles load more for each product, which is weighed against the padding of wide ones.
            vectors = min(choices, key=lambda count: -(-columns // (count * width)) * (count + 0.25))
        return Tile(min(12, registers // vectors), vectors, width, dtype)

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    @property
    def vector(self) -> str:
        return f"{_VECTOR_NAMES[STORAGE_TYPES[self.dtype]]}{self.width}"

    def load(self, pointer: str, position: int, dtype: DType) -> str:
        if dtype == FLOAT16:
            return f"vload_half{self.width}({position}, (GLOBAL const half*){pointer})"
        loaded = f"vload{self.width}({position}, {pointer})"
        if dtype == BFLOAT16:
            return f"as_{self.vector}(convert_uint{self.width}({loaded}) << 16)"
        return loaded if dtype == self.dtype else f"convert_{self.vector}({loaded})"

    def multiply(
        self,
        writer: Writer,
        rows: Sequence[str],
        right: str,
        dtype: DType,
        depth: str,
        sums: str,
        resume: str,
        ahead: str = "",
    ) -> None:
        """`sums` (+)= `rows` times the panel at `right`, a pointer that this advances. `ahead` is prefetched."""
        cells = [(row, vector) for row in range(len(rows)) for vector in range(self.vectors)]
        writer.line(f"{self.vector} {', '.join(f'sum{row}_{vector} = 0' for row, vector in cells)};")
        with writer.block(f"if ({resume})"):
            for row, vector in cells:
                writer.line(f"sum{row}_{vector} = ({sums})[{row * self.vectors + vector}];")
        writer.line('_Pragma("nounroll")')
        with writer.block(f"for (i64 k = 0; k < {depth}; k++, {right} += {self.columns})"):
            for vector in range(self.vectors):
                writer.line(f"const {self.vector} right{vector} = {self.load(right, vector, dtype)};")
            if ahead:
                for line in range(0, self.columns * dtype.itemsize // 2, 64):
                    writer.line(f"PREFETCH({ahead} + k * {self.columns // 2} + {line // dtype.itemsize});")
            for row, vector in cells:
                writer.line(f"sum{row}_{vector} += {rows[row]}[k] * right{vector};")
        for row, vector in cells:
            writer.line(f"({sums})[{row * self.vectors + vector}] = sum{row}_{vector};")


def schedule(value: Value, target: Target) -> Schedule:
    value.builder.origins = value.origins
    sum_type = as_product(value).sum_type
    # The left side is read one element at a time, too often to convert each on the way.
    widened = replace(value, inputs=(p.cast(value.inputs[0], sum_type), *value.inputs[1:]))
    problem = replace(as_product(widened), value=value)
    source, left = widened.inputs[0], problem.left
    if (
        value.primitive == "conv"
        and not problem.batch
        and hint(left.shape[-1]) < 16
        and value.attributes["dilations"][-1] == 1
    ):
        # With few channels, a whole row of the kernel is one run of memory once the padding is there.
        source, left = padded_input(widened), p.reshape(left, (*left.shape[:-2], -1))
    else:
        index = every_index(source)
        location = locate(source, index)
        if not location.margins and stride(location.offset, index[-1]) in (1, 0 if source.shape[-1] == 1 else 1):
            source = location.base
    source = without_reshape(source)
    tile = Tile.fit(target, sum_type, problem.columns)
    right, panels = problem.right, ceil_divide(problem.columns, tile.columns)
    right = p.pad(right, (0,) * right.rank, (*(0,) * (right.rank - 1), panels * tile.columns - problem.columns))
    packed = p.move_axis(p.reshape(right, (*right.shape[:-1], panels, tile.columns)), -2, -3)
    is_padded = locate(left, every_index(left), {source}).margins
    zeros = [value.builder.constant(np.zeros(concrete(left.shape[-1]), sum_type))] if is_padded else []
    stored = [source, without_reshape(packed), *zeros]
    return Schedule([*stored, *problem.bias], partial(_write, replace(problem, left=left), tile, stored), stored)


def _write(problem: Product, tile: Tile, stored: list[Value], assembly: Assembly, group: Group) -> list[Launch]:
    writer = Writer(assembly, group)
    packed = stored[1]
    row_count, depth = product(problem.rows), problem.left.shape[-1]
    taps = problem.left.shape[len(problem.batch) + len(problem.rows) : -1]
    panels = ceil_divide(problem.columns, tile.columns)
    block_depth = _BLOCK_BYTES // (tile.columns * packed.dtype.itemsize)
    # Blocks of whole tiles, as even as can be, and enough of them to occupy every core.
    tiles = ceil_divide(row_count, tile.rows)
    wanted = ceil_divide(2 * assembly.target.compute_units, panels * product(problem.batch))
    blocks = maximum(ceil_divide(tiles, _BLOCK_ROWS // tile.rows), minimum(wanted, ceil_divide(tiles, 2)))
    groups = group_count(writer, problem.value.size * depth // 64)
    writer.line(f"{tile.vector} sums[{_BLOCK_ROWS * tile.vectors}];")
    writer.line(f"index_t coordinates[{_BLOCK_ROWS}][{len(problem.rows)}];")

    def coordinates(row: str) -> Index:
        axes = enumerate(problem.rows)
        return tuple(
            0 if size == 1 else writer.define("at", f"coordinates[{row}][{axis}]", size) for axis, size in axes
        )

    with share(writer, product(problem.batch) * blocks * panels, groups) as task:
        *outer, block, panel = unflatten(task, (*problem.batch, blocks, panels))
        batch = tuple(
            writer.define("batch", writer.index(at), size) for at, size in zip(outer, problem.batch, strict=True)
        )
        first, end = (
            f"(index_t)((i64){writer.index(tiles)} * {writer.index(at)} / {writer.index(blocks)}) * {tile.rows}"
            for at in (block, block + 1)
        )
        writer.line(f"const index_t first = {first}, count = least({end}, {writer.index(row_count)}) - first;")
        with writer.block("for (int row = 0; row < count; row++)"):
            for axis, position in enumerate(unflatten(writer.define("row", "first + row", row_count), problem.rows)):
                writer.line(f"coordinates[row][{axis}] = {writer.index(position)};")
        start = flatten((*batch, panel), (*problem.batch, panels)) * product(taps) * depth * tile.columns
        pointer = f"GLOBAL const {STORAGE_TYPES[packed.dtype]}*"
        writer.line(f"{pointer} panel = {writer.pointer(assembly.buffers[packed])} + {writer.index(start)};")
        writer.line("bool resume = false;")
        with (
            writer.loops("tap", taps, '_Pragma("nounroll")') as tap,
            writer.loop("from", depth, step=block_depth, pragma='_Pragma("nounroll")') as begin,
        ):
            writer.line(f"const index_t span = least({block_depth}, {writer.index(depth - begin)});")
            writer.line("int row = 0;")
            for height, condition in (
                (tile.rows, f"count - row > {tile.rows - _TAIL_ROWS}"),
                (_TAIL_ROWS, "row < count"),
            ):
                with writer.block(f"for (int turn = 0; {condition}; row += {height}, turn++)"):
                    lefts = [
                        _left_row(
                            writer,
                            problem,
                            stored,
                            (*batch, *coordinates(f"least(row + {row}, count - 1)"), *tap, begin),
                        )
                        for row in range(height)
                    ]
                    # Weights come from far away, so the first two tiles each fetch half of the next block.
                    writer.line(f"{pointer} right = panel;")
                    writer.line(f"{pointer} ahead = panel + span * (turn < 2 ? 2 + turn : 0) * {tile.columns // 2};")
                    tile.multiply(
                        writer, lefts, "right", packed.dtype, "span", f"sums + row * {tile.vectors}", "resume", "ahead"
                    )
            writer.line(f"panel += span * {tile.columns};")
            writer.line("resume = true;")
        start = writer.index(panel * tile.columns)
        even = problem.columns % tile.columns == 0
        width = str(tile.columns) if even else f"least({tile.columns}, {writer.index(problem.columns)} - {start})"
        with writer.block("for (int row = 0; row < count; row++)"):
            row_index = coordinates("row")
            kind = STORAGE_TYPES[tile.dtype]
            writer.line(f"const {kind}* totals = (const {kind}*)(sums + row * {tile.vectors});")
            with writer.loop("lane", tile.columns, stop=width, pragma="VECTORIZE") as lane:
                problem.finish(writer, batch, row_index, panel * tile.columns + lane, f"totals[{lane}]")
    return [writer.finish(problem.value.primitive, groups, 1)]


def _left_row(writer: Writer, problem: Product, stored: list[Value], index: Index) -> str:
    """A pointer to a run of the left side, or to zeros where that is padding."""
    source, _, *zeros = (writer.assembly.buffers[value] for value in stored)
    location = locate(problem.left, index, stored)
    address = f"{writer.pointer(source)} + {writer.index(location.offset)}"
    if location.margins:
        address = f"{writer.condition(location.margins)} ? {address} : {writer.pointer(zeros[0])}"
    name = writer.name("left")
    writer.line(f"GLOBAL const {STORAGE_TYPES[source.dtype]}* {name} = {address};")
    return name
