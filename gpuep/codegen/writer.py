"""Writes one kernel. A schedule lays out the loops, and `read` turns any value at any index into C."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpuep.codegen import scalars
from gpuep.codegen.cpu_functions import vectorize
from gpuep.codegen.target import Target
from gpuep.errors import GpuepError, InvalidArgument, OutOfRange
from gpuep.ir import sizes
from gpuep.ir.dtypes import DType
from gpuep.ir.evaluate import index_fault
from gpuep.ir.fuse import Group, is_literal
from gpuep.ir.graph import Value
from gpuep.ir.indexing import SIMPLE_VIEWS, Index, flatten, inside_padding, source_index, variable, view_index
from gpuep.ir.sizes import Atom, Size, Symbol
from gpuep.plan.steps import Buffer, Kernel, Launch

_LONGEST_INDEX = 400  # Characters. A longer one gets a name, since chains of views would double it at each step.


@dataclass
class Assembly:
    """What the kernels of one plan share."""

    target: Target
    symbols: Sequence[str]
    buffers: dict[Value, Buffer]
    faults: list[tuple[type[GpuepError], str]] = field(default_factory=list)


class Writer:
    def __init__(self, assembly: Assembly, group: Group) -> None:
        self.assembly, self.group, self.target = assembly, group, assembly.target
        self.operations: set[Atom] = set()  # The divisions and the like that indices needed.
        self.accesses: list[tuple[Buffer, Size]] = []
        self._lines: list[str] = []
        self._scopes: list[dict[Any, str]] = [{}]
        self._pointers: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        self._symbols: set[str] = set()
        self._name_count = 0
        self._may_fail = False

    def line(self, text: str) -> None:
        self._lines.append("  " * len(self._scopes) + text)

    def name(self, stem: str) -> str:
        self._name_count += 1
        return f"{stem}_{self._name_count}"

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    @contextmanager
    def loop(
        self, stem: str, limit: Size, start: str = "0", stop: str | None = None, step: int = 1, pragma: str = ""
    ) -> Iterator[Size]:
        """A loop whose variable stays below `limit`, which is also where it stops unless told otherwise."""
        name = self.name(stem)
        head = f"for (index_t {name} = {start}; {name} < {stop or self.index(limit)}; {name} += {step})"
        if pragma == "VECTORIZE" and isinstance(limit, int):
            pragma = vectorize(limit, self.target.vector_width)
        if pragma:
            self.line(pragma)
        with self.block(head):
            yield variable(name, limit)

    @contextmanager
    def loops(self, stem: str, shape: Sequence[Size], pragma: str = "") -> Iterator[Index]:
        with ExitStack() as stack:
            stack.enter_context(self.block())
            yield tuple(0 if size == 1 else stack.enter_context(self.loop(stem, size, pragma=pragma)) for size in shape)

    def define(self, stem: str, text: str, limit: Size) -> Size:
        """An index that the kernel computes. It may be used only where it is non-negative and below `limit`."""
        name = self.name(stem)
        self.line(f"const index_t {name} = {text};")
        return sizes.of(Symbol(name, 0, limit))

    def named(self, index: Sequence[Size], shape: Sequence[Size]) -> Index:
        """The same index, worked out here and now, which keeps its divisions out of inner loops."""
        pairs = zip(index, shape, strict=True)
        return tuple(at if isinstance(at, int) else self.define("at", self.index(at), size) for at, size in pairs)

    def assign(self, text: str, dtype: DType) -> str:
        name = self.name("value")
        self.line(f"const {scalars.register_type(dtype)} {name} = {text};")
        return name

    def index(self, size: Size) -> str:
        """C for a size or index, safe to use as an operand."""
        text = sizes.render(size, self._atom)
        return text if text.isidentifier() or text.isdigit() else f"({text})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            if atom.limit is None:
                self._symbols.add(atom.text)
            return atom.text
        if known := self._recall(atom):
            return known
        self.operations.add(atom)
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.name in ("//", "%") and sizes.is_nonnegative(atom.left):
            text = f"{left} {atom.name[0]} {right}"
        else:
            function = {"//": "floor_divide", "%": "floor_modulo", "min": "least", "max": "greatest"}[atom.name]
            text = f"{function}({left}, {right})"
        name = self._scopes[-1][atom] = self.name("index")
        self.line(f"const index_t {name} = {text};")
        return name

    def condition(self, margins: Sequence[Size]) -> str:
        return " & ".join(f"({self.index(margin)} >= 0)" for margin in margins) or "1"

    def _recall(self, key: Any) -> str | None:
        return next((scope[key] for scope in reversed(self._scopes) if key in scope), None)

    def pointer(self, buffer: Buffer, *, written: bool = False) -> str:
        if written:
            self._written.add(buffer)
        return self._pointers.setdefault(buffer, f"buffer{len(self._pointers)}")

    def load(self, buffer: Buffer, offset: Size) -> str:
        self.accesses.append((buffer, offset))
        return self.assign(scalars.load(self.pointer(buffer), self.index(offset), buffer.dtype), buffer.dtype)

    def store(self, buffer: Buffer, offset: Size, element: str) -> None:
        self.accesses.append((buffer, offset))
        self.line(scalars.store(self.pointer(buffer, written=True), self.index(offset), element, buffer.dtype))

    def bind(self, value: Value, element: str) -> None:
        """Until the block ends this is the value's element. Fusion ensures that no other one is asked for."""
        self._scopes[-1][value] = element

    def root_index(self, index: Index) -> Index:
        for step in reversed(self.group.path):
            index = view_index(step.view, index)
        return index

    def store_root(self, index: Index) -> None:
        """Compute and store the root's element that belongs to an index of the group's domain."""
        root, index = self.group.root, self.root_index(index)
        self.store(self.assembly.buffers[root], flatten(index, root.shape), self.read(root, index))

    def fail(self, condition: str, error: type[GpuepError], message: str) -> None:
        """Make the run raise an error if the condition holds. The kernel goes on, and must stay within bounds."""
        if (error, message) not in self.assembly.faults:
            self.assembly.faults.append((error, message))
        # Kept in a register until the kernel ends, since a store would keep a loop from being vectorised.
        self.line(f"fault = greatest(fault, ({condition}) ? {self.assembly.faults.index((error, message)) + 1} : 0);")
        self._may_fail = True

    def read(self, value: Value, index: Index) -> str:
        """A name or literal for one element, in its register type. The index must be within bounds."""
        if known := self._recall(value) or self._recall((value, index)):
            return known
        if is_literal(value):
            return scalars.literal(value.attributes["array"].reshape(()), value.dtype)
        if value in self.assembly.buffers and value is not self.group.root:
            element = self.load(self.assembly.buffers[value], flatten(index, value.shape))
        else:
            element = self._compute(value, index)
        self._scopes[-1][value, index] = element
        return element

    def _compute(self, value: Value, index: Index) -> str:
        dtype = value.dtype
        match value.primitive:
            case "elementwise":
                operands = [self.read(operand, index) for operand in value.inputs]
                return self.assign(scalars.apply(value.operation, operands, value.inputs[-1].dtype), dtype)
            case "cast" | "bitcast":
                conversion = scalars.convert if value.primitive == "cast" else scalars.reinterpret
                source = value.inputs[0]
                element = self.assign(conversion(self.read(source, index), source.dtype, dtype), dtype)
                if value.attributes.get("checked"):
                    self.fail(f"!(fabs({element}) <= 65504.0f)", OutOfRange, "an activation is beyond float16's range")
                return element
            case "iota":
                return self.assign(self.index(index[0]), dtype)
            case "sizes":
                position = self.index(flatten(index, value.shape))
                *entries, last = (
                    sizes.render(entry, lambda a: f"(i64){self._atom(a)}") for entry in value.attributes["entries"]
                )
                return self.assign("".join(f"{position} == {n} ? {e} : " for n, e in enumerate(entries)) + last, dtype)
            case "concat":
                return self._concat(value, value.inputs, index)
            case "gather":
                return self.read(value.inputs[0], self.indexed(value, value.inputs[1:], index))
        assert value.primitive in SIMPLE_VIEWS, f"{value} has no place in this kernel"

        def inner() -> str:
            source, at = value.inputs[0], source_index(value, index)
            return self.read(source, self.named(at, source.shape) if len(str(at)) > _LONGEST_INDEX else at)

        if value.primitive == "pad":
            fill = scalars.literal(value.attributes["fill"], dtype)
            return self.choose(inside_padding(value, index), inner, lambda: fill, dtype)
        return inner()

    def choose(self, margins: Sequence[Size], first: Callable[[], str], second: Callable[[], str], dtype: DType) -> str:
        """The first element where no margin is negative, else the second. Only the chosen one is computed."""
        if any(sizes.is_nonnegative(-1 - margin) for margin in margins):
            return second()
        if not (margins := [margin for margin in margins if not sizes.is_nonnegative(margin)]):
            return first()
        name = self.name("chosen")
        self.line(f"{scalars.register_type(dtype)} {name};")
        for head, element in ((f"if ({self.condition(margins)})", first), ("else", second)):
            with self.block(head):
                self.line(f"{name} = {element()};")
        return name

    def _concat(self, value: Value, parts: Sequence[Value], index: Index) -> str:
        if len(parts) == 1:
            return self.read(parts[0], index)
        axis, middle = value.attributes["axis"], len(parts) // 2
        boundary = sizes.total(part.shape[axis] for part in parts[:middle])
        shifted = (*index[:axis], index[axis] - boundary, *index[axis + 1 :])
        return self.choose(
            [boundary - 1 - index[axis]],
            lambda: self._concat(value, parts[:middle], index),
            lambda: self._concat(value, parts[middle:], shifted),
            value.dtype,
        )

    def indexed(self, value: Value, indices: Sequence[Value], index: Index) -> Index:
        """The place in a gather's or scatter's first input that its indices choose. A bad index fails the run."""
        axis, end = value.attributes["axis"], value.attributes["axis"] + indices[0].rank
        chosen = []
        for tensor, size in zip(indices, value.inputs[0].shape[axis:], strict=False):
            raw, limit, name = self.read(tensor, index[axis:end]), self.index(size), self.name("wrapped")
            kind = "unsigned_index_t" if tensor.dtype.itemsize < 8 else "u64"
            self.line(f"const {kind} {name} = ({kind}){raw} + ({raw} < 0 ? {limit} : 0);")
            self.fail(f"{name} >= ({kind}){limit}", InvalidArgument, index_fault(value))
            chosen.append(self.define("at", f"{name} < ({kind}){limit} ? (index_t){name} : 0", size))
        return (*index[:axis], *chosen, *index[end:])

    def finish(self, kind: str, groups: Size, threads: int) -> Launch:
        parameters = [
            f"GLOBAL {'const ' * (buffer not in self._written)}{scalars.STORAGE_TYPES[buffer.dtype]}* RESTRICT {name}"
            for buffer, name in self._pointers.items()
        ]
        parameters += ["GLOBAL const i64* RESTRICT sizes", "GLOBAL int* RESTRICT status"]
        symbols = enumerate(self.assembly.symbols)
        lines = [f"  const index_t {name} = sizes[{position}];" for position, name in symbols if name in self._symbols]
        lines += self._lines
        if self._may_fail:
            lines = ["  index_t fault = 0;", *lines, "  if (fault) RAISE(status, fault);"]
        text = f"({', '.join(parameters)}) {{\n" + "\n".join(lines) + "\n}\n"
        name = f"{kind}_{hashlib.sha256(f'{threads}{text}'.encode()).hexdigest()[:12]}"
        nodes = tuple(dict.fromkeys(origin for value in reversed(self.group.members) for origin in value.origins))
        return Launch(Kernel(name, f"KERNEL({threads}) {name}{text}", threads), tuple(self._pointers), groups, nodes)
