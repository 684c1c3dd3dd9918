"""If, Loop and Scan."""

import signal
import threading

import numpy as np
import pytest

import gpuep
from gpuep.plan.array import DeviceArray
from gpuep.runtime.assembly import Assembler
from gpuep.runtime.steps import RunPlan
from tests.control.helpers import assert_same, check, floats, parse, spy, strict_session
from tests.cuda.double import card, cuda, session_on_cuda  # noqa: F401

CPU = "CPUExecutionProvider"
BRANCHES = """If(taken) <then_branch = yes () => (float[N] a) { a = Exp(inner) },
                         else_branch = no () => (float[N] b) { b = Neg(inner) }>"""
RECURRENCE = """g (int64 count, float[N, 8] start, float[8, 8] w) => (float[N, 8] last, float[T, N, 8] all) {
    last, all = Loop(count, "", start) <body = body (int64 turn, bool going, float[N, 8] h)
        => (bool more, float[N, 8] next, float[N, 8] row) {
        more = Identity(going)
        product = MatMul(h, w)
        step = Cast<to = 1>(turn)
        sum = Add(product, step)
        next = Tanh(sum)
        row = Neg(next)
    }>
}"""
ENDLESS = """g (float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = body (int64 turn, bool going, float[2] a) => (bool more, float[2] b) {
        more = Identity(going)
        b = Neg(a)
    }>
}"""


@pytest.mark.parametrize(
    "condition",
    ["size = Size(x) taken = Equal(size, three)", "same = Equal(rate, three) taken = Not(same)"],
    ids=["size", "input"],
)
def test_an_if_on_a_size_or_a_small_input_is_one_plan(provider, condition):
    model = parse(f"""g (float[N] x, int64 rate) => (float[N] y) <int64 three = {{3}}> {{
        inner = Abs(x) {condition} chosen = {BRANCHES} y = Add(chosen, x) }}""")
    session = strict_session(model, provider)
    feeds = [{"x": floats(size), "rate": np.array(size)} for size in (3, 5, 3, 6)]
    check(model, session, *feeds)
    assert [len(session.explain(feed).plans) for feed in feeds] == [1] * 4


def test_an_if_on_data_compiles_each_branch_once(provider, monkeypatch):
    model = parse(f"""g (float[N] x) => (float[N] y) <float zero = {{0}}> {{
        inner = Abs(x) sum = ReduceSum<keepdims = 0>(x) taken = Less(sum, zero) y = {BRANCHES} }}""")
    session = strict_session(model, provider)
    compiled = spy(monkeypatch, Assembler, "_compile")
    check(model, session, *({"x": floats(4) + shift} for shift in (9, -9, 8, -8)))
    assert len(compiled) == 3


def test_a_branch_that_is_not_taken_may_be_impossible():
    model = parse("""g (float[N] x, bool flag) => (float[] y) <int64[2] shape = {2, 2}> {
        y = If(flag) <then_branch = yes () => (float[] a) { a = Reshape(x, shape) },
                      else_branch = no () => (float[] b) { b = Identity(x) }> }""")
    session, x = gpuep.InferenceSession(model, providers=[CPU]), floats(3)
    (y,) = session.run(None, {"x": x, "flag": False})
    assert np.array_equal(y, x) and not np.shares_memory(y, x)
    with pytest.raises(gpuep.InvalidArgument, match="Reshape"):
        session.run(None, {"x": x, "flag": True})


def test_a_loop_compiles_once_and_its_tensors_stay_on_the_device(provider, monkeypatch):
    model = parse(RECURRENCE)
    session = strict_session(model, provider)
    feeds = [
        {"count": np.array(count), "start": floats(rows, 8), "w": floats(8, 8)} for count, rows in [(3, 2), (9, 4)]
    ]
    check(model, session, feeds[0])
    compiled, downloads = spy(monkeypatch, Assembler, "_compile"), spy(monkeypatch, DeviceArray, "numpy")
    check(model, session, feeds[1])
    assert not compiled
    in_host_memory = provider[0] == CPU or provider[1].get("schedule") == "cpu"
    assert [call[0].shape for call in downloads] == ([] if in_host_memory else [(4, 8), (9, 4, 8)])
    explanation = session.explain(feeds[0])
    assert "MatMul" in {placement.op_type for placement in explanation.placements} and not explanation.host_nodes


def test_a_loop_of_no_turns_gives_empty_outputs_of_the_right_shape():
    feed = {"count": np.array(0), "start": floats(2, 8), "w": floats(8, 8)}
    last, rows = gpuep.InferenceSession(parse(RECURRENCE), providers=[CPU]).run(None, feed)
    assert np.array_equal(last, feed["start"]) and not np.shares_memory(last, feed["start"])
    assert (rows.shape, rows.dtype) == ((0, 2, 8), np.float32)


def test_a_loop_with_a_condition_a_growing_tensor_and_an_inner_if(provider):
    model = parse("""g (float[N] x, float limit) => (float[M] y) <bool yes = {1}, int64 two = {2}, int64 one = {1}> {
        doubled = Add(x, x)
        y = Loop("", yes, x) <body = body (int64 turn, bool going, float[K] a) => (bool more, float[L] b) {
            rest = Mod(turn, two)
            odd = Equal(rest, one)
            part = If(odd) <then_branch = t () => (float[N] p) { p = Identity(doubled) },
                            else_branch = e () => (float[N] q) { q = Identity(x) }>
            b = Concat<axis = 0>(a, part)
            sum = ReduceSum<keepdims = 0>(b)
            more = Less(sum, limit)
        }> }""")
    feeds = [
        {"x": np.ones(size, np.float32), "limit": np.array(limit, np.float32)} for size, limit in [(2, 20), (3, 1)]
    ]
    check(model, strict_session(model, provider), *feeds)


def test_nested_loops_read_every_outer_scope():
    model = parse("""g (float[N] x, int64 count) => (float[N] y) <float[1] w = {3}> {
        scale = Sqrt(w)
        y = Loop(count, "", x) <body = outer (int64 i, bool c, float[N] a) => (bool d, float[N] b) {
            d = Identity(c)
            b = Loop(i, "", a) <body = inner (int64[1] j, bool e, float[N] p) => (bool f, float[N] q) {
                f = Identity(e)
                scaled = Mul(x, scale)
                step = Cast<to = 1>(j)
                one = Squeeze(step)
                q = Sum(p, scaled, a, one)
            }>
        }> }""")
    check(model, gpuep.InferenceSession(model, providers=[CPU]), {"x": floats(3), "count": np.array(4)})


def test_scan_follows_its_axes_and_directions(provider):
    model = parse("""g (float[3] start, float[3, T] x, float[T, 3] z) => (float[3] last, float[3, T] all) {
        last, all = Scan(start, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = body (float[3] h, float[3] a, float[3] b) => (float[3] next, float[3] row) {
                product = Mul(h, a)
                next = Add(product, b)
                row = Identity(next)
            }> }""")
    session = strict_session(model, provider)
    feeds = [{"start": floats(3), "x": floats(3, size), "z": floats(size, 3)} for size in (5, 2, 0)]
    check(model, session, *feeds[:2])
    assert [output.shape for output in session.run(None, feeds[2])] == [(3,), (3, 0)]


def test_each_turn_draws_new_random_numbers_and_a_seed_repeats_them():
    model = parse("""g (int64 count) => (float[T, 4] y) {
        y = Loop(count, "") <body = body (int64 turn, bool going) => (bool more, float[4] row) {
            more = Identity(going)
            row = RandomUniform<shape = [4]>()
        }> }""")
    session, options = gpuep.InferenceSession(model, providers=[CPU]), gpuep.RunOptions()
    options.seed = 7
    first, second = (session.run(None, {"count": 3}, options)[0] for _ in range(2))
    assert np.array_equal(first, second) and np.unique(first).size == 12
    assert not np.array_equal(first, session.run(None, {"count": 3})[0])


def after_some_turns(monkeypatch, action):
    turns, original = [], RunPlan.run

    def run(*arguments):
        turns.append(None)
        if len(turns) == 20:
            action()
        original(*arguments)

    monkeypatch.setattr(RunPlan, "run", run)


def test_terminate_stops_an_endless_loop(provider, monkeypatch):
    session, options = strict_session(parse(ENDLESS), provider), gpuep.RunOptions()
    after_some_turns(monkeypatch, threading.Thread(target=setattr, args=(options, "terminate", True)).start)
    with pytest.raises(gpuep.Fail, match="terminate"):
        session.run(None, {"x": floats(2)}, options)


def test_ctrl_c_stops_an_endless_loop(provider, monkeypatch):
    session = strict_session(parse(ENDLESS), provider)
    after_some_turns(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"x": floats(2)})
    finally:
        signal.signal(signal.SIGINT, usual)


def test_a_body_that_does_not_fit_its_loop_is_refused():
    model = parse(ENDLESS.replace('Loop("", yes, x)', 'Loop("", yes, x, x)'))
    with pytest.raises(gpuep.InvalidGraph, match="carries 2 values"):
        gpuep.InferenceSession(model, providers=[CPU]).run(None, {"x": floats(2)})


def test_a_loop_on_cuda_downloads_only_its_results(cuda):  # noqa: F811
    model, feed = parse(RECURRENCE), {"count": np.array(6), "start": floats(16, 8), "w": floats(8, 8)}
    session = session_on_cuda(model)
    check(model, session, feed)
    if cuda is not None:
        cuda.counts.clear()
        check(model, session, feed)
        assert cuda.counts["downloads"] == 2


@pytest.mark.parametrize("provider", ["opencl-gpu"], indirect=True)
@pytest.mark.parametrize("count", [0, 3])
def test_a_loop_takes_and_leaves_tensors_on_the_device(provider, count):
    session, feed = strict_session(parse(RECURRENCE), provider), {"start": floats(2, 8), "w": floats(8, 8)}
    expected = session.run(None, {**feed, "count": count})
    values = {name: gpuep.OrtValue.ortvalue_from_numpy(array, "opencl") for name, array in feed.items()}
    binding = session.io_binding()
    binding.bind_cpu_input("count", np.array(count))
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in ("last", "all"):
        binding.bind_output(name, "opencl")
    session.run_with_iobinding(binding)
    values["start"].update_inplace(floats(2, 8, seed=1))  # No output may be the feed's memory.
    assert [output.device_name() for output in binding.get_outputs()] == ["opencl"] * 2
    assert_same(binding.copy_outputs_to_cpu(), expected)
