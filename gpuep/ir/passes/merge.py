"""Merges products of one operand with several constant matrices, such as attention's query, key and value."""

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType
from gpuep.ir.graph import VIEWS, Graph, Value
from gpuep.ir.rewrite import rebuild, with_inputs
from gpuep.ir.sizes import Size, total


def merge_matmuls(graph: Graph) -> Graph:
    groups: dict[tuple[Value, Size, DType], list[Value]] = {}
    for value, users in graph.users().items():
        if (
            value.primitive == "matmul"
            and value.key is None
            and value.inputs[1].rank == 2
            and all(parameter.key is not None for parameter in value.inputs[1:])
            # Arithmetic on a product runs in the same kernel, and an output needs its own buffer. Merging loses both.
            and all(user is not None and user.primitive in VIEWS | {"attention"} for user in users)
        ):
            left = value.inputs[0]
            rows = left.inputs[0] if left.primitive == "reshape" else left
            groups.setdefault((rows, left.shape[-1], value.dtype), []).append(value)
    group_of = {member: group for group in groups.values() if len(group) > 1 for member in group}
    parts: dict[Value, Value] = {}

    def merge_group(old: Value, inputs: list[Value]) -> Value:
        if old in group_of and old not in parts:
            parts.update(_merge(inputs[0], group_of[old]))
        return parts.get(old) or with_inputs(old, inputs)

    return rebuild(graph, merge_group) if group_of else graph


def _merge(left: Value, members: list[Value]) -> dict[Value, Value]:
    builder, dtype = left.builder, members[0].dtype
    builder.origins = tuple(dict.fromkeys(origin for member in members for origin in member.origins))
    bias = None
    if any(member.inputs[2:] for member in members):
        biases = [member.inputs[2:] or [p.full(builder, member.shape[-1:], 0, dtype)] for member in members]
        bias = p.concat([each for (each,) in biases], 0)
    merged = p.matmul(left, p.concat([member.inputs[1] for member in members], 1), bias, dtype)
    widths = [member.shape[-1] for member in members]
    return {
        member: p.reshape(p.narrow(merged, -1, total(widths[:position]), widths[position]), member.shape)
        for position, member in enumerate(members)
    }
