"""The arguments that every command with a MODEL shares."""

import os
import re
import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gpuep.cli import hub
from gpuep.cli.output import progress
from gpuep.errors import InvalidArgument
from gpuep.providers import names
from gpuep.providers.options import PRECISIONS, config_key
from gpuep.providers.policy import Policy
from gpuep.providers.registry import get_virtual_device, registry
from gpuep.runtime.options import SessionOptions
from gpuep.runtime.session import InferenceSession

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A path, or hf://owner/repo/file.onnx.")]
Provider = Annotated[str | None, typer.Option(help="cuda, opencl, cpu or a provider's full name.")]
PolicyName = Annotated[str | None, typer.Option(help=f"One of {', '.join(Policy.__members__)}.")]
Precision = Annotated[str | None, typer.Option(help=f"One of {', '.join(PRECISIONS)}.")]
Target = Annotated[str | None, typer.Option(help="Compile for a device that is not here: cuda:sm_90.")]
Input = Annotated[Path | None, typer.Option("--input", metavar="FILE.npz", help="Inputs, by name.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x3x224x224", help="A generated input's shape. Repeatable.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of generated inputs.")]
Tolerance = Annotated[float | None, typer.Option(min=0, help="The relative error allowed; by default, by precision.")]


def locate(model: str) -> Path:
    return hub.download(model) if model.startswith(hub.PREFIX) else Path(model)


def open_session(
    model: str,
    provider: str | None,
    policy: str | None,
    precision: str | None,
    target: str | None = None,
    options: SessionOptions | None = None,
) -> InferenceSession:
    options, path = session_options(provider, policy, precision, target, options), locate(model)
    with progress("Loading the model"):
        return InferenceSession(path, options)


def session_options(
    provider: str | None,
    policy: str | None,
    precision: str | None,
    target: str | None,
    options: SessionOptions | None = None,
) -> SessionOptions:
    flags = [flag for flag, value in {"--provider": provider, "--policy": policy, "--target": target}.items() if value]
    if len(flags) > 1:
        raise InvalidArgument(f"{' and '.join(flags)} each choose the device. Give only one.")
    if flags:
        ignore_provider_override()
    options = options or SessionOptions()
    if provider:
        options.add_provider(names.expand(provider), {})
    if policy:
        member = Policy.__members__.get(policy.upper().replace("-", "_"))
        if member is None:
            raise InvalidArgument(f"Unknown policy {policy!r}. The policies are {', '.join(Policy.__members__)}.")
        options.set_provider_selection_policy(member)
    if target:
        options.add_provider_for_devices([get_virtual_device(target)], {})
    if precision:
        if precision not in PRECISIONS:
            raise InvalidArgument(f"Unknown precision {precision!r}. The precisions are {', '.join(PRECISIONS)}.")
        for name in registry().names():
            options.add_session_config_entry(config_key(name, "precision"), precision)
    return options


def ignore_provider_override() -> None:
    """GPUEP_PROVIDER is there to overrule programs, not the person at the command line."""
    os.environ.pop("GPUEP_PROVIDER", None)


def read_feed(session: InferenceSession, file: Path | None, shapes: list[str] | None, seed: int) -> dict[str, Any]:
    """A file must hold every input, unless --shape shows that some are meant to be generated."""
    given = read_arrays(file) if file else {}
    if file and not shapes:
        return given
    parsed = dict(map(parse_shape, shapes or ()))
    if both := parsed.keys() & given.keys():
        raise InvalidArgument(f"{file} already holds {', '.join(sorted(both))}. Drop its --shape.")
    return session.example_feed(parsed, given, seed)


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=((?:[0-9]{1,15}(?:x[0-9]{1,15})*)?)", text, re.DOTALL)
    if not match:
        raise InvalidArgument(f"--shape takes NAME=1x3x224x224, not {text!r}.")
    return match[1], tuple(int(size) for size in match[2].split("x") if size)


def read_arrays(file: Path) -> dict[str, Any]:
    advice = "Write it with numpy.savez(file, name=array)."
    with file.open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise InvalidArgument(f"{file} is not an .npz file. {advice}")
    try:
        with np.load(file) as arrays:
            return dict(arrays)
    except Exception as error:  # zipfile, zlib and numpy's parser each have their own.
        raise InvalidArgument(f"Cannot read {file}: {error}. {advice}") from error
