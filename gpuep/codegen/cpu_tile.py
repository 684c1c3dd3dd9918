"""The innermost loop of every product on a CPU: a tile of sums in vector registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuep.codegen.scalars import STORAGE_TYPES
from gpuep.codegen.target import Target
from gpuep.codegen.writer import Writer
from gpuep.ir.dtypes import BFLOAT16, FLOAT16, DType
from gpuep.ir.sizes import Size

NO_UNROLL = '_Pragma("nounroll")'
_VECTOR_NAMES = {"float": "float", "double": "double", "i32": "int", "u32": "uint", "i64": "long", "u64": "ulong"}
_CACHE_LINE = 64


def sum_registers(target: Target) -> int:
    return 12 if target.vector_width == 8 else 24  # AVX2 has 16 in all; AVX-512 and NEON have 32.


def vector_width(target: Target, dtype: DType) -> int:
    return max(2, target.vector_width * 4 // dtype.itemsize)


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    width: int
    dtype: DType
    is_bytewise: bool = False  # Each word holds four bytes along the depth: unsigned on the left, signed on the right.

    @staticmethod
    def fit(target: Target, dtype: DType, columns: Size) -> "Tile":
        width, registers = vector_width(target, dtype), sum_registers(target)
        choices = range(registers // 6, 0, -1)
        vectors = choices[0]
        if isinstance(columns, int):
            # Narrow tiles load more for each product, which is weighed against the padding of wide ones.
            vectors = min(choices, key=lambda count: -(-columns // (count * width)) * (count + 0.25))
        # LLVM may hold all of a step's left elements in registers at once, so tall tiles spill.
        return Tile(min(10 if vectors == 1 else 8, registers // vectors), vectors, width, dtype)

    @property
    def columns(self) -> int:
        return self.vectors * self.width

    @property
    def scalar(self) -> str:
        return STORAGE_TYPES[self.dtype]

    @property
    def vector(self) -> str:
        return f"{_VECTOR_NAMES[self.scalar]}{self.width}"

    def _load(self, position: int, dtype: DType) -> str:
        if dtype == FLOAT16:
            return f"vload_half{self.width}({position}, (GLOBAL const half*)right)"
        loaded = f"vload{self.width}({position}, right)"
        if dtype == BFLOAT16:
            return f"as_{self.vector}(convert_uint{self.width}({loaded}) << 16)"
        return loaded if dtype == self.dtype else f"convert_{self.vector}({loaded})"

    def multiply(
        self, writer: Writer, lefts: Sequence[str], dtype: DType, depth: str, sums: str, resume: str, *, prefetch: bool
    ) -> None:
        """Sum over `k` the products of each of `lefts`, which may use `k`, and row `k` of a panel.

        The panel has this type and lies at the pointer `right`, which advances. The sums go to the vectors at `sums`,
        and start from them if `resume` holds. `prefetch` fetches half as much as is read, from the pointer `ahead`.
        """
        cells = [(row, vector) for row in range(len(lefts)) for vector in range(self.vectors)]
        writer.line(f"{self.vector} {', '.join(f'sum{row}_{vector} = 0' for row, vector in cells)};")
        with writer.block(f"if ({resume})"):
            for row, vector in cells:
                writer.line(f"sum{row}_{vector} = ({sums})[{row * self.vectors + vector}];")
        writer.line(NO_UNROLL)
        with writer.block(f"for (i64 k = 0; k < {depth}; k++, right += {self.columns})"):
            for vector in range(self.vectors):
                writer.line(f"const {self.vector} right{vector} = {self._load(vector, dtype)};")
            for offset in range(0, self.columns // 2 * prefetch, _CACHE_LINE // dtype.itemsize):
                writer.line(f"PREFETCH(ahead + k * {self.columns // 2} + {offset});")
            for row, vector in cells:
                step = "ADD_BYTE_PRODUCTS({}, {}, {});" if self.is_bytewise else "{} += {} * {};"
                writer.line(step.format(f"sum{row}_{vector}", lefts[row], f"right{vector}"))
        for row, vector in cells:
            writer.line(f"({sums})[{row * self.vectors + vector}] = sum{row}_{vector};")

    def transpose(self, writer: Writer, target: str, source: str, rows: int, columns: int) -> None:
        """Between arrays of vectors, by shuffles, which are many times faster than gathers. Sizes count elements."""
        width = self.width
        with writer.loops("square", (rows // width, columns // width), NO_UNROLL) as (down, across):
            vectors = [f"{source}[{(down * width + row) * (columns // width) + across}]" for row in range(width)]
            # Each round moves one bit of an element's column number to its row number.
            for _ in range(width.bit_length() - 1):
                pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
                vectors = [writer.name("shuffled") for _ in vectors]
                halves = [f"{first}.{half}, {second}.{half}" for half in ("even", "odd") for first, second in pairs]
                for name, text in zip(vectors, halves, strict=True):
                    writer.line(f"const {self.vector} {name} = ({self.vector})({text});")
            for row, name in enumerate(vectors):
                writer.line(f"{target}[{(across * width + row) * (rows // width) + down}] = {name};")
