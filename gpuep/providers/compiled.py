"""What every provider of generated kernels shares: planning, resident weights, and the lanes that runs take."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from weakref import WeakValueDictionary

from gpuep import debug
from gpuep.codegen.planner import build_plan, type_refusal
from gpuep.codegen.target import Target
from gpuep.errors import EPFail, OutOfMemory
from gpuep.ir.dtypes import Array, DType
from gpuep.ir.graph import Graph, Value
from gpuep.ir.guards import hint
from gpuep.ir.sizes import evaluator
from gpuep.plan import trace
from gpuep.plan.array import DeviceArray, copy
from gpuep.plan.device import Block, Device, Launcher, Stream
from gpuep.plan.lane import Job
from gpuep.plan.lanes import Lanes
from gpuep.plan.memory import MOST_LAYOUTS, MemoryPlanner
from gpuep.plan.pool import Pool, shared_pool
from gpuep.plan.report import LaunchReport, PlanReport
from gpuep.plan.run import Destination, Run
from gpuep.plan.steps import Plan
from gpuep.plan.tensor import Tensor
from gpuep.providers.execution import Executable, ExecutionProvider
from gpuep.providers.options import SHARED_ALLOCATOR
from gpuep.providers.plans import obtain_plan, packed_weight, record_weights

_PLAIN = Run()


class LoadedPlan(ABC):
    """A plan with its kernels compiled for one device."""

    @abstractmethod
    def new_launcher(self, stream: Stream) -> Launcher: ...

    @abstractmethod
    def launches(self, sizes: tuple[int, ...]) -> Sequence[LaunchReport]: ...


class CompilingProvider(ExecutionProvider):
    plan_types: Sequence[type] = ()  # The dataclasses in which its libraries describe their calls.

    def __init__(self, name: str, options: Mapping[str, str], target: Target, device: Device | None) -> None:
        """A provider without a device can compile but not run. With the caller's stream, `device` is that stream's."""
        super().__init__(name, options)
        self.target, self.is_virtual = target, device is None
        # Variants of a model share their weights for as long as one of them lives.
        self._weights: WeakValueDictionary[str, Block] = WeakValueDictionary()
        self.lanes: Lanes | None = None
        if device is None:
            return
        stream = None
        if (handle := options.get("user_compute_stream")) is not None:
            stream = device.borrow_stream(int(handle)) if int(handle) else device.default_stream()
        self.device = device = stream.device if stream else device
        limit = int(options["gpu_mem_limit"]) if "gpu_mem_limit" in options else None
        self.pool = shared_pool(device) if options.get(SHARED_ALLOCATOR) == "1" else Pool(device, limit)
        self.lanes = Lanes(self.pool, device.unified and target.schedule == "cpu", stream)

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return DeviceArray.empty(self.pool, shape, dtype)

    def upload_weight(self, array: Array) -> Block:
        block = self.pool.reserve(array.nbytes, "weights")
        copy(DeviceArray(self.pool.device, block, array.shape, array.dtype), array)
        return block

    def _make_resident(self, array: Array) -> Block:
        assert self.lanes is not None
        try:
            return self.upload_weight(array)
        except OutOfMemory:
            self.lanes.trim()
        return self.upload_weight(array)

    @abstractmethod
    def load(self, plan: Plan, weights: Mapping[str, Block]) -> LoadedPlan:
        """Compile the plan's source. `weights` has the memory of each `Buffer.weight`, if there is a device."""

    def refusal(self, value: Value) -> str | None:
        return type_refusal(value, self.target)

    def compile(self, graph: Graph) -> Executable:
        if self.lanes:
            self.lanes.refuse_capture()
        with debug.timed("planning"):
            plan, constants = obtain_plan(
                graph, self.artifacts, self.plan_types, lambda: build_plan(graph, self.target)
            )
        record_weights(constants, self.artifacts)
        debug.report("source", lambda: plan.source)
        weights = {}
        with debug.timed("packing weights"):
            for key, value in constants.items() if self.device else ():
                if (weight := self._weights.get(key)) is None:
                    weight = self._weights[key] = self._make_resident(packed_weight(value, self.artifacts))
                weights[key] = weight
        with debug.timed(f"compiling {len(plan.kernels)} kernels"):
            loaded = self.load(plan, weights)
        weight_bytes = sum(hint(value.size) * value.dtype.itemsize for value in constants.values())
        return PlanExecutable(self, plan, loaded, weights, weight_bytes)


class PlanExecutable(Executable):
    def __init__(
        self,
        provider: CompilingProvider,
        plan: Plan,
        loaded: LoadedPlan,
        weights: Mapping[str, Block],
        weight_bytes: int,
    ) -> None:
        self._name, self._lanes, self._loaded, self._weight_bytes = provider.name, provider.lanes, loaded, weight_bytes
        buffers = {*plan.outputs, *(buffer for launch in plan.launches for buffer in launch.reads_and_writes)}
        resident = {buffer: weights[buffer.weight] for buffer in buffers if buffer.weight and weights}
        self._job = Job(plan, resident, loaded.new_launcher)
        memory = MemoryPlanner(plan)
        shapes = [evaluator(shape, plan.symbols) for shape in plan.output_shapes]
        self._geometry = lru_cache(maxsize=MOST_LAYOUTS)(
            lambda sizes: (memory.layout(sizes), [shape(*sizes) for shape in shapes])
        )

    def run(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        return self.run_with(inputs, sizes, (), _PLAIN)

    def run_with(
        self, inputs: Sequence[Tensor], sizes: tuple[int, ...], destinations: Sequence[Destination], run: Run
    ) -> list[Tensor]:
        if self._lanes is None:
            raise EPFail(f"{self._name} is on a virtual device, which is for compiling only.")
        job, watcher = self._job, trace.current.get()
        probe = None if watcher is None else trace.Probe(watcher, self._name, job.plan, inputs, sizes)
        layout, shapes = self._geometry(sizes)
        outputs, status = self._lanes.run(job, layout, inputs, sizes, shapes, destinations, run.defer_errors, probe)
        if status:
            error, message = job.plan.faults[status - 1]
            raise error(message)
        return outputs

    def report(self, sizes: tuple[int, ...]) -> PlanReport:
        return PlanReport(tuple(self._loaded.launches(sizes)), self._weight_bytes, self._geometry(sizes)[0].arena_bytes)
