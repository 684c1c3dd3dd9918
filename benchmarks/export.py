"""Export seeded models ahead of time, and print where each file is."""

import argparse

from benchmarks.models import EXPORTERS, NAMES, Model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.models:
        for exporter in arguments.exporters:
            print(Model(name, arguments.tiny).export(exporter), flush=True)


if __name__ == "__main__":
    main()
