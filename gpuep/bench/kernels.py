"""Where a run's time goes, kernel by kernel, and how fast the device can be."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest

import numpy as np

from gpuep.bench.contenders import open_session
from gpuep.bench.feeds import Feed
from gpuep.bench.report import Ceilings, Kernel, Split
from gpuep.plan import work
from gpuep.plan.trace import Span, Trace
from gpuep.runtime.session import InferenceSession


@dataclass
class Profile:
    """Each step's median over several runs."""

    split_ms: Split
    kernels: list[Kernel]  # In the order of their first call.


def profile(session: InferenceSession, feed: Feed, seconds: float = 0.3) -> Profile:
    """Time each step of warm runs by the device's own clock."""
    with Trace().watch():
        session.run(None, feed)
    traces: list[tuple[float, list[Span]]] = []
    end = time.perf_counter() + seconds
    while len(traces) < 3 or (time.perf_counter() < end and len(traces) < 101):
        with Trace().watch() as trace:
            start = time.perf_counter()
            session.run(None, feed)
            traces.append((time.perf_counter() - start, trace.spans))
    host = statistics.median(total - sum(span.seconds for span in spans) for total, spans in traces)
    spans = traces[0][1]
    # A model whose path depends on random numbers may take other steps each time.
    alike = [other for _, other in traces if [span.name for span in other] == [span.name for span in spans]]
    spans = [
        replace(same[0], seconds=statistics.median(it.seconds for it in same)) for same in zip(*alike, strict=True)
    ]
    phases = [sum(it.seconds for it in spans if it.phase == phase) * 1e3 for phase in ("upload", "compute", "download")]
    return Profile(Split(max(host, 0) * 1e3, *phases), _kernels(spans))


def _kernels(spans: list[Span]) -> list[Kernel]:
    kernels: dict[object, Kernel] = {}
    for group in _groups([span for span in spans if span.phase == "compute"]):
        values, sizes = group[0].values, group[0].sizes
        flops, moved = work.operations(values, sizes), work.traffic(values, sizes)
        total = sum(span.seconds for span in group)
        for span in group:
            key = (span.name, span.nodes, *values[:1])
            nodes = work.ranked_nodes(values, span.nodes, sizes)
            kernel = kernels.setdefault(key, Kernel(span.name, span.provider, nodes, 0, 0, 0, 0))
            share = span.seconds / total if total else 1 / len(group)
            kernel.calls += 1
            kernel.ms += span.seconds * 1e3
            kernel.flops += flops * share
            kernel.bytes += moved * share
    return list(kernels.values())


def _groups(spans: list[Span]) -> list[list[Span]]:
    """Launches that compute one result together, and so share its work."""
    groups: list[list[Span]] = []
    for span in spans:
        last = groups[-1][-1] if groups else None
        # Each run of a plan has its own `sizes`.
        if last and span.values and last.values is span.values and last.sizes is span.sizes:
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups


def ceilings(session: InferenceSession) -> Ceilings:
    """The best rates that the session's provider reaches on a large matrix product and on a large copy."""
    name = session.get_providers()[0]
    return _ceilings(name, tuple(session.get_provider_options()[name].items()))


@cache
def _ceilings(provider: str, options: tuple[tuple[str, str], ...]) -> Ceilings:
    import onnx.parser

    def best_rate(node: str, width: int, most_rows: int, rate: Callable[[Kernel], float]) -> float:
        header = '<ir_version: 10, opset_import: ["" : 21]>'
        model = onnx.parser.parse_model(f"{header} rate (float[N, {width}] x) => (float[N, {width}] y) {{y = {node}}}")
        random = np.random.default_rng(0)
        if "weight" in node:
            weight = random.random((width, width), np.float32) - 0.5
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
        session, best = open_session(model.SerializeToString(), (provider, dict(options))), 0.0
        # A slow device is not given the larger sizes.
        for rows in (most_rows // 64, most_rows // 8, most_rows) if "weight" in node else (most_rows,):
            found = profile(session, {"x": np.resize(random.random(width + 1, np.float32), (rows, width))}, 0.1)
            best = max([best, *map(rate, found.kernels)])
            if found.split_ms.compute > 5:
                break
        return best

    return Ceilings(
        best_rate("MatMul(x, weight)", 2048, 8192, lambda kernel: kernel.gflops),
        # 128 MiB each way, which is more than the caches of today's devices hold.
        best_rate("Neg(x)", 4096, 8192, lambda kernel: kernel.gigabytes_per_second),
    )


def shares(kernel: Kernel, limits: Ceilings) -> tuple[float, float]:
    """The parts of the arithmetic ceiling and of the bandwidth ceiling that a kernel reaches."""
    return (
        kernel.gflops / limits.gflops if limits.gflops else 0,
        kernel.gigabytes_per_second / limits.gigabytes_per_second if limits.gigabytes_per_second else 0,
    )


def by_name(kernels: list[Kernel]) -> list[Kernel]:
    """Launches of the same code, added up, the longest first."""
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel.name, kernel.provider].append(kernel)
    merged = [
        Kernel(
            *key,
            list(dict.fromkeys(node for rank in zip_longest(*(it.nodes for it in group)) for node in rank if node)),
            sum(it.calls for it in group),
            *(sum(getattr(it, figure) for it in group) for figure in ("ms", "flops", "bytes")),
        )
        for key, group in groups.items()
    ]
    return sorted(merged, key=lambda kernel: -kernel.ms)
