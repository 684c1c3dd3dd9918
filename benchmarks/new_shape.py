"""What MiniLM's first run at an unseen shape costs, after five others. The target is 1.5 warm runs plus 5 ms."""

import argparse
import os
import tempfile
from functools import partial

from benchmarks import measure, sessions
from benchmarks.models import Model, published

SEEN = [(1, 12), (1, 33), (2, 20), (4, 64), (8, 128)]
UNSEEN = [(1, 5), (1, 17), (2, 7), (3, 45), (1, 200), (5, 100), (16, 24), (6, 256)]
PROVIDERS = {"opencl": sessions.OPENCL, "cuda": sessions.CUDA, "numpy": sessions.NUMPY}


def time_unseen_shapes(provider: sessions.Provider) -> list[list[str]]:
    path, model = published("minilm"), Model("minilm")
    session = sessions.gpuep_session(path, provider)
    for shape in SEEN:
        session.run(None, model.feed(*shape))
    rows, answers = [], []
    for batch, length in UNSEEN:
        feed = model.feed(batch, length)
        run = partial(session.run, None, feed)
        first, warm = measure.milliseconds(run), measure.repeat(run, 0.3, at_least=5)
        allowed = 1.5 * warm + 5
        times = [f"{value:.2f}" for value in (first, warm, allowed)]
        rows.append([f"{batch}x{length}", *times, "met" if first <= allowed else "missed"])
        answers.append((feed, run()))
    # Checked last, because the oracle's threads would disturb a first run, which can be timed only once.
    oracle = sessions.onnxruntime_session(path)
    for feed, outputs in answers:
        measure.check(outputs, oracle.run(None, feed))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", choices=PROVIDERS, default="opencl")
    name = PROVIDERS[parser.parse_args().provider]
    # Kernels cached by an earlier run would hide a compile.
    with tempfile.TemporaryDirectory() as os.environ["GPUEP_CACHE_DIR"]:
        provider = sessions.find_provider(name, on_gpu=True) or sessions.require_provider(name, on_gpu=False)
        rows = time_unseen_shapes(provider)
    print(measure.table(["shape", "first ms", "warm ms", "allowed ms", "target"], rows))


if __name__ == "__main__":
    main()
