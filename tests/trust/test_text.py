"""Names and strings from a model stay text."""

import builtins
import functools
import json

import numpy as np
import onnx
import pytest

import gpuep
from gpuep import cache, cli
from tests.trust.text import parse

MARK = "smuggled"
HOSTILE = f"../{MARK}*/ }} \"'); {MARK}() # \\\n#error {MARK}\n\x1b[2J{{0}}%s"


def hostile_model():
    model = parse("""(float[rows, 4] x, int64[count] at) => (float[count, 4] y) <float[4] w = {1, 2, 3, 4}> {
        picked = Gather(x, at) scaled = Mul(picked, w) y = Softmax(scaled)
    }""")
    graph = model.graph
    graph.name = graph.doc_string = model.producer_name = HOSTILE
    for named in (*graph.node, *graph.input, *graph.output, *graph.initializer):
        named.name += HOSTILE
    for node in graph.node:
        node.input[:], node.output[:] = ([name + HOSTILE for name in names] for names in (node.input, node.output))
    for info in graph.input:
        info.type.tensor_type.shape.dim[0].dim_param += HOSTILE
    return model


def test_no_name_reaches_source_code_or_a_path(provider, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GPUEP_DEBUG", "source")
    monkeypatch.setenv("GPUEP_CACHE_DIR", str(tmp_path / "cache"))
    evaluated = []

    def watched(function, source, *arguments, **keywords):
        evaluated.append(source)
        return function(source, *arguments, **keywords)

    for function in eval, exec, compile:
        monkeypatch.setattr(builtins, function.__name__, functools.partial(watched, function))
    options = gpuep.SessionOptions()
    options.add_provider(*provider)
    gpuep.ModelCompiler(options, hostile_model()).compile_to_file(tmp_path / "compiled.onnx")
    for model in hostile_model(), tmp_path / "compiled.onnx":
        session, x = gpuep.InferenceSession(model, options), np.zeros((3, 4), np.float32)
        (y,) = session.run(None, {f"x{HOSTILE}": x, f"at{HOSTILE}": [2, 0]})
        np.testing.assert_allclose(y, np.full((2, 4), 0.25), rtol=1e-6)
        with pytest.raises(gpuep.InvalidArgument, match=f"to_picked../{MARK}"):
            session.run(None, {f"x{HOSTILE}": x, f"at{HOSTILE}": [3, 0]})
    kernels = capsys.readouterr().err
    assert evaluated and ("KERNEL" in kernels or provider[0] == "CPUExecutionProvider")
    for text in kernels, *map(str, evaluated), *map(str, tmp_path.parent.rglob("*")), str(cache.directory()):
        assert MARK not in text


@pytest.mark.parametrize("command", ["run", "explain", "profile", "compare"])
def test_no_name_steers_the_terminal(command, tmp_path, capsys):
    onnx.save(hostile_model(), tmp_path / "model.onnx")
    line = [command, str(tmp_path / "model.onnx"), "--provider", "opencl"]
    for at in [0], [9]:
        np.savez(tmp_path / "feed.npz", **{f"x{HOSTILE}": np.ones((2, 4), np.float32), f"at{HOSTILE}": at})
        with pytest.raises(SystemExit) as ended:
            cli.main([*line, "--input", str(tmp_path / "feed.npz")])
        printed = "".join(capsys.readouterr()) + str(ended.value.code)
        assert "\x1b" not in printed
    with pytest.raises(SystemExit):
        cli.main([*line, "--json", "--shape", f"x{HOSTILE}=2x4"])
    assert MARK in json.dumps(json.loads(capsys.readouterr().out))
