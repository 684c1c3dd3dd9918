"""gpuep on an NVIDIA GPU, against torch eager and torch.compile, and onnxruntime and TensorRT where installed.

With none of --models, --batches and --precisions, it runs a subset that takes a few minutes. Each case has its own
process, so that a crash costs only that case. Several are compiled at once, and then timed one at a time.
"""

import argparse
import faulthandler
import itertools
import json
import math
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.models import EXPORTERS, NAMES, Model


class Case(NamedTuple):
    model: str
    batch: int
    precision: str

    def __str__(self) -> str:
        return f"{self.model} batch {self.batch} {self.precision}"


MODELS = ["bert", "resnet50", "vit", "gpt2", "whisper"]
SUBSET = [*(Case(model, 1, "fp16") for model in MODELS), Case("bert", 1, "fp32")]
SUBSET += [Case("bert", 32, "fp16"), Case("resnet50", 32, "fp16")]
TORCH_MODES = ["eager", "reduce-overhead", "max-autotune"]
PATHS = {"on_device": "Inputs and outputs on the device", "host_to_host": "From host arrays to host arrays"}
SECONDS_TO_TIME_A_CASE = 8


def work(case: Case, arguments: argparse.Namespace, parent: Connection) -> None:
    """In the case's process: prepare and check every contender, wait for the device to be free, then time them."""
    faulthandler.enable()
    from benchmarks.contenders import Bench

    bench = Bench(Model(case.model, arguments.tiny), case.batch, case.precision, arguments.device, arguments.exporter)
    contenders, results = {}, {}
    for name, build in bench.builders(arguments.providers, arguments.torch):
        start = time.perf_counter()
        try:
            contender = build()
            results[name] = {"error": bench.error(contender), "prepare_seconds": time.perf_counter() - start}
            contenders[name] = contender
        except Exception as error:
            traceback.print_exc()
            results[name] = {"failure": f"{type(error).__name__}: {error}".splitlines()[0]}
        print(f"{case}, {name}: {results[name]}", file=sys.stderr, flush=True)
    parent.send("ready")
    parent.recv()

    runs = {(name, path): getattr(contender, path) for name, contender in contenders.items() for path in PATHS}
    for (name, path), median in measure.interleave(runs, rounds=3, seconds=0.1).items():
        results[name][f"{path}_ms"] = median
    parent.send({"device": bench.device_name(), **bench.floor(), "contenders": results})


def run_together(cases: list[Case], arguments: argparse.Namespace, deadline: float):
    """Yield each case's result."""
    context = multiprocessing.get_context("spawn")
    workers = []
    for case in cases:
        connection, other_end = context.Pipe()
        process = context.Process(target=work, args=(case, arguments, other_end))
        process.start()
        other_end.close()
        workers.append((case, process, connection))

    def receive(process, connection: Connection, until: float):
        """The worker's next message. If it has none in time it is ended, and the answer is why."""
        try:
            if connection.poll(None if until == math.inf else max(until - time.monotonic(), 0)):
                return connection.recv()
            failure = "ran out of time"
        except (EOFError, ConnectionError):
            process.join(5)
            failure = f"its process ended with status {process.exitcode}"
        process.kill()
        return {"failure": failure}

    ready_by = deadline - SECONDS_TO_TIME_A_CASE * len(cases)
    messages = [receive(process, connection, ready_by) for _, process, connection in workers]
    for (case, process, connection), message in zip(workers, messages, strict=True):
        if message == "ready":
            connection.send("time")
            message = receive(process, connection, deadline)
        process.kill()  # An orderly exit would overlap the next case's timing.
        process.join()
        yield {"case": str(case), **message}


def failures(results: list[dict]) -> list[str]:
    found = []
    for result in results:
        entries = {"not timed": result, **result.get("contenders", {})}
        found += [f"{result['case']}, {name}: {it['failure']}" for name, it in entries.items() if "failure" in it]
    return found


def report(results: list[dict]) -> str:
    timed = [result for result in results if "contenders" in result]
    names = list(dict.fromkeys(name for result in timed for name in result["contenders"]))
    ours = "gpuep cuda" if "gpuep cuda" in names else "gpuep opencl"
    groups = {
        "eager": ["torch eager"],
        "compiled": [f"torch {mode}" for mode in TORCH_MODES[1:]],
        "best peer": [name for name in names if not name.startswith("gpuep")],
    }
    sections = []
    for path, title in PATHS.items() if timed else ():
        rows = []
        for result in timed:
            times = {name: it[f"{path}_ms"] for name, it in result["contenders"].items() if "failure" not in it}
            row = [result["case"], f"{result['floor_ms']:.3f}"]
            row += [f"{times[name]:.3f}" if name in times else "-" for name in names]
            for group in groups.values():
                rivals = [times[name] for name in group if name in times]
                row.append(f"{min(rivals) / times[ours]:.2f}x" if rivals and ours in times else "-")
            rows.append(row)
        sections.append(f"{title}, median ms on {timed[0]['device']}. Above 1x, {ours} is ahead.")
        sections.append(measure.table(["case", "floor", *names, *(f"vs {group}" for group in groups)], rows))
    return "\n\n".join([*sections, *(f"FAILED {failure}" for failure in failures(results))])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES)
    parser.add_argument("--batches", nargs="+", type=int)
    parser.add_argument("--precisions", nargs="+", choices=measure.TOLERANCES)
    parser.add_argument("--providers", nargs="+", choices=["cuda", "opencl"], default=["cuda", "opencl"])
    parser.add_argument("--torch", nargs="+", choices=TORCH_MODES, default=TORCH_MODES[:2])
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    parser.add_argument("--jobs", type=int, help="cases compiled at once; each holds its models in GPU memory")
    parser.add_argument("--seconds", type=float, default=math.inf, help="give up on cases unfinished by then")
    parser.add_argument("--json", type=Path, help="also write the results here, after each case")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    parser.add_argument("--tiny", action="store_true", help="use the tiny version of each model")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    cases = SUBSET
    if arguments.models or arguments.batches or arguments.precisions:
        choices = arguments.models or MODELS, arguments.batches or [1, 32], arguments.precisions or measure.TOLERANCES
        cases = [Case(*choice) for choice in itertools.product(*choices)]
    cores = os.cpu_count() or 1
    # max-autotune chooses kernels by timing them, so it needs the GPU to itself while it compiles.
    jobs = arguments.jobs or (1 if "max-autotune" in arguments.torch else max(1, min(cores // 2, len(SUBSET))))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, cores // jobs)))

    results = []
    for start in range(0, len(cases), jobs):
        for result in run_together(cases[start : start + jobs], arguments, deadline):
            results.append(result)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    print(report(results))
    return 1 if failures(results) else 0


if __name__ == "__main__":
    sys.exit(main())
