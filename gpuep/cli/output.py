"""Reports go to stdout, as tables or JSON, and progress to stderr."""

import json
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpuep.errors import InvalidArgument
from gpuep.providers.artifacts import on_compile

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
_QUIET_SECONDS = 1.0


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def check_writable(*paths: Path | None) -> None:
    """Fail before long work, and not after it."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise InvalidArgument(f"Cannot write {path}: {cause}.")


def say(text: str) -> None:
    print(plain(text))


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print nothing if there are no rows."""
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text("" if cell is None else plain(str(cell))) for cell in row))
    if table.row_count:
        # A pipe gets whole lines, which are easier to search.
        console = Console(width=None if sys.stdout.isatty() else 500)
        console.print(Text(plain(title), style="bold"))
        with console.capture() as captured:
            console.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), end="\n\n")


def plain(text: str) -> str:
    """Names come from models and drivers, and must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def size(count: int | str | None) -> str:
    if count is None:
        return ""
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if int(count) >= scale:
            return f"{int(count) / scale:.1f} {unit}"
    return f"{count} B"


@contextmanager
def progress(work: str) -> Iterator[None]:
    """A spinner on a terminal. Elsewhere one line if the work takes long, and one whenever a compiler starts."""
    with ExitStack() as stack:
        if sys.stderr.isatty():
            status = stack.enter_context(Console(stderr=True).status(Text(plain(work))))
            token = on_compile.set(lambda step: status.update(Text(plain(f"{work}: {step}"))))
        else:
            tell = partial(print, file=sys.stderr, flush=True)
            timer = threading.Timer(_QUIET_SECONDS, tell, [f"{plain(work)}..."])
            timer.start()
            stack.callback(timer.cancel)
            # A driver may keep other threads from running while it compiles, so this cannot wait for the timer.
            token = on_compile.set(lambda step: tell(plain(f"{work}: {step}...")))
        stack.callback(on_compile.reset, token)
        yield
