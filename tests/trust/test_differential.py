"""A quick share of the differential test, and proof that it notices a fault."""

import contextlib
import shutil

import numpy as np
import pytest

from tests.conftest import providers
from tests.support import require
from tests.trust.differential import Tally, compare, draw, fault, shrink
from tests.trust.graphs import Draft, Graph
from tests.trust.steps import apply
from tests.trust.worker import Worker

# The number of graphs, and of those in one model. A real card gets the default.
SHARES = {"cpu": (400, 1), "opencl": (16, 8), "opencl-gpu": (8, 8), "cuda-double": (8, 8), "oclgrind-gpu": (4, 4)}
TOOLS = {"cuda-double": "g++", "oclgrind-gpu": "oclgrind"}


@pytest.mark.parametrize(
    "path", [pytest.param(path, marks=[pytest.mark.card] * path.startswith("card-")) for path in [*providers(), *TOOLS]]
)
def test_random_graphs_agree_with_the_oracle(path):
    if path in TOOLS:
        require(shutil.which(TOOLS[path]), TOOLS[path])
    count, together = SHARES.get(path, (80, 8))
    tally = Tally()
    with contextlib.closing(Worker(path)) as worker:
        failures = [failure for found in compare(worker, range(count), together, tally) for failure in found]
    assert not failures, "\n\n".join(failures)
    assert tally.close > tally.elements / 2


class Tampering(Worker):
    """Runs Sub in place of Add."""

    def run(self, model, runs, rewrites):
        return super().run(model.replace(b'"\x03Add', b'"\x03Sub'), runs, rewrites)


def test_a_wrong_operator_is_noticed_and_shrunk_to_one_node():
    graphs = [graph for graph in map(draw, range(80)) if any(node.proto.op_type == "Add" for node in graph.nodes)]
    with contextlib.closing(Tampering("cpu")) as worker:
        noticed = [(graph, problem) for graph in graphs if (problem := fault(worker, graph, True))]
        graph, problem = max(noticed, key=lambda each: len(each[0].nodes))
        report = shrink(worker, graph, True, problem)
    assert len(noticed) > len(graphs) / 2
    assert [line for line in report.splitlines() if " = " in line] == [report.splitlines()[-1]]
    assert "= Add (" in report


def test_the_end_of_the_process_is_a_failure_like_any_other():
    draft = Draft(0)
    result = apply(draft, "Neg", draft.fresh([], np.dtype(np.float32)))
    graph = Graph(draft.nodes, draft.tensors, draft.constants, [result.name], [0])
    with contextlib.closing(Worker("cpu")) as worker:
        assert fault(worker, graph, True) is None
        worker.process.kill()
        assert "the process ended with status" in fault(worker, graph, True)
        assert fault(worker, graph, True) is None
