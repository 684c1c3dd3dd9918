"""gpuep compare"""

from typing import Annotated

import typer

from gpuep import bench
from gpuep.bench.tables import abridged
from gpuep.cli import model as shared
from gpuep.cli.output import AsJson, print_json, print_table, progress, say
from gpuep.providers.api import get_available_providers
from gpuep.providers.factory import CPU


def compare(
    model: shared.Model,
    against: Annotated[str, typer.Option(help="The reference: numpy or onnxruntime.")] = "numpy",
    input_file: shared.Input = None,
    shapes: shared.Shapes = None,
    seed: shared.Seed = 0,
    provider: shared.Provider = None,
    policy: shared.PolicyName = None,
    precision: shared.Precision = None,
    tolerance: shared.Tolerance = None,
    each: Annotated[bool, typer.Option("--each", help="List every kernel's error.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check a provider or precision against a reference, and find the first kernel that diverges."""
    path = shared.locate(model)
    if against == "numpy" and not (provider or policy):  # With no GPU the default is numpy itself.
        provider = next((name for name in get_available_providers() if name != CPU), None)
    session = shared.open_session(str(path), provider, policy, precision)
    feed = shared.read_feed(session, input_file, shapes, seed)
    with progress("Comparing"):
        found = bench.compare(path, session, feed, against, tolerance)
    if as_json:
        print_json(found.to_dict())
    else:
        kernels = [
            (it.number, it.name, f"{it.error:.1e}", f"{it.own_error:.1e}", _mark(it.agrees), abridged(it.nodes))
            for it in found.kernels
            if each or it is found.first_kernel
        ]
        print_table("Kernels", ("#", "Kernel", "Error", "Own error", "Result", "Nodes"), kernels)
        outputs = [(it.name, f"{it.error:.1e}", _mark(it.agrees)) for it in found.outputs]
        print_table("Outputs", ("Name", "Relative error", "Result"), outputs)
        say(str(found))
    if not found.agrees:
        raise typer.Exit(1)


def _mark(agrees: bool) -> str:
    return "ok" if agrees else "DIFFERS"
