"""A kernel-based provider: float Mul, Relu and Squeeze, in host memory. Other nodes go to the next provider.

python examples/kernel_ep.py
"""

import numpy as np

import gpuep

NAME = "ExampleKernelExecutionProvider"


def mul(node: gpuep.NodeInfo):
    """Called once for each node. What it returns is called on each run."""
    return np.multiply


def relu(node: gpuep.NodeInfo):
    return lambda x: np.maximum(x, 0, out=x)  # The mutable alias allows this.


def squeeze(node: gpuep.NodeInfo):
    return lambda x, axes=None: x.squeeze(None if axes is None or not axes.size else tuple(axes))


def definition(op_type: str) -> gpuep.KernelDefBuilder:
    builder = gpuep.KernelDefBuilder().set_execution_provider(NAME).set_operator_type(op_type)
    return builder.set_since_version(13).add_type_constraint("T", "tensor(float)")


class Provider(gpuep.ExecutionProvider):
    def get_kernel_registry(self) -> gpuep.KernelRegistry:
        registry = gpuep.KernelRegistry()
        registry.add_kernel(definition("Mul").build(), mul)
        registry.add_kernel(definition("Relu").add_input_output_mutable_alias(0, 0).build(), relu)
        view = definition("Squeeze").add_input_output_alias(0, 0).set_input_mem_type(1, gpuep.OrtMemType.CPU_INPUT)
        registry.add_kernel(view.build(), squeeze)
        return registry


class Factory(gpuep.EpFactory):
    name, vendor, version = NAME, "Example", "1.0.0"

    def get_supported_devices(self, hardware):
        return [gpuep.OrtEpDevice(self, hardware.cpu)]

    def create_provider(self, device, options):
        return Provider(NAME, options)


def create_ep_factories():
    return [Factory()]


def main() -> None:
    import onnx

    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        example (float[1, N] x) => (float[N] y) <int64[1] axes = {0}> {
            square = Mul(x, x)
            shifted = Sub(square, x)
            positive = Relu(shifted)
            y = Squeeze(positive, axes)
        }"""
    )
    gpuep.register_execution_provider_library("example", __file__)
    session = gpuep.InferenceSession(model, providers=[NAME])
    print(session.run(None, {"x": np.array([[-1, 0.5, 3]], np.float32)})[0])
    print(session.explain())


if __name__ == "__main__":
    main()
