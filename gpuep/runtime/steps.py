"""The steps of a compiled stage. Each reads tensors from a dictionary, by name, and writes its results there."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuep import errors
from gpuep.ir.dtypes import Array, DType
from gpuep.ir.sizes import Shape, evaluator
from gpuep.ops.node import Node
from gpuep.plan import trace
from gpuep.plan.array import DeviceArray, copy
from gpuep.plan.run import Run
from gpuep.plan.tensor import DeviceTensor, to_host
from gpuep.providers.execution import Executable, ExecutionProvider
from gpuep.providers.kernels import Kernel, KernelDef
from gpuep.providers.memory import OrtMemType

Table = dict[str, Any]
Sizes = tuple[int, ...]


@dataclass(slots=True)
class Execution:
    """What one run carries through its stages and loops."""

    seed: int | None = None
    run: Run | None = None
    turns: tuple[int, ...] = ()  # Of the loops that are under way, from the outermost in.
    most_turns: int = 2**63
    observe: Callable[[Any, Sizes], object] | None = None  # Is shown each variant that is about to run.


@dataclass(eq=False)
class Step(ABC):
    inputs: Sequence[str]
    outputs: Sequence[str]
    dead: Sequence[str] = field(default=(), kw_only=True)  # What nothing reads after this step.

    @abstractmethod
    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None: ...


@dataclass(eq=False)
class RunPlan(Step):
    provider: ExecutionProvider
    executable: Executable
    # Where the plan cannot run, the same on numpy, so that explaining can go on to the stages that wait for it.
    understudy: Executable | None = None

    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        inputs, run = [tensors[name] for name in self.inputs], execution.run
        if self.understudy is not None and execution.observe is not None:
            results = self.understudy.run(inputs, sizes)
        elif run is None:
            results = self.executable.run(inputs, sizes)
        else:
            destinations = [None if execution.turns else run.destinations.get(name) for name in self.outputs]
            results = self.executable.run_with(inputs, sizes, destinations, run)
        tensors.update(zip(self.outputs, results, strict=True))


@dataclass(eq=False)
class MakeSeed(Step):
    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        if execution.seed is None:
            execution.seed = _generator.getrandbits(64)
        seed = hash((execution.seed, *execution.turns)) if execution.turns else execution.seed
        tensors[self.outputs[0]] = np.array(seed % 2**64, np.uint64)


_generator = random.SystemRandom()  # Has no state for forked processes to share.


@dataclass(eq=False)
class PutConstant(Step):
    content: Array | None

    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        tensors[self.outputs[0]] = self.content


@dataclass(eq=False)
class PutSizes(Step):
    """A tensor that holds sizes, or has no elements."""

    symbols: Sequence[str]
    shape: Shape
    dtype: DType
    entries: Shape

    def __post_init__(self) -> None:
        self._shape, self._entries = evaluator(self.shape, self.symbols), evaluator(self.entries, self.symbols)

    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        entries = np.array(self._entries(*sizes), np.int64).astype(self.dtype, copy=False)
        tensors[self.outputs[0]] = entries.reshape(self._shape(*sizes))


class Rename(Step):
    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        tensors[self.outputs[0]] = tensors[self.inputs[0]]


class MakeSequence(Step):
    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        tensors[self.outputs[0]] = [tensors[name] for name in self.inputs]


class Deliver(Step):
    """Gives the caller copies of outputs that may share memory with a feed, a weight or each other."""

    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        bound = execution.run.destinations if execution.run else {}
        for name in self.outputs:
            if bound.get(name) is None or not isinstance(tensors[name], DeviceTensor):
                tensors[name] = _host_copy(tensors[name])


def _host_copy(content: Any) -> Any:
    if isinstance(content, list):
        return [_host_copy(element) for element in content]
    if isinstance(content, np.ndarray | dict):
        return content.copy()
    return to_host(content)


def move(content: Any, provider: ExecutionProvider | None) -> Any:
    """The same in a provider's memory, or for None in the host's. It is copied only if it lies elsewhere."""
    if isinstance(content, list):
        return [move(element, provider) for element in content]
    if provider is None or provider.device is None:
        return to_host(content)
    if not isinstance(content, np.ndarray | DeviceTensor) or content.dtype.hasobject:
        return content
    if isinstance(content, DeviceArray) and content.device is provider.device:
        return content
    return _device_copy(content, provider)


def _device_copy(tensor: Any, provider: ExecutionProvider) -> DeviceArray:
    copy(result := provider.allocate(tensor.shape, tensor.dtype), tensor)
    return result


def read_only(content: Any) -> Any:
    if isinstance(content, list):
        return [read_only(element) for element in content]
    if isinstance(content, np.ndarray) and content.flags.writeable:
        content = content.view()
        content.setflags(write=False)
    return content


@dataclass(eq=False)
class Steer(Step):
    """A loop, or work on a sequence whose length only the run knows. Tensors stay where they are."""

    node: Node
    captures: Sequence[str]
    function: Callable[..., Sequence[Any]]

    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        arguments = [tensors[name] if name else None for name in self.node.inputs]
        captured = {name: tensors[name] for name in self.captures}
        try:
            results = self.function(execution, captured, *arguments)
        except (AttributeError, KeyError, TypeError) as error:
            if isinstance(error, errors.GpuepError):
                raise
            raise errors.Fail(f"{self.node} cannot run on these inputs: {error!r}") from error
        tensors.update(zip(self.node.outputs, results, strict=False))


@dataclass(eq=False)
class CallKernel(Step):
    """A kernel from a registry, or a group that its provider has compiled. Inputs and outputs may be ""."""

    provider: ExecutionProvider
    nodes: Sequence[Node]
    kernel: Kernel
    definition: KernelDef | None
    constants: Mapping[int, Any]  # By position, the arguments that are the same on every run.
    symbols: Sequence[str]
    expected: Mapping[str, tuple[Shape, DType]]  # Later steps were compiled for these outputs.
    disposable: Collection[int] = ()  # The inputs that nothing else can see.

    def __post_init__(self) -> None:
        definition = self.definition or KernelDef()
        self._memories = [memory_for(self.provider, definition.input_mem_type(at)) for at in range(len(self.inputs))]
        self._overwritten = {position for position, _ in definition.mutable_aliases}
        self._on_host = {at for at, kind in definition.output_mem_types.items() if kind != OrtMemType.DEFAULT}
        self._shapes = {name: evaluator(shape, self.symbols) for name, (shape, _) in self.expected.items()}
        self.title = str(self.nodes[0]) if self.definition else f"the group that starts at {self.nodes[0]}"
        self.name = self.definition.operator_type if self.definition else "group"

    def run(self, tensors: Table, sizes: Sizes, execution: Execution) -> None:
        arguments = [self._argument(position, name, tensors) for position, name in enumerate(self.inputs)]
        watcher = trace.current.get()
        names = tuple(node.name for node in self.nodes) if watcher else ()
        try:
            with watcher.on_host(self.provider.name, self.name, names) if watcher else nullcontext():
                results = self.kernel(*arguments)
        except errors.GpuepError as error:
            raise type(error)(f"{self.title}: {error}") from error
        except Exception as error:
            raise errors.Fail(f"{self.title} failed on {self.provider.name}: {error!r}") from error
        results = results if isinstance(results, tuple) else (results,)
        if any(self.outputs[len(results) :]):
            raise errors.Fail(f"{self.provider.name} gave {self.title} {len(results)} of {len(self.outputs)} outputs.")
        for position, (name, result) in enumerate(zip(self.outputs, results, strict=False)):
            if name:
                result = self._checked(name, result, sizes)
                tensors[name] = to_host(result) if position in self._on_host else result

    def _argument(self, position: int, name: str, tensors: Table) -> Any:
        if not name:
            return None
        content = self.constants[position] if position in self.constants else tensors[name]
        content = move(content, self._memories[position])
        if position not in self._overwritten:
            return read_only(content)
        if isinstance(content, np.ndarray):
            return content if position in self.disposable and content.flags.writeable else content.copy()
        if isinstance(content, DeviceTensor) and position not in self.disposable:
            return _device_copy(content, self.provider)
        return content if position in self.disposable else _host_copy(content)

    def _checked(self, name: str, result: Any, sizes: Sizes) -> Any:
        if isinstance(result, np.generic):
            result = np.asarray(result)
        is_tensor = isinstance(result, np.ndarray | DeviceTensor)
        if name in self.expected:
            shape, dtype = self._shapes[name](*sizes), self.expected[name][1]
            if is_tensor and result.shape == shape and result.dtype == dtype:
                return result
            needed = f"{dtype}{list(shape)}"
        elif is_tensor or result is None or isinstance(result, list | dict):
            return result
        else:
            needed = "an array, a list or a dict"
        given = f"{result.dtype}{list(result.shape)}" if is_tensor else type(result).__name__
        raise errors.Fail(f"{self.provider.name} returned {given} for output {name!r} of {self.title}, not {needed}.")


def memory_for(provider: ExecutionProvider, mem_type: int) -> ExecutionProvider | None:
    return provider if mem_type == OrtMemType.DEFAULT else None
