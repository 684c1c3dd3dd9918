"""A small model, and ways to compile and start it."""

from contextlib import contextmanager

import numpy as np

import gpuep
from gpuep.providers.artifacts import on_compile
from tests.selection.helpers import OPENCL, options_with, parse

WEIGHT = (np.arange(32 * 24, dtype=np.float32).reshape(32, 24) % 7 - 3) / 16
EXAMPLES = [{"x": (3, 32)}]


def layer(weight=WEIGHT):
    return parse("layer (float[rows, 32] x) => (float[rows, 24] y) { p = MatMul(x, w) y = Tanh(p) }", w=weight)


def options_for(provider=(OPENCL, {}), **config):
    """A config key is given with two underscores for its dot."""
    options = options_with(config={key.replace("__", "."): value for key, value in config.items()})
    if provider:
        options.add_provider(*provider)
    return options


def compile_layer(path, provider=(OPENCL, {}), **arguments):
    compiler = gpuep.ModelCompiler(options_for(provider), layer(), examples=EXAMPLES, **arguments)
    compiler.compile_to_file(path)
    return compiler.written_files


def check(session, rows=3, weight=WEIGHT):
    x = np.random.default_rng(rows).standard_normal((rows, 32), np.float32)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.tanh(x @ weight), atol=1e-5)


@contextmanager
def compilations():
    """Yields a list with an entry for each time that a device's compiler starts."""
    started = []
    token = on_compile.set(started.append)
    try:
        yield started
    finally:
        on_compile.reset(token)
