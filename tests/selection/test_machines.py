"""Described machines: the devices found, the reasons for those that do not work, and each policy's choice."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import gpuep
from tests.selection.drivers import AMD, GIB, INTEL, Card, Computer, pocl
from tests.selection.helpers import (
    CPU,
    CUDA,
    EXPECTED,
    FEED,
    OPENCL,
    Policy,
    choice,
    label,
    laptop,
    layer,
    nvidia,
    options_with,
    reasons,
    recorded_warnings,
)

Reason = gpuep.OrtDeviceEpIncompatibilityReason
DRIVER, DEVICE, MISSING = Reason.DRIVER_INCOMPATIBLE, Reason.DEVICE_INCOMPATIBLE, Reason.MISSING_DEPENDENCY


@dataclass
class Case:
    computer: Computer
    hardware: str  # Names, in order.
    offered: str  # Besides numpy, in order.
    default: str  # Also the choice of PREFER_GPU and PREFER_NPU.
    fastest: str | None = None  # These three are the default's choice, the same, and numpy, unless given.
    efficient: str | None = None
    low_power: str = "cpu:cpu"
    unusable: dict = field(default_factory=dict)  # (provider, device): (reasons, words in the notes)
    warning: str | None = None  # Under every policy that would rather have had the GPU.


def eight_cards():
    cards = [Card(f"card{index}", 0x10 + index) for index in range(8)]
    # This OpenCL driver ignores CUDA_VISIBLE_DEVICES.
    return nvidia(*cards, cuda_order=[cards[5], cards[2], cards[7]], visible_devices="5,2,7")


def mig():
    small, large = Card("1g", 9, capability=(9, 0), units=16), Card("3g", 9, capability=(9, 0), units=60)
    card = Card("h100", 9, capability=(9, 0), instances=[large, small])
    # OpenCL gives the whole card's UUID and address.
    return nvidia(card, cuda_order=[small])


def amd_only():
    big = Card("radeon", 3, AMD, units=96, identity=("cl_amd_device_attribute_query",))
    apu = Card("apu", 7, AMD, units=8, integrated=True, identity=("cl_amd_device_attribute_query",))
    # Mesa makes up a UUID of its own for the same card.
    mesa = Card("radeon", 3, AMD, units=96, milliseconds={"opencl": 3.0})
    apu.milliseconds = {"opencl": 4.0}
    return Computer([big, apu], driver=None, platforms={"rusticl": [mesa], "ROCm": [apu, big]})


def throwing_platform():
    iris = Card("iris", 0, INTEL, integrated=True, identity=())
    return Computer(
        [iris, Card("radeon", 3, AMD)], driver=None, platforms={"ROCm": RuntimeError("no kfd"), "Intel": [iris]}
    )


def cases():
    return {
        "laptop": Case(
            laptop(npu=True),
            "Intel NPU, rtx, iris, cpu",
            "cuda:rtx opencl:rtx opencl:iris opencl:cpu",
            "cuda:rtx",
            efficient="opencl:iris",
            low_power="opencl:iris",
            unusable={
                (CUDA, "iris"): (DEVICE, "only on NVIDIA"),
                (CPU, "rtx"): (DEVICE, "only on the CPU"),
                (OPENCL, "Intel NPU"): (DEVICE, "GPUs and CPUs"),
            },
        ),
        "laptop without CuPy": Case(
            laptop(cupy=False),
            "rtx, iris, cpu",
            "opencl:rtx opencl:iris opencl:cpu",
            "opencl:rtx",
            efficient="opencl:iris",
            low_power="opencl:iris",
            unusable={(CUDA, "rtx"): (MISSING, "CuPy is not installed. Run: pip install 'gpuep[cuda13]'")},
        ),
        "two identical cards": Case(
            nvidia(Card("twin", 1), Card("twin", 2)),
            "twin, twin, cpu",
            "cuda:twin cuda:twin opencl:twin opencl:twin",
            "cuda:twin",
            unusable={(OPENCL, "cpu"): (MISSING, "gpuep[opencl-cpu]")},
        ),
        "a weak card first": Case(
            nvidia(Card("weak", 1, units=10, milliseconds={"cuda": 3, "opencl": 4}), Card("strong", 2, units=128)),
            "strong, weak, cpu",
            "cuda:weak cuda:strong opencl:strong opencl:weak",
            "cuda:strong",
        ),
        "eight cards, reordered": Case(
            eight_cards(),
            "card5, card2, card7, card0, card1, card3, card4, card6, cpu",
            "cuda:card5 cuda:card2 cuda:card7 opencl:card5 opencl:card2 opencl:card7",
            "cuda:card5",
            unusable={(name, "card0"): (DEVICE, "CUDA_VISIBLE_DEVICES hides") for name in (CUDA, OPENCL)},
        ),
        "hidden on purpose": Case(nvidia(Card("rtx", 1), cuda_order=[], visible_devices=""), "rtx, cpu", "", "cpu:cpu"),
        "hidden by mistake": Case(
            nvidia(Card("rtx", 1), cuda_order=[], visible_devices="3"),
            "rtx, cpu",
            "",
            "cpu:cpu",
            warning="CUDA_VISIBLE_DEVICES hides",
        ),
        "MIG": Case(
            mig(),
            "1g, 3g, cpu",
            "cuda:1g opencl:1g",
            "cuda:1g",
            unusable={(name, "3g"): (DEVICE, "MIG instance") for name in (CUDA, OPENCL)},
        ),
        "AMD only": Case(
            amd_only(),
            "radeon, apu, cpu",
            "opencl:radeon opencl:radeon opencl:apu",
            "opencl:radeon",
            efficient="opencl:apu",
            low_power="opencl:apu",
            unusable={(CUDA, "radeon"): (DEVICE, "only on NVIDIA")},
        ),
        "a driver too old for the wheels": Case(
            nvidia(Card("rtx", 1, identity=("cl_nv_device_attribute_query",)), driver=("535.104", 12020)),
            "rtx, cpu",
            "opencl:rtx",
            "opencl:rtx",
            unusable={
                (CUDA, "rtx"): (
                    DRIVER,
                    "580 or newer, or run: pip uninstall cupy-cuda13x && pip install 'gpuep[cuda12]'",
                )
            },
        ),
        "a driver too old for any wheels": Case(
            nvidia(Card("rtx", 1), driver=("470.82", 11040), nvrtc=12, platforms={}),
            "rtx, cpu",
            "",
            "cpu:cpu",
            unusable={(CUDA, "rtx"): (DRIVER, "Update the driver to 525 or newer.")},
            warning="supports CUDA 11.4",
        ),
        "a card too old for the wheels": Case(
            nvidia(Card("v100", 1, capability=(7, 0))),
            "v100, cpu",
            "opencl:v100",
            "opencl:v100",
            unusable={(CUDA, "v100"): (DEVICE, "7.0, is too low for the installed NVRTC 13. Run: pip uninstall")},
        ),
        "a card too old for anything": Case(
            nvidia(Card("fermi", 1, capability=(2, 0), opencl="1.1")),
            "fermi, cpu",
            "",
            "cpu:cpu",
            unusable={(CUDA, "fermi"): (DEVICE, "below the 5.0"), (OPENCL, "fermi"): (DRIVER, "needs 1.2")},
            warning="needs 1.2",
        ),
        "a container with no NVRTC, NVML or OpenCL": Case(
            nvidia(Card("rtx", 1), nvrtc=None, nvml=False, platforms={}),
            "rtx, cpu",
            "",
            "cpu:cpu",
            unusable={(CUDA, "rtx"): (MISSING, "NVRTC is not installed"), (OPENCL, "rtx"): (MISSING, "nvidia.icd")},
            warning="gpuep[cuda13]",
        ),
        "no NVIDIA driver": Case(
            nvidia(Card("rtx", 1), driver=None, platforms={}),
            "NVIDIA GPU, cpu",
            "",
            "cpu:cpu",
            unusable={(CUDA, "NVIDIA GPU"): (DRIVER | MISSING, "Install NVIDIA's driver")},
            warning="No NVIDIA driver",
        ),
        "a driver that fails to start": Case(
            nvidia(Card("rtx", 1), cuda_status=803, visible_devices="0", platforms={}),
            "rtx, cpu",
            "",
            "cpu:cpu",
            unusable={(CUDA, "rtx"): (DRIVER, "cuInit returned 803")},
            warning="cuInit returned 803",
        ),
        "one card is lost": Case(
            nvidia(Card("lost", 1, broken_in=("nvml", "cuda", "opencl")), Card("rtx", 2)),
            "rtx, NVIDIA GPU, cpu",
            "cuda:rtx opencl:rtx",
            "cuda:rtx",
            unusable={(CUDA, "NVIDIA GPU"): (DRIVER, "CUDA device 0 failed")},
        ),
        "one of two cards is too full": Case(
            nvidia(Card("full", 1, units=128, free=1000), Card("rtx", 2)),
            "full, rtx, cpu",
            "cuda:full cuda:rtx opencl:full opencl:rtx",
            "cuda:rtx",
        ),
        "the only card is too full": Case(
            nvidia(Card("full", 1, free=1000)), "full, cpu", "cuda:full opencl:full", "cpu:cpu", warning="are free"
        ),
        "a platform that throws": Case(
            throwing_platform(),
            "iris, AMD GPU, cpu",
            "opencl:iris",
            "opencl:iris",
            low_power="opencl:iris",
            unusable={(OPENCL, "AMD GPU"): (MISSING | DRIVER, "'ROCm' failed: no kfd")},
        ),
        "only a CPU driver": Case(
            Computer(driver=None, platforms={"PoCL": [pocl()]}), "cpu", "opencl:cpu", "cpu:cpu", fastest="opencl:cpu"
        ),
        "nothing at all": Case(
            Computer(driver=None, cupy=False, nvrtc=None),
            "cpu",
            "",
            "cpu:cpu",
            unusable={(OPENCL, "cpu"): (MISSING, "gpuep[opencl-cpu]"), (CUDA, "cpu"): (DEVICE, "only on NVIDIA")},
        ),
    }


@pytest.fixture(params=cases())
def case(request, describe):
    case = cases()[request.param]
    describe(case.computer)
    return case


def test_devices(case):
    assert ", ".join(device.name for device in gpuep.get_hardware_devices()) == case.hardware
    offered = [label(device.ep_name, device.device) for device in gpuep.get_ep_devices()]
    assert offered == ["cpu:cpu", *case.offered.split()]
    assert case.computer.runs == []


def test_reasons(case):
    hardware = {device.name: device for device in gpuep.get_hardware_devices()}
    for (provider, name), (flags, words) in case.unusable.items():
        details = gpuep.get_hardware_device_ep_incompatibility_details(provider, hardware[name])
        assert details["reasons_bitmask"] == flags
        assert words in details["notes"]
    working = {(device.ep_name, device.device) for device in gpuep.get_ep_devices()}
    for provider in CPU, CUDA, OPENCL, "TensorrtExecutionProvider":
        for device in gpuep.get_hardware_devices():
            details = gpuep.get_hardware_device_ep_incompatibility_details(provider, device)
            all_clear = details == {"reasons_bitmask": 0, "notes": None, "error_code": 0}
            assert all_clear == ((provider, device) in working)


@pytest.mark.parametrize("policy", [None, *Policy], ids=lambda policy: getattr(policy, "name", "unset"))
def test_choice(case, policy):
    special = {
        Policy.PREFER_CPU: "cpu:cpu",
        Policy.MAX_PERFORMANCE: case.fastest,
        Policy.MAX_EFFICIENCY: case.efficient,
        Policy.MIN_OVERALL_POWER: case.low_power,
    }
    expected = special.get(policy) or case.default
    with recorded_warnings() as messages:
        session = gpuep.InferenceSession(layer(), options_with(policy))
        np.testing.assert_allclose(session.run(None, FEED)[0], EXPECTED, atol=1e-4)
    assert choice(session) == expected
    assert case.computer.runs[-1][0] == expected.partition(":")[0]
    assert session.get_providers()[-1] == CPU
    warned = case.warning and policy not in (Policy.PREFER_CPU, Policy.MIN_OVERALL_POWER)
    assert [case.warning in message for message in messages] == ([True] if warned else [])
    weighed = session.explain().devices
    assert [one.chosen for one in weighed] == [True] + [False] * (len(weighed) - 1)
    assert policy == Policy.PREFER_CPU or len(weighed) >= len(gpuep.get_ep_devices())


def test_one_card_joins_what_four_sources_say(describe):
    card = describe(laptop()).cards[1]
    rtx, iris, cpu = gpuep.get_hardware_devices()
    assert (rtx.type, rtx.vendor, rtx.vendor_id, rtx.device_id) == (1, "NVIDIA", 0x10DE, 0x2330)
    assert rtx.metadata == {
        "name": "rtx",
        "Discrete": "1",
        "pci_bus_id": "0000:01:00.0",
        "card_idx": "1",
        "compute_capability": "8.9",
        "cuda_ordinal": "0",
        "seen_by": "nvml,cuda,opencl,linux",
        "uuid": str(card.uuid),
        "memory_bytes": str(8 * GIB),
        "driver_version": "580.65",
        "peak_gflops": "9216",
    }
    assert (iris.metadata["Discrete"], iris.metadata["seen_by"]) == ("0", "opencl,linux")
    assert (cpu.type, cpu.vendor, cpu.vendor_id) == (0, "Intel", 0x8086)


def test_identical_cards_are_joined_by_identity_whatever_their_order(describe):
    first, second = Card("twin", 1), Card("twin", 2)
    describe(nvidia(first, second, cuda_order=[second, first]))
    for device in gpuep.get_ep_devices()[1:]:
        card = device.handle.card if device.ep_name == OPENCL else [second, first][int(device.ep_options["device_id"])]
        assert device.device.metadata["uuid"] == str(card.uuid)
        assert device.device.metadata["pci_bus_id"] == f"0000:{card.bus:02x}:00.0"


def test_cards_with_no_address_are_not_guessed_at(describe):
    cards = [Card("twin", bus, AMD, identity=()) for bus in (1, 2)]
    describe(Computer(cards, driver=None, platforms={"Clover": cards}))
    offered = gpuep.get_ep_devices()[1:]
    assert [device.device.metadata["seen_by"] for device in offered] == ["opencl", "opencl"]
    assert offered[0].device is not offered[1].device


def test_a_vendors_driver_comes_before_mesa(describe):
    describe(amd_only())
    assert gpuep.InferenceSession(layer()).get_input_epdevices()[0].ep_metadata["platform"] == "ROCm"


def test_a_card_with_little_room_comes_after_a_weaker_one_until_it_empties(describe):
    busy = Card("busy", 1, units=128, free=GIB // 8)
    describe(nvidia(busy, Card("rtx", 2)))
    session = gpuep.InferenceSession(layer())
    assert choice(session) == "cuda:rtx"
    assert "little memory" in reasons(session)[CUDA, "busy"]
    busy.free = None
    assert choice(gpuep.InferenceSession(layer())) == "cuda:busy"


def test_explain_says_why_each_device_lost(describe):
    computer = laptop()
    computer.cards.append(Card("old", 2, capability=(7, 0)))
    describe(computer)
    session = gpuep.InferenceSession(layer())
    said = reasons(session)
    assert said[OPENCL, "rtx"] == "On this device CUDAExecutionProvider comes first."
    assert said[OPENCL, "iris"] == "DEFAULT puts a discrete GPU before an integrated GPU."
    assert "MAX_PERFORMANCE does" in said[OPENCL, "cpu"]
    assert "too low" in said[CUDA, "old"]
    assert "* CUDAExecutionProvider on rtx (0000:01:00.0)" in str(session.explain())


def test_ep_devices_have_metadata_options_and_memory(describe):
    describe(eight_cards())
    numpy, _, second, _, opencl, *_ = gpuep.get_ep_devices()
    assert gpuep.get_ep_devices()[2] is second and second.hardware_device is second.device
    assert second.ep_options == {"device_id": "1", "precision": "fp32", "tune": "0"}
    assert opencl.ep_options == {"device_id": "0", "precision": "fp32", "schedule": "gpu"}
    assert second.ep_metadata["os_driver_version"] == "580.65"
    assert second.ep_metadata["version"] == gpuep.__version__
    default, host = gpuep.OrtDeviceMemoryType
    assert second.memory_info(default) == gpuep.OrtMemoryInfo("Cuda", 0, 1, gpuep.OrtMemType.DEFAULT)
    pinned = second.memory_info(host)
    assert (pinned.name, pinned.device_vendor_id, pinned.mem_type) == (
        "CudaPinned",
        0x10DE,
        gpuep.OrtMemType.CPU_OUTPUT,
    )
    assert [opencl.memory_info(kind).device_mem_type for kind in (default, host)] == [default, host]
    assert (numpy.memory_info(default).name, numpy.memory_info(host)) == ("Cpu", None)
    with pytest.raises(RuntimeError, match="no streams"):
        numpy.create_sync_stream()
    assert gpuep.get_available_providers() == [CUDA, OPENCL, CPU]
    assert gpuep.get_device() == "GPU"


def test_virtual_devices_are_listed_only_on_request(describe):
    describe(Computer(driver=None))
    assert gpuep.get_available_providers() == [CPU] and gpuep.get_device() == "CPU"
    target = gpuep.get_virtual_device("cuda:sm_90")
    assert target in gpuep.get_ep_devices(include_virtual=True) and target not in gpuep.get_ep_devices()
    assert target.device.metadata["is_virtual"] == "1" and target.device not in gpuep.get_hardware_devices()
    assert choice(gpuep.InferenceSession(layer(), options_with(Policy.PREFER_GPU))) == "cpu:cpu"
    with pytest.raises(gpuep.InvalidArgument, match=r"sm_70.*cuda:sm_80"):
        gpuep.get_virtual_device("cuda:sm_70")


def test_a_target_without_nvrtc_says_what_to_install(describe):
    describe(Computer(driver=None, nvrtc=None))
    with pytest.raises(gpuep.EPFail, match="pip install"):
        gpuep.get_virtual_device("cuda:sm_90")


def test_incompatibility_details_refuse_wrong_arguments(describe):
    describe(laptop())
    device = gpuep.get_ep_devices()[0]
    with pytest.raises(TypeError, match="OrtHardwareDevice"):
        gpuep.get_hardware_device_ep_incompatibility_details(CPU, device)
    with pytest.raises(gpuep.InvalidArgument, match="Unknown provider"):
        gpuep.get_hardware_device_ep_incompatibility_details("", device.device)
