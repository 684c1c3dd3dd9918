"""gpuep exec"""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpuep.compat import ALIAS
from gpuep.errors import NoSuchFile
from gpuep.providers import names
from gpuep.providers.registry import registry

SETTINGS = {"allow_interspersed_args": False}  # What follows the script belongs to the script.


def execute(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...", help="Passed to the script.")] = None,
    provider: Annotated[
        str | None, typer.Option(help="cuda, opencl, cpu or a full name. It overrules a program that asks for the CPU.")
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run an unmodified onnxruntime program on gpuep."""
    if not module and not Path(script).exists():
        raise NoSuchFile(f"There is no script at {script}. To run a module, put -m before its name.")
    if provider:
        names.check(names.expand(provider), registry().names())
        os.environ["GPUEP_PROVIDER"] = provider
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ALIAS), os.environ.get("PYTHONPATH")]))
    # A fresh interpreter gives the program its own __main__, signals and exit status.
    os.execv(sys.executable, [sys.executable, "-m" if module else "--", script, *(arguments or ())])
