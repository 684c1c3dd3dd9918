"""gpuep profile"""

import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gpuep import bench
from gpuep.bench.tables import kernel_table, number
from gpuep.cli import model as shared
from gpuep.cli.output import AsJson, check_writable, print_json, print_table, progress, say
from gpuep.runtime.options import SessionOptions


def profile(
    model: shared.Model,
    input_file: shared.Input = None,
    shapes: shared.Shapes = None,
    seed: shared.Seed = 0,
    provider: shared.Provider = None,
    policy: shared.PolicyName = None,
    precision: shared.Precision = None,
    each: Annotated[bool, typer.Option("--each", help="One row a launch, in order, instead of by kernel.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Also write a Chrome trace.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time each kernel, with its ONNX nodes and its rates against the device's measured ceilings."""
    check_writable(trace)
    with tempfile.TemporaryDirectory() as folder:
        options = SessionOptions(enable_profiling=trace is not None, profile_file_prefix=str(Path(folder, "trace")))
        with shared.open_session(model, provider, policy, precision, options=options) as session:
            feed = shared.read_feed(session, input_file, shapes, seed)
            with progress("Compiling and running"):
                for _ in range(4):
                    session.run(None, feed)
                if trace:
                    shutil.copyfile(session.end_profiling(), trace)
                found = bench.profile(session, feed, seconds=1)
            with progress("Measuring the ceilings"):
                ceilings = bench.ceilings(session)
            name = session.get_providers()[0]
    if as_json:
        print_json({"provider": name, **asdict(found), "ceilings": asdict(ceilings)})
        return
    print_table(*kernel_table(f"The kernels on {name}", found.kernels, ceilings, merge=not each))
    say("A run, in ms: " + ", ".join(f"{part} {number(ms)}" for part, ms in asdict(found.split_ms).items()) + ".")
