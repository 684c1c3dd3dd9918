"""What a benchmark found, and its JSON form.

Saved reports open in every later release. So a field is never renamed, removed or given a new meaning, and a new
field has a default. VERSION rises only for a change that would make an older release misread a file.
"""

import json
import math
import os
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from gpuep.errors import InvalidArgument

FORMAT, VERSION = "gpuep-bench", 1
Shapes = dict[str, list[int]]


@dataclass
class Latency:
    """Of warm runs from host arrays to host arrays."""

    p50: float
    p90: float
    p99: float
    min: float
    mean: float
    runs: int


@dataclass
class Split:
    enqueue: float  # What remains of a run: Python, and launches that the device waits for.
    upload: float
    compute: float
    download: float


@dataclass
class Startup:
    """In a new process, with no kernels cached."""

    load: float
    compile: float | None  # A peer compiles as it loads.
    first_run: float
    cached: float  # All three again, with the kernels now cached.


@dataclass
class NewShape:
    input_shapes: Shapes
    first_ms: float
    warm_ms: float


@dataclass
class Memory:
    host_peak: int | None = None
    device_peak: int | None = None
    weights: int | None = None
    arena: int | None = None


@dataclass
class Energy:
    watts: float
    joules_per_run: float


@dataclass
class Throughput:
    threads: int
    runs_per_second: float


@dataclass
class Kernel:
    """One step of a run. A step in a loop is one entry, with the totals of its calls."""

    name: str
    provider: str
    nodes: list[str]
    calls: int
    ms: float
    flops: float
    bytes: float

    @property
    def gflops(self) -> float:
        return self.flops / self.ms / 1e6 if self.ms else 0.0

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.ms / 1e6 if self.ms else 0.0


@dataclass
class Ceilings:
    gflops: float
    gigabytes_per_second: float


@dataclass
class Result:
    """One contender on one feed. One that failed has no timings."""

    provider: str  # Or the peer's name.
    device: str
    precision: str
    case: str
    input_shapes: Shapes
    peer: bool = False
    failure: str | None = None
    relative_error: float | None = None
    latency_ms: Latency | None = None
    split_ms: Split | None = None
    throughput: list[Throughput] = field(default_factory=list)
    startup_ms: Startup | None = None
    new_shape: NewShape | None = None
    memory_bytes: Memory = field(default_factory=Memory)
    energy: Energy | None = None
    launches: int | None = None
    host_nodes: list[str] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    ceilings: Ceilings | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Report:
    model: str
    created: str
    environment: dict[str, str]
    reference: str  # What the results were checked against.
    results: list[Result]
    verdicts: dict[str, str] = field(default_factory=dict)  # By case.

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n")


def load(path: str | os.PathLike[str]) -> Report:
    """A report that this or an earlier release saved."""
    try:
        content = json.loads(Path(path).read_bytes())
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        if _read(int, content.get("version"), "version") > VERSION:
            raise InvalidArgument(f"{path} has format version {content['version']}, which needs a newer gpuep.")
        report: Report = _read(Report, content, "report")
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidArgument(f"{path} is not a report of gpuep bench: {error}.") from error
    return report


def _read(kind: Any, content: Any, where: str) -> Any:
    """Build a value of an annotated type. Keys that a later release added are passed over."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if content is None else _read(parts[0], content, where)
    if origin is list and isinstance(content, list):
        return [_read(parts[0], item, f"{where}[{index}]") for index, item in enumerate(content)]
    if origin is dict and isinstance(content, dict):
        return {key: _read(parts[1], item, f"{where}.{key}") for key, item in content.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(content, dict):
        hints, present = get_type_hints(kind), [each.name for each in fields(kind) if each.name in content]
        return kind(**{name: _read(hints[name], content[name], f"{where}.{name}") for name in present})
    if kind is float and type(content) in (int, float) and 0 <= content < math.inf:
        return content
    if kind is not float and type(content) is kind:
        return content
    raise ValueError(f"{where} cannot be {content!r:.40}")
