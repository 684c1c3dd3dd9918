"""The profile that `SessionOptions.enable_profiling` asks for, in ONNX Runtime's Chrome-trace format."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from gpuep.errors import Fail
from gpuep.ir.graph import Value, is_weight
from gpuep.plan import trace, work
from gpuep.plan.trace import Span, Trace
from gpuep.providers.notice import warn

if TYPE_CHECKING:
    from gpuep.ops.node import Node

MOST_EVENTS = 1_000_000
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class Profiler:
    """Collects the events of one InferenceSession, from any thread."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns, self._start = time.time_ns(), time.perf_counter()
        self._prefix = prefix
        self._events: list[tuple[int, Span]] = []

    @contextmanager
    def event(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._keep([Span("compute", "", name, start, time.perf_counter() - start)])

    @contextmanager
    def run(self) -> Iterator[None]:
        outer, inner = trace.current.get(), Trace()
        with self.event("model_run"), self.event("SequentialExecutor::Execute"):
            with inner.watch():
                yield
            self._keep(inner.spans)
        if outer is not None:
            outer.spans += inner.spans

    def _keep(self, spans: Sequence[Span]) -> None:
        if len(self._events) < MOST_EVENTS:
            self._events += [(threading.get_native_id(), span) for span in spans]
            if len(self._events) >= MOST_EVENTS:
                warn(f"The profile has reached {MOST_EVENTS} events, and takes no more.")

    def end(self, nodes: Sequence[Node]) -> str:
        """Write the file, and return its name."""
        known = {node.name: (index, node.op_type) for index, node in enumerate(nodes)}
        events = [self._event(thread, span, known) for thread, span in self._events]
        moment = datetime.fromtimestamp(self.start_time_ns / 1e9)
        path = f"{self._prefix}_{moment:%Y-%m-%d_%H-%M-%S}_{moment.microsecond // 1000:03}.json"
        try:
            with open(path, "w") as file:
                file.write("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
        except OSError as error:
            raise Fail(f"Cannot write the profile: {error}. Set SessionOptions.profile_file_prefix.") from error
        return path

    def _event(self, thread: int, span: Span, nodes: dict[str, tuple[int, str]]) -> dict[str, Any]:
        times = {"ts": round((span.start - self._start) * 1e6), "dur": round(span.seconds * 1e6)}
        event = {"cat": "Session", "name": span.name, "ph": "X", "pid": os.getpid(), "tid": thread, **times, "args": {}}
        if not span.provider:
            return event
        fused = work.ranked_nodes(span.values, span.nodes, span.sizes)
        # A product takes in its bias, and would otherwise go by the name of the Add.
        products = [node for node in fused if node in nodes and nodes[node][1] in _PRODUCTS]
        name = [*products, *fused, span.name][0]
        copies = {"upload": "MemcpyFromHost", "download": "MemcpyToHost"}
        index, op_type = nodes.get(name, (-1, copies.get(span.phase, span.name)))
        operands = work.operands_of(span.values)
        arguments = {
            "op_name": op_type,
            "provider": span.provider,
            "node_index": str(index),
            "activation_size": _bytes([value for value in operands if not is_weight(value)], span),
            "parameter_size": _bytes([value for value in operands if is_weight(value)], span),
            "output_size": _bytes(span.values[:1], span),
            "input_type_shape": _types(operands, span),
            "output_type_shape": _types(span.values[:1], span),
            "kernel": span.name,
            "nodes": fused,
        }
        return event | {"cat": "Node", "name": f"{name}_kernel_time", "args": arguments}


def _bytes(values: Sequence[Value], span: Span) -> str:
    return str(sum(work.concrete((value.size,), span.sizes)[0] * value.dtype.itemsize for value in values))


def _types(values: Sequence[Value], span: Span) -> list[dict[str, tuple[int, ...]]]:
    return [
        {_TYPE_NAMES.get(value.dtype.name, value.dtype.name): work.concrete(value.shape, span.sizes)}
        for value in values
    ]
