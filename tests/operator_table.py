"""Writes the generated part of docs/operators.md: `python -m tests.operator_table`."""

from collections import Counter, defaultdict
from pathlib import Path

from gpuep.host import kernel_registry
from gpuep.ops.registry import GLUE, operators

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- `python -m tests.operator_table` writes everything below. -->\n"
# What the columns of CUDA and OpenCL say.
PLACES = {"device": "device", "host": "host", "both": "device; host for strings"}


def placements():
    """By domain and operator, where CUDA and OpenCL run it."""
    on_device = {key for key in operators() if key[0] != GLUE}
    on_host = {(definition.domain, definition.operator_type) for definition in kernel_registry()}
    found = defaultdict(dict)
    for key in sorted(on_device | on_host):
        found[key[0]][key[1]] = "host" if key not in on_device else "both" if key in on_host else "device"
    return found


def _table(*rows):
    header, *body = (f"| {' | '.join(map(str, row))} |\n" for row in rows)
    return "".join([header, "|---" * len(rows[0]) + "|\n", *body])


def generated():
    counts, sections = [], []
    for domain, places in placements().items():
        name, hosted = domain or "ai.onnx", Counter(places.values())["host"]
        counts.append((f"[{name}](#{name.replace('.', '')})", len(places), len(places) - hosted, hosted))
        rows = [(op_type, PLACES[place], PLACES[place], "yes") for op_type, place in places.items()]
        sections.append(f"\n### {name}\n\n{_table(('Operator', 'CUDA', 'OpenCL', 'CPU (numpy)'), *rows)}")
    return "".join(["\n", _table(("Domain", "Operators", "On the device", "Only on the host"), *counts), *sections])


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + generated()


if __name__ == "__main__":
    PAGE.write_text(page())
