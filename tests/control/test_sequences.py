"""Sequences and optionals."""

import numpy as np
import pytest

import gpuep
from gpuep.runtime.assembly import Assembler
from tests.control.helpers import assert_same, check, floats, parse, spy, strict_session

CPU = "CPUExecutionProvider"


def test_a_sequence_of_known_length_leaves_one_plan(provider):
    model = parse("""g (float[N, 6] x) => (float[N, 4] y) <int64 two = {2}, int64 first = {0}> {
        parts = SplitToSequence<axis = 1>(x, two)
        head = SequenceAt(parts, first)
        negated = Neg(head)
        fewer = SequenceErase(parts, first)
        least = SequenceErase(fewer)
        more = SequenceInsert(least, negated)
        y = ConcatFromSequence<axis = 1>(more) }""")
    session = strict_session(model, provider)
    check(model, session, {"x": floats(2, 6)}, {"x": floats(5, 6)})
    assert len(session.explain().plans) == 1


def test_a_sequence_that_grows_in_a_loop_compiles_nothing_for_a_new_length(provider, monkeypatch):
    model = parse("""g (float[N, 3] x) => (float[3, N] y, seq(float[3]) all) {
        rows = SplitToSequence<keepdims = 0>(x)
        count = SequenceLength(rows)
        none = SequenceEmpty()
        all = Loop(count, "", none) <body = body (int64 turn, bool going, seq(float[3]) old)
            => (bool more, seq(float[3]) new) {
            more = Identity(going)
            row = SequenceAt(rows, turn)
            bent = Tanh(row)
            new = SequenceInsert(old, bent)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(all) }""")
    session = strict_session(model, provider)
    check(model, session, {"x": floats(5, 3)})
    compiled = spy(monkeypatch, Assembler, "_compile")
    check(model, session, {"x": floats(11, 3)})
    assert not compiled


def test_sequence_map(provider):
    model = parse("""g (seq(float[N]) items, float[1] shift) => (seq(float[N]) y) {
        y = SequenceMap(items, shift) <body = body (float[N] item, float[1] by) => (float[N] sum) {
            sum = Add(item, by)
        }> }""")
    session = strict_session(model, provider)
    check(model, session, {"items": [floats(2), floats(5), floats(0)], "shift": floats(1)})
    assert session.run(None, {"items": [], "shift": floats(1)}) == [[]]


def test_an_output_sequence_shares_no_memory_with_the_feed():
    model = parse("g (seq(float[N]) items, float[N] x) => (seq(float[N]) y) { y = SequenceInsert(items, x) }")
    feed = {"items": [floats(2)], "x": floats(3)}
    (y,) = gpuep.InferenceSession(model, providers=[CPU]).run(None, feed)
    assert_same(y, [*feed["items"], feed["x"]])
    assert len(feed["items"]) == 1 and not np.shares_memory(y[0], feed["items"][0])


def test_a_position_outside_the_sequence_names_the_node():
    model = parse('g (seq(float[N]) items, int64 at) => (float[N] y) { ["pick"] y = SequenceAt(items, at) }')
    session = gpuep.InferenceSession(model, providers=[CPU])
    with pytest.raises(gpuep.InvalidArgument, match=r"'pick'.*position 1 is not in a sequence of 1"):
        session.run(None, {"items": [floats(2)], "at": 1})
    assert_same(session.run(None, {"items": [floats(2)], "at": -1}), [floats(2)])


def test_an_optional_may_be_empty_on_one_run_and_full_on_the_next(provider):
    model = parse("""g (optional(float[N]) bias, float[N] x) => (float[N] y, optional(float[N]) same) {
        given = OptionalHasElement(bias)
        y = If(given) <then_branch = t () => (float[N] a) { content = OptionalGetElement(bias) a = Add(x, content) },
                       else_branch = e () => (float[N] b) { b = Neg(x) }>
        same = Identity(bias) }""")
    session, x = strict_session(model, provider), floats(3)
    for feed in ({"bias": x}, {}, {"bias": x}, {"bias": None}):
        expected = [-x, None] if feed.get("bias") is None else [x + x, x]
        assert_same(session.run(None, {"x": x, **feed}), expected)
