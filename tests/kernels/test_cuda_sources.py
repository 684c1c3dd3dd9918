"""Generated CUDA source compiles. `python -m tests.conformance nvrtc` does the same for every node test."""

import importlib.util
import random

import numpy as np

from tests import onnx_nodes
from tests.conftest import providers
from tests.kernels import cuda_sources, test_ordered, test_recurrent, test_types
from tests.kernels.nodes import run_node
from tests.support import require

require(importlib.util.find_spec("cuda"), "NVRTC")


def test_kernels_of_a_seeded_share_of_node_tests_compile():
    with cuda_sources.collect() as kernels:
        for name in random.Random(0).sample(sorted(onnx_nodes.cases()), 100):
            case = onnx_nodes.cases()[name]
            onnx_nodes.prepare(case, providers()["cpu"]).run(onnx_nodes.arrays(case.data_sets[0][0]))
    assert len(cuda_sources.compile_all(kernels)) > 50


def test_kernels_for_large_sizes_and_narrow_types_compile_without_spills():
    host = providers()["cpu"]
    with cuda_sources.collect() as kernels:
        run_node(host, "CumSum", [np.ones(50000), 0], constants=[1])
        run_node(host, "TopK", [np.ones((2, 50000), np.float32), [50]], 2, constants=[1])
        for reduction in ("none", "add"):
            test_ordered.test_scatter_out_of_range_fails_that_run_alone(host, reduction)
        for op_type in test_recurrent.GATES:
            run_node(host, op_type, test_recurrent.operands(op_type, 2, 2, 301, 1), hidden_size=301)
        for dtype in test_types.NARROW:
            run_node(host, "Cast", [np.ones(8, np.float32)], opset=25, to=test_types.ONNX_TYPES[dtype])
    spills = cuda_sources.compile_all(kernels)
    assert {name.partition("_")[0] for name in spills} >= {"scan", "merge", "claim", "scatter", "recurrence"}
    assert not any(spills.values())
