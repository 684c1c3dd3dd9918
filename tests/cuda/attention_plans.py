"""Asks cuDNN whether an H100 has plans for the pickled problems on stdin, and prints how many.

Its attention engines load only beside a libcuda.so.1, so this runs as a process of its own with an empty stand-in.
"""

import ctypes
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

_NO_DEVICE = 100


def load_empty_driver():
    header = Path(find_nvidia_header_directory("cudart"), "cuda.h").read_text()
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", header)))
    source = "".join(f"int {name}(void) {{ return {_NO_DEVICE}; }}\n" for name in names)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "g++",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libcuda.so.1",
            "-x",
            "c",
            "-",
            "-o",
            f"{folder}/libcuda.so.1",
        ]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(f"{folder}/libcuda.so.1", ctypes.RTLD_GLOBAL)


if __name__ == "__main__":
    load_empty_driver()
    from gpuep_cuda import cudnn_graphs

    from tests.cuda.libraries import described_h100

    for problem in pickle.load(sys.stdin.buffer):
        graph = cudnn_graphs.plan(problem, **described_h100(cudnn_graphs.frontend()))
        names = map(graph.get_plan_name_at_index, range(graph.get_execution_plan_count()))
        print(sum(name.startswith("eng") for name in names))
