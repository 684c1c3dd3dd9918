"""Checks, then times, every contender on every feed."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuep.bench import kernels, timing
from gpuep.bench.accuracy import relative_error, tolerance_for
from gpuep.bench.contenders import Contender, Provider, as_source, list_contenders, open_session
from gpuep.bench.feeds import Feed, labels, neighbours, shapes_of, with_batch
from gpuep.bench.peers import Function, library
from gpuep.bench.report import Energy, Latency, Report, Result, Split, Throughput
from gpuep.bench.startup import measure_startup
from gpuep.bench.verdict import verdict
from gpuep.errors import GpuepError, InvalidArgument
from gpuep.providers.factory import CPU
from gpuep.providers.measure import ENERGY_BLOCK_SECONDS
from gpuep.providers.registry import registry
from gpuep.runtime.options import RunOptions
from gpuep.runtime.session import InferenceSession
from gpuep.version import VERSION

ROUNDS = 5
Progress = Callable[[str], AbstractContextManager[object]]


@dataclass
class _Entry:
    contender: Contender
    run: Function
    session: InferenceSession | None

    def __str__(self) -> str:
        return f"{self.contender.name} {self.contender.precision}"

    def answer(self, feed: Feed) -> list[Any]:
        return list(self.session.run(None, feed, RunOptions(seed=0)) if self.session else self.run(feed))


def benchmark(
    model: Any,
    feeds: Feed | Sequence[Feed] | None = None,
    *,
    batches: Sequence[int] = (),
    providers: Sequence[Provider] | None = None,
    precisions: Sequence[str] | None = None,
    peers: Sequence[str] = (),
    threads: Sequence[int] = (4,),
    seconds: float = 1.0,
    tolerance: float | None = None,
    startup: bool = True,
    ceilings: bool = False,
    progress: Progress = nullcontext,
) -> Report:
    """Time every usable provider and precision, and any peers, on each feed at each batch size.

    `seconds` is the time given to each latency. Results are checked first: against onnxruntime if it is a peer, else
    against numpy. A contender that fails, or whose error exceeds the tolerance, is reported and not timed.
    """
    if not 0 <= seconds < math.inf or min(threads, default=1) < 1:
        raise InvalidArgument("The seconds must be a number from 0 up, and each count of threads at least 1.")
    source = as_source(model)
    contenders = list_contenders(source, providers, precisions, peers)
    with progress("Loading the model"):
        plain = open_session(source, (CPU, {}))
    cases = [feeds] if isinstance(feeds, Mapping) else list(feeds or [plain.example_feed()])
    if batches:
        cases = [with_batch(plain.get_inputs(), feed, batch) for feed in cases for batch in batches]
    names = labels(cases)
    results = {
        one: [
            Result(one.name, one.device, one.precision, name, shapes_of(feed), one.is_peer)
            for name, feed in zip(names, cases, strict=True)
        ]
        for one in contenders
    }

    entries: list[_Entry] = []
    for one in contenders:
        with progress(f"Loading {one.name} {one.precision}"), _failures(*results[one]):
            entries.append(_Entry(one, *one.open(source)))
    numpy = _Entry(Contender(CPU, ""), partial(plain.run, None), plain)
    reference = next((it for name in ("onnxruntime", CPU) for it in entries if it.contender.name == name), numpy)

    for index, (name, feed) in enumerate(zip(names, cases, strict=True)):
        with progress(f"Computing the expected results for {name}"):
            expected = _expected(reference, numpy, feed)
        current = [(entry, results[entry.contender][index]) for entry in entries]
        for entry, result in current:
            with progress(f"Compiling and checking {entry}"), _failures(result):
                _check(entry, feed, expected, tolerance, result)
        current = [(entry, result) for entry, result in current if not result.failure]
        with progress(f"Timing {name}"):
            runs = {position: partial(entry.run, feed) for position, (entry, _) in enumerate(current)}
            samples = timing.interleave(runs, ROUNDS, seconds / ROUNDS)
        for (entry, result), rounds in zip(current, samples.values(), strict=True):
            with progress(f"Examining {entry}"), _failures(result):
                _examine(entry, feed, result, _latency(np.concatenate(rounds)), threads, seconds, ceilings)

    if startup:
        unseen = _unseen_feed(reference, plain, cases)
        for one in contenders:
            timed = [(feed, result) for feed, result in zip(cases, results[one], strict=True) if result.latency_ms]
            with progress(f"Starting {one.name} {one.precision} in a new process"):
                _start_afresh(one, source, timed, unseen)

    by_case = {name: [results[one][index] for one in contenders] for index, name in enumerate(names)}
    versions = {"gpuep": VERSION, "Python": platform.python_version(), "numpy": np.__version__}
    return Report(
        model=Path(source).name if isinstance(source, str) else "a model in memory",
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        environment={**versions, **{name: library(name).__version__ for name in peers}, "system": platform.platform()},
        reference=reference.contender.name,
        results=[result for group in by_case.values() for result in group],
        verdicts={name: verdict(group) for name, group in by_case.items()},
    )


@contextmanager
def _failures(*results: Result) -> Iterator[None]:
    """One contender's failure leaves the others to be timed."""
    try:
        yield
    except Exception as error:
        for result in results:
            result.failure = " ".join(str(error).split()) or type(error).__name__


def _expected(reference: _Entry, numpy: _Entry, feed: Feed) -> list[Any]:
    try:
        return reference.answer(feed)
    except GpuepError:
        raise
    except Exception as error:
        numpy.answer(feed)  # If the feed is at fault, this says how.
        raise InvalidArgument(f"{reference.contender.name} cannot run this feed: {error}") from error


def _check(entry: _Entry, feed: Feed, expected: list[Any], tolerance: float | None, result: Result) -> None:
    allowed = tolerance_for(result.precision, expected) if tolerance is None else tolerance
    # Later runs are checked too, because those are the ones that a device replays.
    error = max(relative_error(entry.answer(feed), expected) for _ in range(3))
    result.relative_error = error if math.isfinite(error) else None
    if not error <= allowed:
        result.failure = f"its relative error is {error:.1e}, above the tolerance of {allowed:.1e}"
    if entry.session and entry.session.get_provider_options()[result.provider]["precision"] != result.precision:
        result.failure = f"activations overflow {result.precision}"


def _latency(samples: Any) -> Latency:
    p50, p90, p99 = np.percentile(samples, [50, 90, 99]).tolist()
    return Latency(p50, p90, p99, float(samples.min()), float(samples.mean()), len(samples))


def _examine(
    entry: _Entry, feed: Feed, result: Result, latency: Latency, threads: Sequence[int], seconds: float, ceilings: bool
) -> None:
    run = partial(entry.run, feed)
    if meter := registry().machine.energy_meter(entry.contender.ep_device().device):
        result.energy = _energy(run, meter, max(seconds, ENERGY_BLOCK_SECONDS))
    if entry.session:
        explanation = entry.session.explain(feed)
        result.launches, result.host_nodes = explanation.launches, list(explanation.host_nodes)
        result.memory_bytes.weights, result.memory_bytes.arena = explanation.weight_bytes, explanation.arena_bytes
        timing.wait_until_idle()
        found = kernels.profile(entry.session, feed, seconds / 4)
        result.split_ms = _fitted(found.split_ms, latency.p50)
        result.kernels = found.kernels
        result.ceilings = kernels.ceilings(entry.session) if ceilings else None
    result.throughput = [Throughput(count, timing.runs_per_second(run, count, seconds / 2)) for count in threads]
    result.latency_ms = latency


def _fitted(watched: Split, median: float) -> Split:
    """Watching a run slows it, the host's part most, so the parts are fitted to the median of plain runs."""
    parts = watched.upload, watched.compute, watched.download
    scale = min(1, median / sum(parts)) if sum(parts) else 1
    return Split(min(watched.enqueue, max(median - sum(parts), 0)), *(part * scale for part in parts))


def _energy(run: timing.Call, meter: Callable[[], float | None], seconds: float) -> Energy | None:
    before, start = meter(), time.perf_counter()
    runs = len(timing.sample(run, seconds))
    after, elapsed = meter(), time.perf_counter() - start
    if before is None or after is None or after <= before:
        return None
    return Energy((after - before) / elapsed, (after - before) / runs)


def _unseen_feed(reference: _Entry, session: InferenceSession, seen: Sequence[Feed]) -> Feed | None:
    for feed in neighbours(session.get_inputs(), seen[0]):
        if shapes_of(feed) not in map(shapes_of, seen):
            try:
                reference.run(feed)
            except Exception:
                continue  # The model ties this axis to others.
            return feed
    return None


def _start_afresh(contender: Contender, model: Any, timed: list[tuple[Feed, Result]], unseen: Feed | None) -> None:
    if not timed:
        return
    first = timed[0][1]
    try:
        findings = measure_startup(contender, model, [feed for feed, _ in timed], unseen)
    except GpuepError as error:
        first.notes.append(f"it did not start in a new process: {error}")
        return
    first.startup_ms, first.new_shape = findings.startup, findings.new_shape
    for (_, result), peaks in zip(timed, findings.peaks, strict=True):
        result.memory_bytes.host_peak, result.memory_bytes.device_peak = peaks
