"""A compiling provider for an imaginary GPU. It claims groups of elementwise nodes, and compiles each to a program.

The GPU is a virtual device, which can be compiled for but not run on. A simulator with memory of its own runs the
same programs on the processor.

python examples/compiling_ep.py
"""

import time

import numpy as np

import gpuep
from gpuep.plan.device import Block, Device, Event, Stream

NAME = "ExampleCompilingExecutionProvider"
INSTRUCTIONS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Neg": np.negative, "Tanh": np.tanh}


class Instant(Event):
    """The simulator does its work at once, so every event is in the past."""

    def __init__(self, stream):
        self.stream, self.time = stream, time.perf_counter()

    def done(self):
        return True

    def synchronize(self):
        pass

    def seconds_since(self, earlier):
        return self.time - earlier.time


class SimulatedStream(Stream):
    def __init__(self, device):
        self.device, self.handle = device, id(self)

    def upload(self, destination, source):
        destination.handle[: source.size] = source

    def download(self, destination, source):
        destination[:] = source.handle[: destination.size]

    def copy(self, destination, source, size):
        destination.handle[:size] = source.handle[:size]

    def record(self):
        return Instant(self)

    def wait(self, event):
        pass

    def synchronize(self):
        pass


class Simulator(Device):
    """The allocator and the streams. gpuep builds pools and transfers on them."""

    name, number = "simulator", 0

    def allocate(self, size, pinned=False):
        memory = np.empty(size, np.uint8)
        return Block(memory.ctypes.data, size, memory, memory if pinned else None)

    def view(self, block, offset, size):
        return Block(block.address + offset, size, block.handle[offset : offset + size])

    def borrow(self, address, size):
        raise gpuep.InvalidArgument("No other library has memory on the simulator.")

    def new_stream(self, timed=False):
        return SimulatedStream(self)

    def borrow_stream(self, handle):
        return SimulatedStream(self)

    def synchronize(self):
        pass


def contents(tensor):
    """What a kernel on the device sees of a tensor."""
    return np.ndarray(tensor.shape, tensor.dtype, tensor.block.handle)


class Provider(gpuep.ExecutionProvider):
    def __init__(self, options, device):
        super().__init__(NAME, options)
        self.device = device

    def get_capability(self, nodes):
        # One group of everything: gpuep splits it wherever another provider has to run in between.
        return [[node for node in nodes if self.supports(node)]]

    def supports(self, node):
        return node.domain == "" and node.op_type in INSTRUCTIONS and set(node.input_types) == {"tensor(float)"}

    def compile_group(self, group):
        program = [(INSTRUCTIONS[node.op_type], node.inputs, node.outputs[0]) for node in group.nodes]

        def run(*inputs):
            if self.device is None:
                raise gpuep.EPFail("The virtual GPU is for compiling only.")
            registers = {**group.constants, **dict(zip(group.inputs, map(contents, inputs), strict=True))}
            for instruction, operands, result in program:
                registers[result] = instruction(*(registers[name] for name in operands))
            outputs = tuple(self.allocate(registers[name].shape, registers[name].dtype) for name in group.outputs)
            for name, output in zip(group.outputs, outputs, strict=True):
                contents(output)[...] = registers[name]
            return outputs

        return run


class Factory(gpuep.EpFactory):
    name, vendor, version, device_name = NAME, "Example", "1.0.0", Simulator.name
    simulator = Simulator()

    def get_supported_devices(self, hardware):
        return [gpuep.OrtEpDevice(self, hardware.cpu)]

    def get_virtual_devices(self):
        gpu = gpuep.OrtHardwareDevice(gpuep.OrtHardwareDeviceType.GPU, self.vendor, metadata={"is_virtual": "1"})
        return [gpuep.OrtEpDevice(self, gpu, {"target": "example:gpu"})]

    def open_device(self, device):
        return self.simulator

    def create_provider(self, device, options):
        return Provider(options, None if device.device.is_virtual else self.simulator)


def create_ep_factories():
    return [Factory()]


def main() -> None:
    import onnx

    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        example (float[N] x) => (float[N] y) {
            square = Mul(x, x)
            sum = Add(square, x)
            root = Sqrt(sum)
            y = Sub(root, square)
        }"""
    )
    gpuep.register_execution_provider_library("example", __file__)
    print(gpuep.InferenceSession(model, providers=[NAME]).run(None, {"x": np.array([0, 1, 3], np.float32)})[0])

    options = gpuep.SessionOptions()
    options.add_provider_for_devices([gpuep.get_virtual_device("example:gpu")], {})
    explanation = gpuep.InferenceSession(model, options).explain()
    for launch in explanation.kernels:
        print(launch.library, launch.nodes)


if __name__ == "__main__":
    main()
