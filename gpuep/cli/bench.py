"""gpuep bench and gpuep report"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuep.bench import Report, benchmark, changes, load, tables, to_html
from gpuep.bench.contenders import Provider
from gpuep.bench.verdict import title
from gpuep.cli import model as shared
from gpuep.cli.output import AsJson, check_writable, plain, print_json, print_table, progress, say
from gpuep.errors import InvalidArgument

Html = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page with plots.")]
Baseline = Annotated[Path | None, typer.Option(metavar="FILE.json", help="Fail if slower than this saved run.")]
MaxSlowdown = Annotated[float, typer.Option(min=0, help="The growth of the median that is no regression: 0.1 is 10%.")]


def bench(
    model: shared.Model,
    input_file: shared.Input = None,
    shapes: shared.Shapes = None,
    seed: shared.Seed = 0,
    sweep: Annotated[str | None, typer.Option(metavar="NAME=1x16,1x128", help="Time each of these shapes.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="1,8,32", help="Time each of these batch sizes.")] = None,
    provider: Annotated[list[str] | None, typer.Option(help="Only this provider. Repeatable.")] = None,
    policy: shared.PolicyName = None,
    precision: Annotated[list[str] | None, typer.Option(help="Only this precision. Repeatable.")] = None,
    peer: Annotated[list[str] | None, typer.Option(help="Also onnxruntime or openvino. Repeatable.")] = None,
    threads: Annotated[str, typer.Option(metavar="2,4", help="Callers at once, for throughput.")] = "4",
    seconds: Annotated[float, typer.Option(min=0, help="The time given to each latency.")] = 1.0,
    tolerance: shared.Tolerance = None,
    startup: Annotated[bool, typer.Option(help="Measure start-up and memory in a new process.")] = True,
    kernels: Annotated[bool, typer.Option("--kernels", help="Measure the ceilings, and list the kernels.")] = False,
    output: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Save the results.")] = None,
    html: Html = None,
    baseline: Baseline = None,
    max_slowdown: MaxSlowdown = 0.1,
    as_json: AsJson = False,
) -> None:
    """Check, then time, every usable provider and precision side by side."""
    check_writable(output, html)
    saved = load(baseline) if baseline else None
    batches, callers = _numbers("--batch", batch, 10**7), _numbers("--threads", threads, 4096)
    if provider and policy:
        raise InvalidArgument("--provider and --policy each choose the device. Give only one.")
    shared.ignore_provider_override()
    path = shared.locate(model)
    providers: list[Provider] = list(provider or ())
    with shared.open_session(str(path), None if policy else "cpu", policy, None) as session:
        feeds = [shared.read_feed(session, input_file, [*(shapes or ()), *one], seed) for one in _swept(sweep)]
        if policy:
            name = session.explain(feeds[0]).devices[0].provider
            providers = [(name, {"device_id": session.get_provider_options()[name]["device_id"]})]
    found = benchmark(
        path,
        feeds,
        batches=batches,
        providers=providers,
        precisions=precision,
        peers=peer or (),
        threads=callers,
        seconds=seconds,
        tolerance=tolerance,
        startup=startup,
        ceilings=kernels,
        progress=progress,
    )
    if output:
        found.save(output)
    _present(found, html, saved, max_slowdown, as_json)


def report(
    file: Annotated[Path, typer.Argument(metavar="FILE.json", help="What gpuep bench saved.")],
    html: Html = None,
    baseline: Baseline = None,
    max_slowdown: MaxSlowdown = 0.1,
    as_json: AsJson = False,
) -> None:
    """Show saved results, or compare two saved runs."""
    check_writable(html)
    _present(load(file), html, load(baseline) if baseline else None, max_slowdown, as_json)


def _present(found: Report, html: Path | None, baseline: Report | None, max_slowdown: float, as_json: bool) -> None:
    if as_json:
        print_json(found.to_dict())
    else:
        _print(found)
    changed = changes(baseline, found, max_slowdown) if baseline else []
    if not as_json:
        print_table(*tables.change_table(changed))
    if html:
        html.write_text(to_html(found, changed), encoding="utf-8")
    faults = [f"{it.contender} regressed at {it.case}" for it in changed if it.regressed]
    # That a reduced precision does not suit a model is a finding, unless nothing else was asked for.
    any_timed = any(result.latency_ms and not result.peer for result in found.results)
    failed = [it for it in found.results if it.failure and (it.precision == "fp32" or not any_timed)]
    faults += [f"{title(it, found.results)} failed at {it.case}: {it.failure}" for it in failed]
    if faults:
        sys.exit(f"error: {plain('; '.join(faults))}")


def _print(found: Report) -> None:
    for table in tables.summary(found):
        print_table(*table)
    for result in found.results:
        if result.ceilings:
            heading = f"The kernels of {title(result, found.results)} at {result.case}"
            print_table(*tables.kernel_table(heading, result.kernels, result.ceilings))
    for case, line in found.verdicts.items():
        say(f"{case}: {line}")


def _swept(sweep: str | None) -> list[list[str]]:
    if sweep is None:
        return [[]]
    name, _, shapes = sweep.rpartition("=")
    if not name:
        raise InvalidArgument(f"--sweep takes NAME=1x16,1x128, not {sweep!r}.")
    return [[f"{name}={shape}"] for shape in shapes.split(",")]


def _numbers(flag: str, text: str | None, most: int) -> list[int]:
    parts = text.split(",") if text else []
    if not all(part.isdecimal() and 1 <= float(part) <= most for part in parts):
        raise InvalidArgument(f"{flag} takes whole numbers from 1 to {most:,} with commas between them, not {text!r}.")
    return list(dict.fromkeys(map(int, parts)))
