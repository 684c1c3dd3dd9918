"""The CUDA kernels that a card would get for whatever the numpy provider runs."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

from gpuep_numpy.provider import NumpyProvider

from gpuep.codegen.planner import build_plan, type_refusal
from gpuep.codegen.target import Target

H100 = Target(dialect="cuda", schedule="gpu", compute_units=132)
ARCHITECTURE = 90
BATCH = 50  # Kernels in one program. Starting the compiler costs more than a kernel does.


@contextmanager
def collect():
    """Gives the distinct kernels by prelude. Running on numpy reaches the stages that depend on data too."""
    kernels, compile_for_numpy = defaultdict(dict), NumpyProvider.compile

    def compile_for_both(provider, graph):
        if not any(type_refusal(value, H100) for value in graph.values()):
            plan, _ = build_plan(graph, H100)
            kernels[plan.prelude].update({kernel.name: kernel.source for kernel in plan.kernels})
        return compile_for_numpy(provider, graph)

    with mock.patch.object(NumpyProvider, "compile", compile_for_both):
        yield kernels


def compile_all(kernels):
    """The bytes that each kernel spills. Raises NVRTC's message if one does not compile."""
    from gpuep_cuda.compiler import compile_source

    spills = {}
    for prelude, sources in kernels.items():
        fresh = [source for name, source in sources.items() if name not in spills]
        for start in range(0, len(fresh), BATCH):
            spills |= compile_source("\n".join([prelude, *fresh[start : start + BATCH]]), ARCHITECTURE).spilled_bytes
    return {name: spills[name] for sources in kernels.values() for name in sources}
