"""Recurrent layers, sorts, scans and scatters beside onnxruntime's, one operator at a time."""

import argparse
from functools import partial

import numpy as np

from benchmarks import measure, sessions
from tests.kernels.nodes import node_model


def cases() -> dict[str, tuple[bytes, dict[str, np.ndarray]]]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)

    def layer(op_type: str, steps: int, batch: int, units: int, directions: int = 1, **attributes):
        columns = {"LSTM": 4, "GRU": 3}[op_type] * units
        weights = [
            normal(directions, columns, units),
            normal(directions, columns, units),
            normal(directions, 2 * columns),
        ]
        inputs = [normal(steps, batch, units), *weights, None, normal(directions, batch, units)]
        direction = "bidirectional" if directions == 2 else "forward"
        return node_model(op_type, inputs, 2, constants=[1, 2, 3], hidden_size=units, direction=direction, **attributes)

    places = random.integers(0, 4096, (20000, 1))
    return {
        "LSTM, 1 step, batch 1, 128 units": layer("LSTM", 1, 1, 128),
        "LSTM, 1000 steps, batch 1, 128 units": layer("LSTM", 1000, 1, 128),
        "LSTM, 200 steps, batch 1, 512 units": layer("LSTM", 200, 1, 512),
        "LSTM both ways, 80 steps, batch 16, 256 units": layer("LSTM", 80, 16, 256, 2),
        "GRU, 500 steps, batch 4, 128 units": layer("GRU", 500, 4, 128, linear_before_reset=1),
        "TopK, 50 of 50000": node_model("TopK", [normal(1, 50000), [50]], 2, constants=[1]),
        "TopK, all of 50000": node_model("TopK", [normal(1, 50000), [50000]], 2, constants=[1]),
        "TopK, 2 of 16, 20000 rows": node_model("TopK", [normal(20000, 16), [2]], 2, constants=[1]),
        "CumSum, 1000000": node_model("CumSum", [np.abs(normal(1000000)).astype(np.float64), 0], constants=[1]),
        "ScatterND, 20000 rows of 64 added": node_model(
            "ScatterND", [normal(4096, 64), places, normal(20000, 64)], reduction="add"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", choices=sessions.PROVIDERS, default="opencl")
    provider = sessions.best_provider(parser.parse_args().provider)
    rows = []
    for name, (model, feeds) in cases().items():
        ours = partial(sessions.gpuep_session(model, provider).run, None, feeds)
        theirs = partial(sessions.onnxruntime_session(model, timed=True).run, None, feeds)
        measure.check(ours(), theirs())
        times = measure.interleave({"ours": ours, "theirs": theirs}, 3, 0.1)
        rows.append([name, *(f"{time:.3f}" for time in times.values()), f"{times['theirs'] / times['ours']:.2f}x"])
    print(measure.table(["case", "gpuep ms", "onnxruntime on the CPU ms", "speed"], rows))


if __name__ == "__main__":
    main()
