"""The report's plots, as SVG. Every text goes through `escape`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from html import escape

from gpuep.bench.report import Ceilings, Kernel, Result
from gpuep.bench.tables import abridged, number
from gpuep.bench.verdict import title

_COLORS = ("#2f6fd0", "#e08a1e", "#2a9d6f", "#c2457d", "#7d5fd3", "#18a0b8", "#9a7b2f", "#7a828c")
_WIDTH, _LEFT, _RIGHT, _ROW, _HEIGHT = 860, 190, 760, 26, 300


def _svg(label: str, height: float, parts: Sequence[str]) -> str:
    body = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(label)}</figcaption>{body}</figure>"


def _text(x: float, y: float, text: str, anchor: str = "start", room: int = 60) -> str:
    shown = text if len(text) <= room else text[: room - 1] + "…"
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(shown)}<title>{escape(text)}</title></text>'


def _bar(x: float, y: float, width: float, color: str, height: float = 18) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{color}"/>'


def _line(points: Sequence[tuple[float, float]], color: str, width: float = 2) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="{width}"/>'


def _dot(x: float, y: float, radius: float, color: str, tip: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="{color}"><title>{escape(tip)}</title></circle>'


class _LogAxis:
    """Whole powers of ten, laid between two coordinates."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self._low = math.floor(math.log10(min(values)))
        self._high = max(math.ceil(math.log10(max(values))), self._low + 1)
        self._start, self._end = start, end
        self.ticks = [10.0**power for power in range(self._low, self._high + 1)]

    def __call__(self, value: float) -> float:
        return self._start + (self._end - self._start) * (math.log10(value) - self._low) / (self._high - self._low)

    def grid(self, left: float, right: float) -> list[str]:
        lines = [_line([(left, self(tick)), (right, self(tick))], "#8884", 1) for tick in self.ticks]
        return lines + [_text(left - 8, self(tick) + 4, f"{tick:g}", "end") for tick in self.ticks]


def latencies(results: Sequence[Result]) -> str:
    timed = [(it, it.latency_ms) for it in results if it.latency_ms and it.latency_ms.p90]
    parts = []
    for row, (result, latency) in enumerate(timed):
        scale, y = (_RIGHT - _LEFT) / max(it.p90 for _, it in timed), row * _ROW
        parts += [
            _text(_LEFT - 8, y + 14, title(result, results), "end", room=26),
            _bar(_LEFT, y, latency.p50 * scale, _COLORS[-1 if result.peer else 0]),
            _line([(_LEFT + value * scale, y + 9) for value in (latency.p50, latency.p90)], "currentColor", 1),
            _text(_LEFT + latency.p90 * scale + 6, y + 14, f"{number(latency.p50)} ms"),
        ]
    return _svg("Median latency, with a line to the 90th percentile", len(timed) * _ROW, parts) if timed else ""


def splits(results: Sequence[Result]) -> str:
    rows = [(it, asdict(it.split_ms)) for it in results if it.split_ms and any(asdict(it.split_ms).values())]
    parts = []
    for row, (result, split) in enumerate(rows, 1):
        x = float(_LEFT)
        parts.append(_text(_LEFT - 8, row * _ROW + 14, title(result, results), "end", room=26))
        for value, color in zip(split.values(), _COLORS[1:], strict=False):
            parts.append(_bar(x, row * _ROW, width := (_RIGHT - _LEFT) * value / sum(split.values()), color))
            x += width
    for index, phase in enumerate(rows[0][1] if rows else ()):
        parts += [_bar(_LEFT + 110 * index, 4, 12, _COLORS[index + 1], 12), _text(_LEFT + 110 * index + 18, 14, phase)]
    return _svg("The parts of a run", (len(rows) + 1) * _ROW, parts) if rows else ""


def sweep(results: Sequence[Result]) -> str:
    cases = list(dict.fromkeys(result.case for result in results))
    series: dict[str, list[tuple[int, float]]] = {}
    for result in results:
        if result.latency_ms and result.latency_ms.p50:
            series.setdefault(title(result, results), []).append((cases.index(result.case), result.latency_ms.p50))
    if len(cases) < 2 or not series:
        return ""
    left, right = 70, 640
    step, y = (right - left) / len(cases), _LogAxis([ms for it in series.values() for _, ms in it], _HEIGHT - 30, 10)
    parts = y.grid(left, right)
    for index, case in enumerate(cases):
        parts.append(
            _text(left + step * (index + 0.5), _HEIGHT - 8, case.partition("=")[2], "middle", int(step / 7) + 2)
        )
    for index, (name, values) in enumerate(series.items()):
        color, points = _COLORS[index % len(_COLORS)], [(left + step * (case + 0.5), y(ms)) for case, ms in values]
        parts += [_line(points, color), *(_dot(*point, 3.5, color, name) for point in points)]
        parts += [_bar(right + 16, 10 + 20 * index, 12, color, 12), _text(right + 34, 20 + 20 * index, name, room=26)]
    return _svg("Median latency in ms, by case", max(_HEIGHT, 20 * len(series) + 10), parts)


def roofline(kernels: Sequence[Kernel], ceilings: Ceilings) -> str:
    shown = [kernel for kernel in kernels if kernel.flops and kernel.bytes and kernel.ms]
    if not (shown and ceilings.gflops and ceilings.gigabytes_per_second):
        return ""
    ridge = ceilings.gflops / ceilings.gigabytes_per_second
    x = _LogAxis([ridge, *(kernel.flops / kernel.bytes for kernel in shown)], 70, _WIDTH - 40)
    roof = [(it, min(it * ceilings.gigabytes_per_second, ceilings.gflops)) for it in (x.ticks[0], ridge, x.ticks[-1])]
    y = _LogAxis([*(rate for _, rate in roof), *(kernel.gflops for kernel in shown)], _HEIGHT - 30, 10)
    parts = [*y.grid(70, _WIDTH - 40), _line([(x(intensity), y(rate)) for intensity, rate in roof], _COLORS[1])]
    parts += [_text(x(tick), _HEIGHT - 8, f"{tick:g}", "middle") for tick in x.ticks]
    total = sum(kernel.ms for kernel in shown)
    for kernel in shown:
        radius, tip = 2 + 16 * math.sqrt(kernel.ms / total), f"{kernel.name}: {abridged(kernel.nodes)}"
        parts.append(_dot(x(kernel.flops / kernel.bytes), y(kernel.gflops), radius, _COLORS[0] + "99", tip))
    return _svg("GFLOP/s by operations a byte, under the measured ceilings. A dot's area is its time", _HEIGHT, parts)
