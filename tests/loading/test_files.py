"""Model files as people really have them."""

import io
import mmap
import os
import pickle
import random
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpuep
from gpuep.model.load import load_model
from tests.loading.models import W, X, check_layer, holding, layer, save_external, session

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 90387606\n"


def archive(member):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr(member, b"\x80\x02}.")
    return content.getvalue()


NOT_MODELS = {
    "is empty": b"",
    "git lfs pull": POINTER,
    "web page": b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "is text": b'{"error": "Entry not found"}\n',
    "truncated: it has 20,000 bytes of at least 40,": layer().SerializeToString()[:20_000],
    r"\.ort format": b"\x14\0\0\0ORTM" + bytes(100),
    "PyTorch file.*torch.onnx.export": archive("model/data.pkl"),
    "pickle": pickle.dumps({"weight": 1}, protocol=2),
    "archive": archive("model.onnx"),
    "safetensors": (20).to_bytes(8, "little") + b'{"__metadata__": {}}',
    "GGUF": b"GGUF\3\0\0\0",
    "not an ONNX model": bytes(1000),
}


@pytest.mark.parametrize("words", NOT_MODELS)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, words):
    (tmp_path / "model.onnx").write_bytes(NOT_MODELS[words])
    with pytest.raises(gpuep.InvalidProtobuf, match=f"model.onnx .*{words}"):
        session(tmp_path / "model.onnx")
    with pytest.raises(gpuep.InvalidProtobuf, match=words):
        session(NOT_MODELS[words])


def test_a_model_is_not_mistaken_for_another_format():
    model = layer()
    model.producer_name = "ORTModule"
    assert model.SerializeToString()[4:8] == b"ORTM"
    check_layer(session(model.SerializeToString()))


def test_paths_that_lead_to_no_file(tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "model.onnx").touch()
    (tmp_path / "link").symlink_to("blob")
    os.mkfifo(tmp_path / "pipe")
    cases = {"gone": "no model file", ".": "folder.*onnx/model.onnx", "link": "link to blob", "pipe": "regular"}
    for name, words in (cases | {"a\0b": "Cannot open", "a" * 5000: "Cannot open"}).items():
        with pytest.raises(gpuep.NoSuchFile, match=words):
            session(tmp_path / name)
    with pytest.raises(TypeError, match="not int"):
        session(3)


def test_every_truncation_and_random_damage_is_an_error_or_a_model():
    content, generator = layer().SerializeToString(), random.Random(0)
    structure = [*range(60), *range(len(content) - 90, len(content) - 12)]  # Round the weight, up to the opsets.
    for size in structure[:-5]:
        with pytest.raises(gpuep.GpuepError):
            load_model(content[:size])
    refused = 0
    for _ in range(1500):
        damaged = bytearray(content)
        damaged[generator.choice(structure)] = generator.randrange(256)
        try:
            load_model(damaged)
        except gpuep.GpuepError:
            refused += 1
    assert refused > 750


@pytest.mark.parametrize("offset", [0, 3])
def test_external_data_under_a_path_with_spaces_and_accents(tmp_path, monkeypatch, offset):
    (folder := tmp_path / "mes modèles").mkdir()
    save_external(folder / "été 1.onnx", "poids à part", offset, folder / "poids à part")
    monkeypatch.chdir(tmp_path)
    check_layer(session("mes modèles/été 1.onnx"))


def test_the_links_of_a_download_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    save_external(blobs / "1a2b", "model.onnx_data", data=blobs / "3c4d")
    (snapshot / "model.onnx").symlink_to("../../blobs/1a2b")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/3c4d")
    check_layer(session(snapshot / "model.onnx"))


def test_a_link_to_a_model_finds_the_data_beside_its_target(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "current.onnx").symlink_to(save_external(tmp_path / "store" / "model.onnx"))
    check_layer(session(tmp_path / "current.onnx"))


@pytest.mark.parametrize(
    "location", ["../other", "..\\other", "a/../../other", "{other}", "C:other", "link", "up/other"]
)
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(other := tmp_path / "other")
    (folder / "up").symlink_to(tmp_path)
    with pytest.raises(gpuep.InvalidGraph, match="outside the model's folder"):
        session(save_external(folder / "model.onnx", location.format(other=other), data=other))


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (None, gpuep.NoSuchFile, "weights.bin. Download or copy it along with the model"),
        (bytes(100), gpuep.InvalidProtobuf, "weights.bin is truncated: it has 100 bytes of at least 40,000"),
        (POINTER, gpuep.InvalidProtobuf, "weights.bin is a Git LFS pointer"),
    ],
)
def test_missing_or_short_external_data(tmp_path, content, error, words):
    path, data = save_external(tmp_path / "model.onnx"), tmp_path / "weights.bin"
    data.unlink() if content is None else data.write_bytes(content)
    with pytest.raises(error, match=words):
        session(path)


def test_external_data_needs_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gpuep.InvalidArgument, match="Pass the model's path"):
        session(save_external(tmp_path / "model.onnx").read_bytes())


def test_external_data_past_four_gigabytes(tmp_path):
    model = onnx.load(save_external(tmp_path / "model.onnx"), load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == "offset").value = str(2**32 + 8)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with open(tmp_path / "weights.bin", "wb") as sparse_file:
        sparse_file.seek(2**32 + 8)
        sparse_file.write(W.tobytes())
    check_layer(session(tmp_path / "model.onnx"))


@pytest.mark.parametrize("content", [b"", bytes(50_000)], ids=["truncated", "overwritten"])
def test_a_session_outlives_its_files(tmp_path, content):
    onnx.save(layer(), tmp_path / "inline.onnx")
    sessions = session(tmp_path / "inline.onnx"), session(save_external(tmp_path / "external.onnx"))
    for path in tmp_path.iterdir():
        path.write_bytes(content)
    for each in sessions:
        check_layer(each)


def test_read_only_external_data_is_mapped(tmp_path, monkeypatch):
    path = save_external(tmp_path / "model.onnx")
    (tmp_path / "weights.bin").chmod(0o444)
    monkeypatch.setattr(os, "access", lambda *_: False)  # As for anyone but root.
    assert isinstance(load_model(path).initializers["w"].base.base.obj, mmap.mmap)
    loaded = session(path)
    (tmp_path / "weights.bin").unlink()
    check_layer(loaded)


def test_loading_and_the_digest_hold_the_weights_once(tmp_path):
    weight = np.ones(2**22, np.float32)
    onnx.save(holding(numpy_helper.from_array(weight, "w")), tmp_path / "model.onnx")
    load_model(layer())  # Imports.
    tracemalloc.start()
    try:
        model = load_model(tmp_path / "model.onnx")
        model.digest()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * weight.nbytes and model.initializers["w"].flags.aligned


def test_the_digest_follows_weights_and_graph_but_not_storage(tmp_path):
    other_weight, other_graph = layer(), layer()
    other_weight.graph.initializer[0].CopyFrom(numpy_helper.from_array(W.T, "w"))
    other_graph.graph.node[0].op_type = "Gemm"
    same = {load_model(each).digest() for each in (layer(), layer().SerializeToString(), save_external(tmp_path / "m"))}
    assert len(same) == 1
    assert len(same | {load_model(each).digest() for each in (other_weight, other_graph)}) == 3


@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool, ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize("size", [0, 7, 70_001])
@pytest.mark.parametrize("raw", [False, True])
def test_every_encoding_of_a_tensor(dtype, size, raw):
    array = (np.arange(size) % 3).astype(dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array, raw=raw)
    loaded = load_model(holding(tensor).SerializeToString()).initializers["w"]
    assert loaded.dtype == dtype and loaded.tobytes() == array.tobytes()


@pytest.mark.parametrize("dims", [[100, 101], [-1, 100], [2**62, 2**62]])
def test_a_tensor_that_does_not_fit_its_shape(dims):
    model = layer()
    model.graph.initializer[0].dims[:] = dims
    for source in (model, model.SerializeToString()):
        with pytest.raises(gpuep.InvalidGraph, match=r"Tensor 'w' .* is damaged"):
            session(source)


@pytest.mark.parametrize(
    ("feed", "words"),
    [
        ({"xx": X}, "no input 'xx'. Did you mean 'x'"),
        ({}, "lacks the required input 'x'"),
        ({"x": X.astype(np.float64)}, "'x'.* was fed float64, but needs float32"),
        ({"x": X[:, :9]}, "'x'.* 9 instead of 100 on axis 1"),
        ({"x": X[0]}, "'x'.* rank 1 instead of 2"),
    ],
)
def test_a_wrong_feed(feed, words):
    loaded = session(layer())
    with pytest.raises(gpuep.InvalidArgument, match=words):
        loaded.run(None, feed)
    check_layer(loaded)
