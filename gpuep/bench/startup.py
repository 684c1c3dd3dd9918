"""Start-up times and peak memory, which only a new process with empty caches can show."""

import importlib
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpuep.bench import peers
from gpuep.bench.contenders import Contender
from gpuep.bench.feeds import Feed, shapes_of
from gpuep.bench.peers import Source
from gpuep.bench.report import NewShape, Startup
from gpuep.bench.timing import milliseconds, sample
from gpuep.errors import Fail
from gpuep.providers.registry import registry

# gpuep's cache, and those that drivers keep below it.
_CACHES = ("GPUEP_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "MESA_SHADER_CACHE_DIR")
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from gpuep.bench.startup import serve; serve(sys.argv[1])"


@dataclass
class Findings:
    startup: Startup
    new_shape: NewShape | None = None
    peaks: list[tuple[int | None, int | None]] = field(default_factory=list)  # Host and device, after each feed.


def measure_startup(contender: Contender, model: Source, feeds: Sequence[Feed], unseen: Feed | None) -> Findings:
    with tempfile.TemporaryDirectory(prefix="gpuep-bench-") as folder:
        exchange = Path(folder, "exchange")
        exchange.write_bytes(pickle.dumps((contender, model, list(map(dict, feeds)), unseen)))
        environment = os.environ | {name: str(Path(folder, name)) for name in _CACHES}
        command = [sys.executable, "-c", _CHILD, str(exchange), *sys.path]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if child.returncode:
            raise Fail(next(reversed(child.stderr.strip().splitlines()), f"it ended with status {child.returncode}"))
        findings: Findings = pickle.loads(exchange.read_bytes())
    return findings


def serve(exchange: str) -> None:
    Path(exchange).write_bytes(pickle.dumps(_measure(*pickle.loads(Path(exchange).read_bytes()))))


def _measure(contender: Contender, model: Source, feeds: Sequence[Feed], unseen: Feed | None) -> Findings:
    # Imports are left out, for gpuep and its peers alike.
    peers.library(contender.name) if contender.is_peer else importlib.import_module("gpuep.model.load")
    free_memory = partial(registry().machine.free_memory, contender.ep_device().device) if contender.options else None
    free_before = free_memory() if free_memory else None

    start = time.perf_counter()
    run, session = contender.open(model)
    load = (time.perf_counter() - start) * 1e3
    compiling = milliseconds(partial(session.explain, feeds[0])) if session else None
    findings = Findings(Startup(load, compiling, milliseconds(partial(run, feeds[0])), 0))
    for feed in feeds:
        sample(partial(run, feed), 0)
        free = free_memory() if free_memory else None
        findings.peaks.append((_host_peak(), None if free is None or not free_before else max(free_before - free, 0)))
    if unseen is not None:
        first, *warm = sample(partial(run, unseen), 0.1, at_least=4)
        findings.new_shape = NewShape(shapes_of(unseen), first, statistics.median(warm))
    del run, session
    findings.startup.cached = milliseconds(lambda: contender.open(model)[0](feeds[0]))
    return findings


def _host_peak() -> int | None:
    # getrusage would report the parent's peak, which a child inherits.
    status = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(match[1]) * 1024 if match else None
