"""Functions, signatures, opsets, and graphs that break ONNX's rules."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpuep
from gpuep.model import graphs, schemas
from gpuep.model.load import load_model
from gpuep.ops.registry import operators
from tests.loading.models import X, check_layer, holding, layer, parse, session

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>\n'
MAIN = "main (float[2, 100] x) => (float[2, 100] y)"


def run(text, opset=21):
    return session(parse(text, opset)).run(None, {"x": X})


def test_function_attributes_defaults_and_nested_calls():
    (y,) = run(f"""
        {MAIN} {{
            t = local.Outer<slope = 0.5>(x)
            u = local.Outer(x)
            v = local.Plain(x)
            y = Sum(t, u, v)
        }}
        {LOCAL} Outer <slope> (x) => (y) {{ t = local.Leak<alpha: float = @slope>(x)  y = Neg(t) }}
        {LOCAL} Leak <alpha: float = 0.25> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}
        {LOCAL} Plain <alpha> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}""")
    np.testing.assert_allclose(
        y, sum(sign * np.maximum(X, X * a) for sign, a in [(-1, 0.5), (-1, 0.25), (1, 0.01)]), 1e-6
    )


def test_function_arguments_that_are_left_out_passed_through_or_returned_twice():
    outputs = run(f"""
        main (float[2, 100] x) => (float[] a, float[] b, float[] c, float[] d) {{
            low = Constant<value_float = 0.5>()
            a, b, c = local.Limit(x, low)
            d = local.Limit(x, "", low)
        }}
        {LOCAL} Limit (x, low, high) => (y, x, y) {{ y = Clip(x, low, high) }}""")
    np.testing.assert_array_equal(outputs, [np.maximum(X, 0.5), X, np.maximum(X, 0.5), np.minimum(X, 0.5)])


def test_function_overloads():
    model = parse(f"""{MAIN} {{ t = local.F(x)  y = local.F(t) }}
        {LOCAL} F (x) => (y) {{ y = Relu(x) }} {LOCAL} F (x) => (y) {{ y = Neg(x) }}""")
    model.graph.node[1].overload = model.functions[1].overload = "second"
    np.testing.assert_array_equal(session(model).run(None, {"x": X})[0], -np.maximum(X, 0))


def test_a_subgraph_in_a_function_reads_each_calls_arguments():
    (y,) = run(f"""
        {MAIN} {{ t = local.F<k = 2.0>(x)  y = local.F<k = 3.0>(t) }}
        {LOCAL} F <k> (x) => (y) {{
            yes = Constant<value = bool {{1}}>()
            y = If(yes) <
                then_branch = a () => (r) {{ k = Constant<value_float: float = @k>()  r = Mul(x, k) }},
                else_branch = b () => (r) {{ r = Neg(x) }}>
        }}""")
    np.testing.assert_allclose(y, X * 6, 1e-6)


def tower(levels, calls):
    def body(callee):
        return "".join(f"t{i + 1} = {callee}(t{i})\n" for i in range(calls))

    callees = [f"local.F{level + 1}" for level in range(levels - 1)] + ["Neg"]
    functions = (f"{LOCAL} F{level} (t0) => (t{calls}) {{ {body(callee)} }}" for level, callee in enumerate(callees))
    return f"{MAIN} {{ y = local.F0(x) }}" + "\n".join(functions)


def test_functions_nest_up_to_the_limit():
    np.testing.assert_array_equal(run(tower(graphs.DEEPEST - 1, 1))[0], -X)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        (tower(2000, 1), gpuep.InvalidGraph, "limit of 64 levels"),
        (tower(30, 10), gpuep.InvalidGraph, "limit of 1,000,000 nodes"),
        (f"{MAIN} {{ y = local.F(x) }} {LOCAL} F (x) => (y) {{ y = local.F(x) }}", gpuep.InvalidGraph, "calls itself"),
        (f"{MAIN} {{ y = local.F(x, x) }} {LOCAL} F (x) => (y) {{ y = Neg(x) }}", gpuep.InvalidGraph, "called with 2"),
        (f"{MAIN} {{ y = local.F(x) }} {LOCAL} F (a) => (y) {{ y = Neg(x) }}", gpuep.InvalidArgument, "reads 'x'"),
        (f"{MAIN} {{ y = Neg(z) }}", gpuep.InvalidArgument, "reads 'z', which no node"),
        (f"{MAIN} {{ z = Neg(x) }}", gpuep.InvalidArgument, "output list reads 'y'"),
        (f"{MAIN} {{ y = Neg(x)  y = Abs(x) }}", gpuep.InvalidGraph, "'y' is defined twice"),
        (f"{MAIN} {{ y = Neg(t)  t = Neg(y) }}", gpuep.InvalidGraph, "cycle"),
        (f"{MAIN} {{ y = Frobnicate(x) }}", gpuep.InvalidGraph, "no operator Frobnicate in opset 21 of ai.onnx"),
        (f"{MAIN} {{ y = local.Custom(x) }}", gpuep.InvalidGraph, "no operator Custom .* of local. Register a plugin"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_broken_graph_is_refused_at_once(text, error, words):
    with pytest.raises(error, match=words):
        session(parse(text))


def test_subgraphs_nested_past_the_limit():
    model = layer()
    graph = model.graph
    for _ in range(200):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    with pytest.raises(gpuep.InvalidGraph, match="limit of 64 levels"):
        session(model)
    with pytest.raises(gpuep.InvalidProtobuf, match="nested deeper"):
        session(model.SerializeToString())


def test_nodes_out_of_order_and_names_that_are_not_utf8():
    content = parse(f"{MAIN} {{ y = Neg(name)  name = Abs(x) }}").SerializeToString().replace(b"name", b"n\xe4me")
    np.testing.assert_array_equal(session(content).run(None, {"x": X})[0], -abs(X))


def test_only_the_opsets_in_use_count():
    model = layer()
    model.opset_import.extend([helper.make_opsetid("ai.onnx.ml", 99), helper.make_opsetid("org.pytorch.aten", 1)])
    check_layer(session(model))
    model.opset_import[0].version = schemas.NEWEST_OPSETS[""] + 1
    with pytest.raises(gpuep.NotImplemented, match=r"uses opset \d+ of ai.onnx.* Upgrade gpuep, or export"):
        session(model)


def test_a_dimension_of_minus_one_is_dynamic():
    model = layer()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert session(model).get_inputs()[0].shape == [None, 100]
    check_layer(session(model))


def test_signatures_of_containers():
    model = load_model(parse("main (seq(map(int64, float)) a, optional(seq(int32[n])) b) => (a, b) {}"))
    maps, optional = model.inputs
    assert (maps.type, optional.type) == ("seq(map(int64,tensor(float)))", "optional(seq(tensor(int32)))")
    assert (maps.dtype, maps.element.key, optional.element.element.shape) == (None, np.int64, ("n",))


def sparse(indices, shape):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), shape)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_and_constants(indices):
    constant = parse("main () => (w) {}")
    constant.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse(indices, [2, 3])))
    for model in (holding(sparse(indices, [2, 3])), constant):
        np.testing.assert_array_equal(session(model).run(None, {})[0], [[0, 5, 0], [0, 0, 7]])


@pytest.mark.parametrize(
    ("indices", "shape", "words"),
    [([1, 6], [2, 3], "do not fit"), ([-1, 2], [6], "do not fit"), ([0, 1], [2**40], "GiB")],
)
def test_bad_sparse_tensors(indices, shape, words):
    with pytest.raises(gpuep.InvalidGraph, match=words):
        session(holding(sparse(indices, shape)))


@pytest.mark.parametrize(
    "call",
    ["HardSigmoid(x)", "HardSigmoid<alpha = 0.7>(x)", 'Gelu<approximate = "tanh">(x)', "LogSoftmax<axis = 0>(x)"],
)
def test_an_operator_that_gpuep_lacks_runs_by_its_schemas_body(monkeypatch, call):
    text = f"{MAIN} {{ t = {call}  u = Neg(t)  y = {call.replace('(x)', '(u)')} }}"
    expected = run(text)
    monkeypatch.delitem(operators(), ("", parse(text).graph.node[0].op_type))
    np.testing.assert_allclose(run(text), expected, atol=1e-6)
