"""A report as one HTML page that loads nothing and runs nothing."""

from collections.abc import Sequence
from html import escape

from gpuep.bench import plots, tables
from gpuep.bench.kernels import by_name
from gpuep.bench.report import Report
from gpuep.bench.verdict import Change, title

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; font-size: 1.2rem }
figure { margin: 1.4rem 0; overflow-x: auto }
figcaption { font-weight: 600; margin-bottom: .5rem }
svg { width: 100%; min-width: 40rem; font-size: 12px; fill: currentColor }
table { border-collapse: collapse; font-size: .88rem; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25rem .9rem .25rem 0; text-align: left; vertical-align: top; border-bottom: 1px solid #8884 }
summary { cursor: pointer; margin: .4rem 0 }
"""


def to_html(report: Report, changes: Sequence[Change] = ()) -> str:
    facts = ", ".join(f"{name} {version}" for name, version in report.environment.items())
    parts = [f"<h1>{escape(report.model)}</h1>", f"<p>{escape(report.created)}. {escape(facts)}.</p>"]
    parts += [_table(tables.change_table(changes)) if changes else "", plots.sweep(report.results)]
    for case in dict.fromkeys(result.case for result in report.results):
        results = [result for result in report.results if result.case == case]
        parts += [f"<h2>{escape(case)}</h2>", f"<p>{escape(report.verdicts.get(case, ''))}</p>"]
        parts += [plots.latencies(results), plots.splits(results)]
        for result in results:
            if result.kernels:
                plot = plots.roofline(by_name(result.kernels), result.ceilings) if result.ceilings else ""
                table = _table(tables.kernel_table("Kernels", result.kernels, result.ceilings))
                name = escape(title(result, results))
                parts.append(f"<details><summary>The kernels of {name}</summary>{plot}{table}</details>")
    parts += ["<h2>All figures</h2>", *map(_table, tables.summary(report))]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>gpuep bench: {escape(report.model)}</title><style>{_STYLE}</style>"
    )
    return "\n".join(["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *parts, "</body></html>\n"])


def _table(table: tables.Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "\n".join([row("th", table.headings), *(row("td", cells) for cells in table.rows)])
    return f"<figure><figcaption>{escape(table.title)}</figcaption><table>{rows}</table></figure>"
