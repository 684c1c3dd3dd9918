"""Compiles plans for an OpenCL device."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import pyopencl as cl

from gpuep import cache as disk
from gpuep.codegen.target import Target
from gpuep.ir.dtypes import Array
from gpuep.plan.report import LaunchReport
from gpuep.plan.steps import Plan
from gpuep.providers.compiled import CompilingProvider, LoadedPlan, RunState
from gpuep_opencl.state import Memory, OpenCLState, driver_errors

# Otherwise PoCL compiles each kernel again at its first launch, for that work-group size, and gains nothing by it.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")


@cache
def _context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


class OpenCLProvider(CompilingProvider):
    def __init__(self, device: cl.Device, options: Mapping[str, str]) -> None:
        is_cpu = options["schedule"] == "cpu"
        target = Target(
            dialect="opencl",
            schedule="cpu" if is_cpu else "gpu",
            compute_units=device.max_compute_units,
            precision=options["precision"],
            vector_width=max(4, device.native_vector_width_float) if is_cpu else 1,
            float64="cl_khr_fp64" in device.extensions,
        )
        super().__init__("OpenCLExecutionProvider", options, target)
        self.device = device
        # Denormals slow a CPU down a hundredfold, and real weights have them.
        self._build_options = ["-w", "-cl-denorms-are-zero"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._build_options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with driver_errors():
            self.context = _context(device)

    def upload_weight(self, array: Array) -> Memory:
        with driver_errors():
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            return Memory(cl.Buffer(self.context, flags, hostbuf=array.reshape(-1).view("u1")))

    def load(self, plan: Plan, weights: Mapping[str, Any]) -> LoadedPlan:
        with driver_errors():
            return _LoadedPlan(self.context, plan, self._build(plan.source) if plan.launches else None, weights)

    def _build(self, source: str) -> cl.Program:
        device = self.device
        key = disk.key(source, self._build_options, device.platform.version, device.name, device.driver_version)
        if binary := disk.read("opencl", key):
            try:
                return cl.Program(self.context, [device], [binary]).build(self._build_options)
            except cl.Error:
                pass  # A driver may refuse its own binary after an update that kept its version.
        program = cl.Program(self.context, source).build(self._build_options, cache_dir=False)
        disk.write("opencl", key, bytes(program.binaries[0]))
        return program


class _LoadedPlan(LoadedPlan):
    def __init__(
        self, context: cl.Context, plan: Plan, program: cl.Program | None, weights: Mapping[str, Memory]
    ) -> None:
        self.context, self.plan, self.program, self.weights = context, plan, program, weights

    def new_state(self) -> RunState:
        with driver_errors():
            return OpenCLState(self.context, self.plan, self.program, self.weights)

    def launches(self, sizes: tuple[int, ...]) -> Sequence[LaunchReport]:
        # OpenCL tells only the size of the whole program, which is shared out by the length of each kernel's source.
        scale = self.program.binary_sizes[0] / sum(len(k.source) for k in self.plan.kernels) if self.program else 0
        return [
            LaunchReport(launch.kernel.name, launch.nodes, binary_bytes=round(scale * len(launch.kernel.source)))
            for launch in self.plan.launches
        ]
