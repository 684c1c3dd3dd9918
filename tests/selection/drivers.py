"""Stand-ins for NVML, libcuda, OpenCL and /sys, so that tests can describe a machine at the driver boundary.

Providers on described devices compute with numpy, and advance a clock by the time that the description gives.
"""

import struct
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from uuid import UUID, uuid4

import pynvml
import pyopencl as cl
from gpuep_cuda import factory as cuda_factory
from gpuep_numpy.factory import NumpyFactory
from gpuep_numpy.provider import NumpyProvider
from gpuep_opencl.factory import OpenCLFactory

from gpuep.errors import EPFail
from gpuep.hardware import cuda, opencl, system
from gpuep.providers import measure, registry
from gpuep.providers.execution import Executable

NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086
GIB = 2**30
ARCHITECTURES = {12: [50, 52, 60, 61, 70, 75, 80, 86, 89, 90], 13: [75, 80, 86, 89, 90, 100, 120]}


@dataclass(eq=False)
class Card:
    name: str
    bus: int
    vendor: int = NVIDIA
    capability: tuple = (8, 9)
    units: int = 24
    memory: int = 8 * GIB
    free: int | None = None
    integrated: bool = False
    instances: list = field(default_factory=list)  # MIG instances, which are cards on the same bus.
    identity: tuple = ("cl_khr_device_uuid", "cl_khr_pci_bus_info")  # What its OpenCL driver can tell.
    opencl: str = "3.0"
    broken_in: tuple = ()  # Any of "nvml", "cuda", "opencl", "start" and "run".
    milliseconds: dict = field(default_factory=lambda: {"cuda": 1.0, "opencl": 2.0})
    watts: float | None = None
    joules: float = 0.0
    uuid: UUID = field(default_factory=uuid4)

    def check(self, place, error):
        if place in self.broken_in:
            raise error


@dataclass
class Computer:
    cards: list = field(default_factory=list)
    cuda_order: list | None = None  # What CUDA shows, if not every NVIDIA card.
    visible_devices: str | None = None
    driver: tuple | None = ("580.65", 13000)
    cuda_status: int = 0
    nvml: bool = True
    cupy: bool = True
    nvrtc: int | None = 13
    platforms: dict = field(default_factory=dict)  # Each name's cards, or the exception that it raises.
    npu: bool = False
    numpy_milliseconds: float = 10.0
    clock: float = 0.0
    runs: list = field(default_factory=list)  # (provider, card name) of every run.
    refused: tuple = ()  # Primitives that the devices decline.


def pocl(**facts):
    return Card("pocl", 0, vendor=0, identity=(), **facts)


class Libcuda:
    def __init__(self, computer):
        self.computer = computer
        nvidia = [card for card in computer.cards if card.vendor == NVIDIA]
        self.cards = nvidia if computer.cuda_order is None else computer.cuda_order

    def cuInit(self, flags):
        return self.computer.cuda_status or (0 if self.cards else 100)

    def cuGetErrorString(self, status, text):
        text.contents.value = b"described failure"

    def cuDriverGetVersion(self, result):
        result[0] = self.computer.driver[1]

    def cuDeviceGetCount(self, result):
        result[0] = len(self.cards)

    def cuDeviceGet(self, result, ordinal):
        result[0] = ordinal
        return 999 if "cuda" in self.cards[ordinal].broken_in else 0

    def cuDeviceGetName(self, buffer, length, device):
        buffer.value = self.cards[device].name.encode()

    def cuDeviceGetUuid_v2(self, buffer, device):
        buffer.raw = self.cards[device].uuid.bytes

    def cuDeviceTotalMem_v2(self, result, device):
        result[0] = self.cards[device].memory

    def cuDeviceGetAttribute(self, result, code, device):
        card = self.cards[device]
        major, minor = card.capability
        facts = {13: 1500000, 16: card.units, 18: card.integrated, 33: card.bus, 34: 0, 50: 0, 75: major, 76: minor}
        result[0] = facts[code]


def nvml_functions(computer):
    cards = sorted((card for card in computer.cards if card.vendor == NVIDIA), key=lambda card: card.bus)

    def refuse(code=pynvml.NVML_ERROR_NOT_SUPPORTED):
        raise pynvml.NVMLError(code)

    def handle(index):
        cards[index].check("nvml", pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST))
        return cards[index]

    return {
        "nvmlInit": lambda: (computer.driver and computer.nvml) or refuse(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        "nvmlSystemGetDriverVersion": lambda: computer.driver[0],
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetUUID": lambda card: f"{'GPU' if card in cards else 'MIG'}-{card.uuid}",
        "nvmlDeviceGetPciInfo": lambda card: pynvml.nvmlPciInfo_t(bus=card.bus, pciDeviceId=0x233010DE),
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMemoryInfo": lambda card: pynvml.c_nvmlMemory_t(total=card.memory, free=card.free or card.memory),
        "nvmlDeviceGetMigMode": lambda card: [1, 1] if card.instances else refuse(),
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, slot: (
            card.instances[slot] if slot < len(card.instances) else refuse(pynvml.NVML_ERROR_NOT_FOUND)
        ),
        "nvmlDeviceGetTotalEnergyConsumption": lambda card: int(card.joules * 1000) if card.watts else refuse(),
    }


class OpenCLDevice:
    vendor, driver_version, max_clock_frequency, available, compiler_available = "maker", "1.0", 1500, 1, 1
    platform = SimpleNamespace(name="described", version="OpenCL 3.0")

    def __init__(self, card):
        self.card, self.name, self.vendor_id, self.version = card, card.name, card.vendor, f"OpenCL {card.opencl} x"
        self.type = cl.device_type.GPU if card.vendor else cl.device_type.CPU
        self.host_unified_memory, self.global_mem_size, self.max_compute_units = (
            card.integrated,
            card.memory,
            card.units,
        )

    @property
    def extensions(self):
        self.card.check("opencl", RuntimeError("described failure"))
        return " ".join(self.card.identity)


def opencl_info(device, code, size):
    card = device.card
    return {
        0x106A: card.uuid.bytes,
        0x410F: struct.pack("4I", 0, card.bus, 0, 0),
        0x4008: struct.pack("I", card.bus),
        0x4037: struct.pack("I17xBBB", 1, card.bus, 0, 0),
    }.get(code)


def opencl_platform(name, cards):
    def get_devices():
        if isinstance(cards, Exception):
            raise cards
        return [OpenCLDevice(card) for card in cards]

    return SimpleNamespace(name=name, get_devices=get_devices)


def write_sysfs(computer, root):
    def device(bus, kind, vendor):
        folder = root / f"sys/bus/pci/devices/0000:{bus:02x}:00.0"
        folder.mkdir(parents=True)
        for name, number in {"class": kind, "vendor": vendor, "device": 0x2330}.items():
            (folder / name).write_text(f"{number:#06x}\n")
        return folder

    for index, card in enumerate(computer.cards):
        (device(card.bus, 0x030000, card.vendor) / f"drm/card{index}").mkdir(parents=True)
    device(0xF0, 0x030000, 0x1A03)  # A server's management console.
    device(0xF1, 0x020000, INTEL)  # A network card.
    if computer.npu:
        (root / "sys/class/accel/accel0").mkdir(parents=True)
        (root / "sys/class/accel/accel0/device").symlink_to(device(0xF2, 0x120000, INTEL))
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("processor\t: 0\nvendor_id\t: GenuineIntel\nmodel name\t: cpu\n\n")


class DescribedProvider(NumpyProvider):
    def __init__(self, computer, kind, card, options):
        card.check("start", RuntimeError("out of memory"))
        super().__init__(options)
        self.name = {"cuda": "CUDA", "opencl": "OpenCL", "cpu": "CPU"}[kind] + "ExecutionProvider"
        self.computer, self.kind, self.card = computer, kind, card

    def refusal(self, value):
        declined = self.kind != "cpu" and value.primitive in self.computer.refused
        return f"has no {value.primitive}" if declined else None

    def compile(self, graph):
        return Timed(self, super().compile(graph))


@dataclass
class Timed(Executable):
    provider: DescribedProvider
    inner: Executable

    def run(self, inputs, sizes):
        computer, kind, card = self.provider.computer, self.provider.kind, self.provider.card
        card.check("run", EPFail("the device was lost"))
        seconds = card.milliseconds[kind] / 1000
        computer.clock += seconds
        card.joules += seconds * (card.watts or 0)
        computer.runs.append((kind, card.name))
        return self.inner.run(inputs, sizes)

    def report(self, sizes):
        return self.inner.report(sizes)


def install(computer, monkeypatch, root):
    libcuda = Libcuda(computer)

    def load_driver():
        if computer.driver is None:
            raise OSError("libcuda.so.1: cannot open shared object file")
        return libcuda

    write_sysfs(computer, root)
    monkeypatch.setattr(system, "ROOT", root)
    for name, function in nvml_functions(computer).items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(cuda, "load_driver", load_driver)
    monkeypatch.setattr(cl, "get_platforms", lambda: [opencl_platform(*item) for item in computer.platforms.items()])
    monkeypatch.setattr(opencl, "raw_info", opencl_info)
    monkeypatch.setattr(cuda_factory, "has_cupy", lambda: computer.cupy)
    monkeypatch.setattr(
        cuda_factory, "find_nvrtc", lambda: computer.nvrtc and (computer.nvrtc, ARCHITECTURES[computer.nvrtc])
    )
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: computer.clock))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if computer.visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", computer.visible_devices)

    host = Card("cpu", 0, milliseconds={"cpu": computer.numpy_milliseconds})
    for factory, kind, card_of in (
        (NumpyFactory, "cpu", lambda device: host),
        (OpenCLFactory, "opencl", lambda device: device.handle.card),
    ):

        def create(self, device, options, kind=kind, card_of=card_of):
            return DescribedProvider(computer, kind, card_of(device), options)

        monkeypatch.setattr(factory, "create_provider", create)
    cuda_providers = SimpleNamespace(
        CudaProvider=lambda ordinal, options: DescribedProvider(computer, "cuda", libcuda.cards[ordinal], options),
        VirtualCudaProvider=lambda number, options: DescribedProvider(
            computer, "cuda", Card(f"sm_{number}", 0), options
        ),
    )
    monkeypatch.setitem(sys.modules, "gpuep_cuda.provider", cuda_providers)
    new_process(monkeypatch)
    return computer


def new_process(monkeypatch):
    monkeypatch.setattr(registry, "_current", None)
