"""Each way to call a model, beside onnxruntime on the processor; and what ten times the batch or length costs."""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
from huggingface_hub import hf_hub_download

import gpuep
from benchmarks import measure, sessions, zoo
from benchmarks.models import Model, published
from gpuep import bench
from gpuep.bench import peers
from gpuep.bench.accuracy import relative_error

STREAMED, TOKENS = 16, 16
GROWTH = {"minilm batch": ((4, 32), (40, 32)), "minilm length": ((1, 48), (1, 480)), "resnet50 batch": ((1,), (10,))}
ONE_NODE = '<ir_version: 10, opset_import: ["" : 21]> one (float[1, 16] x) => (float[1, 16] y) {y = Relu(x)}'
SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {one.name: numpy.ones((1, 12), "int64") for one in session.get_inputs()})
"""


class Interfaces:
    """Each case returns the call to time for one runtime. The call returns outputs to check."""

    def __init__(self, provider: sessions.Provider, tiny: bool) -> None:
        self.provider, self.tiny, self.minilm = provider, tiny, Model("minilm", tiny)

    def path(self, name: str) -> Path:
        return Model(name, self.tiny).export() if self.tiny or name == "gpt2" else published(name)

    def open(self, runtime, model: Path | bytes):
        if runtime is gpuep:
            return sessions.gpuep_session(model, self.provider)
        return sessions.onnxruntime_session(model, timed=True)

    def one_node(self, runtime):
        session = self.open(runtime, onnx.parser.parse_model(ONE_NODE).SerializeToString())
        return partial(session.run, None, {"x": np.linspace(-1, 1, 16, dtype=np.float32)[None]})

    def run(self, runtime):
        return partial(self.open(runtime, self.path("minilm")).run, None, self.minilm.feed(1, 32))

    def binding(self, runtime):
        session = self.open(runtime, self.path("minilm"))
        binding = session.io_binding()
        memory = sessions.memory_of(self.provider) if runtime is gpuep else ("cpu", 0)
        for name, array in self.minilm.feed(1, 32).items():
            binding.bind_ortvalue_input(name, runtime.OrtValue.ortvalue_from_numpy(array, *memory))
        binding.bind_output("last_hidden_state", *memory)

        def call():
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            return (value.numpy() for value in binding.get_outputs())  # Copied only when checked.

        return call

    def stream(self, runtime):
        session = self.open(runtime, self.path("minilm"))
        feeds = [self.minilm.feed(1, 16 + 2 * index) for index in range(STREAMED)]
        if runtime is gpuep:
            return lambda: list(session.run_stream(None, feeds))
        return lambda: [session.run(None, feed) for feed in feeds]  # onnxruntime has no such iterator.

    def decoding(self, runtime):
        session, prompt = self.open(runtime, self.path("gpt2")), 32
        first, wrap = Model("gpt2", self.tiny).feed(1, prompt), runtime.OrtValue.ortvalue_from_numpy
        past = [name for name in first if name.startswith("past")]

        def call():
            token, cache, steps = first["input_ids"], [wrap(first[name]) for name in past], []
            for seen in range(prompt, prompt + TOKENS):
                feed = {"input_ids": wrap(token), "attention_mask": wrap(np.ones((1, seen + 1), np.int64))}
                logits, *cache = session.run_with_ort_values(None, feed | dict(zip(past, cache, strict=True)))
                steps.append(logits.numpy().copy())
                token = steps[-1].argmax(-1)
            return steps

        return call

    def voice(self, runtime):
        chunk = np.random.default_rng(0).standard_normal((1, 576), np.float32) / 10
        feed = {"input": chunk, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
        return partial(self.open(runtime, zoo.silero_vad()).run, None, feed)

    def quantized(self, runtime, file: str = "model_quantized.onnx"):
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
        return partial(self.open(runtime, path).run, None, Model("minilm").feed(1, 128))

    def tolerance(self, case: str) -> float:
        if case != "quantized":
            return measure.TOLERANCES["fp32"]
        # A last-digit difference moves a value to the next of 256 steps, and later layers spread it. So two right
        # runtimes differ, but by less than quantising changed the model.
        onnxruntime = peers.library("onnxruntime")
        return relative_error(self.quantized(onnxruntime)(), self.quantized(onnxruntime, "model.onnx")())

    def command_line(self, runtime):
        command = ["-c", SCRIPT, self.path("minilm")]
        if runtime is gpuep:
            command = ["-m", "gpuep", "run", command[-1], "--provider", self.provider[0], "--shape", "input_ids=1x12"]
        # Neither hands its outputs back, so only its success is checked.
        return lambda: [subprocess.run([sys.executable, *command], check=True, capture_output=True).returncode]


CASES = {
    "one_node": "a model of one node",
    "run": "run, MiniLM 1x32",
    "binding": "IOBinding, MiniLM 1x32",
    "stream": f"run_stream, {STREAMED} MiniLM feeds",
    "decoding": f"GPT-2, {TOKENS} tokens",
    "voice": "a step of silero-vad",
    "quantized": "int8 MiniLM 1x128",
    "command_line": "a new process runs MiniLM, kernels cached",
}


def time_case(interfaces: Interfaces, name: str, rounds: int, seconds: float) -> list[str]:
    label, tolerance = CASES[name], interfaces.tolerance(name)
    calls = {runtime: getattr(interfaces, name)(runtime) for runtime in (gpuep, peers.library("onnxruntime"))}
    error = relative_error(*(list(call()) for call in calls.values()))
    if not error <= tolerance:
        raise ValueError(f"{label}: the relative error is {error:.1e}")
    ours, theirs = measure.interleave(calls, rounds, seconds).values()
    return [label, f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}x", f"{error:.0e}"]


def time_growth(interfaces: Interfaces, case: str, seconds: float) -> list[str]:
    name = case.split()[0]
    feeds = [Model(name, interfaces.tiny).feed(*shape) for shape in GROWTH[case]]
    settings = {"providers": [interfaces.provider], "peers": ["onnxruntime"], "threads": (), "seconds": seconds}
    results = bench.benchmark(interfaces.path(name), feeds, precisions=["fp32"], **settings).results
    for failed in (result for result in results if result.failure):
        raise ValueError(f"{case}, {failed.provider}: {failed.failure}")

    def growth(figure, peer: bool = False) -> str:
        usual, large = (figure(result) for result in results if result.peer == peer)
        return f"{large / usual:.1f}x" if usual else "-"

    return [
        case,
        growth(lambda result: sum(kernel.flops for kernel in result.kernels)),
        *(growth(lambda result: result.latency_ms.p50, peer) for peer in (False, True)),
        growth(lambda result: result.memory_bytes.arena),
        *(growth(lambda result: result.memory_bytes.host_peak, peer) for peer in (False, True)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "growth"], default=[*CASES, "growth"])
    parser.add_argument("--provider", choices=sessions.PROVIDERS, default="opencl")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runtime takes")
    parser.add_argument("--seconds", type=float, default=0.3, help="length of a turn")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, which only checks this script")
    arguments = parser.parse_args()
    interfaces = Interfaces(sessions.best_provider(arguments.provider), arguments.tiny)

    if names := [name for name in arguments.cases if name in CASES]:
        rows = [time_case(interfaces, name, arguments.rounds, arguments.seconds) for name in names]
        print("Medians. Above 1x, gpuep is ahead.\n")
        print(measure.table(["case", f"{arguments.provider} ms", "onnxruntime ms", "speed", "error"], rows), flush=True)
    if "growth" in arguments.cases:
        rows = [time_growth(interfaces, case, arguments.rounds * arguments.seconds) for case in GROWTH]
        header = ["ten times the", "work", "time", "onnxruntime's time", "arena", "peak memory", "onnxruntime's peak"]
        print("\n" + measure.table(header, rows))


if __name__ == "__main__":
    main()
