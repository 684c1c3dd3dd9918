"""Unmodified libraries under `gpuep exec` against the same on onnxruntime: `python -m benchmarks.applications`."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import measure, zoo
from benchmarks.accuracy import LARGEST_ERROR

PROGRAMS = Path(__file__).with_name("programs")


def run(command: list[str], program: str, arguments: list, output: Path) -> dict[str, np.ndarray]:
    finished = subprocess.run([*command, PROGRAMS / program, *arguments, output], capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"{program} ended with status {finished.returncode}:\n{finished.stderr[-3000:]}")
    return dict(np.load(output))


def applications(python: str, folder: Path) -> dict[str, tuple[str, Callable[[], list]]]:
    """Each one's program, and a function that fetches its arguments."""

    def spoken() -> Path:
        run([python], "speech.py", [zoo.piper_voice()], folder / "speech.npz")
        return folder / "speech.npz"

    return {
        "rapidocr": ("ocr.py", lambda: [zoo.rapidocr(part) for part in ("det", "cls", "rec")]),
        "piper-tts": ("speech.py", lambda: [zoo.piper_voice()]),
        "fastembed": ("embeddings.py", lambda: [zoo.MINILM]),
        "optimum-minilm": ("features.py", lambda: [zoo.MINILM]),
        "optimum-gpt2": ("generation.py", lambda: [zoo.exported("gpt2", python)]),
        "optimum-whisper": ("transcription.py", lambda: [zoo.exported("whisper", python), spoken()]),
    }


def judge(name: str, actual: np.ndarray, expected: np.ndarray) -> tuple[str, bool]:
    if expected.dtype.kind == "U":
        return f"{name} {actual.tolist()}", actual.tolist() == expected.tolist()
    if actual.shape != expected.shape:
        return f"{name} of shape {actual.shape}, not {expected.shape}", False
    error = measure.relative_error([actual], [expected])
    return f"{name} error {error:.1e}", error <= LARGEST_ERROR


def main() -> int:
    known = applications("", Path())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--provider", action="append", help="cuda, opencl or cpu; by default cpu and opencl")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with gpuep and the libraries")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no application is called {', '.join(unknown)}; choose from {', '.join(known)}")
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    python, rows = arguments.python, []
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or known:
            program, fetch = applications(python, Path(folder))[name]
            inputs = fetch()
            expected = run([python], program, inputs, Path(folder, f"{name}.npz"))
            for provider in arguments.provider or ("cpu", "opencl"):
                command = [python, "-m", "gpuep", "exec", "--provider", provider]
                try:
                    actual = run(command, program, inputs, Path(folder, f"{name}-{provider}.npz"))
                    verdicts = [judge(key, actual[key], expected[key]) for key in expected]
                except RuntimeError as error:
                    print(error, file=sys.stderr)
                    verdicts = [("failed", False)]
                met = all(good for _, good in verdicts)
                rows.append([name, provider, "met" if met else "missed", "; ".join(text for text, _ in verdicts)])
                print(*rows[-1], sep=", ", file=sys.stderr)
    print(measure.table(["application", "provider", "target", "results"], rows))
    return int(any(row[2] != "met" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
