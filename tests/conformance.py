"""Run ONNX's node tests on one provider and report the figures: `python -m tests.conformance opencl [PATTERN]`."""

import argparse
import logging
import re
import sys
import warnings

import onnx

from tests import onnx_nodes
from tests.conftest import NUMPY, providers


def is_numeric(case):
    """Whether a case takes and gives only tensors of numbers."""
    graph = case.model.graph
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    return all(each not in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING) for each in types)


def share(part, whole):
    return f"{len(part)} of {len(whole)} ({len(part) / max(len(whole), 1):.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("provider", choices=providers())
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    arguments = parser.parse_args()
    provider = providers()[arguments.provider]
    known = onnx_nodes.known_failures(provider[0])
    cases = {name: case for name, case in onnx_nodes.cases().items() if re.search(arguments.pattern, name)}
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    passed, on_host = [], {}
    for name, case in cases.items():
        try:
            prepared = onnx_nodes.prepare(case, provider)
            onnx_nodes.check(case, prepared)
            explanation = prepared.session.explain(prepared.feed(onnx_nodes.arrays(case.data_sets[0][0])))
        except Exception as error:  # A refusal is a failure too.
            cause = known.get(name) or f"UNEXPECTED {type(error).__name__}: {' '.join(str(error).split())[:240]}"
            print(f"failed   {name}: {cause}", flush=True)
            continue
        passed.append(name)
        if name in known:
            print(f"passed   {name}: UNEXPECTED, it is listed as a failure", flush=True)
        if explanation.host_nodes:
            on_host[name] = {each.reason for each in explanation.placements if each.node in explanation.host_nodes}
            if provider[0] != NUMPY and is_numeric(case):
                print(f"on host  {name}: {'; '.join(sorted(on_host[name]))}", flush=True)

    print(f"\nonnx {onnx.__version__} on {arguments.provider}\npassed: {share(passed, cases)}")
    if provider[0] != NUMPY:
        numeric = [name for name, case in cases.items() if is_numeric(case)]
        on_device = set(numeric).intersection(passed).difference(on_host)
        print(f"numeric cases passed wholly on the device: {share(on_device, numeric)}")
    borrowed = [name for name, reasons in on_host.items() if any("onnx.reference" in reason for reason in reasons)]
    print(f"used onnx.reference: {share(borrowed, cases)}")
    return int(set(passed) != set(cases).difference(known))


if __name__ == "__main__":
    sys.exit(main())
