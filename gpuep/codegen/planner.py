"""From a graph of primitives to a plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuep import debug
from gpuep.codegen import (
    cpu_attention,
    cpu_pointwise,
    cpu_product,
    cpu_reduction,
    cpu_winograd,
    custom,
    gpu_attention,
    gpu_loops,
    gpu_product,
    narrow,
    recurrence,
    scan,
    scatter,
    sort,
)
from gpuep.codegen.dialects import prelude
from gpuep.codegen.prepare import prepare
from gpuep.codegen.scalars import STORAGE_TYPES
from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly
from gpuep.ir.composites import DECOMPOSITIONS
from gpuep.ir.dtypes import FLOAT64
from gpuep.ir.extents import extents
from gpuep.ir.fuse import CONTRACTIONS, FUSIBLE, Group, fuse
from gpuep.ir.graph import Graph, Value, is_weight, topological
from gpuep.ir.guards import less
from gpuep.ir.indexing import as_strided, without_reshape
from gpuep.ir.optimize import optimize
from gpuep.ir.sizes import product
from gpuep.plan.steps import Buffer, Claim, Launch, LibraryCall, Plan, Strided

Scheduler = Callable[[Value, Target], Schedule]

_ON_BOTH: dict[str, Scheduler] = {
    "scan": scan.schedule,
    "scatter": scatter.schedule,
    "sort_order": sort.schedule,
    "recurrence": recurrence.schedule,
    "custom": custom.schedule,
}
_SCHEDULES: dict[str, dict[str, Scheduler]] = {
    "cpu": {
        **_ON_BOTH,
        "matmul": cpu_product.schedule,
        "conv": cpu_winograd.schedule,
        "attention": cpu_attention.schedule,
    },
    "gpu": {
        **_ON_BOTH,
        "matmul": gpu_product.schedule,
        "conv": gpu_product.schedule,
        "attention": gpu_attention.schedule,
    },
}
# The margin is for the threads and tiles that lie past a tensor's end.
_LARGEST_NARROW_INDEX = 2**30


def type_refusal(value: Value, target: Target) -> str | None:
    for dtype in (value.dtype, *(() if is_weight(value) else (operand.dtype for operand in value.inputs))):
        if dtype not in STORAGE_TYPES or (dtype == FLOAT64 and not target.float64):
            return f"has no {'string' if dtype.hasobject else dtype} tensors"
        if value.primitive in CONTRACTIONS and dtype in (*narrow.FLOATS, *narrow.INTEGERS):
            return f"has no {value.primitive} of {dtype} tensors"
    if value.primitive == "recurrence" and not is_weight(value):
        return recurrence.refusal(value)
    if value.primitive == "custom":
        return custom.refusal(value, target)
    known = {"input", "constant", *FUSIBLE, *DECOMPOSITIONS, *_SCHEDULES[target.schedule]}
    return None if is_weight(value) or value.primitive in known else f"has no kernel for {value.primitive}"


def build_plan(graph: Graph, target: Target) -> tuple[Plan, dict[str, Value]]:
    """The plan, and the constants that it keeps resident."""
    table = _SCHEDULES[target.schedule]
    graph = prepare(optimize(graph, target.precision), target, table)
    debug.report("graph", lambda: f"# prepared\n{graph}\n")
    schedules: dict[Value, Schedule] = {}

    def scheduled_operands(value: Value) -> Sequence[Value]:
        """A schedule's operands may need schedules themselves."""
        if value.primitive not in table:
            return value.inputs
        graph.builder.origins = value.origins
        schedules[value] = table[value.primitive](value, target)
        return schedules[value].operands

    topological(graph.outputs, is_weight, scheduled_operands)
    claims, notes = _offer_to_libraries(graph, target)
    bases = {value: [_base(operand) for operand in claim.operands] for value, claim in claims.items()}
    stored = [value for schedule in schedules.values() for value in schedule.stored]
    stored += [each for value, claim in claims.items() for each in (claim.result, *bases[value])]

    def operands(value: Value) -> Sequence[Value]:
        return [*schedules[value].operands, *bases.get(value, ())] if value in schedules else value.inputs

    groups = fuse(stored, graph.outputs, operands)
    values = topological(graph.outputs, is_weight, operands)
    weights = [value for value in values if is_weight(value)]
    buffers = {value: Buffer(value.shape, value.dtype, value.key, value) for value in weights}
    buffers |= {
        value: Buffer(value.shape, value.dtype, value=value)
        for value in (*graph.inputs, *(group.root for group in groups))
    }
    assembly = Assembly(target, graph.symbols, buffers)
    launches: list[Launch] = []
    for group in groups:
        if group.anchor is None:
            launches += [replace(launch, group=group) for launch in _loops(assembly, group)]
            continue
        written = schedules[group.anchor].write(assembly, group)
        call = _library_call(claims.get(group.anchor), group, buffers) if len(written) == 1 else None
        launches += [replace(launch, group=group, call=call, note=notes.get(group.anchor)) for launch in written]
    outputs = tuple(buffers[without_reshape(output)] for output in graph.outputs)
    used = {*outputs, *(buffer for launch in launches for buffer in launch.reads_and_writes)}
    counts = extents([*graph.values(), *values]) | {product(buffer.shape) for buffer in used}
    wide = not all(less(count, _LARGEST_NARROW_INDEX) for count in counts)
    plan = Plan(
        symbols=graph.symbols,
        inputs=tuple(buffers[value] for value in graph.inputs),
        outputs=outputs,
        output_shapes=tuple(output.shape for output in graph.outputs),
        resident=graph.resident,
        launches=tuple(launches),
        prelude=prelude(target, wide) + narrow.functions_for("".join(launch.kernel.source for launch in launches)),
        faults=tuple(assembly.faults),
    )
    return plan, {str(value.key): value for value in weights if buffers[value] in used}


def _loops(assembly: Assembly, group: Group) -> list[Launch]:
    if assembly.target.schedule == "gpu":
        return gpu_loops.write(assembly, group)
    return [(cpu_reduction if group.reductions else cpu_pointwise).write(assembly, group)]


def _offer_to_libraries(graph: Graph, target: Target) -> tuple[dict[Value, Claim], dict[Value, str]]:
    users = graph.users()
    claims: dict[Value, Claim] = {}
    notes: dict[Value, str] = {}
    taken: set[Value | None] = set()

    def sole_reader(value: Value) -> Value | None:
        readers = users.get(value, [])
        return readers[0] if len(readers) == 1 and readers[0] not in taken else None

    # Where two contractions meet in a sum, the later one takes it, as it does in fusion.
    for value in reversed(users):
        if value.primitive not in CONTRACTIONS or is_weight(value):
            continue
        value.builder.origins = value.origins
        for library in target.libraries:
            answer = library.claim(value, sole_reader)
            if isinstance(answer, str):
                notes[value] = answer
            elif answer is not None:
                claims[value] = answer
                notes.pop(value, None)
                link: Value | None = value
                while link is not None and link is not answer.result:
                    link = sole_reader(link)
                    taken.add(link)
                break
    return claims, notes


def _base(operand: Value) -> Value:
    """What has to be in memory for a library to address an operand by strides."""
    strided = as_strided(operand)
    return strided[0] if strided else without_reshape(operand)


def _library_call(claim: Claim | None, group: Group, buffers: dict[Value, Buffer]) -> LibraryCall | None:
    if claim is None or group.root is not without_reshape(claim.result):
        return None

    def describe(value: Value, base: Value) -> Strided:
        strided = as_strided(value, {base})
        assert strided is not None
        return Strided(buffers[base], strided[1], value.shape, strided[2])

    operands = tuple(describe(operand, _base(operand)) for operand in claim.operands)
    return LibraryCall(claim, operands, describe(claim.result, group.root))
