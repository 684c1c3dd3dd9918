"""A report as tables of text, for the terminal and for the HTML page."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import NamedTuple

from gpuep.bench.kernels import by_name, shares
from gpuep.bench.report import Ceilings, Kernel, Report, Result
from gpuep.bench.verdict import Change, title

_MOST_NODES = 3


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def number(value: float | None) -> str:
    """About three digits, with no exponent."""
    if value is None:
        return ""
    return f"{value:.{0 if value >= 100 or not value else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def abridged(nodes: Sequence[str]) -> str:
    more = len(nodes) - _MOST_NODES
    return ", ".join(nodes[:_MOST_NODES]) + (f" and {more} more" if more > 0 else "")


def summary(report: Report) -> list[Table]:
    """The tables that have something to show."""
    named = [(result, title(result, report.results)) for result in report.results]
    swept = len({result.case for result in report.results}) > 1

    def table(heading: str, cells: list[dict[str, str]], by_case: bool = True) -> Table:
        rows = [
            {"Case": result.case if swept and by_case else "", "Contender": name, **row}
            for (result, name), row in zip(named, cells, strict=True)
            if any(row.values())
        ]
        headings = list(dict.fromkeys(key for row in rows for key in row if any(it.get(key) for it in rows)))
        return Table(heading, headings, [[row.get(key, "") for key in headings] for row in rows])

    results = report.results
    devices = dict.fromkeys((result.provider, result.device) for result in results)
    tables = [
        Table("Devices", ("Provider or peer", "Device"), list(devices)),
        table(f"Latency in ms, checked against {report.reference}", [_latency(it, results) for it in results]),
        table("Where a run goes, in ms", list(map(_split, results))),
        table("Start-up in ms", list(map(_startup, results)), by_case=False),
        table("Memory in MiB, and energy", list(map(_resources, results))),
        table("Problems", [{"Not timed": it.failure or "", "Note": "; ".join(it.notes)} for it in results]),
    ]
    return [found for found in tables if found.rows]


def _latency(result: Result, results: Sequence[Result]) -> dict[str, str]:
    if (latency := result.latency_ms) is None:
        return {}
    fastest = min(it.latency_ms.p50 for it in results if it.latency_ms and it.case == result.case)
    return {
        **{name: number(getattr(latency, name)) for name in ("p50", "p90", "p99", "min")},
        "Runs": str(latency.runs),
        "Against the fastest": f"{latency.p50 / fastest:.2f}x" if fastest else "",
        "Runs/s": number(1e3 / latency.mean) if latency.mean else "",
        **{f"With {it.threads} threads": number(it.runs_per_second) for it in result.throughput},
        "Error": "" if result.relative_error is None else f"{result.relative_error:.1e}",
    }


def _split(result: Result) -> dict[str, str]:
    if result.split_ms is None:
        return {}
    parts = zip(("Enqueue", "Upload", "Compute", "Download"), map(number, astuple(result.split_ms)), strict=True)
    return {**dict(parts), "Launches": str(result.launches), "Nodes on the host": str(len(result.host_nodes))}


def _startup(result: Result) -> dict[str, str]:
    if result.startup_ms is None:
        return {}
    headings = "Load", "Compile", "First run", "All, with kernels cached"
    row = dict(zip(headings, map(number, astuple(result.startup_ms)), strict=True))
    if new := result.new_shape:
        row |= {"New shape": number(new.first_ms), "That shape, warm": number(new.warm_ms)}
    return row


def _resources(result: Result) -> dict[str, str]:
    sizes = zip(("Host peak", "Device peak", "Weights", "Arena"), astuple(result.memory_bytes), strict=True)
    row = {heading: number(size / 2**20) if size else "" for heading, size in sizes}
    if result.energy:
        row |= {"Watts": number(result.energy.watts), "mJ a run": number(result.energy.joules_per_run * 1e3)}
    return row


def kernel_table(heading: str, kernels: list[Kernel], ceilings: Ceilings | None, merge: bool = True) -> Table:
    if ceilings:
        heading += f", against {number(ceilings.gflops)} GFLOP/s and {number(ceilings.gigabytes_per_second)} GB/s"
    total, rows = sum(kernel.ms for kernel in kernels) or 1, []
    for kernel in by_name(kernels) if merge else kernels:
        rates = [number(rate) if rate else "" for rate in (kernel.gflops, kernel.gigabytes_per_second)]
        if ceilings:
            rates = [rate and f"{rate} ({it:.0%})" for rate, it in zip(rates, shares(kernel, ceilings), strict=True)]
        time = number(kernel.ms), f"{kernel.ms / total:.1%}"
        rows.append([kernel.name, str(kernel.calls), *time, *rates, abridged(kernel.nodes)])
    return Table(heading, ("Kernel", "Calls", "ms", "Share", "GFLOP/s", "GB/s", "Nodes"), rows)


def change_table(changes: Sequence[Change]) -> Table:
    rows = []
    for change in changes:
        before, after = change.before_ms, change.after_ms
        difference = "fails" if after is None else f"{after / before - 1:+.1%}" if before else ""
        outcome = "REGRESSED" if change.regressed else "ok"
        rows.append([change.case, change.contender, number(before), number(after), difference, outcome])
    return Table("Against the baseline, p50 in ms", ("Case", "Contender", "Before", "Now", "Change", "Result"), rows)
