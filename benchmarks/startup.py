"""Time and peak memory from the start of a new process to a model's first answer, imports included.

    python -m benchmarks.startup [--provider opencl] [--repeats 5] [--cpu-time] [MODEL...]

Each model starts with nothing cached, with a warm cache, and compiled with every cache empty, the driver's too. The
last two are fed a shape that was not compiled for. It exits with 1 if a target is missed: those two within 1.5 s of
onnxruntime, compiling nothing; a cold MiniLM or ResNet-50 within 15 s; a peak under twice the weights plus 400 MB.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gpuep
from benchmarks import models, sessions, zoo
from gpuep.model.load import load_model

MARGIN_SECONDS, COLD_SECONDS, SPARE_BYTES = 1.5, 15, 400e6
CACHES = ("GPUEP_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "MESA_SHADER_CACHE_DIR")
CHILD = """
import json, re, sys, time
import numpy as np
library, path, feed, provider = json.loads(sys.argv[1])
compiles = []
if library == "gpuep":
    from gpuep.providers.artifacts import on_compile
    on_compile.set(compiles.append)
session = __import__(library).InferenceSession(path, providers=[tuple(provider)])
session.run(None, dict(np.load(feed)))
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([time.time(), time.process_time(), peak, len(compiles)]))
"""


def image(name, *shape):
    return {name: np.random.default_rng(0).random(shape, np.float32)}


def phonemes(count):
    tokens = np.random.default_rng(0).integers(1, 100, (1, count))
    return {"input": tokens, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


def text(length):
    return models.Model("minilm").feed(1, length)


# Each gives the file, the feed to compile for, and the feed of the later starts.
CASES = {
    "minilm": lambda: (models.published("minilm"), text(12), text(20)),
    "resnet50": lambda: (models.published("resnet50"), *[models.Model("resnet50").feed(1)] * 2),
    "ocr-rec": lambda: (zoo.rapidocr("rec"), image("x", 1, 3, 48, 320), image("x", 1, 3, 48, 416)),
    "ocr-det": lambda: (zoo.rapidocr("det"), image("x", 1, 3, 320, 320), image("x", 1, 3, 352, 480)),
    "piper": lambda: (zoo.piper_voice(), phonemes(40), phonemes(47)),
}


def start(library, path, feed, provider, cache, cpu_time):
    """Seconds, peak bytes, and how often a compiler ran."""
    with tempfile.TemporaryDirectory() as empty:
        np.savez(Path(empty, "feed.npz"), **feed)
        environment = os.environ | {name: str(Path(cache or empty, name)) for name in CACHES}
        environment |= {"GPUEP_DEBUG": "", "ORT_DISABLE_TELEMETRY": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        command = [sys.executable, "-c", CHILD, json.dumps([library, str(path), f"{empty}/feed.npz", provider])]
        before = time.time()
        output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    answered, busy, peak, compiles = json.loads(output)
    return busy if cpu_time else answered - before, peak, compiles


def measure(name, provider, repeats, cpu_time):
    path, example, feed = CASES[name]()
    allowed = 2 * load_model(path).weight_bytes + SPARE_BYTES

    def median(library, path, provider, cache=None):
        seconds, peaks, compiles = zip(
            *(start(library, path, feed, provider, cache, cpu_time) for _ in range(repeats)), strict=True
        )
        return statistics.median(seconds), max(peaks), max(compiles)

    with tempfile.TemporaryDirectory() as folder:
        rows = {"onnxruntime": median("onnxruntime", path, (sessions.NUMPY, {}))}
        rows["nothing cached"] = start("gpuep", path, example, provider, folder, cpu_time)
        rows["warm cache"] = median("gpuep", path, provider, folder)
        options = gpuep.SessionOptions()
        options.add_provider(*provider)
        for label, embed in ("compiled", False), ("compiled, embedded", True):
            gpuep.ModelCompiler(options, path, embed, examples=[example]).compile_to_file(f"{folder}/model.onnx")
            rows[label] = median("gpuep", f"{folder}/model.onnx", provider)
    met = True
    for label, (seconds, peak, compiles) in rows.items():
        limit, fine = rows["onnxruntime"][0] + MARGIN_SECONDS, label == "onnxruntime"
        if label == "nothing cached":
            fine = peak < allowed and (seconds < COLD_SECONDS or name not in ("minilm", "resnet50"))
        elif not fine:
            fine = peak < allowed and seconds < limit and not compiles
        met &= fine
        cells = name, label, f"{seconds:.2f}", compiles, f"{peak / 1e6:.0f}", f"{allowed / 1e6:.0f}"
        print("|", " | ".join(map(str, cells)), "|", "" if fine else "missed", "|", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}; by default all but piper")
    parser.add_argument("--provider", default="opencl", choices=("opencl", "cuda"))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="processor time, for a machine that is not quiet")
    arguments = parser.parse_args()
    provider, names = sessions.best_provider(arguments.provider), arguments.models or list(CASES)[:-1]
    print("| Model | Start | Seconds | Compiles | Peak, MB | Allowed, MB | Target |\n" + "|---" * 7 + "|")
    results = [measure(name, provider, arguments.repeats, arguments.cpu_time) for name in names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
