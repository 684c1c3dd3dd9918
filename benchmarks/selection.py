"""How close MAX_PERFORMANCE ends to the fastest provider, and whether a second process reuses its verdict.

    python -m benchmarks.selection [CASE...]

The providers are timed afresh, after the verdict and apart from it. It exits with 1 if a case misses the target.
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
from benchmarks.models import Model, published

TARGET = 1.10
ROUNDS, BLOCK_SECONDS = 7, 0.3
# For each case: the model, whether it is the tiny version, the batch size and the length.
CASES = {
    "whisper-tiny": ("whisper", True, 1, 1),
    "gpt2-tiny": ("gpt2", True, 1, 8),
    "minilm-tiny": ("minilm", True, 1, 8),
    "resnet50-tiny": ("resnet50", True, 1, 1),
    "minilm-1x12": ("minilm", False, 1, 12),
    "minilm-1x128": ("minilm", False, 1, 128),
    "resnet50-1": ("resnet50", False, 1, 1),
    "minilm-8x128": ("minilm", False, 8, 128),
}


def latencies(sessions: list[gpuep.InferenceSession], feed: dict) -> list[float]:
    """Milliseconds a run: the median over blocks that take turns."""
    blocks = [[] for _ in sessions]
    for _ in range(ROUNDS):
        for session, medians in zip(sessions, blocks, strict=True):
            session.run(None, feed)
            stamps = [time.perf_counter()]
            while len(stamps) < 4 or stamps[-1] - stamps[0] < BLOCK_SECONDS:
                session.run(None, feed)
                stamps.append(time.perf_counter())
            medians.append(np.median(np.diff(stamps)) * 1e3)
    return [statistics.median(medians) for medians in blocks]


def second_process(path: Path, feed: dict, folder: str) -> dict:
    np.savez(file := Path(folder, "feed.npz"), **feed)
    command = [sys.executable, "-m", "gpuep", "run", path, "--input", file, "--policy", "MAX_PERFORMANCE", "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure(case: str, folder: str) -> bool:
    name, tiny, batch, length = CASES[case]
    model = Model(name, tiny)
    path, feed = model.export() if tiny else published(name), model.feed(batch, length)
    devices, sessions = gpuep.get_ep_devices(), []
    for device in devices:
        options = gpuep.SessionOptions()
        options.add_provider_for_devices([device], {})
        sessions.append(gpuep.InferenceSession(path, options))
        sessions[-1].run(None, feed)  # Fills the kernel cache, so that deciding below is mostly measuring.

    options = gpuep.SessionOptions()
    options.set_provider_selection_policy(gpuep.OrtExecutionProviderDevicePolicy.MAX_PERFORMANCE)
    automatic = gpuep.InferenceSession(path, options)
    start = time.perf_counter()
    automatic.run(None, feed)
    deciding = time.perf_counter() - start
    chosen = automatic.get_input_epdevices()[0]
    again = second_process(path, feed, folder)
    reused = again["provider"] == chosen.ep_name and "earlier run" in again["reason"]

    times = dict(zip(devices, latencies(sessions, feed), strict=True))
    ratio = times[chosen] / min(times.values())
    listed = ", ".join(f"{short(device)} {milliseconds:.3g}" for device, milliseconds in times.items())
    print(
        f"| {case} | {listed} | {short(chosen)} | {ratio:.2f} | {deciding:.1f} | {'yes' if reused else 'NO'} |",
        flush=True,
    )
    return ratio <= TARGET and reused


def short(device: gpuep.OrtEpDevice) -> str:
    return f"{device.ep_name.removesuffix('ExecutionProvider')}:{device.ep_options['device_id']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}")
    os.environ.pop("GPUEP_PROVIDER", None)
    print("| Case | ms a run | Chosen | Against the fastest | First run, s | Verdict reused |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUEP_CACHE_DIR"] = folder
        sys.exit(not all([measure(case, folder) for case in cases]))  # noqa: C419 - every case must run


if __name__ == "__main__":
    main()
