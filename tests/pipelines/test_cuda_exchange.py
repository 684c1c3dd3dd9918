"""Stream ordering and exchange on CUDA: with real CuPy and torch on a card, and with stand-ins on the test double."""

import numpy as np
import pytest

import gpuep
from examples import chain
from tests.cuda.double import CUDA, card, cuda, session_on_cuda  # noqa: F401
from tests.pipelines import neighbours
from tests.pipelines.helpers import LAYER, LOOKUP, assert_layer, deferring, rows
from tests.selection.helpers import CPU, WEIGHT

ON_CARD = [pytest.param(name, marks=pytest.mark.card) for name in ("card-cupy", "card-torch")]


@pytest.fixture(params=["cupy", "torch", "numba", *ON_CARD])
def library(request, monkeypatch):
    if not request.param.startswith("card-"):
        found = neighbours.StandIn(request.getfixturevalue("card"), request.param, monkeypatch)
    elif CUDA not in gpuep.get_available_providers():
        pytest.skip("needs a CUDA device")
    elif request.param == "card-cupy":
        found = neighbours.CuPy()
    elif pytest.importorskip("torch").cuda.is_available():
        found = neighbours.Torch()
    else:
        pytest.skip("needs torch for CUDA")
    with found:
        yield found


def warm(feed, **options):
    """Compiling, choosing among kernels and capturing may wait for the device."""
    session = session_on_cuda(LAYER, **options)
    for _ in range(4):
        session.run_with_ort_values(None, {"x": feed})[0].synchronize()
    return session


def test_memory_is_shared_both_ways(library):
    x = library.array(rows(5))
    assert gpuep.OrtValue.from_dlpack(x).data_ptr() == library.address(x)
    (y,) = session_on_cuda(LAYER).run_with_ort_values(None, {"x": x})
    taken = library.take(y)
    assert_layer(library.read(taken), rows(5))
    assert library.address(taken) == y.data_ptr()


# On the double the stream that is waited for goes first, and each order exposes another missing wait.
@pytest.mark.parametrize(("same_stream", "gpuep_first"), [(False, False), (False, True), (True, False)])
def test_an_input_is_read_when_it_is_ready_and_the_host_does_not_wait(library, same_stream, gpuep_first):
    x, real, later = (library.array(rows(5, seed)) for seed in range(3))
    session = warm(x, **({"user_compute_stream": library.handle} if same_stream else {}))
    library.lag()
    library.assign(x, real)
    (y,) = session.run_with_ort_values(None, {"x": x})
    library.assign(x, later)  # This must not overtake the run.
    taken = library.take(y)
    assert library.is_behind()
    if gpuep_first:
        y.synchronize()
    assert_layer(library.read(taken), rows(5, seed=1))


@pytest.mark.parametrize("gpuep_first", [False, True])
def test_a_run_writes_into_the_librarys_array_in_its_turn(library, gpuep_first):
    x, y, earlier = (library.array(rows(5, seed)) for seed in range(3))
    session = warm(x)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", gpuep.OrtValue.ortvalue_from_numpy(rows(5), "cuda"))
    binding.bind_ortvalue_output("y", y)
    library.lag()
    library.assign(earlier, y)
    session.run_with_iobinding(binding)
    assert library.is_behind()
    if gpuep_first:
        binding.synchronize_outputs()
    assert_layer(library.read(y), rows(5))
    np.testing.assert_array_equal(library.read(earlier), rows(5, seed=1))


def test_an_output_that_the_library_still_reads_is_not_used_again(library):
    kept = library.array(rows(5))
    session = warm(kept)
    taken = library.take(session.run_with_ort_values(None, {"x": rows(5, seed=1)})[0])
    library.lag()
    library.assign(kept, taken)
    del taken
    for _ in range(2):
        session.run_with_ort_values(None, {"x": rows(5, seed=2)})[0].synchronize()
    assert_layer(library.read(kept), rows(5, seed=1))


def test_raw_pointers_on_the_callers_stream(library):
    x, y, real = (library.array(rows(5, seed)) for seed in range(3))
    session = warm(x, user_compute_stream=library.handle)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [5, 64], library.address(x))
    binding.bind_output("y", "cuda", 0, np.float32, [5, 64], library.address(y))
    library.lag()
    library.assign(x, real)
    session.run_with_iobinding(binding, deferring())
    assert library.is_behind()
    session.run_with_iobinding(binding)
    assert not library.is_behind()
    assert_layer(library.read(y), rows(5, seed=2))


@pytest.mark.parametrize("same_stream", [False, True])
def test_the_callers_capture_is_refused_and_survives(library, same_stream):
    x = library.array(rows(5))
    session = warm(x, **({"user_compute_stream": library.handle} if same_stream else {}))

    before = session.memory_report()

    def attempt():
        with pytest.raises(gpuep.InvalidArgument, match="capturing a graph"):
            session.run_with_ort_values(None, {"x": rows(5) if same_stream else x})

    library.capture(attempt)
    assert session.memory_report() == before, "allocating or freeing would spoil a real capture"
    assert_layer(session.run(None, {"x": x})[0], rows(5))


def test_host_feeds_of_runs_that_nobody_waits_for_do_not_overwrite_each_other(cuda):  # noqa: F811
    session, buffer, results = session_on_cuda(LOOKUP), np.zeros(3, np.int64), []
    for row in range(64):
        buffer[...] = row
        results += session.run_with_ort_values(None, {"i": buffer[: 2 + row % 2]}, deferring())
    for row, value in enumerate(results):
        np.testing.assert_array_equal(value.numpy(), WEIGHT[[row] * (2 + row % 2)])


def test_the_chain_at_the_drivers_boundary(card):  # noqa: F811
    frames = np.random.default_rng(2).integers(0, 256, (3, 12, 12, 3), np.uint8)
    sessions = [session_on_cuda(model) for model in chain.models()]
    for _ in range(4):
        chain.classify(sessions, frames[::-1])
    card.counts.clear()
    labels, confidences = chain.classify(sessions, frames)
    counted = [card.counts[name] for name in ("uploads", "downloads", "allocations", "pinned_allocations")]
    assert counted == [1, 2, 0, 0]
    expected = chain.classify([gpuep.InferenceSession(model, providers=[CPU]) for model in chain.models()], frames)
    np.testing.assert_array_equal(labels, expected[0])
    np.testing.assert_allclose(confidences, expected[1], rtol=1e-5)
