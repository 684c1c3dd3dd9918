"""Threads, background runs, termination and forks."""

import multiprocessing
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuep
from tests.pipelines.helpers import LAYER, LOOKUP, assert_layer, on, open_session, rows
from tests.selection.helpers import CPU, WEIGHT, parse


@pytest.fixture(scope="module")
def session(provider):
    return open_session(LAYER, provider)


@pytest.fixture
def hasty_switching():
    """Threads then yield between setting a kernel's arguments and launching it."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_eight_threads_with_mixed_shapes_give_the_serial_results(provider, hasty_switching):
    feeds = [rows(count, seed) for seed, count in enumerate([2, 3, 17, 40, 9, 130] * 16)]
    serial = open_session(LAYER, provider)
    expected = [serial.run(None, {"x": x})[0] for x in feeds]
    shared = open_session(LAYER, provider)
    shared.run(None, {"x": feeds[0]})  # Both compile for the same sizes, so they round alike.

    def run(index):
        if index % 5:
            return shared.run(None, {"x": feeds[index]})[0]
        return shared.run_with_ort_values(None, {"x": on(provider, feeds[index])})[0].numpy()

    with ThreadPoolExecutor(8) as threads:
        for result, wanted in zip(threads.map(run, range(len(feeds))), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


def test_run_async_reports_results_and_errors(provider):
    session, answers = open_session(LOOKUP, provider), queue.Queue()
    future = session.run_async(None, {"i": [3]}, lambda *answer: answers.put(answer), "mine")
    (y,), user_data, error = answers.get(timeout=100)
    assert (y.tolist(), user_data, error) == (WEIGHT[3:4].tolist(), "mine", "")
    assert future.result()[0] is y
    session.run_async(None, {"i": [99]}, lambda *answer: answers.put(answer), None)
    results, _, error = answers.get(timeout=100)
    assert results == [] and "out of range" in error


def test_a_stream_keeps_order_and_reads_only_a_little_ahead(session):
    buffer, produced = np.empty((4, 64), "f"), []

    def frames():
        for seed in range(30):
            buffer[...] = rows(4, seed)  # As a decoder does, it fills one buffer again and again.
            produced.append(seed)
            yield {"x": buffer}

    for seed, (y,) in enumerate(session.run_stream(None, frames(), depth=3)):
        assert len(produced) <= seed + 3
        assert_layer(y, rows(4, seed))
    assert seed == 29


def test_the_runs_of_a_stream_overlap(monkeypatch):
    session, meeting = open_session(LAYER, (CPU, {})), threading.Barrier(3, timeout=60)
    runner = session._opened().runner
    monkeypatch.setattr(runner, "run", lambda *given, run=runner.run: (meeting.wait(), run(*given))[1])
    assert len(list(session.run_stream(None, [{"x": rows(2)}] * 6))) == 6


def test_a_stream_gives_the_results_before_a_bad_feed(session):
    results = session.run_stream(None, [{"x": rows(2)}, {"x": rows(3)}, {}])
    assert [next(results)[0].shape[0], next(results)[0].shape[0]] == [2, 3]
    with pytest.raises(ValueError, match="lacks the required input"):
        next(results)


def test_terminate_ends_a_loop_that_is_under_way(provider):
    body = "turn (int64 i, bool go, float[2] a) => (bool on, float[2] b) { on = Identity(go) b = Neg(a) }"
    model = parse(f"spin (int64 n, bool yes, float[2] x) => (float[2] y) {{ y = Loop<body = {body}>(n, yes, x) }}")
    session, options = open_session(model, provider), gpuep.RunOptions()
    feed = {"n": 101, "yes": True, "x": [1, 2]}
    assert session.run(None, feed, options)[0].tolist() == [-1, -2]
    timer = threading.Timer(0.1, lambda: setattr(options, "terminate", True))
    timer.start()
    with pytest.raises(gpuep.Fail, match="terminate"):
        session.run(None, feed | {"n": 10**9}, options)
    assert session.run(None, feed)[0].tolist() == [-1, -2]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_fork_everything_works_or_says_why_not(session, provider):
    value, context = on(provider, rows(2)), multiprocessing.get_context("fork")
    session.run_async(None, {"x": value}).result()
    attempts = [
        lambda: session.run(None, {"x": rows(2)}),
        lambda: session.run_async(None, {"x": rows(2)}).result(),
        value.numpy,
        lambda: on(provider, rows(2)),
    ]

    def child(answers):
        for attempt in attempts:
            try:
                attempt()
                answers.put("works")
            except gpuep.EPFail as error:
                answers.put("refused" if "spawn" in str(error) else str(error))
        session.close()
        answers.put("closed")

    answers = context.Queue()
    process = context.Process(target=child, args=(answers,), daemon=True)
    process.start()
    try:
        assert [answers.get(timeout=60) for _ in range(5)] == ["works" if provider[0] == CPU else "refused"] * 4 + [
            "closed"
        ]
    finally:
        process.kill()
