"""MAX_PERFORMANCE and MAX_EFFICIENCY, on described devices whose clock the tests control."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpuep
from gpuep.providers import measure
from tests.selection.drivers import Card, new_process
from tests.selection.helpers import (
    CPU,
    CUDA,
    FEED,
    OPENCL,
    WEIGHT,
    Policy,
    choice,
    laptop,
    layer,
    nvidia,
    options_with,
    parse,
    reasons,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def decided(policy=Policy.MAX_PERFORMANCE, model=None, feed=FEED, config=None):
    session = gpuep.InferenceSession(model or layer(), options_with(policy, config))
    session.run(None, feed)
    return session


@pytest.mark.parametrize(
    ("cuda", "opencl", "numpy", "expected"),
    [(1, 2, 10, "cuda:rtx"), (1.05, 1, 10, "opencl:rtx"), (9, 9, 1, "cpu:cpu"), (900, 1500, 60000, "cuda:rtx")],
)
def test_the_fastest_wins(describe, cuda, opencl, numpy, expected):
    card = Card("rtx", 1, milliseconds={"cuda": cuda, "opencl": opencl})
    describe(nvidia(card, numpy_milliseconds=numpy))
    session = decided()
    assert choice(session) == expected
    measured = {one.provider: one.measured for one in session.explain().devices}
    assert measured == pytest.approx({CUDA: cuda, OPENCL: opencl, CPU: numpy})


def test_a_tiny_model_stays_on_the_cpu_and_nothing_else_is_compiled(describe, monkeypatch):
    monkeypatch.setattr(measure, "TIME_BLOCK_SECONDS", 0.001)
    computer = describe(laptop(numpy_milliseconds=0.01))
    session = decided()
    assert (choice(session), set(computer.runs)) == ("cpu:cpu", {("cpu", "cpu")})
    assert "Not measured" in reasons(session)[CUDA, "rtx"]


def test_only_a_real_feed_decides_and_only_once(describe):
    computer = describe(laptop(numpy_milliseconds=0.5))
    session = gpuep.InferenceSession(layer(), options_with(Policy.MAX_PERFORMANCE))
    assert "Not measured yet" in reasons(session)[CPU, "cpu"]
    with pytest.raises(gpuep.InvalidArgument):
        session.run(None, {"x": FEED["x"][:, :3]})
    assert computer.runs == []
    session.explain(FEED)
    computer.runs.clear()
    session.run(None, {"x": np.ones((500, 64), np.float32)})
    assert (session.get_providers(), computer.runs) == ([CPU], [("cpu", "cpu")])


@pytest.mark.parametrize("change", [None, "values", "size", "weights", "precision", "driver", "damage"])
def test_the_verdict_is_reused_until_something_changes(describe, monkeypatch, tmp_path, change):
    computer = describe(nvidia(Card("rtx", 1, milliseconds={"cuda": 20, "opencl": 5})))
    decided()
    new_process(monkeypatch)
    computer.runs.clear()
    if change == "driver":
        computer.driver = ("590.10", 13010)
    if change == "damage":
        (entry,) = (tmp_path / "cache/verdicts").iterdir()
        entry.write_bytes(entry.read_bytes()[:-3])
    arguments = {
        "values": {"feed": {"x": np.ones((3, 64), np.float32)}},
        "size": {"feed": {"x": np.ones((40, 64), np.float32)}},
        "weights": {"model": layer(WEIGHT * 2)},
        "precision": {"config": {"ep.cudaexecutionprovider.precision": "bf16"}},
    }
    session = decided(**arguments.get(change, {}))
    reused = change in (None, "values")
    assert choice(session) == "opencl:rtx"
    assert (computer.runs == [("opencl", "rtx")]) == reused
    assert ("earlier run" in reasons(session)[CUDA, "rtx"]) == reused


def test_one_of_several_identical_cards_is_measured(describe):
    cards = [Card("twin", bus, watts=100) for bus in range(1, 9)]
    describe(nvidia(*cards))
    decided()
    assert [card.joules > 0 for card in cards] == [True] + [False] * 7


def test_a_contender_that_fails_is_reported_every_time(describe):
    describe(laptop(Card("rtx", 1, broken_in=("run",))))
    for _ in range(2):
        with pytest.warns(UserWarning, match="rtx.*the device was lost.*Using OpenCLExecutionProvider on iris"):
            assert choice(decided()) == "opencl:iris"


def test_measuring_changes_no_result_and_no_feed(describe, monkeypatch):
    describe(laptop())
    monkeypatch.setattr(gpuep.runtime.opened, "_seeds", None)
    model = parse("noisy (float[batch, 64] x) => (float[batch, 64] y) { r = RandomUniformLike(x) y = Add(x, r) }")
    feed, results = {"x": FEED["x"].copy()}, []
    for policy in Policy.MAX_PERFORMANCE, Policy.DEFAULT:
        gpuep.set_seed(7)
        session = gpuep.InferenceSession(model, options_with(policy))
        results.append([session.run(None, feed)[0] for _ in range(2)])
    np.testing.assert_array_equal(*results)
    assert not np.array_equal(*results[0])
    np.testing.assert_array_equal(feed["x"], FEED["x"])


def test_measuring_advances_a_bound_state_only_once(describe):
    computer = describe(laptop())
    session, state = gpuep.InferenceSession(layer(), options_with(Policy.MAX_PERFORMANCE)), FEED["x"].copy()
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    assert len(computer.runs) > 2
    np.testing.assert_allclose(state, FEED["x"] @ WEIGHT + FEED["x"], atol=1e-4)


def test_threads_that_race_to_the_first_run_measure_once(describe, monkeypatch, tmp_path):
    computer = describe(laptop())
    decided()
    alone = computer.runs.count(("cpu", "cpu"))
    computer.runs.clear()
    monkeypatch.setenv("GPUEP_CACHE_DIR", str(tmp_path / "other"))
    session = gpuep.InferenceSession(layer(), options_with(Policy.MAX_PERFORMANCE))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run(None, FEED), range(4)))
    assert computer.runs.count(("cpu", "cpu")) == pytest.approx(alone, rel=0.3)
    assert choice(session) == "cuda:rtx"


def test_efficiency_takes_the_fewest_joules_and_not_the_fewest_seconds(describe):
    hungry = Card("h100", 1, units=132, watts=600, milliseconds={"cuda": 10, "opencl": 20})
    frugal = Card("l4", 2, units=58, watts=70, milliseconds={"cuda": 30, "opencl": 60})
    describe(nvidia(hungry, frugal, numpy_milliseconds=100))
    session = decided(Policy.MAX_EFFICIENCY)
    assert (choice(session), choice(decided())) == ("cuda:l4", "cuda:h100")
    assert session.explain().devices[0].measured == pytest.approx(2.1, rel=0.01)


def test_efficiency_does_not_weigh_joules_against_a_device_without_a_meter(describe):
    computer = describe(laptop(Card("rtx", 1, watts=80)))
    decided(Policy.MAX_EFFICIENCY)
    assert computer.runs == [("opencl", "iris")]


def test_a_burst_of_load_does_not_decide_a_duel(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def entrant(durations):
        return measure.Entrant(lambda: setattr(clock, "now", clock.now + next(durations)))

    disturbed = itertools.chain([0.03] * 3, itertools.repeat(0.01))
    assert measure.challenger_wins(entrant(itertools.repeat(0.012)), entrant(disturbed))
