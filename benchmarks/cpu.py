"""gpuep on the processor, against onnxruntime and OpenVINO, in float32: `python -m benchmarks.cpu [MODEL...]`.

Every runtime gets the same file, with its dynamic axes, and its own default number of threads.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks import accuracy, measure, sessions, zoo
from benchmarks.accuracy import normal
from benchmarks.models import Feed, Model, published

PEERS = ("onnxruntime", "openvino")


@dataclass(frozen=True)
class Case:
    model: Callable[[], Path]
    feed: Callable[..., Feed]
    sizes: tuple[tuple[int, ...], ...]


def _image(name: str) -> Callable[..., Feed]:
    return lambda batch, height, width: {name: normal(batch, 3, height, width)}


def _tokens(batch: int, length: int) -> Feed:
    feed = Model("bert").feed(batch, length)
    return {name: feed[name] for name in ("input_ids", "attention_mask")}


def _phonemes(count: int) -> Feed:
    phonemes = np.random.default_rng(count).integers(14, 60, (1, count))
    return {"input": phonemes, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


def _checkpoint(repository: str, feed: Callable[..., Feed], *sizes: tuple[int, ...], encoder: bool = False) -> Case:
    """A model of the Hugging Face hub, exported with a dynamic batch, and a dynamic length if its sizes have two."""

    def export(path: Path) -> None:
        import transformers

        from benchmarks import architectures

        model, example = transformers.AutoModel.from_pretrained(repository), feed(2, *sizes[0][1:])
        module = architectures.Plain(model.get_encoder() if encoder else model).eval()
        axes = {name: dict(enumerate(["batch", "length"][: 1 + (len(sizes[0]) == 2)])) for name in example}
        # OpenVINO fails on half of these as the TorchScript exporter writes them.
        architectures.export(module, example, axes, ["result"], "dynamo", path)

    return Case(partial(zoo.cached, f"{repository.replace('/', '-')}-dynamo.onnx", export), feed, sizes)


# The schedules were tuned on these.
TUNED = {
    "minilm": Case(partial(published, "minilm"), Model("minilm").feed, ((1, 12), (8, 128))),
    "resnet50": Case(partial(published, "resnet50"), Model("resnet50").feed, ((1,), (4,))),
    "piper": Case(zoo.piper_voice, _phonemes, ((20,), (150,))),
    "rapidocr-det": Case(partial(zoo.rapidocr, "det"), _image("x"), ((1, 160, 320), (1, 736, 736))),
    "rapidocr-rec": Case(partial(zoo.rapidocr, "rec"), _image("x"), ((1, 48, 320), (6, 48, 640))),
}
# Tune nothing on these, or replace them.
UNTUNED = {
    "mpnet": _checkpoint("sentence-transformers/all-mpnet-base-v2", _tokens, (1, 16), (4, 128)),
    "t5-encoder": _checkpoint("google-t5/t5-small", _tokens, (1, 16), (4, 256), encoder=True),
    "dinov2": _checkpoint("facebook/dinov2-small", _image("pixels"), (1, 224, 224), (4, 224, 224)),
    "rapidocr-cls": Case(partial(zoo.rapidocr, "cls"), _image("x"), ((1, 48, 192), (16, 48, 192))),
    "wav2vec2": _checkpoint("facebook/wav2vec2-base-960h", lambda *size: {"x": normal(*size)}, (1, 16000), (1, 160000)),
    "whisper-encoder": _checkpoint(
        "openai/whisper-base", lambda batch: {"x": normal(batch, 80, 3000)}, (1,), (2,), encoder=True
    ),
}
SUITES = {"tuned": TUNED, "untuned": UNTUNED}
CASES = TUNED | UNTUNED


def load(runtime: str, path: Path) -> Callable[[Feed], list]:
    if runtime == "openvino":
        return sessions.openvino_function(path)
    if runtime == "onnxruntime":
        return partial(sessions.onnxruntime_session(path, timed=True).run, None)
    provider = sessions.require_provider(sessions.PROVIDERS[runtime], on_gpu=False)
    return partial(sessions.gpuep_session(path, provider).run, None)


def time_feed(functions: dict, feed: Feed, rounds: int, seconds: float) -> dict[str, float]:
    runs = {runtime: partial(function, feed) for runtime, function in functions.items()}
    expected = runs["onnxruntime"]()
    for runtime, run in runs.items():
        error = measure.relative_error(list(run()), expected)
        print(f"  {runtime}: relative error {error:.1e}", flush=True)
        if runtime not in PEERS and not error <= accuracy.LARGEST_ERROR:
            raise ValueError("a wrong answer has no speed")
    return measure.interleave(runs, rounds, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join([*SUITES, *CASES]))
    parser.add_argument("--providers", nargs="+", choices=["opencl", "numpy"], default=["opencl"])
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runtime takes")
    parser.add_argument("--seconds", type=float, default=0.4, help="length of a turn")
    arguments = parser.parse_args()
    names = [name for given in arguments.models or ["tuned"] for name in SUITES.get(given, [given])]
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no model called {', '.join(unknown)}")

    runtimes = [*arguments.providers, *PEERS]
    ratios = {provider: [] for provider in arguments.providers}
    rows = []
    for name in names:
        functions = {runtime: load(runtime, CASES[name].model()) for runtime in runtimes}
        for size in CASES[name].sizes:
            print(label := f"{name} {'x'.join(map(str, size))}")
            times = time_feed(functions, CASES[name].feed(*size), arguments.rounds, arguments.seconds)
            for provider, values in ratios.items():
                values.append(min(times[peer] for peer in PEERS) / times[provider])
            speeds = [f"{values[-1]:.2f}x" for values in ratios.values()]
            rows.append([label, *(f"{times[runtime]:.2f}" for runtime in runtimes), *speeds])
    means = [f"{statistics.geometric_mean(values):.2f}x" for values in ratios.values()]
    rows.append(["geometric mean", *[""] * len(runtimes), *means])

    print("\n" + ", ".join(f"{name} {version(name)}" for name in ("gpuep", *PEERS)))
    print("Median of warm runs. Speed is relative to the faster peer: above 1x, gpuep is ahead.\n")
    print(measure.table(["case", *(f"{name} ms" for name in runtimes), *(f"{name} speed" for name in ratios)], rows))


if __name__ == "__main__":
    main()
