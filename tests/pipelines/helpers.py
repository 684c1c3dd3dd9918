"""Models and instruments for the pipeline tests. Each model compiles once a provider, so they are few."""

from collections import Counter

import numpy as np
import pytest

import gpuep
from tests.selection.helpers import CPU, WEIGHT, layer, parse

LAYER = layer()
LOOKUP = parse("lookup (int64[n] i) => (float[n, 64] y) { y = Gather(w, i) }", w=WEIGHT)
# The first stage writes y, and the second, which waits for a size, reads x again.
STAGED = parse("""staged (float[n] x) => (float[n] y, float[1, m] kept) {
    y = Neg(x)
    where = NonZero(y)
    kept = Gather(x, where)
}""")


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 64), np.float32)


def assert_layer(y, x, times=1):
    expected = np.asarray(x, np.float64)
    for _ in range(times):
        expected = expected @ WEIGHT + expected
    np.testing.assert_allclose(np.asarray(y), expected, atol=1e-5 * np.abs(expected).max())


def open_session(model, provider, config=None, **options):
    settings = gpuep.SessionOptions()
    for key, value in (config or {}).items():
        settings.add_session_config_entry(key, value)
    return gpuep.InferenceSession(model, settings, providers=[(provider[0], provider[1] | options)])


def place(provider):
    """The device type and id, as OrtValue and IOBinding take them."""
    return provider[0].removesuffix("ExecutionProvider").lower(), int(provider[1].get("device_id", 0))


def on(provider, array):
    return gpuep.OrtValue.ortvalue_from_numpy(array, *place(provider))


def needs_device(provider):
    if provider[0] == CPU:
        pytest.skip("numpy has no memory of its own")


def deferring():
    options = gpuep.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def count_driver_calls(monkeypatch, session):
    """Counts, from now on, each call of the device contract that allocates, crosses to the host or waits."""
    calls = Counter()
    device = session._opened().device
    stream = device.new_stream()
    watched = {
        type(device): ["allocate"],
        type(stream): ["upload", "download", "synchronize"],
        type(stream.record()): ["synchronize"],
    }

    def counted(name, original):
        def call(*arguments, **keywords):
            calls[name] += 1
            return original(*arguments, **keywords)

        return call

    for kind, names in watched.items():
        for name in names:
            monkeypatch.setattr(kind, name, counted(name, getattr(kind, name)))
    return calls
