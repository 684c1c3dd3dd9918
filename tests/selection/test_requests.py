"""Explicit choices, the delegate, precedence, options and the fallback table."""

import pickle

import numpy as np
import pytest

import gpuep
from tests.selection.drivers import AMD, Card, Computer, DescribedProvider, new_process, pocl
from tests.selection.helpers import (
    CPU,
    CUDA,
    EXPECTED,
    FEED,
    OPENCL,
    Policy,
    choice,
    laptop,
    layer,
    nvidia,
    options_with,
    reasons,
    recorded_warnings,
)

TENSORRT = "TensorrtExecutionProvider"
STRICT = {"session.disable_cpu_ep_fallback": "1"}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def on(name):
    return [device for device in gpuep.get_ep_devices() if device.ep_name == name]


def delegating(delegate, config=None):
    options = options_with(config=config)
    options.set_provider_selection_policy_delegate(delegate)
    return options


def test_unusable_providers_give_one_warning_at_the_callers_line(describe):
    describe(laptop(cupy=False))
    with pytest.warns(UserWarning) as caught:
        session = gpuep.InferenceSession(layer(), providers=[TENSORRT, CUDA, OPENCL])
    (warning,) = caught
    assert warning.filename == __file__
    for words in TENSORRT, "CuPy is not installed", "pip install 'gpuep[cuda13]'", f"Using {OPENCL} on rtx":
        assert words in str(warning.message)
    assert session.get_providers() == [OPENCL, CPU]


@pytest.mark.parametrize(
    ("computer", "providers", "words"),
    [
        (Computer(driver=None), [CUDA], "No NVIDIA driver.*Install"),
        (Computer(), [CUDA], "shows no GPU"),
        (Computer(driver=None), [OPENCL], r"No OpenCL driver.*gpuep\[opencl-cpu\]"),
        (laptop(), [TENSORRT], "no such provider"),
        (laptop(), [(CUDA, {"device_id": 4})], "no device_id 4 .0 is rtx"),
        (laptop(Card("rtx", 1, broken_in=("start",))), [CUDA], "failed to start.*out of memory"),
        (laptop(cuda_order=[], visible_devices=""), [CUDA], "CUDA_VISIBLE_DEVICES hides every"),
    ],
)
def test_a_list_with_nothing_usable_fails_and_with_the_cpu_it_warns(describe, computer, providers, words):
    describe(computer)
    with pytest.raises(gpuep.EPFail, match=words):
        gpuep.InferenceSession(layer(), providers=providers, enable_fallback=1)
    with pytest.warns(UserWarning, match=f"{words}.*Using {CPU}"):
        assert gpuep.InferenceSession(layer(), providers=[*providers, CPU]).get_providers() == [CPU]


@pytest.mark.parametrize(
    ("name", "nearest"),
    [
        ("CudaExecutionProvider", CUDA),
        ("cuda", CUDA),
        ("OpenClProvider", OPENCL),
        ("CPUExecutionProvder", CPU),
        ("TensorRTExecutionProvider", TENSORRT),
    ],
)
def test_an_unknown_name_suggests_the_nearest(describe, name, nearest):
    describe(laptop())
    with pytest.raises(gpuep.InvalidArgument, match=f"Did you mean '{nearest}'"):
        gpuep.InferenceSession(layer(), providers=[name, CPU])
    with pytest.raises(RuntimeError, match=f"Did you mean '{nearest}'"):
        gpuep.SessionOptions().add_provider(name, {})


def test_opencl_warns_when_a_cpu_driver_stands_in_for_the_gpu(describe):
    describe(Computer([Card("radeon", 3, AMD)], driver=None, platforms={"PoCL": [pocl()]}))
    with pytest.warns(UserWarning, match=f"AMD GPU: No OpenCL driver.*ROCm.*Using {OPENCL} on cpu"):
        gpuep.InferenceSession(layer(), providers=[OPENCL])
    assert choice(gpuep.InferenceSession(layer(), providers=[(OPENCL, {"device_id": 0})])) == "opencl:cpu"


def test_refused_nodes_run_on_numpy_and_are_listed(describe):
    computer = describe(laptop(refused=("matmul",)))
    session = gpuep.InferenceSession(layer())
    np.testing.assert_allclose(session.run(None, FEED)[0], EXPECTED, atol=1e-4)
    assert computer.runs == [("cpu", "cpu"), ("cuda", "rtx")]
    assert session.explain().host_nodes == ("product",)
    assert f"product (MatMul) on {CPU}: {CUDA} has no matmul" in str(session.explain())
    assigned = {
        part.ep_name: [node.op_type for node in part.get_nodes()]
        for part in session.get_provider_graph_assignment_info()
    }
    assert assigned == {CPU: ["MatMul"], CUDA: ["Add"]}
    with pytest.raises(gpuep.Fail, match=r"product.*has no matmul"):
        gpuep.InferenceSession(layer(), options_with(config=STRICT))


def test_forbidding_the_cpu(describe):
    computer = describe(laptop())
    assert choice(gpuep.InferenceSession(layer(), options_with(Policy.MIN_OVERALL_POWER, STRICT))) == "opencl:iris"
    with pytest.raises(gpuep.InvalidArgument, match="forbids"):
        gpuep.InferenceSession(layer(), options_with(config=STRICT), providers=[CUDA, CPU])
    with pytest.raises(gpuep.Fail, match="forbids"):
        gpuep.InferenceSession(layer(), options_with(Policy.PREFER_CPU, STRICT))
    with pytest.raises(gpuep.Fail, match="forbids"):
        gpuep.InferenceSession(layer(), delegating(lambda *_: on(CPU), STRICT))
    for card in computer.cards:
        card.broken_in = ("start",)
    with pytest.raises(gpuep.Fail, match=r"forbids.*out of memory"):
        gpuep.InferenceSession(layer(), options_with(config=STRICT))


def test_a_failed_run_is_not_retried_elsewhere(describe):
    computer = describe(laptop(Card("rtx", 1, broken_in=("run",))))
    session = gpuep.InferenceSession(layer(), providers=[CUDA, OPENCL, CPU])
    session.enable_fallback()
    with pytest.raises(gpuep.EPFail, match="lost"):
        session.run(None, FEED)
    assert computer.runs == []


@pytest.mark.parametrize("policy", [Policy.DEFAULT, Policy.MAX_PERFORMANCE])
def test_a_failed_capability_query_is_an_error(describe, monkeypatch, policy):
    computer = describe(laptop())
    monkeypatch.setattr(DescribedProvider, "refusal", lambda self, value: None if self.kind == "cpu" else {}["oops"])
    with pytest.raises(Exception, match="oops"):
        gpuep.InferenceSession(layer(), options_with(policy)).run(None, FEED)
    assert ("cuda", "rtx") not in computer.runs


def test_a_policy_reports_a_device_that_fails_to_start_and_tries_the_next(describe):
    describe(laptop(Card("rtx", 1, broken_in=("start",))))
    with recorded_warnings() as messages:
        session = gpuep.InferenceSession(layer())
    assert len(messages) == 1 and "failed to start: RuntimeError: out of memory" in messages[0]
    assert choice(session) == "opencl:iris"
    assert "failed to start" in reasons(session)[CUDA, "rtx"]


def test_precedence_of_the_sources(describe, monkeypatch):
    describe(laptop())
    options = delegating(lambda *_: on(OPENCL)[2:])
    assert options.has_providers() and not gpuep.SessionOptions().has_providers()
    assert choice(gpuep.InferenceSession(layer(), options, providers=[])) == "opencl:cpu"
    options.set_provider_selection_policy(Policy.PREFER_CPU)
    assert choice(gpuep.InferenceSession(layer(), options)) == "cpu:cpu"
    options.add_provider_for_devices(on(OPENCL)[1:2], {})
    options.add_provider(CUDA, {})
    options.set_provider_selection_policy(Policy.PREFER_GPU)
    session = gpuep.InferenceSession(layer(), options)
    assert (choice(session), session.get_providers()) == ("opencl:iris", [OPENCL, CUDA, CPU])
    with pytest.warns(UserWarning, match="overrides"):
        assert choice(gpuep.InferenceSession(layer(), options, providers=[CUDA])) == "cuda:rtx"
    monkeypatch.setenv("GPUEP_PROVIDER", "opencl")
    assert choice(gpuep.InferenceSession(layer(), options)) == "opencl:iris"
    session = gpuep.InferenceSession(layer(), providers=[CPU])
    assert (choice(session), session.explain().request) == ("opencl:rtx", "GPUEP_PROVIDER=opencl")


def test_the_environment_never_falls_back(describe, monkeypatch):
    describe(Computer(driver=None))
    monkeypatch.setenv("GPUEP_PROVIDER", CUDA)
    with pytest.raises(gpuep.EPFail, match=r"GPUEP_PROVIDER.*No NVIDIA driver"):
        gpuep.InferenceSession(layer(), providers=[CPU])


def test_nothing_after_numpy_gets_a_node(describe):
    computer = describe(laptop())
    session = gpuep.InferenceSession(layer(), providers=[CPU, CUDA])
    session.run(None, FEED)
    assert (session.get_providers(), computer.runs) == ([CPU, CUDA], [("cpu", "cpu")])


@pytest.mark.parametrize(
    ("config", "explicit", "expected"),
    [
        ({}, {}, {"precision": "fp32", "tune": "0", "device_id": "0"}),
        ({"tune": "1", "precision": "bf16"}, {"precision": "fp16"}, {"tune": "1", "precision": "fp16"}),
        ({"device_id": "1"}, {}, {"device_id": "1"}),
        ({"device_id": "1"}, {"device_id": 0}, {"device_id": "0"}),
        ({}, {"use_tf32": True}, {"precision": "tf32"}),
        ({"precision": "tf32"}, {"use_tf32": 0}, {"precision": "fp32"}),
        ({"use_tf32": "1"}, {"precision": "fp32"}, {"precision": "fp32"}),
        ({"precision": "fp16"}, {"use_tf32": 1}, {"precision": "fp16"}),
        ({}, {"gpu_mem_limit": 2**30, "cudnn_conv_algo_search": "HEURISTIC"}, {"gpu_mem_limit": "1073741824"}),
    ],
)
def test_options_are_defaults_then_config_then_explicit(describe, config, explicit, expected):
    describe(nvidia(Card("first", 1), Card("second", 2)))
    entries = {f"ep.cudaexecutionprovider.{key}": value for key, value in config.items()}
    session = gpuep.InferenceSession(layer(), options_with(config=entries), [CUDA], [explicit])
    options = session.get_provider_options()[CUDA]
    assert expected.items() <= options.items()
    assert choice(session) == ["cuda:first", "cuda:second"][int(options["device_id"])]


def test_config_entries_reach_a_provider_that_a_policy_chose(describe):
    describe(nvidia(Card("first", 1), Card("second", 2), platforms={}))
    entries = {"ep.cudaexecutionprovider.precision": "bf16", "ep.cudaexecutionprovider.device_id": "1"}
    session = gpuep.InferenceSession(layer(), options_with(Policy.PREFER_GPU, entries))
    assert (choice(session), session.get_provider_options()[CUDA]["precision"]) == ("cuda:second", "bf16")


@pytest.mark.parametrize(
    "options",
    [{"precision": "fp8"}, {"schedule": "fast"}, {"device_id": "first"}, {"gpu_mem_limit": -1}, {"use_tf32": "maybe"}],
)
def test_a_wrong_option_value_is_an_error_and_no_reason_to_fall_back(describe, options):
    describe(laptop())
    with pytest.raises(gpuep.InvalidArgument, match=f"option {next(iter(options))} must be"):
        gpuep.InferenceSession(layer(), providers=[(OPENCL, options), CPU])


def test_unknown_options_and_repeated_names_warn(describe):
    describe(laptop())
    with pytest.warns(UserWarning, match="no option 'precison'.*Did you mean 'precision'"):
        gpuep.InferenceSession(layer(), providers=[(CUDA, {"precison": "fp16"})])
    with pytest.warns(UserWarning, match="twice"):
        assert gpuep.InferenceSession(layer(), providers=[CUDA, CUDA]).get_providers() == [CUDA, CPU]


@pytest.mark.parametrize(
    ("providers", "options"),
    [(CPU, None), ([(CPU,)], None), ([3], None), ([CPU], [{}, {}]), ([(CPU, {})], [{}]), ([CPU], ["fast"])],
)
def test_malformed_lists(providers, options):
    with pytest.raises(ValueError, match="provider"):
        gpuep.InferenceSession(layer(), None, providers, options)


def test_add_provider_for_devices(describe):
    describe(nvidia(Card("first", 1, broken_in=("start",)), Card("second", 2)))
    options = gpuep.SessionOptions()
    for devices in [], gpuep.get_ep_devices():
        with pytest.raises(gpuep.InvalidArgument, match="of one provider"):
            options.add_provider_for_devices(devices, {})
    with pytest.raises(TypeError, match="strings"):
        options.add_provider_for_devices(on(CUDA), {"tune": 1})
    options.add_provider_for_devices(on(CUDA), {"tune": "1"})
    assert options.get_session_config_entry("ep.cudaexecutionprovider.tune") == "1"
    with pytest.warns(UserWarning, match="first.*failed to start"):
        assert choice(gpuep.InferenceSession(layer(), options)) == "cuda:second"
    options.add_provider(CUDA, {})
    with pytest.raises(gpuep.Fail, match="twice"):
        gpuep.InferenceSession(layer(), options)


def test_the_delegate_sees_ranked_devices_and_the_models_metadata(describe):
    describe(laptop())
    model, calls = layer(), []
    model.metadata_props.add(key="task", value="search")

    def delegate(devices, *rest):
        calls.append((devices, *rest))
        return [devices[2], devices[0], devices[1]]

    session = gpuep.InferenceSession(model, delegating(delegate))
    session.run(None, FEED)
    ((devices, metadata, runtime, most),) = calls
    assert devices == [*on(CUDA), *on(OPENCL), *on(CPU)]
    assert (metadata["task"], metadata["graph_name"], runtime, most) == ("search", "layer", {}, 8)
    assert (choice(session), session.get_providers()) == ("opencl:iris", [OPENCL, CUDA, CPU])
    assert "did not pick" in reasons(session)[OPENCL, "cpu"]


@pytest.mark.parametrize(
    ("delegate", "error", "words"),
    [
        (lambda *_: [], gpuep.Fail, "non-empty"),
        (lambda *_: None, gpuep.Fail, "non-empty"),
        (lambda *_: [CUDA], gpuep.Fail, "OrtEpDevice"),
        (lambda *_: 1 / 0, gpuep.Fail, "ZeroDivisionError"),
        (lambda devices, *_: devices[-1:] * 2, gpuep.InvalidArgument, "twice"),
    ],
)
def test_a_faulty_delegate_is_an_error(describe, delegate, error, words):
    describe(laptop())
    with pytest.raises(error, match=words):
        gpuep.InferenceSession(layer(), delegating(delegate))


def test_set_providers_keeps_the_session_if_it_fails(describe):
    describe(laptop())
    session = gpuep.InferenceSession(layer())
    session.set_providers([OPENCL], [{"device_id": 1}])
    with pytest.raises(gpuep.EPFail):
        session.set_providers([TENSORRT])
    assert choice(session) == choice(pickle.loads(pickle.dumps(session))) == "opencl:iris"
    session.set_providers()
    assert choice(session) == "cuda:rtx"


def test_a_pickled_choice_follows_the_card_and_not_its_number(describe, monkeypatch):
    cards = [Card("twin", 1), Card("twin", 2)]
    computer = describe(nvidia(*cards, cuda_order=list(cards)))
    options = gpuep.SessionOptions()
    options.add_provider_for_devices(on(CUDA)[1:], {})
    pickled = pickle.dumps(gpuep.InferenceSession(layer(), options))
    computer.cuda_order.reverse()
    new_process(monkeypatch)
    (device,) = pickle.loads(pickled).get_input_epdevices()
    assert (device.ep_options["device_id"], device.device.metadata["uuid"]) == ("0", str(cards[1].uuid))


def test_fp16_overflow_warns_once_and_moves_to_fp32(describe, monkeypatch):
    describe(laptop())
    compile_graph = DescribedProvider.compile

    def overflow(*_):
        raise gpuep.errors.OutOfRange("node 'product' overflowed fp16")

    def compile_narrow(self, graph):
        executable = compile_graph(self, graph)
        if self.options["precision"] == "fp16":
            executable.run = overflow
        return executable

    monkeypatch.setattr(DescribedProvider, "compile", compile_narrow)
    session = gpuep.InferenceSession(layer(), providers=[(CUDA, {"precision": "fp16", "tune": "1"})])
    with recorded_warnings() as messages:
        for _ in range(2):
            np.testing.assert_allclose(session.run(None, FEED)[0], EXPECTED, atol=1e-4)
    assert len(messages) == 1 and "'product' overflowed" in messages[0] and "bf16" in messages[0]
    assert session.get_provider_options()[CUDA] == {"precision": "fp32", "tune": "1", "device_id": "0"}
