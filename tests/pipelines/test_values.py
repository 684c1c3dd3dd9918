"""OrtValue, copy_tensors and exchange on the host."""

import gc
import itertools
import weakref

import ml_dtypes
import numpy as np
import pytest

import gpuep
from gpuep import OrtValue
from tests.pipelines.helpers import LAYER, assert_layer, needs_device, on, open_session, place, rows
from tests.selection.helpers import CPU, parse


def ep_device(provider):
    name, number = provider[0], str(place(provider)[1])
    return next(one for one in gpuep.get_ep_devices() if (one.ep_name, one.ep_options["device_id"]) == (name, number))


@pytest.mark.parametrize(
    ("array", "kind", "code"),
    [
        (rows(3)[:, ::2], "float", 1),
        (np.array(True), "bool", 9),
        (np.zeros((2, 0), np.int64), "int64", 7),
        (np.arange(5).astype(ml_dtypes.bfloat16), "bfloat16", 16),
    ],
)
def test_a_value_describes_itself_and_comes_back_unchanged(provider, array, kind, code):
    value = on(provider, array)
    assert (value.shape(), value.data_type(), value.element_type()) == (list(array.shape), f"tensor({kind})", code)
    assert (value.device_name(), value.tensor_size_in_bytes()) == (place(provider)[0], array.nbytes)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    np.testing.assert_array_equal(value.numpy(), array, strict=True)


def test_a_cpu_value_shares_memory():
    array = rows(2)
    value = OrtValue.ortvalue_from_numpy(array)
    value.update_inplace(rows(2, seed=1))
    np.testing.assert_array_equal(array, rows(2, seed=1))
    assert value.data_ptr() == array.ctypes.data == value.numpy().ctypes.data == np.from_dlpack(value).ctypes.data


def test_copy_tensors_serves_every_pair_of_memories(provider):
    device = ep_device(provider)
    infos = [None, *(device.memory_info(kind) for kind in gpuep.OrtDeviceMemoryType)]
    streams = [None] if provider[0] == CPU else [None, device.create_sync_stream()]
    for seed, (here, there, stream) in enumerate(itertools.product(infos, infos, streams)):
        source, target = (OrtValue.ortvalue_from_shape_and_type([3, 64], 1, memory_info=one) for one in (here, there))
        source.update_inplace(rows(3, seed))
        gpuep.copy_tensors([source], [target], stream)
        source.update_inplace(rows(3, 99))  # It must wait for the copy.
        np.testing.assert_array_equal(target.numpy(), rows(3, seed))


def test_a_value_on_a_device_feeds_numpy_too(provider):
    needs_device(provider)
    assert_layer(open_session(LAYER, (CPU, {})).run(None, {"x": on(provider, rows(2))})[0], rows(2))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda value: value.update_inplace(np.zeros((2, 64))), "shape and type must be the same"),
        (lambda value: value.update_inplace(rows(3)), "shape and type must be the same"),
        (lambda value: gpuep.copy_tensors([value], []), "one destination for each source"),
        (lambda value: OrtValue.ortvalue_from_numpy(np.array(["a"])), "holds numbers"),
        (lambda value: OrtValue.ortvalue_from_numpy(rows(1), "tpu"), "Unknown device type 'tpu'"),
        (lambda value: OrtValue.ortvalue_from_numpy(rows(1), "opencl", 99), "no device opencl:99"),
        (lambda value: OrtValue.ortvalue_from_shape_and_type([-1], np.float32), "negative"),
        (lambda value: OrtValue.ortvalue_from_shape_and_type([1], 999), "type numbers"),
    ],
)
def test_mistakes_are_runtime_errors_that_name_the_cause(provider, mistake, words):
    with pytest.raises(RuntimeError, match=words):
        mistake(on(provider, rows(2)))


def test_torch_shares_host_memory_both_ways_even_in_bfloat16():
    import torch

    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    value = OrtValue.from_dlpack(tensor)
    np.testing.assert_array_equal(value.numpy(), np.arange(6).reshape(2, 3).T.astype(ml_dtypes.bfloat16), strict=True)
    back = torch.from_dlpack(value)
    assert (back.data_ptr(), back.dtype, back.stride()) == (tensor.data_ptr(), torch.bfloat16, tensor.stride())


def test_dlpack_keeps_memory_alive_and_then_lets_it_go():
    array = np.arange(4.0)
    alive = weakref.ref(array)
    view = np.from_dlpack(OrtValue.ortvalue_from_numpy(array))
    del array
    assert alive() is not None and view.tolist() == [0, 1, 2, 3]
    del view
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("string[n]", ["a", b"b\xc3\xa9"], np.array(["a", "bé"], object)),
        ("string[n]", np.array(["a"]), np.array(["a"], object)),
        ("seq(float[n])", ([1, 2], np.ones(1, "f")), [np.array([1, 2], "f"), np.ones(1, "f")]),
        ("optional(float[n])", [1], np.ones(1, "f")),
        ("optional(float[n])", None, None),
    ],
)
def test_feeds_that_are_not_numeric_tensors(kind, value, expected):
    session = open_session(parse(f"echo ({kind} x) => ({kind} y) {{ y = Identity(x) }}"), (CPU, {}))
    (wrapped,) = session.run_with_ort_values(None, {"x": value})
    assert (wrapped.is_tensor_sequence(), wrapped.has_value()) == (kind.startswith("seq"), value is not None)
    for result in wrapped.numpy(), session.run(None, {"x": wrapped})[0]:
        np.testing.assert_equal(result, expected)


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("string[n]", ["a", 1], "1, which is no string"),
        ("seq(float[n])", np.ones(2, "f"), "needs a list"),
        ("seq(float[n])", [np.ones(2)], "fed float64"),
        ("map(int64, float)", [1], "needs a dict"),
        ("map(int64, float)", {"a": 1.0}, "needs int64"),
    ],
)
def test_such_feeds_are_checked(kind, value, words):
    session = open_session(parse(f"echo ({kind} x) => ({kind} y) {{ y = Identity(x) }}"), (CPU, {}))
    with pytest.raises(gpuep.InvalidArgument, match=words):
        session.run(None, {"x": value})
