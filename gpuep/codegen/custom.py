"""Makes a user's own kernel one of a plan's launches."""

import hashlib
import math
import re
from functools import partial

from gpuep.codegen.schedule import Schedule
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Assembly
from gpuep.ir.custom import Source
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.indexing import without_reshape
from gpuep.ir.sizes import Atom, Size, Symbol, render
from gpuep.plan.steps import Kernel, Launch

_FUNCTIONS = {"//": "floor_divide", "%": "floor_modulo", "min": "least", "max": "greatest"}


def refusal(value: Value, target: Target) -> str | None:
    if target.dialect in value.attributes["implementation"].sources:
        return None
    return f"was given no {target.dialect} kernel for this custom operator"


def schedule(value: Value, target: Target) -> Schedule:
    # A buffer cannot be empty, so the kernel gets one that it has no reason to read.
    operands = [value.builder.constant([0], each.dtype) if 0 in each.shape else each for each in value.inputs]
    return Schedule(operands, partial(_write, value, operands), stored=[*operands, value])


def _number(assembly: Assembly, number: Size | float) -> str:
    def atom(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return f"gpuep_sizes[{assembly.symbols.index(atom.text)}]"
        return f"{_FUNCTIONS[atom.name]}({_number(assembly, atom.left)}, {_number(assembly, atom.right)})"

    if not isinstance(number, float):
        return render(number, atom)
    if not math.isfinite(number):
        return "as_float(0x7fc00000u)" if math.isnan(number) else f"{'-' * (number < 0)}as_float(0x7f800000u)"
    return repr(number) + ("" if assembly.target.float64 else "f")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _write(value: Value, operands: list[Value], assembly: Assembly, group: Group) -> list[Launch]:
    source: Source = value.attributes["implementation"].sources[assembly.target.dialect]
    groups, threads = value.attributes["groups"], value.attributes["threads"]
    parameters = [*source.pointers, "GLOBAL const i64* gpuep_sizes", "GLOBAL int* gpuep_status"]
    # A launch may have been prepared for a larger grid, which the kernel must not notice.
    lines = [f"const i64 gpuep_groups = {_number(assembly, groups)};", "if (GROUP >= gpuep_groups) return;"]
    numbers = zip(source.scalars, value.attributes["arguments"], strict=True)
    lines += [f"{declaration} = {_number(assembly, number)};" for declaration, number in numbers]
    body = re.sub(r"\bgridDim\s*\.\s*x\b|\bget_num_groups\s*\(\s*0\s*\)", "gpuep_groups", source.body)
    body = re.sub(r"\bget_global_size\s*\(\s*0\s*\)", f"(gpuep_groups * {threads})", body)
    text = f"({', '.join(parameters)}) {{\n" + "".join(f"  {line}\n" for line in lines) + body + "}\n"
    # Several nodes may bring the same helper functions into one program.
    name, once = f"custom_{_digest(f'{threads}{source}{text}')}", f"CUSTOM_{_digest(source.before + source.after)}"
    text = (
        f"#ifndef {once}\n{source.before}\n#endif\nKERNEL({threads}) {name}{text}"
        f"#ifndef {once}\n#define {once}\n{source.after}\n#endif\n"
    )
    buffers = tuple(assembly.buffers[without_reshape(each)] for each in (*operands, value))
    return [Launch(Kernel(name, text, threads), buffers, groups, value.origins)]
