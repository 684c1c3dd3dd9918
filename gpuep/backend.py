"""gpuep as an `onnx.backend`. Pass this module wherever ONNX's tools ask for one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep

from gpuep.errors import InvalidArgument
from gpuep.providers.api import get_available_providers
from gpuep.runtime.session import InferenceSession

_PROVIDERS = {"CPU": "CPUExecutionProvider", "CUDA": "CUDAExecutionProvider", "OPENCL": "OpenCLExecutionProvider"}


class PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def feed(self, inputs: Any) -> dict[str, Any]:
        """Inputs by name, from a mapping, a sequence in the model's order, or one array."""
        if not isinstance(inputs, Mapping):
            names = [argument.name for argument in self.session.get_inputs()]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) > len(names):
                raise InvalidArgument(f"the model takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=False))
        return {name: np.asarray(value) if isinstance(value, np.generic) else value for name, value in inputs.items()}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(self.session.run(None, self.feed(inputs)))


class GpuepBackend(Backend):
    """A device is CPU, CUDA or OPENCL, with an optional number: "CUDA:1"."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _PROVIDERS.get(device.partition(":")[0].upper()) in get_available_providers()

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Keywords go to InferenceSession; `providers` overrides the device."""
        if "providers" not in kwargs:
            kind, _, number = device.upper().partition(":")
            if not cls.supports_device(device):
                present = ", ".join(filter(cls.supports_device, _PROVIDERS))
                raise InvalidArgument(f"there is no device {device!r}; this machine has {present}")
            kwargs["providers"] = [(_PROVIDERS[kind], {"device_id": number} if number else {})]
        return PreparedModel(InferenceSession(model, **kwargs))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on a sequence of arrays, in the operator's newest version unless `opset_version` is given."""
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", None)
        if opset is None:
            known = onnx.defs.has(node.op_type, node.domain)
            opset = onnx.defs.get_schema(node.op_type, node.domain).since_version if known else 1
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = GpuepBackend.is_compatible
prepare = GpuepBackend.prepare
run_model = GpuepBackend.run_model
run_node = GpuepBackend.run_node
supports_device = GpuepBackend.supports_device
