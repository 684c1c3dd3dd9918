"""From the command line, with little memory and time, too large a request is one message. Ctrl-C ends a compile."""

import io
import os
import random
import re
import resource
import signal
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

from gpuep import cli
from tests.selection.helpers import FEED, layer
from tests.trust.text import parse

GPUEP = [sys.executable, "-m", "gpuep"]
FILL = "(float[1] x) => (float[] y) <int64[{}] shape = {{{}}}> {{ full = ConstantOfShape(shape) y = Add(full, x) }}"
DOUBLING = " ".join(f"c{step + 1} = Concat<axis = 0>(c{step}, c{step})" for step in range(60))
TOO_LARGE = {
    "a tensor": (FILL.format(2, "1000000, 1000000"), "no room|allocates at most"),
    "elements": (FILL.format(2, "4000000000, 4000000000"), "limit of 2\\^48 elements"),
    "axes": (FILL.format(65, ", ".join("1" * 65)), "limit is 64"),
    "folding": (f"(float[1] x) => (float[] y) <float[1] c0 = {{1}}> {{ {DOUBLING} y = Add(c60, x) }}", "limit of 2"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30, 2 * 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.parametrize("name", ["cpu", "opencl"])
@pytest.mark.parametrize("case", TOO_LARGE)
def test_too_large_a_request_is_refused(case, name, tmp_path):
    text, cause = TOO_LARGE[case]
    onnx.save(parse(text), tmp_path / "model.onnx")
    # A thread's stack and buffers count against the cap.
    few_threads = os.environ | {"OPENBLAS_NUM_THREADS": "1", "POCL_MAX_PTHREAD_COUNT": "2"}
    command = [*GPUEP, "run", tmp_path / "model.onnx", "--provider", name]
    ended = subprocess.run(command, env=few_threads, preexec_fn=cap, capture_output=True, text=True)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert re.search(f"^error: .*({cause})", ended.stderr, re.MULTILINE), ended.stderr


def test_ctrl_c_ends_a_compile_and_leaves_no_file(tmp_path):
    steps = " ".join(f"t{n} = Tile(x{n}, two) x{n + 1} = Softmax(t{n})" for n in range(12))
    model = parse(f"(float[3, 5] x0) => (float[] x12) <int64[2] two = {{1, 2}}> {{ {steps} }}")
    onnx.save(model, tmp_path / "model.onnx")
    with subprocess.Popen(
        [*GPUEP, "compile", tmp_path / "model.onnx", "--provider", "opencl"],
        env=os.environ | {"GPUEP_CACHE_LIMIT": "0", "POCL_KERNEL_CACHE": "0"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores the signal.
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        next(line for line in process.stderr if "kernels" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


WORDS = [
    *("", " ", "-", "=", "x", "x=", "x=0x64", "x=2x64", "x=2x", "x=-1x64", "x=2x64,3x64", "x=1,", "y=2", "x=٢x64"),
    *(f"x={'9' * 30}x64", f"x={'9' * 5000}", f"x={2**40}x64", "x=" + "1x" * 70 + "1", "0", "-1", "1,0", "nan", "inf"),
    *("9" * 30, "\udcff", "é" * 300, ".", "absent/file", "cuda:", "cuda:sm_", "cuda:sm_1", "cuda:sm_" + "9" * 30),
    *(
        "cpu",
        "CPU",
        "opencl,cpu",
        "fp32",
        "FP16",
        "prefer-cpu",
        "hf://",
        "hf://a",
        "layer.onnx",
        "feed.npz",
        "text.npy",
    ),
]
FLAGS = {
    "run": "--shape --input --seed --policy --precision --output",
    "explain": "--shape --input --target --provider --precision",
    "compile": "--shape --input --target --output",
    "compare": "--shape --tolerance --against",
    "bench": "--shape --batch --sweep --threads --tolerance --baseline --max-slowdown --peer --precision",
    "report": "--baseline --max-slowdown --html",
}


def ends_in_order(arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main(arguments)
    return not ended.value.code


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUEP_PROVIDER", "CPUExecutionProvider")
    return tmp_path


@pytest.mark.parametrize("command", FLAGS)
def test_no_argument_ends_in_a_traceback(command, folder):
    extra = ["--provider", "cpu", "--no-startup", "--seconds", "0.001"] if command == "bench" else []
    lines = [[word] for word in WORDS] + [
        ["layer.onnx", flag, word] for flag in FLAGS[command].split() for word in WORDS
    ]
    outcomes = set()
    for line in lines:
        onnx.save(layer(), "layer.onnx")
        np.savez("feed.npz", **FEED)
        np.save("text.npy", ["text"])
        try:
            outcomes.add(ends_in_order([command, *extra, *line]))
        except Exception as error:
            error.add_note(f"The arguments were {line!r:.200}")
            raise
    assert False in outcomes


def test_no_damaged_feed_ends_in_a_traceback(folder):
    onnx.save(layer(), "layer.onnx")
    chance, outcomes = random.Random(0), set()
    for _ in range(300):
        stream = io.BytesIO()
        if is_inner := chance.random() < 0.5:  # The archive's checksum would hide damage to an array's header.
            np.save(stream, FEED["x"])
        else:
            chance.choice([np.savez, np.savez_compressed])(stream, **FEED)
        content = bytearray(stream.getvalue())
        content[chance.randrange(-90, 90)] = chance.choice([0, 1, 8, 255, *b"9(',O"])
        if is_inner:
            with zipfile.ZipFile("feed.npz", "w") as archive:
                archive.writestr("x.npy", bytes(content))
        else:
            (folder / "feed.npz").write_bytes(content)
        outcomes.add(ends_in_order(["run", "layer.onnx", "--input", "feed.npz"]))
    assert outcomes == {False, True}
