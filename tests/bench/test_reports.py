"""Saved results: they stay readable, compare with each other and become a page."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

import gpuep
from gpuep import bench
from gpuep.bench.report import VERSION, Split
from gpuep.bench.verdict import verdict

# One file for each version of the format. Never change or remove one: users hold files like them.
SAVED = Path(__file__).parent / "saved"
FIRST = SAVED / "version-1.json"


def holds(new, old):
    """Whether every saved fact is still there, under the same name."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items() if key != "version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_opens(version, command):
    path = SAVED / f"version-{version}.json"
    assert holds(bench.load(path).to_dict(), json.loads(path.read_text()))
    table, status = command(f"report {path} --html page.html --baseline {path}")
    assert status == 0 and "Latency in ms" in table and "+0.0%" in table
    assert "<circle" in Path("page.html").read_text()


def edited(change, folder):
    content = json.loads(FIRST.read_text())
    change(content)
    (folder / "edited.json").write_text(json.dumps(content))
    return folder / "edited.json"


def test_keys_of_a_later_release_are_passed_over(tmp_path):
    assert bench.load(edited(lambda it: it["results"][0].update(later=1), tmp_path)) == bench.load(FIRST)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda it: it.update(version=VERSION + 1), "needs a newer gpuep"),
        (lambda it: it.pop("format"), "is not a report"),
        (lambda it: it.pop("results"), "results"),
        (lambda it: it["results"][0]["latency_ms"].update(p50="<b>"), r"results\[0\].latency_ms.p50 cannot be"),
        (lambda it: it["results"][0]["latency_ms"].update(p50=float("nan")), "cannot be nan"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(change, words, tmp_path):
    with pytest.raises(gpuep.InvalidArgument, match=words):
        bench.load(edited(change, tmp_path))


@pytest.mark.parametrize(
    ("peer", "factor", "options", "fails"),
    [
        (False, 1.09, "", False),
        (False, 1.11, "", True),
        (False, 1.11, "--max-slowdown 0.2", False),
        (False, None, "", True),
        (True, 5, "", False),
    ],
)
def test_a_regression_fails(peer, factor, options, fails, command):
    report = bench.load(FIRST)
    result = next(result for result in report.results if result.peer == peer)
    if factor:
        result.latency_ms.p50 *= factor
    else:
        result.latency_ms = None
    report.save("now.json")
    table, status = command(f"report now.json --baseline {FIRST} {options}")
    assert bool(status) == fails and table.count("REGRESSED") == fails


def test_a_baseline_from_another_device_does_not_pass_by_default():
    report = bench.load(FIRST)
    for result in report.results:
        result.device = "another"
    with pytest.raises(gpuep.InvalidArgument, match="no timing for the same"):
        bench.changes(bench.load(FIRST), report)


@pytest.mark.parametrize(
    ("split", "on_host", "words"),
    [
        (Split(7, 1, 1, 1), False, "70% goes to Python and launches"),
        (Split(1, 3, 2, 4), False, "70% goes to copies"),
        (Split(1, 1, 7, 1), False, "70% goes to kernels"),
        (Split(0, 0, 0.006, 0), False, "3 launches average 2.0 us"),
        (Split(1, 1, 7, 1), True, "70% goes to nodes on the host"),
    ],
)
def test_the_verdict_names_the_bottleneck(split, on_host, words):
    result = next(it for it in bench.load(FIRST).results if it.provider == "OpenCLExecutionProvider")
    result.split_ms = split
    for kernel in result.kernels if on_host else ():
        kernel.provider = "CPUExecutionProvider"
    assert words in verdict([result])


def test_text_from_a_model_stays_text(command):
    markup = '"></title></text><script src="page.js">[/bold]\x1b[2J'

    def mark(content, key=None):
        if isinstance(content, dict):
            return {name: mark(value, name) for name, value in content.items()}
        if isinstance(content, list):
            return list(map(mark, content))
        return markup + content if isinstance(content, str) and key != "format" else content

    Path("marked.json").write_text(json.dumps(mark(json.loads(FIRST.read_text()))))
    table, status = command("report marked.json --html page.html --baseline marked.json")
    assert status == 0 and "[/bold]" in table and "\x1b" not in table

    class Page(HTMLParser):
        def __init__(self, text):
            super().__init__()
            self.structure, self.text = [], ""
            self.feed(text)

        def handle_starttag(self, tag, attributes):
            self.structure.append((tag, [name for name, _ in attributes]))

        def handle_data(self, data):
            self.text += data

    plain = bench.load(FIRST)
    page = Page(Path("page.html").read_text())
    assert markup in page.text and page.structure == Page(bench.to_html(plain, bench.changes(plain, plain))).structure
    assert not any(tag == "script" or {"src", "href"} & set(names) for tag, names in page.structure)
