"""One line on which contender wins and what limits it, and the comparison with a saved run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from gpuep.bench.kernels import by_name, shares
from gpuep.bench.report import Report, Result
from gpuep.errors import InvalidArgument

_SHORT_MICROSECONDS = 5


def title(result: Result, among: Sequence[Result]) -> str:
    """The shortest name that tells a contender from the others."""
    devices = {other.device for other in among if other.provider == result.provider}
    name = f"{result.provider.removesuffix('ExecutionProvider')} {result.precision}"
    return f"{name} on {result.device}" if len(devices) > 1 else name


def verdict(results: Sequence[Result]) -> str:
    """For the results of one case."""
    timed = sorted(((it.latency_ms.p50, it) for it in results if it.latency_ms), key=lambda entry: entry[0])
    ours, peers = ([entry for entry in timed if entry[1].peer == peer] for peer in (False, True))
    if not ours:
        return "No provider gave the right results, so none was timed."
    median, best = ours[0]
    line = f"{title(best, results)} is gpuep's fastest, at {median:.3g} ms"
    if peers:
        line += f", {peers[0][0] / median:.2f}x the speed of {title(peers[0][1], results)}"
    return f"{line}; {_bottleneck(best)}."


def _bottleneck(result: Result) -> str:
    assert result.split_ms is not None
    split = asdict(result.split_ms)
    total = sum(split.values())
    copies = split["upload"] + split["download"]
    # Kernels were timed under watch, so their times count only as shares of the computing.
    scale = split["compute"] / (sum(kernel.ms for kernel in result.kernels) or 1)
    on_host = scale * sum(kernel.ms for kernel in result.kernels if kernel.provider != result.provider)
    if on_host > total / 2:
        return f"{on_host / total:.0%} goes to nodes on the host, which gpuep explain lists"
    if split["enqueue"] >= max(copies, split["compute"]):
        return f"{split['enqueue'] / total:.0%} goes to Python and launches, so a larger batch would cost little more"
    if copies >= split["compute"]:
        return f"{copies / total:.0%} goes to copies, which IOBinding can avoid"
    # A launch that is timed alone includes the wait for it, so short ones show only by their number.
    if result.launches and (each := total * 1e3 / result.launches) < _SHORT_MICROSECONDS:
        return f"its {result.launches} launches average {each:.1f} us, so their number limits it more than their work"
    kernel = by_name(result.kernels)[0]
    line = f"{split['compute'] / total:.0%} goes to kernels, {scale * kernel.ms / total:.0%} to {kernel.name}"
    if result.ceilings is None or not kernel.bytes:
        return line
    arithmetic, bandwidth = shares(kernel, result.ceilings)
    bound = "arithmetic" if arithmetic >= bandwidth else "bandwidth"
    return f"{line}, which reaches {max(arithmetic, bandwidth):.0%} of the {bound} ceiling"


@dataclass(frozen=True)
class Change:
    """One of gpuep's results that was timed in the baseline. `after_ms` is None if it now fails."""

    case: str
    contender: str
    before_ms: float
    after_ms: float | None
    regressed: bool


def changes(baseline: Report, report: Report, max_slowdown: float = 0.1) -> list[Change]:
    """Median latencies, for the same provider, device, precision and shapes. A new failure is a regression too."""

    def key(result: Result) -> object:
        return result.provider, result.device, result.precision, repr(sorted(result.input_shapes.items()))

    before = {
        key(result): result.latency_ms.p50 for result in baseline.results if result.latency_ms and not result.peer
    }
    found = []
    for result in report.results:
        if (old := before.get(key(result))) is not None:
            new = result.latency_ms.p50 if result.latency_ms else None
            regressed = new is None or new > old * (1 + max_slowdown)
            found.append(Change(result.case, title(result, report.results), old, new, regressed))
    if not found:
        raise InvalidArgument("The baseline has no timing for the same provider, device, precision and input shapes.")
    return found
