"""Export seeded models ahead of time, and print where each file is."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.models import EXPORTERS, NAMES, Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="exports at once; one at full size takes up to 3 GB")
    arguments = parser.parse_args()
    models = [Model(name, arguments.tiny) for name in arguments.models]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for export in [pool.submit(model.export, exporter) for model in models for exporter in arguments.exporters]:
            print(export.result(), flush=True)


if __name__ == "__main__":
    main()
