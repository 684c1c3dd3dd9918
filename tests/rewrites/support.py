"""Runs a model, and shows the graph that the rewrites made of it."""

from collections import Counter
from unittest import mock

import numpy as np

import gpuep
from gpuep.ir import optimize
from gpuep.ir.graph import is_weight
from tests.text_models import as_written, feed_for

NUMPY = "CPUExecutionProvider"


class Rewritten:
    def __init__(self, content, feed, provider=NUMPY):
        graphs, last_pass = [], optimize.lower_precision

        def record(*arguments):
            graphs.append(last_pass(*arguments))
            return graphs[-1]

        with mock.patch.object(optimize, "lower_precision", record):
            self.outputs = gpuep.InferenceSession(content, providers=[provider]).run(None, feed)
        self.values = [value for graph in graphs for value in graph.values() if not is_weight(value)]
        self.count = Counter(value.operation for value in self.values)

    def all(self, operation):
        return [value for value in self.values if value.operation == operation]


def rewritten(content, tolerance=2e-5, feed=None, **sizes):
    """The rewritten graph, once its results are found equal to onnxruntime's for the model as it is written."""
    feed = feed_for(content, **sizes) | (feed or {})
    result = Rewritten(content, feed)
    for actual, expected in zip(result.outputs, as_written(content).run(None, feed), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
    return result
