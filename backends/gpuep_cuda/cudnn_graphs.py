"""Builds and runs graphs with the cuDNN frontend."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from gpuep.errors import EPFail
from gpuep.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from gpuep_cuda.epilogue import Epilogue
from gpuep_cuda.vendor import Declined, Routine, View

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice, Step

ALIGNMENT = 16  # Bytes. The frontend promises it to cuDNN for every tensor.
WORKSPACE_LIMIT = 256 * 2**20
_TYPES = {FLOAT32: "FLOAT", FLOAT16: "HALF", BFLOAT16: "BFLOAT16"}


@dataclass(frozen=True)
class Convolution:
    epilogue: Epilogue
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def __str__(self) -> str:
        return f"conv{self.epilogue}"

    def add_to(self, graph: Any, image: Any, weights: Any, *others: Any) -> Any:
        padding = {"pre_padding": list(self.before), "post_padding": list(self.after)}
        if self.before == self.after:
            padding = {"padding": list(self.before)}
        result = graph.conv_fprop(image, weights, stride=list(self.strides), dilation=list(self.dilations), **padding)
        # The residual before the bias is the order that cuDNN has precompiled kernels for.
        for term in reversed(others):
            result = graph.add(result, term)
        return graph.relu(result) if self.epilogue.activation else result


@dataclass(frozen=True)
class Attention:
    scale: float

    def __str__(self) -> str:
        return "attention"

    def add_to(self, graph: Any, query: Any, key: Any, value: Any, mask: Any = None) -> Any:
        return graph.sdpa(q=query, k=key, v=value, bias=mask, attn_scale=float(self.scale), generate_stats=False)[0]


@dataclass(frozen=True)
class Problem:
    operation: Convolution | Attention
    tensors: tuple[View, ...]  # The operands, then the result.
    tf32: bool = False


@cache
def frontend() -> Any:
    try:
        # cuDNN opens these by name, which finds a wheel's copy only if it is already loaded.
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
            load_nvidia_dynamic_lib(name)
        return importlib.import_module("cudnn")
    except (ImportError, OSError, RuntimeError) as error:
        raise Declined("cuDNN or its frontend is not installed; gpuep's extras cuda12 and cuda13 bring both") from error


@cache
def _handle(device: CudaDevice) -> Any:
    return frontend().create_handle()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def plan(problem: Problem, **context: Any) -> Any:
    """The graph with its candidate plans, none of them built. `context` is a handle, or a device's description."""
    cudnn = frontend()
    types = [getattr(cudnn.data_type, _TYPES[view.dtype]) for view in problem.tensors]
    single = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=types[0], intermediate_data_type=single, compute_data_type=single, **context)
    *views, last = problem.tensors
    operands = [
        graph.tensor(dim=list(view.shape), stride=list(view.strides), data_type=types[position], uid=position + 1)
        for position, view in enumerate(views)
    ]
    result = problem.operation.add_to(graph, *operands)
    result.set_output(True).set_dim(list(last.shape)).set_stride(list(last.strides)).set_data_type(types[-1])
    result.set_uid(len(problem.tensors))
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    unwanted = ["NONDETERMINISTIC", "REDUCED_PRECISION_REDUCTION", "DOWN_CONVERT_INPUTS"]
    if last.dtype == FLOAT32 and not problem.tf32:
        unwanted.append("TENSOR_CORE")
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in unwanted])
    graph.check_support()
    return graph


def routines(problem: Problem, device: CudaDevice) -> Iterator[Routine]:
    try:
        handle = _handle(device)
        # The stream that it served last may be gone.
        frontend().set_stream(handle=handle, stream=0)
        graph = plan(problem, handle=handle)
    except Exception as error:  # The frontend declines with several classes, which differ between its versions.
        raise Declined(f"cuDNN declined: {_first_line(error)}") from error
    failure, found = "it offered none", False
    for index in range(graph.get_execution_plan_count()):
        try:
            # The others are the frontend's own kernels, in Python, which need packages that gpuep does without.
            if not graph.get_plan_name_at_index(index).startswith("eng"):
                continue
            routine = _Plan(graph, index, handle)
        except Exception as error:
            failure = _first_line(error)
            continue
        if routine.workspace_bytes > WORKSPACE_LIMIT:
            failure = f"it needs a workspace of {routine.workspace_bytes:,} bytes"
            continue
        found = True
        yield routine
    if not found:
        raise Declined(f"cuDNN built no plan: {failure}")


class _Plan(Routine):
    def __init__(self, graph: Any, index: int, handle: Any) -> None:
        self._graph, self._index, self._handle = graph, index, handle
        graph.build_plan_at_index(index)
        self.workspace_bytes = graph.get_workspace_size_plan_at_index(index)

    def bind(self, addresses: Sequence[int], workspace: int) -> Step:
        pointers = dict(enumerate(addresses, 1))

        def execute(stream: int) -> None:
            try:
                frontend().set_stream(handle=self._handle, stream=stream)
                self._graph.execute_plan_at_index(pointers, workspace, self._index, handle=self._handle)
            except Exception as error:
                raise EPFail(f"cuDNN failed: {error}") from error

        return execute
