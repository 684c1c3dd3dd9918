"""Peak memory and time from a model's path to its first answer, each in a new process.

    python -m benchmarks.loading [--provider NAME] [--load-only] MODEL...

It exits with 1 if the peak passes twice the weights plus 400 MB. A card's own memory is not counted; PoCL's is.
"""

import argparse
import subprocess
import sys

CHILD = """
import resource, sys, time
start = time.perf_counter()
import gpuep
from gpuep.model.load import load_model
path, provider = sys.argv[1:]
if provider:
    session = gpuep.InferenceSession(path, providers=[provider])
    session.run(None, session.example_feed())
model = session._opened().model if provider else load_model(path)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, model.weight_bytes)
"""


def measure(path: str, provider: str) -> bool:
    finished = subprocess.run([sys.executable, "-c", CHILD, path, provider], check=True, stdout=subprocess.PIPE)
    seconds, peak, weights = map(float, finished.stdout.split())
    allowed = 2 * weights + 400e6
    print(f"| {path} | {weights / 1e6:.0f} | {peak / 1e6:.0f} | {allowed / 1e6:.0f} | {seconds:.2f} |", flush=True)
    return peak < allowed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--provider", default="OpenCLExecutionProvider")
    parser.add_argument("--load-only", action="store_true", help="read the model, and neither compile nor run it")
    arguments = parser.parse_args()
    provider = "" if arguments.load_only else arguments.provider
    print("| Model | Weights, MB | Peak, MB | Allowed, MB | Seconds |\n" + "|---" * 5 + "|")
    sys.exit(not all([measure(path, provider) for path in arguments.models]))  # noqa: C419 - every model must run


if __name__ == "__main__":
    main()
