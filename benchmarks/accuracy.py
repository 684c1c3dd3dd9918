"""Published models against onnxruntime, each at two input sizes: `python -m benchmarks.accuracy [NAME...]`."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import measure, sessions, zoo
from benchmarks.models import Model
from gpuep import GpuepError

LARGEST_ERROR = 2e-3
LEAST_COSINE = 0.99
STEPS = 8  # Of generating, or of a stream.


@dataclass(frozen=True)
class Case:
    models: Callable[[], list[Path | bytes]]
    run: Callable[..., list[np.ndarray]]  # Takes a size, and a session for each model.
    sizes: tuple[tuple[int, ...], ...]
    by_cosine: bool = False
    allow_host: bool = False


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def by_name(session, feed: dict) -> dict:
    wanted = {each.name: feed[each.name] for each in session.get_inputs()}
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, wanted), strict=True))


def single_input(size, session):
    return session.run(None, {session.get_inputs()[0].name: normal(*size)})


def encode(size, session):
    return session.run(None, Model("bert").feed(*size))


def embed(size, session):
    """The mean over the tokens that are not padding."""
    mask = Model("bert").feed(*size)["attention_mask"][..., None]
    return [(encode(size, session)[0] * mask).sum(1) / mask.sum(1)]


def empty_cache(session, batch: int) -> dict:
    pasts = [each for each in session.get_inputs() if each.name.startswith("past")]
    return {each.name: np.zeros((batch, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts}


def generate(session, tokens: np.ndarray, **constant: np.ndarray) -> list[np.ndarray]:
    """Greedy tokens with a KV cache, and the logits that chose them."""
    (batch, length), cache, chosen, logits = tokens.shape, empty_cache(session, len(tokens)), [], []
    for step in range(STEPS):
        total = length + step
        feed = {
            "input_ids": tokens,
            "attention_mask": np.ones((batch, total), np.int64),
            "position_ids": np.tile(np.arange(total - tokens.shape[1], total), (batch, 1)),
            "use_cache_branch": np.array([step > 0]),
        }
        results = by_name(session, feed | cache | constant)
        for name in cache:
            if step == 0 or ".encoder." not in name:  # What attends to the audio is worked out once.
                cache[name] = results[name.replace("past_key_values", "present")]
        logits.append(results["logits"][:, -1])
        chosen.append(tokens := logits[-1].argmax(-1)[:, None])
    return [np.hstack(chosen), np.stack(logits)]


def continue_text(size, session):
    return generate(session, np.random.default_rng(size).integers(200, 2000, size))


def transcribe(size, encoder, decoder):
    (heard,) = encoder.run(None, {"input_features": normal(*size) / 2})
    start = np.tile([50258, 50259, 50359, 50363], (size[0], 1))  # Transcribe English, with no timestamps.
    return [heard, *generate(decoder, start, encoder_hidden_states=heard)]


def speak(size, session):
    phonemes = np.random.default_rng(size).integers(14, 60, size)
    scales = np.array([0, 1, 0], np.float32)  # No noise, so that the audio is repeatable.
    return session.run(None, {"input": phonemes, "input_lengths": np.array(size[1:]), "scales": scales})


def detect_text(size, session):
    """A page with print on it: in noise the detector finds nothing, and its result is all but 0."""
    from PIL import Image, ImageDraw

    page = Image.new("RGB", size[:1:-1], "white")
    ImageDraw.Draw(page).multiline_text((8, 8), "\n".join(zoo.sentences(6)), "black", font_size=18, spacing=12)
    return session.run(None, {"x": np.asarray(page, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1})


def detect_voice(size, session):
    """A stream of chunks at 16 or 8 kHz, with the state carried along."""
    batch, samples = size
    rate, state, results = np.array(samples // 36 * 1000), np.zeros((2, batch, 128), np.float32), []
    phase = np.arange(STEPS * samples).reshape(STEPS, 1, samples) * 2 * np.pi * 140 / rate
    hum = sum(np.sin(phase * overtone) / overtone for overtone in range(1, 12))
    for chunk in (hum / 5 + normal(STEPS, *size) / 50).astype(np.float32):
        probability, state = session.run(None, {"input": chunk, "state": state, "sr": rate})
        results.append(probability)
    return [np.stack(results), state]


def classify(rows: Callable[[int], np.ndarray], size, session):
    labels, chances = session.run(None, {"X": rows(*size)})
    return [labels, np.array([[each[label] for label in sorted(each)] for each in chances])]


def cases(python: str) -> dict[str, Case]:
    def exported(name: str, *files: str) -> Callable[[], list[Path | bytes]]:
        return lambda: [zoo.exported(name, python) / f"{file}.onnx" for file in files or ["model"]]

    def one(fetch: Callable[..., Path | bytes], *arguments: str) -> Callable[[], list[Path | bytes]]:
        return lambda: [fetch(*arguments)]

    texts = ((1, 12), (3, 40))
    flowers = partial(classify, lambda count: normal(count, 4) + np.float32([5.8, 3, 3.8, 1.2]))
    return {
        **{
            f"minilm-{form}": Case(one(zoo.minilm, form), embed, texts, by_cosine=True)
            for form in ("quantized", "fp16", "fused", "4bit")
        },
        "bert": Case(exported("bert"), encode, texts),
        "vit": Case(exported("vit"), single_input, ((1, 3, 224, 224), (2, 3, 224, 224))),
        "gpt2": Case(exported("gpt2"), continue_text, ((1, 5), (2, 11))),
        "whisper": Case(
            exported("whisper", "encoder_model", "decoder_model_merged"), transcribe, ((1, 80, 3000), (2, 80, 3000))
        ),
        "piper": Case(one(zoo.piper_voice), speak, ((1, 15), (1, 41))),
        "rapidocr-det": Case(one(zoo.rapidocr, "det"), detect_text, ((1, 3, 96, 160), (1, 3, 192, 320))),
        "rapidocr-cls": Case(one(zoo.rapidocr, "cls"), single_input, ((1, 3, 48, 192), (4, 3, 48, 192))),
        "rapidocr-rec": Case(one(zoo.rapidocr, "rec"), single_input, ((1, 3, 48, 320), (2, 3, 48, 416))),
        "silero-vad": Case(one(zoo.silero_vad), detect_voice, ((1, 576), (2, 288))),
        "detector-head": Case(one(zoo.detector_head), single_input, ((1, 16, 8, 8), (1, 16, 20, 12)), allow_host=True),
        "sklearn-forest": Case(one(zoo.pipeline, "forest"), flowers, ((1,), (50,)), allow_host=True),
        "sklearn-text": Case(
            one(zoo.pipeline, "text"), partial(classify, zoo.sentences), ((1,), (50,)), allow_host=True
        ),
    }


def judge(case: Case, outputs: list[np.ndarray], expected: list[np.ndarray]) -> tuple[str, bool]:
    """The figure, and whether it is good enough. Tokens, labels and other integers must be equal."""
    pairs = list(zip(outputs, expected, strict=True))
    if any(a.shape != b.shape or (b.dtype.kind != "f" and (a != b).any()) for a, b in pairs):
        return "other shapes or integers", False
    if case.by_cosine:
        ((a, b),) = pairs
        cosine = ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()
        return f"cosine {cosine:.5f}", cosine >= LEAST_COSINE
    error = measure.relative_error(outputs, expected)
    return f"error {error:.1e}", error <= LARGEST_ERROR


def results(case: Case, open_session: Callable) -> list[list[np.ndarray]]:
    opened = [open_session(model) for model in case.models()]
    return [case.run(size, *opened) for size in case.sizes]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(cases(''))}; by default all")
    parser.add_argument("--provider", action="append", choices=sessions.PROVIDERS, help="by default numpy and opencl")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with optimum-onnx, which exports four")
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    table, rows = cases(arguments.python), []
    if unknown := set(arguments.names) - set(table):
        parser.error(f"no model is called {', '.join(unknown)}; choose from {', '.join(table)}")
    for name in arguments.names or table:
        case = table[name]
        expected = results(case, sessions.onnxruntime_session)
        for provider in arguments.provider or ("numpy", "opencl"):
            chosen = sessions.best_provider(provider)
            try:
                actual = results(case, partial(sessions.gpuep_session, provider=chosen, allow_host=case.allow_host))
                verdicts = [judge(case, *pair) for pair in zip(actual, expected, strict=True)]
            except GpuepError as error:
                print(f"{name} on {provider}: {error}", file=sys.stderr)
                verdicts = [(type(error).__name__, False)] * len(case.sizes)
            cells = [
                f"{'x'.join(map(str, size))}: {text}" for size, (text, _) in zip(case.sizes, verdicts, strict=True)
            ]
            rows.append([name, provider, *cells, "met" if all(good for _, good in verdicts) else "missed"])
            print(*rows[-1], sep=", ", file=sys.stderr)
    print(measure.table(["model", "provider", "first size", "second size", "target"], rows))
    return int(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
