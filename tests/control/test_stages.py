"""Models that have to look at data on the way, and very long ones."""

import gc
import weakref

import numpy as np
import pytest

import gpuep
from gpuep.model.lower import Lowering
from gpuep.providers.compiled import CompilingProvider
from gpuep.runtime.assembly import Assembler
from gpuep.runtime.steps import RunPlan
from tests.control.helpers import check, floats, parse, spy, strict_session, virtual_session
from tests.control.test_control_flow import RECURRENCE

CPU = "CPUExecutionProvider"


def filters(count):
    """Each round keeps the elements above the mean."""
    rounds = "".join(
        f"mean{n} = ReduceMean(x{n}) above{n} = Greater(x{n}, mean{n}) x{n + 1} = Compress(x{n}, above{n}) "
        for n in range(count)
    )
    return parse(f"g (float[N] x0) => (float[M] x{count}) {{ {rounds} }}")


def test_sizes_that_depend_on_data_compile_nothing_new(provider, monkeypatch):
    model = filters(2)
    session = strict_session(model, provider)
    check(model, session, {"x0": floats(40)})
    compiled = spy(monkeypatch, Assembler, "_compile")
    check(model, session, {"x0": floats(50, seed=1)}, {"x0": floats(31, seed=2)})
    assert not compiled


def test_no_stage_lowers_the_nodes_of_another(monkeypatch):
    calls = spy(monkeypatch, Lowering, "_call")
    gpuep.InferenceSession(filters(8), providers=[CPU]).run(None, {"x0": floats(5000)})
    assert len(calls) <= 2 * 4 * 8  # Three nodes a round, one of them twice, and a second pass for equal sizes.


def test_tensors_are_freed_once_no_stage_needs_them(monkeypatch):
    made, alive, original = [], [], RunPlan.run

    def run(step, tensors, *rest):
        alive.append(sum(reference() is not None for reference in made))
        original(step, tensors, *rest)
        made.extend(weakref.ref(tensors[name]) for name in step.outputs)

    monkeypatch.setattr(RunPlan, "run", run)
    gpuep.InferenceSession(filters(6), providers=[CPU]).run(None, {"x0": floats(5000)})
    assert len(made) > 12 and max(alive) <= 3


def test_an_overridden_weight_reaches_later_stages_and_loop_bodies():
    model = parse("""g (float[N] x, float[1] w = {2}) => (float[M] y) <int64 two = {2}> {
        above = Greater(x, w)
        kept = Compress(x, above)
        y = Loop(two, "", kept) <body = body (int64 i, bool c, float[M] a) => (bool d, float[M] b) {
            d = Identity(c)
            b = Mul(a, w)
        }> }""")
    x = np.arange(6, dtype=np.float32)
    check(model, gpuep.InferenceSession(model, providers=[CPU]), {"x": x}, {"x": x, "w": x[3:4]}, {"x": x})


def test_a_chain_of_ten_thousand_nodes_runs():
    nodes = " ".join(f"x{n + 1} = {'Neg' if n % 2 else 'Abs'}(x{n})" for n in range(10_000))
    session = gpuep.InferenceSession(parse(f"g (float[N] x0) => (float[N] x10000) {{ {nodes} }}"), providers=[CPU])
    assert np.array_equal(session.run(None, {"x0": floats(4)})[0], -np.abs(floats(4)))


def test_a_branch_of_another_type_is_not_read_as_the_first(provider):
    model = parse("""g (float[N] x, bool flag) => (float[M] y) {
        a = If(flag) <then_branch = t () => (float[N] p) { p = Neg(x) },
                      else_branch = e () => (int8[N] q) { q = Cast<to = 3>(x) }>
        mask = Cast<to = 9>(x)
        kept = Compress(a, mask)
        y = Cast<to = 1>(kept) }""")
    session = strict_session(model, provider)
    assert [session.run(None, {"x": [1, 0, 2], "flag": flag})[0].tolist() for flag in (True, False)] == [
        [-1, -2],
        [1, 2],
    ]


def test_a_model_with_a_loop_is_freed_without_the_garbage_collector():
    gc.collect()
    session = gpuep.InferenceSession(parse(RECURRENCE), providers=[CPU])
    session.run(None, {"count": 2, "start": floats(2, 8), "w": floats(8, 8)})
    plans = [weakref.ref(each) for each in gc.get_objects() if type(each) is RunPlan and "w" in each.inputs]
    gc.disable()
    try:
        session.close()
        assert plans and not any(plan() for plan in plans)
    finally:
        gc.enable()


def test_a_virtual_device_explains_every_stage_but_runs_none():
    session, feed = virtual_session(filters(1)), {"x0": floats(9)}
    assert len(session.explain(feed).plans) == 2
    with pytest.raises(gpuep.EPFail, match="compiling only"):
        session.run(None, feed)


def test_forbidding_fallback_compiles_nothing_and_sees_past_the_first_stage(monkeypatch):
    compiled, opencl = spy(monkeypatch, CompilingProvider, "compile"), ("OpenCLExecutionProvider", {})
    strict_session(filters(2), opencl)
    with pytest.raises(gpuep.Fail, match="has no Unique kernel"):
        strict_session(parse("g (float[N] x) => (int64[M] y) { places = NonZero(x) y = Unique(places) }"), opencl)
    assert not compiled
