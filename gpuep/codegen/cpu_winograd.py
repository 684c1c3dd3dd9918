"""Winograd's convolution on a CPU: a patch of results from fewer products than it has taps, two to four times fewer.

Patches of the input are evaluated at a few points, multiplied by the weights' values at each point, as `cpu_product`
does, and interpolated. Where the weights are too many for each core to read them all, the first step is a launch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpuep.codegen import cpu_product
from gpuep.codegen.cpu_loops import group_count, share
from gpuep.codegen.cpu_tile import NO_UNROLL, Tile
from gpuep.codegen.cpu_weights import pack
from gpuep.codegen.product import Product, as_product
from gpuep.codegen.scalars import literal
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, FLOAT64, Array
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value, is_weight
from gpuep.ir.guards import hint, hints
from gpuep.ir.indexing import Index, flatten, unflatten
from gpuep.ir.sizes import Shape, Size, ceil_divide, product
from gpuep.plan.steps import Buffer, Launch

# With infinity, the points for each length of an input patch. These lose less precision than 0, 1, 2, ...
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 8: (0, 1, -1, 0.5, -0.5, 2, -2)}
_FEWEST_CHANNELS = 24
_MOST_WEIGHTS = 2**20  # Transformed, in one layer. More take longer to fetch than the products saved.
_MOST_CACHED_WEIGHTS = 2**18 - 1  # So few stay in a core's cache while it works through its patches.
_BLOCK_PATCHES = 24


@dataclass(frozen=True)
class _Axis:
    """`results = interpolate @ ((weigh @ taps) * (evaluate @ inputs))`."""

    evaluate: Array
    weigh: Array
    interpolate: Array
    dilation: int

    @staticmethod
    def make(points: int, taps: int, dilation: int) -> "_Axis":
        if taps == 1:
            return _Axis(np.eye(1), np.eye(1), np.eye(1), dilation)

        def powers(count: int) -> Array:
            return np.vstack([np.vander(_POINTS[points], count, increasing=True), np.eye(count)[-1]])

        evaluate = np.linalg.inv(powers(points)).T.round(12)
        # Scale is free to move into the weights, and a coefficient of 1 costs no product.
        scale = np.array([[row[row != 0][-1]] for row in evaluate])
        return _Axis(evaluate / scale, powers(taps) * scale, powers(points - taps + 1).T, dilation)

    @property
    def results(self) -> int:
        return len(self.interpolate)

    def patches(self, size: Size) -> Size:
        return ceil_divide(size, self.results * self.dilation) * self.dilation

    def position(self, patch: Size, offset: Size) -> Size:
        """A dilated convolution is several plain ones, interleaved."""
        return (patch // self.dilation * self.results + offset) * self.dilation + patch % self.dilation


def _choose_axes(conv: Value) -> list[_Axis] | None:
    weights, settings = conv.inputs[1], conv.attributes
    if not is_weight(weights) or weights.dtype != FLOAT32 or settings["groups"] != 1 or set(settings["strides"]) != {1}:
        return None
    *kernel, channels, features = hints(weights.shape)
    long = [taps for taps in kernel if taps > 1]
    is_tiny = any(
        isinstance(size, int) and taps > 1 and size < 7 for size, taps in zip(conv.shape[1:], kernel, strict=False)
    )
    if min(channels, features) < _FEWEST_CHANNELS or is_tiny:
        return None
    # Errors multiply across axes, so only a single axis can afford 8 points.
    for points in (6, 4) if long == [3, 3] else (8,) if len(long) == 1 and 3 <= long[0] <= 7 else ():
        if points ** len(long) * channels * features <= _MOST_WEIGHTS:
            return [_Axis.make(points, *pair) for pair in zip(kernel, settings["dilations"], strict=True)]
    return None


def schedule(conv: Value, target: Target) -> Schedule:
    """Winograd's where it pays, else the direct one."""
    if (axes := _choose_axes(conv)) is None:
        return cpu_product.schedule(conv, target)
    builder, (x, weights, *bias) = conv.builder, conv.inputs
    channels, features = weights.shape[-2:]
    weigh: Array = np.ones((1, 1))
    for axis in axes:
        weigh = np.kron(weigh, axis.weigh)
    right = p.matmul(builder.constant(weigh), p.cast(p.reshape(weights, (-1, channels * features)), FLOAT64))
    right = p.reshape(p.cast(right, FLOAT32), (-1, features))
    patches = (conv.shape[0], *(axis.patches(size) for axis, size in zip(axes, conv.shape[1:], strict=False)))
    left = builder.input((*patches, len(weigh), channels), FLOAT32)
    # The last patch may reach past the last result.
    after = (high + axis.results * axis.dilation for high, axis in zip(conv.attributes["after"], axes, strict=True))
    padded = p.pad(x, (0, *conv.attributes["before"], 0), (0, *after, 0))
    tile = Tile.fit(target, FLOAT32, features)
    packed = pack(right, tile)
    direct = as_product(conv)
    kernel = _Kernel(Product(conv, (), patches, left, right), tile, left, packed, axes, padded, direct)
    return Schedule([padded, packed, direct.right, *bias], kernel.write)


def _transform(writer: Writer, elements: Sequence[str], matrices: Sequence[Array]) -> list[str]:
    """Multiply a block of elements by one matrix along each axis."""
    block = np.array(elements, object).reshape([matrix.shape[1] for matrix in matrices])
    for matrix in matrices:
        result = np.empty((*block.shape[1:], len(matrix)), object)
        for *rest, row in np.ndindex(result.shape):
            pairs = sorted(zip(matrix[row], block[:, *rest], strict=True), key=lambda pair: pair[0] != 1)
            terms = [f"{literal(factor, FLOAT32)} * {element}" for factor, element in pairs if factor]
            result[*rest, row] = writer.assign(" + ".join(terms), FLOAT32)
        block = result
    return list(block.flat)


@dataclass(frozen=True)
class _Kernel(cpu_product.Kernel):
    axes: list[_Axis]
    padded: Value
    direct: Product

    block_rows = _BLOCK_PATCHES
    sums_each_tap = True

    @property
    def stages_rows(self) -> bool:
        return hint(self.packed.size) <= _MOST_CACHED_WEIGHTS

    def write(self, assembly: Assembly, group: Group) -> list[Launch]:
        if self.stages_rows:
            return super().write(assembly, group)
        scratch = Buffer(self.source.shape, FLOAT32)
        assembly = replace(assembly, buffers=assembly.buffers | {self.source: scratch})
        writer, patches = Writer(assembly, group), self.problem.rows
        groups = group_count(writer, self.source.size)
        with share(writer, product(patches), groups) as task:
            for point, channel, element in self._evaluate(writer, unflatten(task, patches)):
                writer.store(scratch, flatten((task, point, channel), (1, *self.window)), element)
        return [writer.finish("winograd_input", groups, 1), *super().write(assembly, group)]

    def stage(self, writer: Writer) -> None:
        writer.line(f"float staged[{self._staged(self.window[0], 0)}] __attribute__((aligned(64)));")
        with writer.loop("row", self.block_rows, stop="count", pragma=NO_UNROLL) as row:
            for point, channel, element in self._evaluate(writer, self.row(writer, str(row))):
                writer.line(f"staged[{self._staged(point, row) + channel}] = {element};")

    def _staged(self, point: Size, row: Size) -> Size:
        """The gap between points keeps them out of each other's sets in the cache."""
        return (point * self.block_rows + row) * self.window[1] + point * 16

    def run(self, writer: Writer, batch: Index, row: Size, tap: Index) -> str:
        return f"staged + {self._staged(tap[0], row)}" if self.stages_rows else super().run(writer, batch, row, tap)

    def _positions(self, patch: Index, offsets: Sequence[Size]) -> Index:
        return (patch[0], *map(_Axis.position, self.axes, patch[1:], offsets))

    def _evaluate(self, writer: Writer, patch: Index) -> Iterator[tuple[int, Size, str]]:
        """Each point's value, inside a loop over the channels."""
        image, *corner = writer.named(self._positions(patch, [0] * len(self.axes)), self.padded.shape[:-1])
        with writer.loop("channel", self.source.shape[-1], pragma="VECTORIZE") as channel:
            elements = []
            for offsets in np.ndindex(*(len(axis.evaluate) for axis in self.axes)):
                space = (at + n * axis.dilation for at, n, axis in zip(corner, offsets, self.axes, strict=True))
                elements.append(writer.read(self.padded, (image, *space, channel)))
            for point, element in enumerate(_transform(writer, elements, [axis.evaluate for axis in self.axes])):
                yield point, channel, element

    def finish(self, writer: Writer, batch: Index, first_column: Size) -> None:
        conv, columns = self.problem.value, self.tile.columns
        shape: Shape = tuple(axis.results for axis in self.axes)
        with writer.block("for (int row = 0; row < count; row++)"):
            writer.line(f"float results[{product(shape)}][{columns}], check = 0;")
            writer.line(f"const float* totals = (const float*)sums + row * {columns};")
            with writer.loop("lane", columns, pragma="VECTORIZE") as lane:
                points = range(math.prod(len(axis.evaluate) for axis in self.axes))
                totals = [f"totals[{point * self.block_rows * columns + lane}]" for point in points]
                results = _transform(writer, totals, [axis.interpolate for axis in self.axes])
                for number, result in enumerate(results):
                    writer.line(f"results[{number}][{lane}] = {result};")
                writer.line(f"check += {' + '.join(results)};")
            corner = writer.named(self._positions(self.row(writer, "row"), [0] * len(shape)), self.padded.shape[:-1])
            with writer.loops("offset", shape, NO_UNROLL) as offsets:
                space = [at + n * axis.dilation for at, n, axis in zip(corner[1:], offsets, self.axes, strict=True)]
                inside = [size - 1 - at for size, at in zip(conv.shape[1:], space, strict=False)]
                with writer.block(f"if ({writer.condition(inside)})"):
                    writer.line(f"float* result = results[{flatten(offsets, shape)}];")
                    with writer.block("if (!(fabs(check) < INFINITY))"):
                        self._sum_directly(writer, (corner[0], *space), first_column)
                    with self.lanes(writer, first_column) as lane:
                        self.problem.finish(writer, batch, (corner[0], *space), first_column + lane, f"result[{lane}]")

    def _sum_directly(self, writer: Writer, position: Index, first_column: Size) -> None:
        """An infinity or NaN spoils its whole patch, where it should reach only the windows that hold it."""
        *kernel, channels = self.direct.left.shape[len(position) :]
        writer.line(f"for (int lane = 0; lane < {self.tile.columns}; lane++) result[lane] = 0;")
        with writer.loops("tap", (*kernel, channels), NO_UNROLL) as tap:
            element = writer.read(self.direct.left, (*position, *tap))
            with self.lanes(writer, first_column) as lane:
                weight = writer.read(self.direct.right, (flatten(tap, (*kernel, channels)), first_column + lane))
                writer.line(f"result[{lane}] += {element} * {weight};")
