"""examples/chain.py and examples/gpt2.py, against onnxruntime."""

import numpy as np
import onnxruntime

from benchmarks.models import Model
from examples import chain, gpt2
from tests.pipelines.helpers import count_driver_calls, open_session
from tests.selection.helpers import CPU


def test_the_chain_makes_no_host_copy_between_its_stages(provider, monkeypatch):
    frames = np.random.default_rng(2).integers(0, 256, (3, 12, 12, 3), np.uint8)
    expected = [frames]
    for model in chain.models():
        oracle = onnxruntime.InferenceSession(model.SerializeToString())
        expected = oracle.run(None, {oracle.get_inputs()[0].name: expected[0]})
    sessions = [open_session(model, provider) for model in chain.models()]
    chain.classify(sessions, frames[::-1])
    calls = provider[0] != CPU and count_driver_calls(monkeypatch, sessions[0])
    labels, confidences = chain.classify(sessions, frames)
    np.testing.assert_array_equal(labels, expected[0])
    np.testing.assert_allclose(confidences, expected[1], rtol=1e-5)
    if provider[0] != CPU:
        assert (calls["upload"], calls["download"], calls["allocate"]) == (1, 2, 0)


def test_the_chain_prints_its_answers(capsys):
    chain.main([CPU])
    assert capsys.readouterr().out.count("with confidence") == 4


def test_gpt2_decodes_with_its_cache_on_the_device(provider, monkeypatch):
    path = Model("gpt2", tiny=True).export()
    oracle = onnxruntime.InferenceSession(path)
    past = {one.name: np.zeros((1, 2, 0, 16), "f") for one in oracle.get_inputs()[2:]}
    expected = [7]
    for total in range(1, 7):
        feed = {"input_ids": np.array([expected[-1:]]), "attention_mask": np.ones((1, total), np.int64), **past}
        logits, *present = oracle.run(None, feed)
        past = dict(zip(past, present, strict=True))
        expected.append(int(logits[0, -1].argmax()))
    session = open_session(path, provider)
    assert list(gpt2.generate(session, [7], 6)) == expected[1:]
    if provider[0] != CPU:
        calls = count_driver_calls(monkeypatch, session)
        assert list(gpt2.generate(session, [7], 6)) == expected[1:]
        # A step sends the token with the mask, and fetches the status and the logits.
        assert calls["upload"] <= 6 and calls["download"] <= 12
