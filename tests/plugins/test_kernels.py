"""Kernel definitions, and providers that are made of kernels."""

import numpy as np
import pytest

import gpuep
from gpuep.plan.array import DeviceArray
from tests.control.helpers import check, floats, parse, spy, strict_session

CPU = "CPUExecutionProvider"
X = {"x": floats(2, 3)}


def kernel_for(op_type):
    return gpuep.KernelDefBuilder().set_operator_type(op_type).set_execution_provider("Some")


def providers_of(session, feed=None):
    return {placement.op_type: placement.provider for placement in session.explain(feed).placements}


def test_a_definition_tells_what_was_set():
    builder = kernel_for("Squeeze").set_domain("ai.onnx").set_since_version(13, 20)
    definition = builder.set_input_mem_type(1, gpuep.OrtMemType.CPU_INPUT).add_type_constraint("T", np.float32).build()
    assert (definition.operator_type, definition.domain, definition.since_version) == ("Squeeze", "", (13, 20))
    assert [definition.input_mem_type(at) for at in (0, 1)] == [gpuep.OrtMemType.DEFAULT, gpuep.OrtMemType.CPU_INPUT]
    assert definition.type_constraints == {"T": ("tensor(float)",)} and definition.execution_provider == "Some"


def test_registered_kernels_are_listed(with_kernels):
    name = with_kernels((kernel_for("Relu").set_since_version(13, 20), lambda node: abs))
    (listed,) = gpuep.get_registered_ep_kernel_defs(name)
    assert (listed.op_name, listed.provider, listed.version_range) == ("Relu", name, (13, 20))
    assert {("Relu", name), ("Unique", CPU)} <= {(each.op_name, each.provider) for each in gpuep.get_all_opkernel_def()}


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: gpuep.KernelDefBuilder().set_execution_provider("Some").build(), "set_operator_type"),
        (lambda: gpuep.KernelDefBuilder().set_operator_type("Relu").build(), "set_execution_provider"),
        (lambda: kernel_for("Relu").set_since_version(14, 13), "no range"),
        (lambda: kernel_for("Relu").add_input_output_aliases([0, 1], [0]), "cannot be paired"),
        (lambda: kernel_for("Relu").add_type_constraint("T", "tensor"), "no type"),
        (lambda: kernel_for("Relu").add_type_constraint("T", "tensor(flaot)"), "no type"),
        (lambda: gpuep.KernelRegistry().add_kernel(kernel_for("Relu"), print), "build"),
    ],
)
def test_a_bad_definition_is_refused(misuse, words):
    with pytest.raises(gpuep.InvalidArgument, match=words):
        misuse()


def test_a_conflict_names_both_definitions():
    registry = gpuep.KernelRegistry()
    for versions, types in [((6, 13), np.float32), ((14,), np.float32), ((6, 13), np.int32), ((20,), np.float32)]:
        registry.add_kernel(kernel_for("Relu").set_since_version(*versions).add_type_constraint("T", types).build(), id)
    with pytest.raises(gpuep.InvalidArgument, match=r"opsets 10 to 11\).*conflicts.*opsets 6 to 13, T in"):
        registry.add_kernel(kernel_for("Relu").set_since_version(10, 11).build(), id)


@pytest.mark.parametrize(
    ("opset", "kind", "mark"),
    [(13, "float", 1), (14, "float", 2), (21, "float", 3), (21, "int32", 4), (21, "double", 0)],
)
def test_lookup_is_by_opset_and_type(with_kernels, opset, kind, mark):
    def marked(mark, dtype, *versions):
        builder = kernel_for("Relu").set_since_version(*versions).add_type_constraint("T", dtype)
        return builder, lambda node: lambda x: np.full_like(x, mark)

    name = with_kernels(marked(1, "f4", 6, 13), marked(2, "f4", 14), marked(3, "f4", 20), marked(4, "i4", 14))
    session = gpuep.InferenceSession(
        parse(f"g ({kind}[1] x) => ({kind}[1] y) {{ y = Relu(x) }}", opset), providers=[name]
    )
    assert session.run(None, {"x": [-1]})[0] == mark
    (placement,) = session.explain().placements
    assert placement.provider == (name if mark else CPU)
    assert mark or "has no Relu kernel for tensor(double)" in placement.reason


def test_a_constraint_on_an_output_is_obeyed(with_kernels):
    builder = kernel_for("Cast").add_type_constraint("T2", np.int32)
    name = with_kernels((builder, lambda node: lambda x: x.astype(np.int32)))
    model = parse("g (float[2, 3] x) => (int32[2, 3] a, int64[2, 3] b) { a = Cast<to = 6>(x) b = Cast<to = 7>(x) }")
    session = gpuep.InferenceSession(model, providers=[name])
    check(model, session, X)
    assert [placement.provider for placement in session.explain().placements] == [name, CPU]


@pytest.mark.parametrize(
    ("nodes", "outputs", "in_place"),
    [
        ("a = Make(x) y = Relu(a)", "y", True),
        ("a = View(x) y = Relu(a)", "y", False),
        ("y = Relu(x)", "y", False),
        ("a = Make(x) y = Relu(a)", "y a", False),
        ("a = Make(x) b = Relu(a) y = Add(a, b)", "y", False),
        ("a = Make(x) b = View(a) c = Relu(b) y = Add(a, c)", "y", False),
        ("a = Make(x) b = View(a) c = Relu(a) y = Add(b, c)", "y", False),
        ("a = Make(x) b = Identity(a) c = Relu(b) y = Add(a, c)", "y", False),
        (
            "a = Make(x) s = SequenceConstruct(a) b = Relu(a) c = ConcatFromSequence<axis = 0>(s) y = Add(b, c)",
            "y",
            None,
        ),
    ],
)
def test_a_kernel_works_in_place_only_where_nothing_can_see_it(with_kernels, nodes, outputs, in_place):
    made, given = [], []
    name = with_kernels(
        (kernel_for("Neg"), lambda node: lambda x: made.append(-x) or made[-1]),
        (kernel_for("Flatten").add_input_output_alias(0, 0), lambda node: lambda x: x),
        (
            kernel_for("Relu").add_input_output_mutable_alias(0, 0),
            lambda node: lambda x: given.append(x) or np.maximum(x, 0, out=x),
        ),
    )
    listed = ", ".join(f"float[2, 3] {output}" for output in outputs.split())
    model = parse(f"g (float[2, 3] x) => ({listed}) {{ {nodes.replace('Make', 'Neg').replace('View', 'Flatten')} }}")
    feed = {"x": X["x"].copy()}
    check(model, gpuep.InferenceSession(model, providers=[name]), feed)
    assert np.array_equal(feed["x"], X["x"])
    assert in_place in (None, any(np.shares_memory(given[0], each) for each in made))


def test_a_kernel_cannot_write_to_a_feed_or_hand_one_back(with_kernels):
    name = with_kernels(
        (kernel_for("Relu"), lambda node: lambda x: np.maximum(x, 0, out=x)),
        (kernel_for("Flatten"), lambda node: lambda x: x),
    )
    model = parse("g (float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { y = Relu(x) z = Flatten(x) }")
    session = gpuep.InferenceSession(model, providers=[name])
    with pytest.raises(gpuep.Fail, match=r"Relu.*read-only"):
        session.run(["y"], X)
    (z,) = session.run(["z"], X)
    assert z.flags.writeable and not np.shares_memory(z, X["x"])


def test_a_kernel_is_created_and_packs_its_weights_once(with_kernels):
    instances = []

    class Product:
        def __init__(self, node):
            self.calls, self.packed = 0, []
            instances.append(self)

        def prepack(self, position, weight):
            self.packed.append(weight.T.copy())
            return True

        def __call__(self, x, weight):
            assert weight is None
            self.calls += 1
            return x @ self.packed[0].T

    model = parse("g (float[] x) => (float[] y) <float[3, 1] w = {1, 2, 3}> { y = MatMul(x, w) }")
    session = gpuep.InferenceSession(model, providers=[with_kernels((kernel_for("MatMul"), Product))])
    for x in (floats(2, 3), floats(4, 2, 3), floats(0, 3)):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ [[1], [2], [3]], rtol=1e-5)
    assert [(len(each.packed), each.calls) for each in instances] == [(1, 2)]  # An empty result needs no call.


def test_memory_types_are_obeyed_and_copies_made_only_where_memory_differs(
    with_kernels, compiling_example, monkeypatch
):
    device, contents, seen = compiling_example.Simulator(), compiling_example.contents, []

    def double(x):
        contents(x)[...] *= 2
        return x

    def squeeze(x, axes):
        seen.append((type(x), type(axes)))
        return contents(x).squeeze(tuple(axes)).copy()

    name = with_kernels(
        (kernel_for("Double").set_domain("com.example").add_input_output_mutable_alias(0, 0), lambda node: double),
        (kernel_for("Squeeze").set_input_mem_type(1, gpuep.OrtMemType.CPU_INPUT), lambda node: squeeze),
        device=device,
    )
    model = parse("""g (float[1, 3] x, int64[1] axes) => (float[3] y) {
        a = com.example.Double(x) b = com.example.Double(a) y = Squeeze(b, axes) }""")
    uploads, downloads = (spy(monkeypatch, compiling_example.SimulatedStream, each) for each in ("upload", "download"))
    (y,) = gpuep.InferenceSession(model, providers=[name]).run(None, {"x": [[1, 2, 3]], "axes": [0]})
    assert y.tolist() == [4, 8, 12] and seen == [(DeviceArray, np.ndarray)]
    assert (len(uploads), len(downloads)) == (1, 0)


def test_an_operator_is_unknown_only_if_no_listed_provider_brings_it(with_kernels):
    model = parse("g (float[N] x) => (float[M] y) { a = com.example.Tail<count = 2>(x) y = Neg(a) }")
    builder = kernel_for("Tail").set_domain("com.example").add_type_constraint("T", np.float32)
    name = with_kernels((builder, lambda node: lambda x: x[-node.attributes["count"] :]))
    with pytest.raises(gpuep.InvalidGraph, match="no operator Tail"):
        gpuep.InferenceSession(model, providers=[CPU])
    for providers in ([name], [CPU, name]):
        assert gpuep.InferenceSession(model, providers=providers).run(None, {"x": [1, 2, 3]})[0].tolist() == [-2, -3]


@pytest.mark.parametrize(
    ("create", "words"),
    [
        (lambda node: 1 / 0, "creating the kernel.*ZeroDivisionError"),
        (lambda node: lambda x: 1 / 0, "Relu.*Test0ExecutionProvider.*ZeroDivisionError"),
        (lambda node: lambda x: x[0], r"returned float32\[3\].*not float32\[2, 3\]"),
        (lambda node: lambda x: x.astype("f8"), "returned float64"),
        (lambda node: lambda x: (), "0 of 1 outputs"),
    ],
)
def test_a_broken_kernel_is_an_error_and_no_fallback(with_kernels, create, words):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }")
    session = gpuep.InferenceSession(model, providers=[with_kernels((kernel_for("Relu"), create))])
    with pytest.raises(gpuep.GpuepError, match=words):
        session.run(None, X)


def test_without_fallback_the_error_lists_every_node_that_would_need_it(with_kernels):
    name = with_kernels((kernel_for("Neg"), lambda node: np.negative))
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { a = Exp(x) b = Neg(a) y = Abs(b) }")
    with pytest.raises(gpuep.Fail, match=r"disable_cpu_ep_fallback.*has no Exp kernel.*has no Abs kernel"):
        strict_session(model, (name, {}))


def test_kernels_run_inside_if_loop_and_scan(with_kernels):
    calls = []
    name = with_kernels((kernel_for("Neg"), lambda node: lambda x: calls.append(node.outputs[0]) or -x))
    model = parse("""g (float[2, 3] x) => (float[2, 3] y) <int64 count = {3}, bool yes = {1}> {
        a = If(yes) <then_branch = t () => (float[2, 3] p) { p = Neg(x) },
                     else_branch = e () => (float[2, 3] q) { q = Neg(x) }>
        b = Loop(count, "", a) <body = turn (int64 i, bool c, float[2, 3] r) => (bool d, float[2, 3] s) {
            d = Identity(c)
            e = Exp(r)
            s = Neg(e)
        }>
        y = Scan(b) <num_scan_inputs = 1, body = row (float[3] u) => (float[3] v) { v = Neg(u) }> }""")
    session = gpuep.InferenceSession(model, providers=[name])
    check(model, session, X)
    assert calls == ["p", "s", "s", "s", "v", "v"]
    assert providers_of(session) == {"If": CPU, "Loop": CPU, "Scan": CPU, "Identity": CPU, "Exp": CPU, "Neg": name}


def test_a_long_chain_that_changes_provider_at_every_node_is_one_stage(with_kernels, monkeypatch):
    from gpuep.model.lower import Lowering

    nodes = " ".join(f"x{n + 1} = {'Neg' if n % 2 else 'Abs'}(x{n})" for n in range(400))
    model, passes = parse(f"g (float[N] x0) => (float[N] x400) {{ {nodes} }}"), spy(monkeypatch, Lowering, "lower")
    session = gpuep.InferenceSession(model, providers=[with_kernels((kernel_for("Neg"), lambda node: np.negative))])
    assert np.array_equal(session.run(None, {"x0": floats(4)})[0], -np.abs(floats(4))) and len(passes) == 1
