"""Compares random graphs with the oracle, and shrinks each one that fails. docs/reliability.md has the counts.

python -m tests.trust.differential cpu --count 20000
python -m tests.trust.differential opencl --first 1200 --count 300 --together 4
"""

import argparse
import contextlib
import random
import sys
from dataclasses import dataclass, field, replace

import numpy as np
import onnx.printer

from tests.trust.bounds import disagreement
from tests.trust.graphs import RUNS, Draft, Graph, Unfit, join
from tests.trust.layers import LAYERS, STARTS
from tests.trust.steps import STEPS
from tests.trust.worker import PATHS, Failure, Worker


def draw(seed):
    draft, steps = Draft(seed), STEPS | LAYERS
    wanted, done = draft.pick(2, 3, 4, 5, 6, 8), 0
    while done < wanted:
        table = steps if draft.pool else STARTS
        (step,) = draft.random.choices(list(table), list(table.values()))
        operand = draft.pick(*draft.pool[-1:] * 3, draft.pick(*draft.pool)) if draft.pool else draft.dtype()
        nodes, pool = list(draft.nodes), list(draft.pool)
        try:
            result = step(draft, operand)
        except Unfit:
            draft.nodes, draft.pool = nodes, pool
            continue
        # What was drawn aside, for a subgraph or a definition, is out of the graph's reach.
        visible = {name for node in draft.nodes for name in node.proto.output}
        draft.pool = [*pool, *(each for each in draft.pool[len(pool) :] if each.name in visible), result]
        done += 1
    read = {name for node in draft.nodes for name in node.reads}
    outputs = [each.name for each in draft.pool if each.name not in read or draft.chance(0.1)]
    return Graph(draft.nodes, draft.tensors, draft.constants, list(dict.fromkeys(outputs)), list(range(RUNS)))


def fault(worker, graph, rewrites):
    """What goes wrong, or None."""
    try:
        answers = worker.run(graph.model().SerializeToString(), [graph.feeds(run) for run in graph.runs], rewrites)
    except Failure as failure:
        return str(failure)
    for run, outputs in zip(graph.runs, answers, strict=True):
        for name, actual in zip(graph.outputs, outputs, strict=True):
            tensor = graph.tensors[name]
            if problem := disagreement(actual, tensor.runs[run], tensor.dtype):
                return f"in run {run}, {name} {problem}"
    return None


def _smaller(graph):
    for node in graph.nodes:
        if graph.outputs != [node.proto.output[0]]:
            yield graph.reduced([node.proto.output[0]])
    for name in graph.outputs if len(graph.outputs) > 1 else ():
        yield graph.reduced([other for other in graph.outputs if other != name])
    for node in reversed(graph.nodes[:-1]):
        yield graph.reduced(graph.outputs, without=node)
    for run in graph.runs if len(graph.runs) > 1 else ():
        yield replace(graph, runs=[other for other in graph.runs if other != run])


def shrink(worker, graph, rewrites, problem):
    for smaller in _smaller(graph):
        if its_problem := fault(worker, smaller, rewrites):
            return shrink(worker, smaller, rewrites, its_problem)
    return f"{problem}\nruns {graph.runs} of\n{describe(graph)}"


def describe(graph):
    lines = []
    for each in graph.given():
        is_constant = each.name in graph.constants
        arrays = [each.array(run) for run in ([0] if is_constant else graph.runs)]
        contents = (f"{list(array.shape)} {array.tolist() if array.size <= 8 else ''}" for array in arrays)
        lines.append(f"{'constant' if is_constant else 'input'} {each.name}: {each.dtype} {', '.join(contents)}")
    return "\n".join([*lines, *(onnx.printer.to_text(node.proto).strip() for node in graph.nodes)])


@dataclass
class Tally:
    graphs: int = 0
    without_rewrites: int = 0
    nodes: int = 0
    elements: int = 0
    close: int = 0  # Elements whose bound is exact, or within 1% of their tensor's largest.
    failures: list[str] = field(default_factory=list)

    def count(self, graph):
        self.graphs += 1
        self.nodes += len(graph.nodes)
        for value, error in (run for name in graph.outputs for run in graph.tensors[name].runs):
            largest = np.abs(value[np.isfinite(value) & np.isfinite(error)].astype(float)).max(initial=0)
            self.elements += value.size
            self.close += int((error <= 0.01 * largest).sum())

    def __str__(self):
        return (
            f"{self.graphs} graphs ({self.without_rewrites} without rewrites), {self.nodes} nodes, {self.elements} "
            f"elements, {self.close / max(self.elements, 1):.1%} closely bounded, {len(self.failures)} failures"
        )


def compare(worker, seeds, together, tally):
    """Yields after each model. One in four runs without rewrites."""
    for start in range(0, len(seeds), together):
        graphs = {seed: draw(seed) for seed in seeds[start : start + together]}
        chance = random.Random(seeds[start])
        rewrites, runs = chance.random() < 0.75, chance.sample(range(RUNS), RUNS)
        for graph in graphs.values():
            graph.runs = runs
            tally.count(graph)
            tally.without_rewrites += not rewrites
        whole, found = join(list(graphs.values())), []
        if problem := fault(worker, whole, rewrites):
            culprits = [(seed, graph, fault(worker, graph, rewrites)) for seed, graph in graphs.items()]
            culprits = [each for each in culprits if each[2]] or [(seeds[start], whole, problem)]
            for seed, graph, problem in culprits:
                found.append(f"seed {seed}, rewrites {rewrites}: {shrink(worker, graph, rewrites, problem)}")
        tally.failures += found
        yield found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help=f"cpu, opencl, opencl-gpu, a card such as card-cuda0, or {', '.join(PATHS)}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of graphs")
    parser.add_argument("--together", type=int, default=1, help="graphs in one model; more compile faster")
    arguments = parser.parse_args()
    tally, seeds = Tally(), range(arguments.first, arguments.first + arguments.count)
    with contextlib.closing(Worker(arguments.path)) as worker:
        for models, found in enumerate(compare(worker, seeds, arguments.together, tally), 1):
            for failure in found:
                print(f"\nFAILED {failure}\n", flush=True)
            if models % 10 == 0:
                print(tally, flush=True)
    print(f"{arguments.path}, seeds {seeds[0]} to {seeds[-1]}: {tally}")
    return bool(tally.failures)


if __name__ == "__main__":
    sys.exit(main())
