"""A graph as it is drawn: each node is evaluated at once, for every run, so the next step knows its shapes."""

import functools
import random
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.trust.bounds import FLOATS, Bounded, exact

OPSET = 23
RUNS = 4
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
BOOL, INT32, INT64, FLOAT32 = map(np.dtype, (bool, np.int32, np.int64, np.float32))
_MOST_ELEMENTS = 60_000


class Unfit(Exception):
    """The step that was drawn does not suit its operands."""


def need(condition):
    if not condition:
        raise Unfit


def fixed(size):
    """A size is a tuple, of its value in each run."""
    return (size,) * RUNS


def is_fixed(size):
    return len(set(size)) == 1


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: np.dtype
    runs: list[Bounded]

    @property
    def shape(self):
        return list(zip(*(run.value.shape for run in self.runs), strict=True))

    @property
    def rank(self):
        return self.runs[0].value.ndim

    def array(self, run):
        with np.errstate(all="ignore"):
            return self.runs[run].value.astype(self.dtype)


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    reads: list[str]  # Its inputs, and what its subgraphs take from outside.
    evaluate: Callable


@np.errstate(all="ignore")
def replay(nodes, known):
    known = dict(known)
    for node in nodes:
        results = node.evaluate(*(known[name] for name in node.reads))
        known.update(zip(node.proto.output, results if isinstance(results, list) else [results], strict=True))
    return known


def free_names(nodes, results=()):
    made = {name for node in nodes for name in node.proto.output}
    read = [*(name for node in nodes for name in node.reads), *results]
    return [name for name in dict.fromkeys(read) if name not in made]


@dataclass
class Graph:
    nodes: list[Node]
    tensors: dict[str, Tensor]
    constants: set[str]
    outputs: list[str]
    runs: list[int]

    def given(self):
        return [self.tensors[name] for name in free_names(self.nodes, self.outputs)]

    def feeds(self, run):
        return {each.name: each.array(run) for each in self.given() if each.name not in self.constants}

    def model(self):
        def declared(tensor):
            sizes = [size[0] if is_fixed(size) else "n" + "_".join(map(str, size)) for size in tensor.shape]
            return helper.make_tensor_value_info(tensor.name, type_code(tensor.dtype), sizes)

        given = self.given()
        graph = helper.make_graph(
            [node.proto for node in self.nodes],
            "drawn",
            [declared(each) for each in given if each.name not in self.constants],
            [typed(self.tensors[name]) for name in self.outputs],
            [numpy_helper.from_array(each.array(0), each.name) for each in given if each.name in self.constants],
        )
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def reduced(self, outputs, without=None):
        """Only what these outputs need. A node that is left out has its results fed, and the rest is evaluated anew."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if node is not without and needed.intersection(node.proto.output):
                nodes.insert(0, node)
                needed.update(node.reads)
        graph = replace(self, nodes=nodes, outputs=outputs)
        if without is not None:
            runs = [replay(nodes, {each.name: exact(each.array(run)) for each in graph.given()}) for run in range(RUNS)]
            graph.tensors = {name: replace(self.tensors[name], runs=[run[name] for run in runs]) for name in runs[0]}
        return graph


def typed(tensor):
    return helper.make_tensor_value_info(tensor.name, type_code(tensor.dtype), None)


def join(graphs):
    """Side by side in one model, for which a provider builds one program."""
    return Graph(
        [node for graph in graphs for node in graph.nodes],
        {name: tensor for graph in graphs for name, tensor in graph.tensors.items()},
        {name for graph in graphs for name in graph.constants},
        [name for graph in graphs for name in graph.outputs],
        graphs[0].runs,
    )


@functools.cache
def _allowed_types(operator):
    schema = onnx.defs.get_schema(operator, OPSET)
    return [set(each.types) for each in schema.inputs]


def reference(proto):
    names = [f"x{position}" for position in range(len(proto.input))]
    alone = helper.make_node(proto.op_type, names, proto.output)
    alone.attribute.extend(proto.attribute)
    evaluator = ReferenceEvaluator(alone, opsets={"": OPSET})

    def function(*arrays):
        results = [
            np.asarray(each) for each in evaluator.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))
        ]
        return results if len(results) > 1 else results[0]

    return function


@dataclass
class Draft:
    seed: int
    nodes: list[Node] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    constants: set[str] = field(default_factory=set)
    pool: list[Tensor] = field(default_factory=list)  # What later steps may read.

    def __post_init__(self):
        self.random, self.numbers = random.Random(self.seed), np.random.default_rng(self.seed)
        self.has_extremes = self.chance(0.25)
        self.is_dynamic = self.chance(0.7)
        self._free_sizes = [self.free_size() for _ in range(2)]

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def free_size(self, options=(2, 3, 4, 5, 7, 8, 9, 16, 17, 33), edges=(0, 1, 1)):
        """The last run is the one in which sizes may be empty or 1."""
        ordinary = [self.pick(*options) for _ in range(RUNS)]
        return (*ordinary[:-1], self.pick(*edges, ordinary[-1]))

    def size(self):
        if self.is_dynamic and self.chance(0.45):
            return self.pick(*self._free_sizes)
        if self.chance(0.08):
            return fixed(self.pick(0, 31, 64, 65, 100, 257, 1030))
        return fixed(self.pick(1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24))

    def dtype(self):
        return self.pick(*[FLOAT32] * 12, *FLOATS, *FLOATS, *INTEGERS, INT32, INT64, BOOL)

    def _record(self, dtype, runs):
        need(all(run.value.size <= _MOST_ELEMENTS for run in runs))
        name = f"g{self.seed}_{len(self.tensors)}"
        self.tensors[name] = Tensor(name, np.dtype(dtype), runs)
        return self.tensors[name]

    def fed(self, arrays, dtype=INT64):
        return self._record(dtype, [exact(np.array(array, dtype)) for array in arrays])

    def constant(self, content, dtype=INT64):
        tensor = self._record(dtype, [exact(np.array(content, dtype))] * RUNS)
        self.constants.add(tensor.name)
        return tensor

    def given(self, arrays, dtype=INT64, constant=0.7):
        """A constant, if chance and the arrays allow it."""
        same = all(np.array_equal(array, arrays[0]) for array in arrays)
        return self.constant(arrays[0], dtype) if same and self.chance(constant) else self.fed(arrays, dtype)

    def _content(self, shape, dtype, is_round, tame):
        need(np.prod(shape) <= _MOST_ELEMENTS)
        numbers = self.numbers
        if dtype == BOOL:
            return numbers.random(shape) < 0.5
        if dtype in FLOATS:
            array = numbers.integers(-12, 13, shape) / 4 if is_round else numbers.standard_normal(shape)
            extremes = [np.nan, np.inf, -np.inf, -0.0, 0, 100, -100, 6e4]
        else:
            limits = np.iinfo(dtype)
            reach = 9 if is_round else 127
            array = numbers.integers(max(limits.min, -reach), reach + 1, shape)
            extremes = [limits.min, limits.max, limits.max // 2 + 1, 0]
        array = np.array(array, dtype)
        if self.has_extremes and not tame and array.size:
            array.flat[numbers.integers(array.size, size=2)] = numbers.choice(np.array(extremes, dtype), 2)
        return array

    def fresh(self, shape, dtype, constant=0.3, tame=False):
        """A new input or constant. Round numbers keep much of a graph exact, and make ties."""
        is_round, shapes = self.chance(0.6), [tuple(size[run] for size in shape) for run in range(RUNS)]
        if all(map(is_fixed, shape)) and self.chance(constant):
            return self.constant(self._content(shapes[0], dtype, is_round, tame), dtype)
        return self.fed([self._content(each, dtype, is_round, tame) for each in shapes], dtype)

    def add(self, operator, inputs, rule, dtype=None, function=None, **attributes):
        """One node. A list of types gives it several outputs, and `function` takes the reference's place."""
        allowed = _allowed_types(operator)
        for position, tensor in enumerate(inputs):
            name = onnx.TensorProto.DataType.Name(type_code(tensor.dtype)).lower()
            need(f"tensor({name})" in allowed[min(position, len(allowed) - 1)])
        dtypes = dtype if isinstance(dtype, list) else [np.dtype(dtype or inputs[0].dtype)]
        outputs = [f"y{position}" for position in range(len(dtypes))]
        proto = helper.make_node(operator, [each.name for each in inputs], outputs, **attributes)
        results = self.attach(proto, list(proto.input), rule(function or reference(proto), dtypes[0]), dtypes)
        return results if isinstance(dtype, list) else results[0]

    @np.errstate(all="ignore")
    def attach(self, proto, reads, evaluate, dtypes):
        runs = [evaluate(*(self.tensors[name].runs[run] for name in reads)) for run in range(RUNS)]
        columns = zip(*(run if isinstance(run, list) else [run] for run in runs), strict=True)
        results = [self._record(dtype, list(column)) for dtype, column in zip(dtypes, columns, strict=True)]
        proto.output[:] = [each.name for each in results]
        proto.name = results[0].name
        self.nodes.append(Node(proto, reads, evaluate))
        return results

    @contextmanager
    def aside(self):
        """Collects the nodes that are drawn meanwhile, which do not join the graph."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def composite(self, operator, inputs, definition, domain="", **attributes):
        """One node that the oracle evaluates by its definition in simpler operators."""
        with self.aside() as nodes:
            result = definition()
        names = [each.name for each in inputs]
        names += [name for name in free_names(nodes) if name not in names]
        proto = helper.make_node(operator, names[: len(inputs)], ["y"], domain=domain, **attributes)

        def evaluate(*values):
            return replay(nodes, zip(names, values, strict=True))[result.name]

        return self.attach(proto, names, evaluate, [result.dtype])[0]
