"""ModelCompiler, the `ep.context_*` entries and `gpuep compile`."""

import json
import pickle
import shutil

import numpy as np
import onnx
import pytest

import gpuep
from gpuep import cli
from gpuep.providers import compiled as compiling
from tests.compiling.helpers import EXAMPLES, WEIGHT, check, compilations, compile_layer, layer, options_for
from tests.cuda.double import CUDA, card  # noqa: F401
from tests.selection.helpers import CPU, OPENCL, parse

Flags = gpuep.OrtCompileApiFlags


def compiler(source=None, provider=(OPENCL, {}), **arguments):
    return gpuep.ModelCompiler(options_for(provider), source or layer(), examples=EXAMPLES, **arguments)


def strict(model, **config):
    return gpuep.InferenceSession(model, options_for(None, session__disable_model_compile="1", **config))


@pytest.mark.parametrize("embed", [False, True])
def test_a_compiled_model_neither_plans_nor_compiles(provider, embed, tmp_path, monkeypatch):
    path = compile_layer(tmp_path / "layer.onnx", provider, embed_compiled_data_into_model=embed)[-1]
    onnx.checker.check_model(path)
    monkeypatch.delattr(compiling, "build_plan")
    with compilations() as started:
        session = gpuep.InferenceSession(path)
        for rows in 3, 2, 5:
            check(session, rows)
    assert not started
    assert session.get_providers()[0] == provider[0]
    assert session.get_inputs()[0].shape == ["rows", 32]
    assert [node.op_type for node in onnx.load(path).graph.node] == (
        ["MatMul", "Tanh"] if provider[0] == CPU else ["EPContext"]
    )


def test_a_shape_under_other_guards_is_compiled_or_refused():
    model = parse("add (float[m] a, float[n] b) => (float[?] y) { y = Add(a, b) }")
    content = gpuep.ModelCompiler(options_for(), model, examples=[{"a": (4,), "b": (4,)}]).compile_to_bytes()
    broadcast = {"a": np.float32([1, 2]), "b": np.float32([10])}
    assert gpuep.InferenceSession(content).run(None, broadcast)[0].tolist() == [11, 12]
    session = pickle.loads(pickle.dumps(strict(content)))
    with pytest.raises(gpuep.ModelRequiresCompilation, match="among the examples"):
        session.run(None, broadcast)
    assert session.run(None, dict.fromkeys("ab", broadcast["a"]))[0].tolist() == [2, 4]


def test_a_plain_model_is_refused_where_compiling_is_forbidden():
    with pytest.raises(gpuep.ModelRequiresCompilation, match="not compiled for OpenCL"):
        gpuep.InferenceSession(layer(), options_for(session__disable_model_compile="1"))


def test_stages_loops_and_host_nodes_survive(tmp_path):
    model = parse("""staged (float[n] x) => (float[?] y, float[?] distinct) <int64 turns = {3}, float zero = {0}> {
        positive = Greater(x, zero)
        kept = Compress(x, positive)
        y = Loop(turns, "", kept) <body = body (int64 i, bool go, float[?] a) => (bool on, float[?] b) {
            on = Identity(go) b = Add(a, a) }>
        distinct = Unique(y)
    }""")
    x = np.float32([1, -1, 2, 2, 3])
    gpuep.ModelCompiler(options_for(), model, examples=[{"x": x}]).compile_to_file(tmp_path / "staged.onnx")
    y, distinct = strict(tmp_path / "staged.onnx").run(None, {"x": np.float32([4, 4, -2, 1, 0, 5])})
    assert (y.tolist(), distinct.tolist()) == ([32, 32, 8, 40], [8, 32, 40])


def test_the_folder_can_move_and_outlive_the_original(tmp_path):
    (folder := tmp_path / "built").mkdir()
    onnx.save(layer(), original := folder / "modèle un.onnx", save_as_external_data=True, location="original.data")
    compiler(original, external_initializers_file_path="weights.bin").compile_to_file()
    original.unlink()
    (folder / "original.data").unlink()
    moved = shutil.move(folder, tmp_path / "moved")
    names = ["modèle un_ctx.onnx", "modèle un_ctx_OpenCLExecutionProvider.bin", "weights.bin"]
    assert sorted(path.name for path in moved.iterdir()) == names
    check(strict(moved / names[0]))


def test_bytes_and_streams(tmp_path):
    reused, chunks = compiler(), []
    reused.compile_to_stream(chunks.append)
    check(strict(b"".join(chunks)))
    reused.set_ep_context_binary_information(tmp_path, "layer.onnx")
    content = reused.compile_to_bytes()
    with pytest.raises(gpuep.InvalidArgument, match=r"ep\.context_file_path"):
        gpuep.InferenceSession(content)
    check(strict(content, ep__context_file_path=str(tmp_path / "layer.onnx")))
    with pytest.raises(gpuep.Fail, match="write_fn raised ZeroDivisionError"):
        reused.compile_to_stream(lambda chunk: 1 / 0)


@pytest.mark.parametrize(("threshold", "stored"), [(WEIGHT.nbytes, WEIGHT.nbytes), (WEIGHT.nbytes + 1, 0)])
def test_the_threshold_decides_which_weights_go_outside(threshold, stored, tmp_path):
    settings = {"external_initializers_file_path": "w.bin", "external_initializers_size_threshold": threshold}
    check(gpuep.InferenceSession(compile_layer(tmp_path / "layer.onnx", (CPU, {}), **settings)[-1]))
    assert (tmp_path / "w.bin").stat().st_size == stored


def test_a_function_places_the_weights(tmp_path):
    def place(name, value, earlier):
        assert (name, earlier) == ("w", None)
        (tmp_path / "mine.bin").write_bytes(bytes(8) + value.numpy().tobytes())
        return gpuep.OrtExternalInitializerInfo(str(tmp_path / "mine.bin"), 8, WEIGHT.nbytes)

    path = compile_layer(tmp_path / "layer.onnx", get_initializer_location_func=place)[-1]
    assert path.stat().st_size < WEIGHT.nbytes
    check(strict(path))


def test_nothing_is_lost_to_a_refusal(tmp_path):
    onnx.save(layer(), original := tmp_path / "layer.onnx")
    (taken := tmp_path / "taken.onnx").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    refusals = [
        (compiler(original), original, gpuep.InvalidArgument, "part of the input model"),
        (compiler(flags=Flags.ERROR_IF_OUTPUT_FILE_EXISTS), taken, gpuep.Fail, "exists already"),
        (compiler(None, (CPU, {}), flags=Flags.ERROR_IF_NO_NODES_COMPILED), taken, gpuep.Fail, "nothing to compile"),
        (compiler(), tmp_path / "absent" / "x.onnx", gpuep.InvalidArgument, "no folder"),
        (compiler(tmp_path / "absent.onnx"), taken, gpuep.InvalidArgument, "no model file"),
        (compiler(b"no model"), taken, gpuep.InvalidProtobuf, "model"),
        (compiler(), None, gpuep.InvalidArgument, "needs a path"),
        (compiler(external_initializers_file_path="../w.bin"), taken, gpuep.InvalidArgument, "must lie in"),
        (compiler(get_initializer_location_func=lambda *weight: 1 / 0), taken, gpuep.Fail, "ZeroDivisionError"),
    ]
    for refused, output, error, cause in refusals:
        with pytest.raises(error, match=cause):
            refused.compile_to_file(output)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_bad_arguments():
    with pytest.raises(ValueError, match="empty"):
        gpuep.ModelCompiler(options_for(), b"")
    with pytest.raises(ValueError, match="not both"):
        compiler(external_initializers_file_path="w.bin", get_initializer_location_func=print)
    with pytest.raises(TypeError, match="not int"):
        compiler(7)
    with pytest.raises(gpuep.InvalidArgument, match="'z'"):
        gpuep.ModelCompiler(options_for(), layer(), examples=[{"z": (1,)}]).compile_to_bytes()


def test_config_entries_compile_while_loading(tmp_path):
    path = tmp_path / "layer.onnx"
    config = {"ep__context_enable": "1", "ep__context_file_path": str(path), "ep__context_node_name_prefix": "mine_"}
    gpuep.InferenceSession(layer(), options_for((CPU, {}), **config))
    assert not path.exists()
    check(gpuep.InferenceSession(layer(), options_for(**config, ep__context_embed_mode="1")))
    assert list(tmp_path.iterdir()) == [path]
    assert onnx.load(path).graph.node[0].name.startswith("mine_")
    check(strict(path), rows=4)
    with pytest.raises(gpuep.Fail, match="exists already"):
        gpuep.InferenceSession(layer(), options_for(**config))


def test_the_command_compiles_for_a_card_that_is_not_there(card, tmp_path, capsys):  # noqa: F811
    onnx.save(layer(), tmp_path / "layer.onnx")
    with pytest.raises(SystemExit) as ended:
        cli.main(["compile", str(tmp_path / "layer.onnx"), "--target", "cuda:sm_90", "--shape", "x=8x32", "--json"])
    assert not ended.value.code
    session = strict(json.loads(capsys.readouterr().out)["model"])
    assert session.get_providers()[0] == CUDA
    check(session, rows=9)


def test_the_command_shows_progress(tmp_path, capsys):
    onnx.save(layer(), tmp_path / "layer.onnx")
    with pytest.raises(SystemExit):
        cli.main(["compile", str(tmp_path / "layer.onnx"), "--provider", "opencl", "--embed"])
    assert "compiling 1 kernels" in capsys.readouterr().err
    check(strict(tmp_path / "layer_ctx.onnx"))


PLUGIN = """
import gpuep

class Provider(gpuep.ExecutionProvider):
    def get_capability(self, nodes):
        return [[node for node in nodes if node.op_type == "Tanh"]]

    def compile_group(self, group):
        import numpy
        function = getattr(numpy, self.artifacts.obtain(group.key, lambda: b"tanh").decode())
        return lambda x: (function(x),)

class Factory(gpuep.EpFactory):
    name, vendor, version = "StoringExecutionProvider", "Example", "1"

    def get_supported_devices(self, hardware):
        return [gpuep.OrtEpDevice(self, hardware.cpu)]

    def get_stamp(self, device):
        return gpuep.Stamp("any")

    def create_provider(self, device, options):
        return Provider(self.name, options)

def create_ep_factories():
    return [Factory()]
"""


def test_a_plugin_takes_part(tmp_path):
    (tmp_path / "storing.py").write_text(PLUGIN)
    gpuep.register_execution_provider_library("storing", tmp_path / "storing.py")
    try:
        options = options_for(("StoringExecutionProvider", {}))
        options.add_provider(OPENCL, {})
        with compilations() as started:
            content = gpuep.ModelCompiler(options, layer(), examples=EXAMPLES).compile_to_bytes()
        assert "compiling a group of nodes" in started
        session = strict(content)
        check(session)
        assert [each.provider for each in session.explain().placements] == [OPENCL, "StoringExecutionProvider"]
    finally:
        gpuep.unregister_execution_provider_library("storing")
    with pytest.raises(gpuep.NotImplemented, match="'StoringExecutionProvider', which is not registered"):
        gpuep.InferenceSession(content)
