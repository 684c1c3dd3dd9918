"""Small models in ONNX's text form."""

import numpy as np
import onnx
import onnx.parser

import gpuep
from tests.support import relative_error


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def program(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23, "tests.cuda": 1]> model {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model.SerializeToString()


def assert_right(session, model, feed, tolerance=1e-4):
    expected = gpuep.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feed)
    for position, (actual, wanted) in enumerate(zip(session.run(None, feed), expected, strict=True)):
        assert relative_error(actual, wanted) < tolerance, position


def calls(session, feed):
    """The library calls of a run, as `explain` names them."""
    return sorted(f"{kernel.library} {kernel.name}" for kernel in session.explain(feed).kernels if kernel.library)


def notes(session, feed):
    return " ".join(kernel.note or "" for kernel in session.explain(feed).kernels)


# A call of each library. The convolution's shapes are exact, and the product's rows can be widened.
NETWORK = program(
    """(float[N, 8, 6, 6] x) => (float[N, 16] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, k)
        r = Relu(c)
        f = Flatten(r)
        y = MatMul(f, w)
    }""",
    k=normal(8, 8, 3, 3),
    w=normal(288, 16),
)


def images(count, seed=0):
    return {"x": normal(count, 8, 6, 6, seed=seed)}
