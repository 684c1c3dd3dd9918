"""How many launches each model plans for a described CUDA card. It compiles them, and needs no GPU."""

import argparse
from collections import Counter
from pathlib import Path

import gpuep
from benchmarks import measure
from benchmarks.models import EXPORTERS, NAMES, Model
from gpuep.runtime.explanation import Explanation

# For sm_90 in fp16, at batch 1 and 128 tokens.
MOST_LAUNCHES = {"minilm": 56, "bert": 108, "vit": 108, "resnet50": 60}


def explain(path: Path | bytes, feed: dict, target: str = "cuda:sm_90", **settings: str) -> Explanation:
    options = gpuep.SessionOptions()
    options.add_provider_for_devices([gpuep.get_virtual_device(target)], settings)
    return gpuep.InferenceSession(path, options).explain(feed)


def spilled_bytes(report: Explanation) -> int:
    return sum(kernel.spilled_bytes or 0 for kernel in report.kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--target", default="cuda:sm_90")
    parser.add_argument("--precision", default="fp16")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.models:
        for exporter in EXPORTERS:
            model = Model(name)
            report = explain(model.export(exporter), model.feed(), arguments.target, precision=arguments.precision)
            makers = Counter(kernel.library for kernel in report.kernels)
            counts = [report.launches, MOST_LAUNCHES.get(name, ""), makers["cuBLASLt"], makers["cuDNN"], makers[None]]
            rows.append([name, exporter, *map(str, (*counts, len(report.host_nodes), spilled_bytes(report)))])
    headings = ["Launches", "Goal (sm_90, fp16)", "cuBLASLt", "cuDNN", "Generated", "Host nodes", "Spilled bytes"]
    print(measure.table(["Model", "Exporter", *headings], rows))


if __name__ == "__main__":
    main()
