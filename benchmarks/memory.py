"""Whether memory stays flat over many shapes: `python -m benchmarks.memory [PROVIDER...]`.

The first pass over the shapes is the warm-up. The exit status is 1 if memory grows after it.
"""

import argparse
import gc
import itertools
import mmap
import sys
from pathlib import Path

import numpy as np

import gpuep
from benchmarks.models import Model
from gpuep.providers.names import expand

SHAPES = list(itertools.product(range(1, 21), range(1, 51)))  # Batch and length: 1,000 in all.
PASSES = 10
MOST_HOST_GROWTH = 8 * 2**20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def measure(provider):
    model = Model("minilm", tiny=True)
    session = gpuep.InferenceSession(model.export(), providers=[provider])
    largest, random, samples = model.feed(*SHAPES[-1]), np.random.default_rng(0), []
    for number in range(PASSES):
        for turn, (batch, length) in enumerate(random.permutation(SHAPES)):
            feed = {name: array[:batch, :length] for name, array in largest.items()}
            if turn % 2:
                session.run(None, feed)
            else:
                session.run_with_ort_values(None, feed)[0].synchronize()
        gc.collect()
        device = sum(report.total + report.staging for report in session.memory_report().values())
        samples.append((resident_bytes(), device))
        process, device = np.divide(samples[-1], 2**20)
        print(
            f"{provider} after {(number + 1) * len(SHAPES):6,} runs: process {process:.1f} MiB, device {device:.2f} MiB"
        )
    host, device = np.max(samples[1:], axis=0) - samples[0]
    print(f"{provider} growth after warm-up: process {host / 2**20:.1f} MiB, device {device / 2**20:.2f} MiB")
    return host <= MOST_HOST_GROWTH and device <= 0.05 * samples[0][1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("providers", nargs="*", type=expand)
    providers = parser.parse_args().providers or gpuep.get_available_providers()
    return sum(not measure(provider) for provider in providers) > 0


if __name__ == "__main__":
    sys.exit(main())
