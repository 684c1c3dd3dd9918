"""gpuep run"""

import math
import time
import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray

from gpuep.cli import model as shared
from gpuep.cli.output import AsJson, check_writable, print_json, print_table, progress, say
from gpuep.runtime.options import RunOptions


def run(
    model: shared.Model,
    output: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Save the outputs, by name.")] = None,
    input_file: shared.Input = None,
    shapes: shared.Shapes = None,
    seed: shared.Seed = 0,
    provider: shared.Provider = None,
    policy: shared.PolicyName = None,
    precision: shared.Precision = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once."""
    check_writable(output)
    session = shared.open_session(model, provider, policy, precision)
    feed = shared.read_feed(session, input_file, shapes, seed)
    with progress("Compiling and running"):
        start = time.perf_counter()
        values = session.run(None, feed, RunOptions(seed=seed))
        milliseconds = (time.perf_counter() - start) * 1e3
    results = {signature.name: _storable(value) for signature, value in zip(session.get_outputs(), values, strict=True)}
    if output:
        _save(output, results)
    explanation = session.explain(feed)
    chosen = explanation.devices[0]
    summaries = [_summary(name, array) for name, array in results.items()]
    if as_json:
        choice = {"provider": chosen.provider, "device": chosen.device, "reason": chosen.reason}
        facts = {"host_nodes": explanation.host_nodes, "first_run_ms": milliseconds}
        print_json({**choice, **facts, "input_shapes": explanation.input_shapes, "outputs": summaries})
        return
    rows = [[f"{cell:.6g}" if isinstance(cell, float) else cell for cell in one.values()] for one in summaries]
    print_table("Outputs", ("Name", "Type", "Shape", "Min", "Mean", "Max", "Not finite"), rows)
    say(f"Ran on {chosen.provider}, {chosen.device}, in {milliseconds:.1f} ms, compiling included. {chosen.reason}")
    if explanation.host_nodes:
        say(f"{len(explanation.host_nodes)} nodes ran on the host instead; gpuep explain lists them.")


def _storable(value: Any) -> NDArray[Any]:
    """In a type that .npz holds without pickling."""
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)


def _summary(name: str, array: NDArray[Any]) -> dict[str, object]:
    numbers = array.astype(np.float64) if array.dtype.kind in "biuf" else np.empty(0)
    finite = numbers[np.isfinite(numbers)]
    figures = {key: float(getattr(finite, key)()) if finite.size else math.nan for key in ("min", "mean", "max")}
    return {
        "name": name,
        "dtype": str(array.dtype),
        "shape": list(array.shape),
        **{key: figure if math.isfinite(figure) else None for key, figure in figures.items()},
        "not_finite": numbers.size - finite.size,
    }


def _save(path: Path, arrays: dict[str, NDArray[Any]]) -> None:
    # numpy.savez takes names as keywords, so an output called "file" would break it.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
