"""Compiles plans for an OpenCL device."""

import os
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pyopencl as cl

from gpuep import cache as disk
from gpuep.codegen.target import Target
from gpuep.ir.dtypes import Array
from gpuep.plan.device import Block, Launcher, Stream
from gpuep.plan.report import LaunchReport
from gpuep.plan.steps import Plan
from gpuep.providers.compiled import CompilingProvider, LoadedPlan
from gpuep_opencl.chain import ChainLauncher, can_chain, chain_source
from gpuep_opencl.device import OpenCLDevice, OpenCLStream, driver_call
from gpuep_opencl.launcher import KernelLauncher
from gpuep_opencl.stamp import processor_features, stamp

# Otherwise PoCL compiles each kernel again at its first launch, for that work-group size, and gains nothing by it.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# Some drivers log every build that succeeds.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)


class OpenCLProvider(CompilingProvider):
    def __init__(self, opened: OpenCLDevice, options: Mapping[str, str]) -> None:
        device = opened.hardware
        is_cpu = options["schedule"] == "cpu"
        target = Target(
            dialect="opencl",
            schedule="cpu" if is_cpu else "gpu",
            compute_units=(is_cpu and int(options.get("threads", 0))) or device.max_compute_units,
            precision=options["precision"],
            vector_width=max(4, device.native_vector_width_float) if is_cpu else 1,
            float64="cl_khr_fp64" in device.extensions,
        )
        super().__init__("OpenCLExecutionProvider", options, target, opened)
        assert isinstance(self.device, OpenCLDevice)
        self.context, self.hardware = self.device.context, device
        self._shares_memory = self.device.unified and is_cpu
        # Denormals slow a CPU down a hundredfold, and real weights have them.
        self._build_options = ["-w", "-cl-denorms-are-zero"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._build_options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        # A driver that is older than the processor does not use its dot product of bytes unasked.
        if self._shares_memory and target.vector_width == 16 and "AVX512VNNI" in processor_features():
            self._build_options.append("-DHAS_VNNI")

    def upload_weight(self, array: Array) -> Block:
        if not self._shares_memory:
            return super().upload_weight(array)
        block = self.pool.reserve(array.nbytes, "weights", pinned=True)
        np.ndarray(array.shape, array.dtype, block.host)[...] = array
        return block

    def load(self, plan: Plan, weights: Mapping[str, Block]) -> LoadedPlan:
        if not plan.launches:
            return _LoadedPlan(plan, None, 0)
        if self._shares_memory and can_chain(plan):
            return _LoadedPlan(plan, self._build(chain_source(plan), len(plan.kernels)), self.target.compute_units)
        return _LoadedPlan(plan, self._build(plan.source, len(plan.kernels)), 0)

    @driver_call
    def _build(self, source: str, kernels: int) -> cl.Program:
        device = self.hardware
        key = disk.key(source, self._build_options, stamp(device))
        if binary := self.artifacts.read("opencl", key):
            try:
                program: cl.Program = cl.Program(self.context, [device], [binary]).build(self._build_options)
                return program
            except cl.Error:
                pass  # A driver may refuse its own binary after an update that kept its version.
        self.artifacts.compiling(f"{kernels} kernels")
        program = cl.Program(self.context, source).build(self._build_options, [device], cache_dir=False)  # type: ignore[arg-type]
        self.artifacts.write("opencl", key, bytes(program.binaries[program.devices.index(device)]))
        return program


class _LoadedPlan(LoadedPlan):
    def __init__(self, plan: Plan, program: cl.Program | None, workers: int) -> None:
        """With workers, the program is a chain."""
        self.plan, self.program, self.workers = plan, program, workers

    def new_launcher(self, stream: Stream) -> Launcher:
        assert isinstance(stream, OpenCLStream)
        if self.program and self.workers:
            return ChainLauncher(stream.queue, self.plan, self.program, self.workers)
        return KernelLauncher(stream.queue, self.plan, self.program)

    def launches(self, sizes: tuple[int, ...]) -> Sequence[LaunchReport]:
        # OpenCL tells only the size of the whole program, which is shared out by the length of each kernel's source.
        scale = (
            max(map(len, self.program.binaries)) / sum(len(k.source) for k in self.plan.kernels) if self.program else 0
        )
        return [
            LaunchReport(launch.kernel.name, launch.nodes, binary_bytes=round(scale * len(launch.kernel.source)))
            for launch in self.plan.launches
        ]
