"""gpuep compile"""

from pathlib import Path
from typing import Annotated

import typer

from gpuep.cli import hub
from gpuep.cli import model as shared
from gpuep.cli.output import AsJson, check_writable, print_json, print_table, progress, say, size
from gpuep.errors import Fail
from gpuep.runtime.compiler import ModelCompiler, NothingCompiled, OrtCompileApiFlags


def compile_model(
    model: shared.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, MODEL_ctx.onnx.")
    ] = None,
    target: shared.Target = None,
    embed: Annotated[bool, typer.Option("--embed", help="Write one file, with the payload inside it.")] = False,
    input_file: shared.Input = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape", metavar="NAME=1x3x224x224", help="Repeatable. Naming an input again starts an example."
        ),
    ] = None,
    provider: shared.Provider = None,
    policy: shared.PolicyName = None,
    precision: shared.Precision = None,
    as_json: AsJson = False,
) -> None:
    """Write a compiled model, whose first run compiles nothing. Dynamic axes stay dynamic."""
    check_writable(output)
    options = shared.session_options(provider, policy, precision, target)
    examples: list[dict[str, object]] = []
    for name, shape in map(shared.parse_shape, shapes or ()):
        if not examples or name in examples[-1]:
            examples.append({})
        examples[-1][name] = shape
    if input_file:
        arrays = shared.read_arrays(input_file)
        examples = [arrays | example for example in examples or [{}]]
    source = shared.locate(model)
    if output is None and model.startswith(hub.PREFIX):  # And not into the download cache.
        output = Path(f"{source.stem}_ctx.onnx")
    compiler = ModelCompiler(
        options, source, embed, flags=OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED, examples=examples
    )
    try:
        with progress("Preparing the model"):
            compiler.compile_to_file(output)
    except NothingCompiled as error:
        raise Fail(f"{error} Pass --provider opencl, or --target cuda:sm_90 for a card that is not here.") from None
    written = [{"path": str(path), "bytes": path.stat().st_size} for path in compiler.written_files]
    if as_json:
        print_json({"model": written[-1]["path"], "files": written})
        return
    print_table("Written", ("File", "Size"), [(path, size(path.stat().st_size)) for path in compiler.written_files])
    if len(written) > 1:
        say("Keep these files in one folder, which can be moved.")
