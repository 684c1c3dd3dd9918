"""The time loop of a recurrent layer, inside one kernel. Sequences are independent, so each has one owner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from gpuep.codegen.cpu_tile import NO_UNROLL, Tile, sum_registers, vector_width
from gpuep.codegen.cpu_weights import pack
from gpuep.codegen.gpu_writer import THREADS, UNROLL, GpuWriter
from gpuep.codegen.scalars import STORAGE_TYPES, register_type
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.tasks import for_each
from gpuep.codegen.writer import Assembly, Writer
from gpuep.ir import primitives as p
from gpuep.ir.cells import Cell, Step
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.guards import concrete, less
from gpuep.ir.indexing import Index, flatten, without_reshape
from gpuep.ir.sizes import Size, ceil_divide
from gpuep.plan.steps import Launch

_SHARED_BYTES = 32768  # What OpenCL promises a work-group.


def refusal(value: Value) -> str | None:
    most = _SHARED_BYTES // value.dtype.itemsize // (1 + value.attributes["cell"].resets_first)
    return f"has no recurrent layers of more than {most} hidden units" if less(most, value.shape[-1]) else None


def schedule(value: Value, target: Target) -> Schedule:
    inputs, weights, lengths, *rest = value.inputs
    cell: Cell = value.attributes["cell"]
    layer = _Layer(value, cell, inputs, lengths, rest[: cell.states], rest[cell.states :], concrete(value.shape[-1]))
    if target.schedule == "gpu":
        return Schedule(value.inputs, partial(_write_for_gpu, layer, weights))
    # Sequences share a pass over the weights once there are more of them than cores.
    sequences = value.shape[1] * value.shape[2]
    rows = next((rows for rows in (1, 2) if not less(rows * target.compute_units, sequences)), 4)
    width = vector_width(target, value.dtype)
    vectors = min(8 if rows == 1 else sum_registers(target) // 6, -(-layer.units * cell.first_gates // width))
    tile = Tile(rows, vectors, width, value.dtype)
    packed = [
        without_reshape(pack(p.narrow(weights, 2, gates.start * layer.units, len(gates) * layer.units), tile))
        for gates in layer.phases
    ]

    def write(assembly: Assembly, group: Group) -> list[Launch]:
        grid = (value.shape[1], ceil_divide(value.shape[2], rows))
        body = partial(_write_for_cpu, layer, tile, packed)
        return [for_each(assembly, group, "recurrence", grid, body, inputs.shape[0] * weights.size // 16)]

    return Schedule([inputs, lengths, *rest, *packed], write, packed)


@dataclass(frozen=True)
class _Layer:
    """What both schedules do for one hidden unit. A `place` is a direction, a member of the batch and a unit."""

    value: Value
    cell: Cell
    inputs: Value
    lengths: Value
    initial: Sequence[Value]
    extras: Sequence[Value]
    units: int

    @property
    def steps(self) -> Size:
        return self.inputs.shape[0]

    @property
    def phases(self) -> list[range]:
        """The gates of each product in a step."""
        cell = self.cell
        return [gates for gates in (range(cell.first_gates), range(cell.first_gates, cell.gates)) if gates]

    def time(self, writer: Writer, direction: Size, step: Size, length: str) -> Size:
        backward = sum(flag << position for position, flag in enumerate(self.value.attributes["backward"]))
        at = writer.index(step)
        turned = f"{backward} >> {writer.index(direction)} & 1"
        return writer.define("time", f"{turned} ? {length} - 1 - {at} : {at}", self.steps)

    def compute(
        self, writer: Writer, phase: int, time: Size, place: Index, sums: Sequence[str], states: Sequence[str]
    ) -> list[str]:
        """What follows a product: the next states after the last one, and before that the reset state."""
        direction, member, unit = place

        def known(elements: Sequence[str]) -> list[Value]:
            values = [self.value.builder.input((), self.value.dtype) for _ in elements]
            for value, element in zip(values, elements, strict=True):
                writer.bind(value, writer.assign(element, value.dtype))
            return values

        gates = range(self.phases[phase].stop)
        inputs = [writer.read(self.inputs, (time, member, direction, gate * self.units + unit)) for gate in gates]
        extras = [writer.read(extra, (direction, unit)) for extra in self.extras]
        step = Step(known(inputs), known(sums[: len(gates)]), known(states), known(extras))
        is_last = len(gates) == self.cell.gates
        results = self.cell.advance(p.apply, step) if is_last else [self.cell.reset_state(p.apply, step)]
        return [writer.read(result, ()) for result in results]

    def store(self, writer: Writer, time: Size, place: Index, element: str) -> None:
        writer.store(writer.assembly.buffers[self.value], flatten((time, *place), self.value.shape), element)

    def advance(self, writer: Writer, time: Size, place: Index, sums: Sequence[str], states: Sequence[str]) -> None:
        results = self.compute(writer, -1, time, place, sums, states)
        for state, result in zip(states, results, strict=True):
            writer.line(f"{state} = {result};")
        self.store(writer, time, place, results[0])

    def start(self, writer: Writer, place: Index, states: Sequence[str]) -> None:
        for state, initial in zip(states, self.initial, strict=True):
            writer.line(f"{state} = {writer.read(initial, place)};")

    def finish(self, writer: Writer, place: Index, states: Sequence[str]) -> None:
        for position, state in enumerate(states):
            self.store(writer, self.steps + position, place, state)


def _write_for_cpu(layer: _Layer, tile: Tile, packed: Sequence[Value], writer: Writer, task: Index) -> None:
    """A task is one direction of a tile's rows. Rows past the batch's end repeat its last member."""
    (direction, block), batch, units = task, layer.value.shape[2], layer.units
    names = ["hidden", "memory"][: layer.cell.states]
    panels = [-(-len(gates) * units // tile.columns) for gates in layer.phases]
    writer.line(f"{tile.scalar} {', '.join(f'{name}[{tile.rows}][{units}]' for name in (*names, 'reset'))};")
    for phase, count in enumerate(panels):
        writer.line(f"{tile.vector} sums{phase}[{tile.rows}][{count * tile.vectors}];")
    writer.line(f"const index_t count = least({tile.rows}, {writer.index(batch - block * tile.rows)});")
    writer.line(f"index_t lengths[{tile.rows}], longest = 0;")

    @contextmanager
    def rows() -> Iterator[tuple[Size, Size]]:
        with writer.loop("row", tile.rows, stop="count", pragma=NO_UNROLL) as row:
            yield row, block * tile.rows + row

    def states(row: Size, unit: Size) -> list[str]:
        return [f"{name}[{row}][{unit}]" for name in names]

    with rows() as (row, member):
        writer.line(f"longest = greatest(longest, lengths[{row}] = {writer.read(layer.lengths, (member,))});")
        with writer.loop("unit", units) as unit:
            layer.start(writer, (direction, member, unit), states(row, unit))
            writer.line(f"reset[{row}][{unit}] = 0;")
    with writer.loop("step", layer.steps, stop="longest", pragma=NO_UNROLL) as step:
        for phase, (weights, count) in enumerate(zip(packed, panels, strict=True)):
            with writer.loop("turn", count, pragma=NO_UNROLL) as turn:
                # Going back and forth, a step starts with the weights that are still in the cache.
                panel = writer.define("panel", f"{step} & 1 ? {count - 1} - {turn} : {turn}", count)
                start = writer.index((direction * count + panel) * units * tile.columns)
                pointer = writer.pointer(writer.assembly.buffers[weights])
                writer.line(f"GLOBAL const {STORAGE_TYPES[weights.dtype]}* right = {pointer} + {start};")
                lefts = [f"{('hidden', 'reset')[phase]}[least({row}, count - 1)][k]" for row in range(tile.rows)]
                writer.line(f"{tile.vector} totals[{tile.rows * tile.vectors}];")
                tile.multiply(writer, lefts, weights.dtype, str(units), "totals", "false", prefetch=False)
                for cell in range(tile.rows * tile.vectors):
                    at, vector = divmod(cell, tile.vectors)
                    writer.line(f"sums{phase}[{at}][{panel * tile.vectors + vector}] = totals[{cell}];")
            with rows() as (row, member), writer.block(f"if ({step} < lengths[{row}])"):
                time = layer.time(writer, direction, step, f"lengths[{row}]")
                with writer.loop("unit", units, pragma="VECTORIZE") as unit:
                    sums = [
                        f"(({tile.scalar}*)sums{each}[{row}])[{gate * units + unit}]"
                        for each, gates in enumerate(layer.phases)
                        for gate in range(len(gates))
                    ]
                    operands = (time, (direction, member, unit), sums, states(row, unit))
                    if phase + 1 < len(packed):
                        writer.line(f"reset[{row}][{unit}] = {layer.compute(writer, phase, *operands)[0]};")
                    else:
                        layer.advance(writer, *operands)
    with rows() as (row, member):
        with writer.loop("time", layer.steps, f"lengths[{row}]") as time, writer.loop("unit", units) as unit:
            layer.store(writer, time, (direction, member, unit), "0")
        with writer.loop("unit", units) as unit:
            layer.finish(writer, (direction, member, unit), states(row, unit))


def _write_for_gpu(layer: _Layer, weights: Value, assembly: Assembly, group: Group) -> list[Launch]:
    """A work-group is one direction of one sequence. A thread keeps its units' sums and memory to itself."""
    writer, grid, units = GpuWriter(assembly, group), layer.value.shape[1:3], layer.units
    turns, sources = -(-units // THREADS), ["hidden", "reset"][: len(layer.phases)]
    threads, kind = -(-units // turns), register_type(layer.value.dtype)
    for name in sources:
        writer.line(f"SHARED {kind} {name}[{units}];")
    writer.line(f"{kind} memory[{turns}], sums[{layer.cell.gates}][{turns}];")
    direction, member = writer.named(writer.task(grid), grid)
    writer.line(f"const index_t length = {writer.read(layer.lengths, (member,))};")

    @contextmanager
    def own_units() -> Iterator[tuple[Index, list[str], list[str]]]:
        with writer.loop("turn", turns, pragma=UNROLL) as turn:
            unit = writer.define("unit", f"{turn} * {threads} + THREAD", units)
            states = [f"hidden[{unit}]", f"memory[{turn}]"][: layer.cell.states]
            with writer.block(f"if ({unit} < {units})" if turns * threads > units else ""):
                yield (direction, member, unit), [f"sums[{gate}][{turn}]" for gate in range(layer.cell.gates)], states

    with own_units() as (place, _, states):
        layer.start(writer, place, states)
    with writer.loop("time", layer.steps, "length") as time, own_units() as (place, _, _):
        layer.store(writer, time, place, "0")
    with writer.loop("step", layer.steps, stop="length") as step:
        time = layer.time(writer, direction, step, "length")
        for phase, (source, gates) in enumerate(zip(sources, layer.phases, strict=True)):
            writer.line("BARRIER;")
            with own_units() as (place, sums, states):
                writer.line(f"{' = '.join(sums[gate] for gate in gates)} = 0;")
                with writer.loop("deep", units, pragma='_Pragma("unroll 8")') as deep:
                    for gate in gates:
                        weight = writer.read(weights, (direction, deep, gate * units + place[2]))
                        writer.line(f"{sums[gate]} += {source}[{deep}] * {weight};")
                if phase + 1 < len(sources):
                    writer.line(f"reset[{place[2]}] = {layer.compute(writer, phase, time, place, sums, states)[0]};")
        writer.line("BARRIER;")
        with own_units() as (place, sums, states):
            layer.advance(writer, time, place, sums, states)
    with own_units() as (place, _, states):
        layer.finish(writer, place, states)
    return [writer.finish("recurrence", grid[0] * grid[1], threads)]
