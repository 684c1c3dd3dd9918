"""Compiles plans for a CUDA card, or for one that is only described."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gpuep.codegen.target import Target
from gpuep.errors import EPFail
from gpuep.plan.device import Block, Launcher, Stream
from gpuep.plan.report import LaunchReport
from gpuep.plan.steps import Plan
from gpuep.providers.compiled import CompilingProvider, LoadedPlan
from gpuep.providers.factory import CUDA
from gpuep_cuda import compiler
from gpuep_cuda.choosing import Call, Chooser
from gpuep_cuda.heat import Heat, Sizes
from gpuep_cuda.launcher import CudaLauncher
from gpuep_cuda.layers import Cudnn
from gpuep_cuda.matmul import CublasLt
from gpuep_cuda.vendor import Declined

if TYPE_CHECKING:
    from gpuep_cuda.device import CudaDevice, Module

# Of the largest common card of each architecture.
_COMPUTE_UNITS = {75: 40, 80: 108, 86: 84, 89: 142, 90: 132, 100: 148, 120: 188}


class VirtualCudaProvider(CompilingProvider):
    """Plans and compiles with no card, no driver and no CuPy."""

    plan_types = (*CublasLt.detail_types, *Cudnn.detail_types)

    def __init__(self, architecture: int, options: Mapping[str, str], card: CudaDevice | None = None) -> None:
        self.architecture, precision = architecture, options["precision"]
        vendors = CublasLt(architecture, precision, options.get("fast_gelu") == "1"), Cudnn(architecture, precision)
        self.vendors = {vendor.name: vendor for vendor in vendors if options.get("libraries") != "0"}
        target = Target(
            dialect="cuda",
            schedule="gpu",
            compute_units=card.compute_units if card else _COMPUTE_UNITS.get(architecture, 64),
            precision=precision,
            libraries=tuple(self.vendors.values()),
        )
        super().__init__(CUDA, options, target, card)

    def load(self, plan: Plan, weights: Mapping[str, Block]) -> LoadedPlan:
        return CompiledPlan(self, plan)


class CudaProvider(VirtualCudaProvider):
    def __init__(self, ordinal: int, options: Mapping[str, str]) -> None:
        from gpuep_cuda.device import open_device

        self.card = open_device(ordinal)
        super().__init__(self.card.architecture, options, self.card)
        self.chooser = Chooser(self.card, self.pool, tune=options.get("tune") == "1")

    def load(self, plan: Plan, weights: Mapping[str, Block]) -> LoadedPlan:
        self.chooser.artifacts = self.artifacts
        return RunnablePlan(self, plan)


class CompiledPlan(LoadedPlan):
    def __init__(self, provider: VirtualCudaProvider, plan: Plan) -> None:
        self.plan = plan
        source, artifacts = plan.source, provider.artifacts
        self.binary = compiler.compile_source(source, provider.architecture, artifacts) if plan.launches else None
        self.calls = {
            index: Call(provider.vendors[launch.call.claim.library], launch.call, plan.symbols)
            for index, launch in enumerate(plan.launches)
            if launch.call
        }

    def new_launcher(self, stream: Stream) -> Launcher:
        raise EPFail("A virtual device is for compiling only.")

    def launches(self, sizes: Sizes) -> Sequence[LaunchReport]:
        """As they are once this shape is hot."""
        return [self._report(index, sizes) for index in range(len(self.plan.launches))]

    def _report(self, index: int, sizes: Sizes) -> LaunchReport:
        assert self.binary is not None
        launch = self.plan.launches[index]
        name, note = launch.kernel.name, launch.note
        spills = self.binary.spilled_bytes[name]  # The generated kernel stands in for a library at cold shapes.
        if launch.call:
            try:
                self._ask(self.calls[index], sizes)
            except Declined as reason:
                note = str(reason)
            else:
                claim = launch.call.claim
                return LaunchReport(str(claim.details), launch.nodes, claim.library, spilled_bytes=spills)
        return LaunchReport(name, launch.nodes, None, self.binary.code_bytes[name], spills, note)

    def _ask(self, call: Call, sizes: Sizes) -> object:
        """Raises Declined unless the library takes the call. Only a card can tell whether it has a routine."""
        return call.problem(call.views(sizes), None)


class RunnablePlan(CompiledPlan):
    def __init__(self, provider: CudaProvider, plan: Plan) -> None:
        super().__init__(provider, plan)
        self._card, self.pool, self.chooser = provider.card, provider.pool, provider.chooser
        self.captures = provider.options.get("graphs") != "0" and len(plan.launches) > 1
        # Generated kernels read their sizes from memory, so only a library call can gain from knowing the shape.
        self.heat = Heat() if any(call.is_dynamic for call in self.calls.values()) else None

    @cached_property
    def module(self) -> Module:
        assert self.binary is not None
        return self._card.load(self.binary.cubin)

    def new_launcher(self, stream: Stream) -> Launcher:
        return CudaLauncher(self, self._card, stream)

    def _ask(self, call: Call, sizes: Sizes) -> object:
        return self.chooser.choose(call, sizes)
