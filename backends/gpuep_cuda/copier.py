"""A kernel that makes many copies in one launch. A call for each tensor of a KV cache would outlast the model."""

import struct
from collections.abc import Iterator, Sequence

from gpuep.plan.device import Block

NAME, THREADS = "copy_many", 256
FEWEST = 4  # Fewer copies cost less one by one.
_MOST = 64  # In one launch. The table is the kernel's parameter, so it needs no upload.
_BYTES_A_GROUP, _MOST_GROUPS = 16 * 4 * THREADS, 1024

SOURCE = f"""\
typedef unsigned long long u64;
struct Copy {{ char* to; const char* from; u64 size; }};
struct Table {{ Copy copies[{_MOST}]; }};
extern "C" __global__ void __launch_bounds__({THREADS}) {NAME}(const Table table) {{
  const Copy copy = table.copies[blockIdx.y];
  const u64 first = (u64)blockIdx.x * {THREADS} + threadIdx.x, step = (u64)gridDim.x * {THREADS};
  const u64 vectors = ((u64)copy.to | (u64)copy.from) % 16 ? 0 : copy.size / 16;
  for (u64 at = first; at < vectors; at += step) ((uint4*)copy.to)[at] = ((const uint4*)copy.from)[at];
  for (u64 at = vectors * 16 + first; at < copy.size; at += step) copy.to[at] = copy.from[at];
}}
"""


def tables(moves: Sequence[tuple[Block, Block, int]]) -> Iterator[tuple[tuple[int, int], bytes]]:
    """The grid and the argument of each launch."""
    for start in range(0, len(moves), _MOST):
        part = moves[start : start + _MOST]
        numbers = [number for to, source, size in part for number in (to.address, source.address, size)]
        groups = min(max(numbers[2::3]) // _BYTES_A_GROUP + 1, _MOST_GROUPS)
        yield (groups, len(part)), struct.pack(f"{len(numbers)}Q{24 * (_MOST - len(part))}x", *numbers)
