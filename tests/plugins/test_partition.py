"""Claimed groups, and models that are shared out among several providers."""

import os
import random

import numpy as np
import pytest
from gpuep_numpy.provider import NumpyProvider

import gpuep
from tests.control.helpers import assert_same, check, floats, parse, spy

CPU, OPENCL = "CPUExecutionProvider", "OpenCLExecutionProvider"
FUNCTIONS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "Transpose": np.transpose,
    "Identity": lambda x: x,
    "MatMul": np.matmul,
}


def claimant(choose, compiled):
    class Provider(gpuep.ExecutionProvider):
        def get_capability(self, nodes):
            return choose(nodes)

        def compile_group(self, group):
            compiled.append([node.outputs[0] for node in group.nodes])

            def run(*inputs):
                values = {**group.constants, **dict(zip(group.inputs, inputs, strict=True))}
                for node in group.nodes:
                    values[node.outputs[0]] = FUNCTIONS[node.op_type](*(values[name] for name in node.inputs))
                return tuple(values[name] for name in group.outputs)

            return run

    return Provider


@pytest.mark.parametrize(
    ("nodes", "groups"),
    [
        ("a = Neg(x) b = Exp(x) y = Add(a, b)", [["a", "y"]]),
        ("a = Neg(x) b = Exp(a) c = Tanh(a) y = Add(c, b)", [["a", "c"], ["y"]]),
        ("a = Sqrt(w) y = Mul(x, a)", [["y"]]),
    ],
    ids=["whole", "cycle", "constant"],
)
def test_a_group_is_compiled_once_and_split_only_to_avoid_a_cycle(plug, nodes, groups):
    compiled = []
    name = plug(claimant(lambda nodes: [[node for node in nodes if node.op_type in FUNCTIONS]], compiled))
    model = parse(f"g (float[N] x) => (float[N] y) <float w = {{4}}> {{ {nodes} }}")
    check(model, gpuep.InferenceSession(model, providers=[name]), {"x": floats(3)}, {"x": floats(7)})
    assert compiled == groups


def test_a_claimant_is_offered_only_what_earlier_providers_leave(plug, with_kernels):
    offered = []
    first = with_kernels((gpuep.KernelDefBuilder().set_operator_type("Neg"), lambda node: np.negative))
    second = plug(claimant(lambda nodes: offered.extend(nodes) or [nodes[:1]], []))
    model = parse("g (float[N] x) => (float[N] y) { a = Neg(x) b = Tanh(a) y = Exp(b) }")
    session = gpuep.InferenceSession(model, providers=[first, second])
    check(model, session, {"x": floats(3)})
    assert [(node.op_type, node.output_types) for node in offered] == [
        (op, ("tensor(float)",)) for op in ("Tanh", "Exp")
    ]
    assert [(each.provider, each.reason) for each in session.explain().placements] == [
        (first, "the chosen provider runs it"),
        (second, f"{first} has no Tanh kernel"),
        (CPU, f"{first} has no Exp kernel; {second} does not claim Exp"),
    ]


@pytest.mark.parametrize(
    ("choose", "words"),
    [(lambda nodes: 1 / 0, "get_capability.*ZeroDivision"), (lambda nodes: [nodes, nodes], "twice")],
)
def test_a_broken_claim_is_an_error(plug, choose, words):
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    with pytest.raises(gpuep.EPFail, match=words):
        gpuep.InferenceSession(model, providers=[plug(claimant(choose, []))]).run(None, {"x": floats(3)})


def test_a_tensor_stays_on_a_plugins_device_between_its_groups(plug, compiling_example, monkeypatch):
    example = compiling_example

    def start(name, options):
        provider = example.Provider(options, example.Simulator())
        provider.name = name
        return provider

    model = parse("g (float[N] x) => (float[N] y) { a = Neg(x) b = Tanh(a) c = Exp(b) y = Add(a, c) }")
    uploads, downloads = (spy(monkeypatch, example.SimulatedStream, each) for each in ("upload", "download"))
    check(model, gpuep.InferenceSession(model, providers=[plug(start)]), {"x": floats(3)})
    assert (len(uploads), len(downloads)) == (2, 2)  # x and c go in; b and y come out.


def random_nodes(generator, names, prefix, count, depth):
    """Text for nodes over square matrices. Their results are appended to `names`."""
    lines = []
    for number in range(count):
        name = f"{prefix}_{number}"
        a, b = (generator.choice(names[-4:] if generator.random() < 0.7 else names) for _ in range(2))
        kind = generator.choice([*FUNCTIONS, "Relu", "Reshape", "Sequence", *["If", "Loop", "Scan"] * (depth < 2)])

        def body(label, inputs="", extra=(), first="", name=name):
            inner = [*names, *extra]
            text = random_nodes(generator, inner, f"{name}{label}", 3, depth + 1)
            return f"{label} ({inputs}) => ({first}float[N, N] {inner[-1]}) {{ {text}"

        if kind == "If":
            lines += [f"{name}s = ReduceSum<keepdims = 0>({a}) {name}c = Less({name}s, half)"]
            lines += [f"{name} = If({name}c) <then_branch = {body('t')} }}, else_branch = {body('e')} }}>"]
        elif kind == "Loop":
            text = body("b", f"int64 {name}i, bool {name}c, float[N, N] {name}h", [f"{name}h"], f"bool {name}d, ")
            lines += [f'{name} = Loop(two, "", {a}) <body = {text} {name}d = Identity({name}c) }}>']
        elif kind == "Scan":
            text = body("b", f"float[N, N] {name}h, float[N] {name}r", [f"{name}h"])
            lines += [f"{name} = Scan({a}, {b}) <num_scan_inputs = 1, body = {text} }}>"]
        elif kind == "Reshape":
            lines += [f"{name}s = Shape({b}) {name}f = Flatten<axis = 0>({a}) {name} = Reshape({name}f, {name}s)"]
        elif kind == "Sequence":
            lines += [f"{name}s = SequenceConstruct({a}, {b}) {name} = SequenceAt({name}s, one)"]
        elif kind in ("Add", "Sub", "Mul", "MatMul"):
            lines += [f"{name}r = {kind}({a}, {b}) {name} = Tanh({name}r)"]
        else:
            lines += [f"{name} = {kind}({a})"]
        names.append(name)
    return "\n".join(lines)


def dealt_providers(plug, example, deal):
    """One provider of each kind, which takes only the nodes that `deal(name, node)` gives it."""

    class Dealt:
        def node_refusal(self, node):
            return None if deal(self.name, node) else "was not dealt it"

    class Kernels(Dealt, gpuep.ExecutionProvider):
        def get_kernel_registry(self):
            registry = gpuep.KernelRegistry()
            for op_type, function in (FUNCTIONS | {"Relu": lambda x: np.maximum(x, 0, out=x)}).items():
                builder = gpuep.KernelDefBuilder().set_execution_provider(self.name).set_operator_type(op_type)
                if op_type == "Relu":
                    builder.add_input_output_mutable_alias(0, 0)
                if op_type in ("Identity", "Transpose"):
                    builder.add_input_output_alias(0, 0)
                registry.add_kernel(builder.build(), lambda node, function=function: function)
            return registry

    class Primitives(Dealt, NumpyProvider):
        def __init__(self, name, options):
            super().__init__(options)
            self.name = name

    class Simulated(example.Provider):
        def __init__(self, name, options):
            super().__init__(options, example.Factory.simulator)
            self.name = name

        def supports(self, node):
            return super().supports(node) and deal(self.name, node)

    def choose(nodes):
        supported = [node for node in nodes if node.op_type in FUNCTIONS]
        first = [node for node in supported if deal("first", node)]
        return first, [node for node in supported if node not in first and deal("second", node)]

    return [plug(make) for make in (Kernels, Primitives, Simulated, claimant(choose, []))]


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUEP_TEST_DEALS", "40"))))
def test_results_do_not_depend_on_who_runs_each_node(plug, compiling_example, monkeypatch, seed):
    import onnxruntime

    generator, names = random.Random(seed), ["x", "z"]
    on_opencl = seed % 20 == 19  # Each of its kernels takes a while to compile.
    nodes = random_nodes(generator, names, "v", 6 if on_opencl else 14, depth=on_opencl)
    outputs = ", ".join(f"float[N, N] {name}" for name in dict.fromkeys([names[-1], *generator.sample(names[2:], 3)]))
    constants = "float half = {0.5}, int64 one = {1}, int64 two = {2}"
    model = parse(f"g (float[N, N] x, float[N, N] z) => ({outputs}) <{constants}> {{ {nodes} }}")

    def deal(provider, node):
        return random.Random(f"{seed} {provider} {node.outputs}").random() < 0.35

    providers = dealt_providers(plug, compiling_example, deal)
    if on_opencl:
        from gpuep_opencl.provider import OpenCLProvider

        monkeypatch.setattr(
            OpenCLProvider, "node_refusal", lambda self, node: None if deal(OPENCL, node) else "was not"
        )
        providers.append(OPENCL)
    generator.shuffle(providers)
    session = gpuep.InferenceSession(model, providers=providers)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for size in (3, 2, 3):
        feed = {"x": floats(size, size, seed=seed), "z": floats(size, size, seed=seed + size)}
        given = {name: array.copy() for name, array in feed.items()}
        results = session.run(None, given)
        assert_same(results, oracle.run(None, feed))
        assert_same(list(given.values()), list(feed.values()))
        arrays = [*results, *given.values()]
        assert not any(np.shares_memory(one, other) for at, one in enumerate(arrays) for other in arrays[:at])
    assert len({placement.provider for placement in session.explain(feed).placements}) > 1
