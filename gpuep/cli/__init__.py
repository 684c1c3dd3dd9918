"""The gpuep command."""

import sys
import warnings
from typing import Annotated

import typer

from gpuep.cli import bench, cache, compare, compile, devices, doctor, execute, explain, profile, run
from gpuep.errors import GpuepError
from gpuep.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    devices.devices,
    doctor.doctor,
    run.run,
    explain.explain,
    bench.bench,
    bench.report,
    profile.profile,
    compare.compare,
    cache.cache,
):
    app.command()(command)
app.command("compile")(compile.compile_model)
app.command("exec", context_settings=execute.SETTINGS)(execute.execute)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpuep {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run ONNX models on any GPU."""


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *place, **more: print(f"warning: {message}", file=sys.stderr)
        try:
            app(arguments, prog_name="gpuep")
        except (GpuepError, OSError, MemoryError) as error:
            sys.exit(f"error: {error or type(error).__name__}")
