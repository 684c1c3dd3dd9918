"""Builds CUDA source with g++ over fibers.h, and launches its kernels."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

_KERNELS = re.compile(
    r'^(?:KERNEL\w*\(.*?\)|\s*extern "C"\s+__global__\s+void(?:\s+__launch_bounds__\(.*?\))?)\s+(\w+)\(', re.M
)
# A card faults on a misaligned vector, and a processor does not, so the sanitizer has to.
_OPTIONS = "-std=c++17 -Og -w -fPIC -fno-strict-aliasing -fcf-protection=none -fsanitize=alignment"
_OPTIONS += " -fno-sanitize-recover=alignment"


def kernel_names(source):
    return _KERNELS.findall(source)


@functools.cache
def _workshop():
    """A folder with the header precompiled, since parsing it takes longer than most programs."""
    folder = tempfile.TemporaryDirectory(prefix="gpuep-fibers-")
    header = Path(folder.name, "fibers.h")
    header.write_text(Path(__file__).with_name("fibers.h").read_text())
    _gxx("-x", "c++-header", header)
    return folder


def _gxx(*arguments):
    done = subprocess.run(["g++", *_OPTIONS.split(), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


@functools.cache
def build(source):
    """Each kernel, by name."""
    folder = _workshop().name
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", dir=folder) as file:
        file.write("\n".join(['#include "fibers.h"', source, *(f"EXPORT({name})" for name in kernel_names(source))]))
        file.flush()
        _gxx("-shared", "-Wl,-Bsymbolic", file.name, "-o", f"{file.name}.so")
        library = ctypes.PyDLL(f"{file.name}.so")  # It keeps the GIL, since all launches share the fibers.
    library.launch.restype = ctypes.c_bool
    return {name: Kernel(library, name) for name in kernel_names(source)}


class Kernel:
    def __init__(self, library, name):
        self.name, self._library, self._entry = name, library, ctypes.c_void_p()
        sizes = (ctypes.c_int * 512)()
        self.parameter_bytes = sizes[: getattr(library, f"describe_{name}")(ctypes.byref(self._entry), sizes)]

    def run(self, shape, arguments):
        """`shape` is the grid, then the block; each argument is the bytes of a parameter."""
        values = [ctypes.create_string_buffer(argument) for argument in arguments]
        table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        finished = self._library.launch(self._entry, (ctypes.c_uint * 6)(*shape), table)
        assert finished, f"threads of {self.name} wait at a barrier that the others never reach"
