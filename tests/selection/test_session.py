"""InferenceSession's everyday surface, on numpy."""

import gc
import pickle
import weakref

import numpy as np
import onnx
import pytest

import gpuep
from tests.selection.helpers import CPU, EXPECTED, FEED, WEIGHT, layer, parse


def on_cpu(model):
    return gpuep.InferenceSession(model, providers=[CPU])


def echo(kind):
    return on_cpu(parse(f"echo ({kind} x) => ({kind} y) {{ y = Identity(x) }}"))


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("float", 2.5, np.float32(2.5)),
        ("float", 2, np.float32(2)),
        ("float", np.float32(2), np.float32(2)),
        ("bool", True, np.True_),
        ("int32[n, 2]", [[1, 2]], np.array([[1, 2]], np.int32)),
        ("int64[n]", [], np.array([], np.int64)),
        ("float[n]", np.array([1, 2], ">f4"), np.array([1, 2], np.float32)),
        ("float[n]", np.arange(6, dtype="f")[::-2], np.array([5, 3, 1], np.float32)),
        ("float[n]", DLPackOnly(np.ones(2, "f")), np.ones(2, np.float32)),
    ],
)
def test_what_a_feed_may_be(kind, value, expected):
    session = echo(kind)
    for _ in range(2):
        (result,) = session.run(None, {"x": value})
        assert isinstance(result, np.ndarray)
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("float[2]", np.ones(2), r"'x'.*fed float64, but needs float32.*astype"),
        ("float", np.float64(1), "fed float64"),
        ("int64[2]", [1.5, 2], "fed float64"),
        ("uint8[2]", [1, 300], "300"),
        ("float[2]", ["a", "b"], "needs float32"),
        ("float[2, 2]", [[1], [1, 2]], "cannot take this list"),
        ("float[2]", None, "cannot take this NoneType"),
        ("float[2]", np.ones((1, 2), "f"), r"shape \[1, 2\]: rank 2 instead of 1"),
        ("float[n, 2]", np.ones((2, 3), "f"), r"\['n', 2\].*3 instead of 2 on axis 1"),
    ],
)
def test_a_wrong_feed_is_refused_even_after_a_good_one(kind, value, words):
    session = echo(kind)
    session.run(None, session.example_feed())
    for _ in range(2):
        with pytest.raises(gpuep.InvalidArgument, match=words):
            session.run(None, {"x": value})


def test_wrong_names():
    session = on_cpu(layer())
    with pytest.raises(gpuep.InvalidArgument, match=r"no input 'xx'. Did you mean 'x'"):
        session.run(None, {"xx": FEED["x"]})
    with pytest.raises(gpuep.InvalidArgument, match=r"no output 'p'.*\['y'\]"):
        session.run(["p"], FEED)
    with pytest.raises(ValueError, match=r"lacks the required input 'x' .tensor.float."):
        session.run(None, {})
    for arguments in ("y", FEED), (FEED, None), (None, [FEED["x"]]):
        with pytest.raises(TypeError):
            session.run(*arguments)
    with pytest.raises(TypeError, match="by keyword"):
        gpuep.InferenceSession(layer(), [CPU])


def test_outputs_come_in_the_order_asked_and_an_initializer_can_be_overridden():
    text = "two (float[2] x, float[2] b) => (float[2] sum, float[2] same) { sum = Add(x, b) same = Identity(x) }"
    session, x = on_cpu(parse(text, b=np.ones(2, "f"))), np.array([1, 2], "f")
    assert [[one.name for one in part] for part in (session.get_inputs(), session.get_overridable_initializers())] == [
        ["x"],
        ["b"],
    ]
    np.testing.assert_array_equal(session.run([], {"x": x}), [x + 1, x])
    np.testing.assert_array_equal(session.run(["same", "sum"], {"x": x, "b": x}), [x, x + x])


def test_metadata_matches_onnxruntime():
    onnxruntime = pytest.importorskip("onnxruntime")
    model = layer()
    model.producer_name, model.doc_string, model.domain, model.model_version = "maker", "about", "org", 3
    model.metadata_props.add(key="task", value="search")

    def facts(session):
        arguments = [(one.name, one.type, one.shape) for one in (*session.get_inputs(), *session.get_outputs())]
        return arguments, [getattr(session.get_modelmeta(), name) for name in gpuep.ModelMetadata.__annotations__]

    assert facts(on_cpu(model)) == facts(onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU]))


@pytest.mark.parametrize("form", ["path", "bytes", "proto"])
def test_pickling(tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "layer.onnx")
    pickled = pickle.dumps(on_cpu({"path": "layer.onnx", "bytes": layer().SerializeToString(), "proto": layer()}[form]))
    assert (len(pickled) < WEIGHT.nbytes) == (form == "path")
    monkeypatch.chdir("/")
    np.testing.assert_allclose(pickle.loads(pickled).run(None, FEED)[0], EXPECTED, atol=1e-4)


def test_closing_lets_go_of_the_provider():
    with on_cpu(layer()) as session:
        session.run(None, FEED)
        provider = weakref.ref(session._opened().runner.started[0].provider)
    gc.collect()
    assert provider() is None
    session.close()
    with pytest.raises(gpuep.Fail, match="closed"):
        session.run(None, FEED)


def test_run_options():
    session = on_cpu(parse("noise (float[n] x) => (float[n] y) { y = RandomUniformLike(x) }"))
    feed, options = {"x": np.zeros(32, "f")}, gpuep.RunOptions()
    options.seed = np.int64(5)
    np.testing.assert_array_equal(session.run(None, feed, options), session.run(None, feed, options))
    assert not np.array_equal(session.run(None, feed), session.run(None, feed))
    options.terminate = True
    with pytest.raises(gpuep.Fail, match="terminate"):
        session.run(None, feed, options)


def test_session_options():
    options = gpuep.SessionOptions()
    options.add_session_config_entry("any.key", "value")
    assert options.get_session_config_entry("any.key") == "value"
    with pytest.raises(RuntimeError, match="unset"):
        options.get_session_config_entry("unset")
    with pytest.raises(RuntimeError, match="1024"):
        options.add_session_config_entry("", "value")
    with pytest.raises(TypeError, match="OrtExecutionProviderDevicePolicy"):
        options.set_provider_selection_policy(3)
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_explain_plans_for_the_shapes_that_were_run():
    session = on_cpu(layer())
    assert session.explain().input_shapes == {"x": (1, 64)}
    session.run(None, FEED)
    assert session.explain().input_shapes == {"x": (2, 64)}
    report = session.explain(shapes={"x": (9, 64)})
    assert (report.input_shapes, report.host_nodes) == ({"x": (9, 64)}, ())
    assert {node for kernel in report.kernels for node in kernel.nodes} == {"product", "sum"}


def test_example_inputs_share_named_axes_and_are_repeatable():
    text = "text (int64[b, n] ids, float[b, n] mask, float[b, 3] other) => (int64[b, n] y) { y = Identity(ids) }"
    session = on_cpu(parse(text))
    feed = session.example_feed({"ids": (2, 5)})
    assert {name: value.shape for name, value in feed.items()} == {"ids": (2, 5), "mask": (2, 5), "other": (2, 3)}
    assert (feed["ids"] == 1).all()
    np.testing.assert_array_equal(feed["mask"], session.example_feed({"ids": (2, 5)})["mask"])
    assert not np.array_equal(feed["mask"], session.example_feed({"ids": (2, 5)}, seed=1)["mask"])
