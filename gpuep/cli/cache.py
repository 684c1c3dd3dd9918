"""gpuep cache"""

from typing import Annotated

import typer

from gpuep import cache as disk
from gpuep.cli.output import AsJson, print_json, print_table, say, size

_CONTENTS = {
    "plans": "Plans",
    "opencl": "OpenCL kernels",
    "cuda": "CUDA kernels",
    "tuning": "Tuning choices",
    "verdicts": "Measured choices of device",
    "plugins": "What plugins have compiled",
}


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry.")] = False, as_json: AsJson = False
) -> None:
    """Show or clear the cache that makes a model's second start quick."""
    limit, before = disk.limit_bytes(), _sizes()
    if clear:
        disk.clear()
    sizes = _sizes() if clear else before
    total = sum(map(sum, sizes.values()))
    if as_json:
        kinds = {kind: {"entries": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        counts = {"entries": sum(map(len, sizes.values())), "bytes": total, "limit_bytes": limit}
        print_json({"directory": str(disk.directory()), **counts, "kinds": kinds})
    elif clear:
        say(f"Removed {size(sum(map(sum, before.values())))} from {disk.directory()}.")
    else:
        rows = [(_CONTENTS[kind], len(each), size(sum(each))) for kind, each in sizes.items() if each]
        print_table("Cache", ("Content", "Entries", "Size"), rows)
        bound = f" of at most {size(limit)}." if limit else ", and GPUEP_CACHE_LIMIT=0 turns it off."
        say(f"{disk.directory()} holds {size(total)}{bound}")


def _sizes() -> dict[str, list[int]]:
    return {kind: [status.st_size for _, status in disk.entries(kind)] for kind in disk.KINDS}
