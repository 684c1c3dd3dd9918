"""gpuep's OpenCL provider on the processor, against onnxruntime and OpenVINO, in float32.

Every runtime gets the same file, with its dynamic axes, and its own default number of threads.
"""

import argparse
import statistics
from functools import cache, partial
from importlib.metadata import version

from benchmarks import measure, sessions
from benchmarks.models import Model, published

CASES = {
    "minilm-1x12": ("minilm", 1, 12),
    "minilm-8x128": ("minilm", 8, 128),
    "resnet50-1": ("resnet50", 1),
    "resnet50-4": ("resnet50", 4),
}
PEERS = ("onnxruntime", "openvino")
PROVIDERS = {"opencl": sessions.OPENCL, "numpy": sessions.NUMPY}


@cache
def load(runtime: str, model: str):
    path = published(model)
    if runtime == "openvino":
        return sessions.openvino_function(path)
    if runtime == "onnxruntime":
        return partial(sessions.onnxruntime_session(path).run, None)
    return partial(sessions.gpuep_session(path, sessions.require_provider(PROVIDERS[runtime], on_gpu=False)).run, None)


def time_case(case: str, runtimes: list[str], rounds: int, seconds: float) -> dict[str, float]:
    model, *shape = CASES[case]
    feed = Model(model).feed(*shape)
    runs = {runtime: partial(load(runtime, model), feed) for runtime in runtimes}
    expected = runs["onnxruntime"]()
    for runtime, run in runs.items():
        print(f"{case} on {runtime}: relative error ", end="", flush=True)
        print(f"{measure.check(run(), expected):.1e}")
    return measure.interleave(runs, rounds, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--providers", nargs="+", choices=PROVIDERS, default=["opencl"])
    parser.add_argument("--rounds", type=int, default=7, help="turns that each runtime takes")
    parser.add_argument("--seconds", type=float, default=0.5, help="length of a turn")
    arguments = parser.parse_args()

    runtimes = [*arguments.providers, *PEERS]
    ratios = {provider: [] for provider in arguments.providers}
    rows = []
    for case in arguments.cases:
        times = time_case(case, runtimes, arguments.rounds, arguments.seconds)
        for provider, values in ratios.items():
            values.append(min(times[peer] for peer in PEERS) / times[provider])
        rows.append([case, *(f"{times[name]:.2f}" for name in runtimes), *(f"{v[-1]:.2f}x" for v in ratios.values())])
    means = [f"{statistics.geometric_mean(values):.2f}x" for values in ratios.values()]
    rows.append(["geometric mean", *[""] * len(runtimes), *means])

    print("\n" + ", ".join(f"{name} {version(name)}" for name in ("gpuep", *PEERS)))
    print("Median of warm runs. Speed is relative to the faster peer: above 1x, gpuep is ahead.\n")
    print(measure.table(["case", *(f"{name} ms" for name in runtimes), *(f"{name} speed" for name in ratios)], rows))


if __name__ == "__main__":
    main()
