"""Run ONNX's node tests on one provider and report the figures: `python -m tests.conformance opencl [PATTERN]`.

In place of a provider, `nvrtc` compiles the CUDA kernels of every case, which needs no card.
"""

import argparse
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import deque
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import onnx

from tests import onnx_nodes
from tests.conftest import NUMPY, providers
from tests.kernels import cuda_sources


def is_numeric(case):
    """Whether a case takes and gives only tensors of numbers."""
    graph = case.model.graph
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    return all(each not in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING) for each in types)


def share(part, whole):
    return f"{len(part)} of {len(whole)} ({len(part) / max(len(whole), 1):.2%})"


def compile_for_cuda(cases):
    with cuda_sources.collect() as kernels:
        for case in cases.values():
            onnx_nodes.prepare(case, providers()["cpu"]).run(onnx_nodes.arrays(case.data_sets[0][0]))
    spills = cuda_sources.compile_all(kernels)
    print(f"onnx {onnx.__version__}: NVRTC compiled all {len(spills)} distinct kernels of {len(cases)} cases")
    print(f"kernels that spill registers: {share([name for name, count in spills.items() if count], spills)}")
    return 0


def quieten():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def attempt(name, provider):
    """Why the case fails, or else None and why any of its nodes are on the host."""
    case = onnx_nodes.cases()[name]
    try:
        prepared = onnx_nodes.prepare(case, provider)
        onnx_nodes.check(case, prepared)
        explanation = prepared.session.explain(prepared.feed(onnx_nodes.arrays(case.data_sets[0][0])))
    except Exception as error:  # A refusal is a failure too.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}", set()
    return None, {each.reason for each in explanation.placements if each.node in explanation.host_nodes}


def attempts(names, provider):
    """Cases run in another process, so that a driver's compiler that aborts costs one case and not the report."""
    pending = deque(names)
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten) as worker:
            try:
                while pending:
                    name = pending.popleft()
                    yield name, *worker.submit(attempt, name, provider).result()
            except BrokenProcessPool:
                yield name, "the process died", set()


def run(cases, provider_id):
    provider = providers()[provider_id]
    known = onnx_nodes.known_failures(provider_id)
    passed, on_host = [], {}
    for name, failure, reasons in attempts(cases, provider):
        if failure:
            print(f"failed   {name}: {known.get(name) or f'UNEXPECTED {failure}'}", flush=True)
            continue
        passed.append(name)
        if name in known:
            print(f"passed   {name}: UNEXPECTED, it is listed as a failure", flush=True)
        if reasons:
            on_host[name] = reasons
            if provider[0] != NUMPY and is_numeric(cases[name]):
                print(f"on host  {name}: {'; '.join(sorted(reasons))}", flush=True)

    print(f"\nonnx {onnx.__version__} on {provider_id}\npassed: {share(passed, cases)}")
    if provider[0] != NUMPY:
        numeric = [name for name, case in cases.items() if is_numeric(case)]
        on_device = set(numeric).intersection(passed).difference(on_host)
        print(f"numeric cases passed wholly on the device: {share(on_device, numeric)}")
    borrowed = [name for name, reasons in on_host.items() if any("onnx.reference" in reason for reason in reasons)]
    print(f"used onnx.reference: {share(borrowed, cases)}")
    return int(set(passed) != set(cases).difference(known))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("provider", choices=[*providers(), "nvrtc"])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    arguments = parser.parse_args()
    cases = {name: case for name, case in onnx_nodes.cases().items() if re.search(arguments.pattern, name)}
    quieten()
    # Thousands of small programs would crowd the user's cache.
    with tempfile.TemporaryDirectory() as directory:
        os.environ.setdefault("GPUEP_CACHE_DIR", directory)
        return compile_for_cuda(cases) if arguments.provider == "nvrtc" else run(cases, arguments.provider)


if __name__ == "__main__":
    sys.exit(main())
