"""Compiles CUDA source to a cubin with NVRTC, which needs neither a card nor a driver."""

import json
import re
import struct
from dataclasses import dataclass

from cuda.bindings import nvrtc

from gpuep import cache, debug
from gpuep.errors import EPFail
from gpuep.providers.artifacts import Artifacts

_SPILLS = re.compile(r"Function properties for (\w+)\s+.*?(\d+) bytes spill stores")


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    code_bytes: dict[str, int]  # By kernel.
    spilled_bytes: dict[str, int]


def compile_source(source: str, architecture: int, artifacts: Artifacts | None = None) -> Binary:
    """A cubin rather than PTX, since a driver refuses the PTX of a newer NVRTC."""
    version = tuple(nvrtc.nvrtcVersion()[1:])
    options = [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "--ptxas-options=-v"]
    if version >= (12, 9):
        options.append("--no-cache")  # A hit in NVRTC's own cache would not tell the spills.
    if debug.enabled("memory"):
        options.append("--generate-line-info")
    key = cache.key(source, options, version)
    artifacts = artifacts or Artifacts()
    if stored := artifacts.read("cuda", key):
        spills, _, cubin = stored.partition(b"\n")
    else:
        artifacts.compiling("kernels with NVRTC")
        cubin, log = _run_nvrtc(source, options)
        spills = json.dumps({name: int(count) for name, count in _SPILLS.findall(log)}).encode()
        artifacts.write("cuda", key, spills + b"\n" + cubin)
    return Binary(cubin, _code_bytes(cubin), json.loads(spills))


def _run_nvrtc(source: str, options: list[str]) -> tuple[bytes, str]:
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"gpuep.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        raw_log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw_log)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise EPFail(f"NVRTC failed with {status.name}. GPUEP_DEBUG=source shows its input.\n{log[:4000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _code_bytes(cubin: bytes) -> dict[str, int]:
    """A cubin is a 64-bit ELF file with a section `.text.NAME` for each kernel."""
    table, entry_bytes, count, names_section = struct.unpack_from("<40xQ10xHHH", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + number * entry_bytes) for number in range(count)]
    names = sections[names_section][1]
    sizes = {cubin[names + at : cubin.index(0, names + at)].decode(): size for at, _, size in sections}
    return {name.removeprefix(".text."): size for name, size in sizes.items() if name.startswith(".text.")}
