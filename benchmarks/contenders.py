"""The ways to run one case of the GPU benchmark. Every timed call returns only once the device has finished."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import gpuep
from benchmarks import measure, sessions
from benchmarks.models import Model


@dataclass
class Contender:
    on_device: Callable[[], object]  # Inputs and outputs stay in device memory.
    fetch: Callable[[object], list[np.ndarray]]  # Brings back what `on_device` returned.
    host_to_host: Callable[[], list[np.ndarray]]


class Bench:
    """One model, feed and precision on one device, with the answer that every contender must give."""

    def __init__(self, model: Model, batch: int, precision: str, device: str, exporter: str) -> None:
        self.precision, self.device = precision, device
        self.dtype = {"fp32": torch.float32, "fp16": torch.float16}[precision]
        self.path, self.feed = model.export(exporter), model.feed(batch)

        torch.set_grad_enabled(False)
        # By default torch convolves float32 in TF32, which is neither an equal precision nor a reference.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self.module = model.module().to(device)
        with FlopCounterMode(display=False) as counter:
            self.expected = _download(self.module(self._upload(torch.float32)))
        self.flops = counter.get_total_flops()
        self.module.to(self.dtype)
        if precision == "fp16":
            self.module.to(memory_format=torch.channels_last)  # The layout of the tensor cores' convolutions.
        torch.backends.cudnn.benchmark = True

    def builders(self, providers: list[str], torch_modes: list[str]) -> Iterator[tuple[str, Callable[[], Contender]]]:
        """Each contender's name and the function that prepares it."""
        on_gpu = self.device == "cuda"
        if "cuda" in providers and on_gpu:
            yield "gpuep cuda", partial(self._gpuep, sessions.CUDA)
        if "opencl" in providers and sessions.find_provider(sessions.OPENCL, on_gpu):
            yield "gpuep opencl", partial(self._gpuep, sessions.OPENCL)
        for mode in torch_modes:
            yield f"torch {mode}", partial(self._torch, mode)
        if find_spec("onnxruntime"):
            import onnxruntime

            available, half = onnxruntime.get_available_providers(), self.precision == "fp16"
            provider = (sessions.CUDA, {"use_tf32": "0"}) if on_gpu else (sessions.NUMPY, {})
            if provider[0] in available:
                yield "onnxruntime", partial(self._onnxruntime, provider, half)
            # TensorRT's float32 is TF32, and the provider has no option to change that.
            if on_gpu and half and "TensorrtExecutionProvider" in available and find_spec("tensorrt"):
                yield "tensorrt", partial(self._onnxruntime, ("TensorrtExecutionProvider", {"trt_fp16_enable": "True"}))

    def error(self, contender: Contender) -> float:
        """Check both paths, on later calls too: those are the ones that replay a captured graph."""
        errors = []
        for _ in range(4):
            errors.append(measure.check(contender.fetch(contender.on_device()), self.expected, self.precision))
            errors.append(measure.check(contender.host_to_host(), self.expected, self.precision))
        return max(errors)

    def floor(self) -> dict[str, float]:
        """The time for the model's arithmetic, or for moving its bytes once, at this device's measured peak rates."""
        side, count = (4096, 2**28) if self.device == "cuda" else (128, 2**20)
        matrix = torch.randn(side, side, dtype=self.dtype, device=self.device)
        source, target = torch.zeros(2, count, dtype=torch.uint8, device=self.device)
        flops_per_ms = 2 * side**3 / self._queued_milliseconds(lambda: matrix @ matrix)
        bytes_per_ms = 2 * count / self._queued_milliseconds(lambda: target.copy_(source))

        # Only a few rows of an embedding table are read.
        layers = [layer for layer in self.module.modules() if not isinstance(layer, torch.nn.Embedding)]
        weights = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))
        moved = (weights + sum(array.size for array in [*self.feed.values(), *self.expected])) * self.dtype.itemsize
        return {"flops": self.flops, "bytes": moved, "floor_ms": max(self.flops / flops_per_ms, moved / bytes_per_ms)}

    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.device == "cuda" else "the processor"

    def _queued_milliseconds(self, operation: Callable[[], object], count: int = 10) -> float:
        def run() -> None:
            for _ in range(count):
                operation()
            self._synchronize()

        return measure.repeat(run, 0.1) / count

    def _synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def _upload(self, dtype: torch.dtype) -> list[torch.Tensor]:
        # Converting after the copy leaves the conversion to the device, where it is quickest.
        tensors = [torch.from_numpy(array).to(self.device) for array in self.feed.values()]
        return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]

    def _torch(self, mode: str) -> Contender:
        resident = self._upload(self.dtype)
        module = self.module if mode == "eager" else torch.compile(self.module, mode=mode, dynamic=False)

        def call(inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            if mode != "eager":
                torch.compiler.cudagraph_mark_step_begin()
            return module(inputs)

        def on_device() -> tuple[torch.Tensor, ...]:
            outputs = call(resident)
            self._synchronize()
            return outputs

        return Contender(on_device, _download, lambda: _download(call(self._upload(self.dtype))))

    def _gpuep(self, provider: str) -> Contender:
        name, options = sessions.require_provider(provider, on_gpu=self.device == "cuda")
        session = sessions.gpuep_session(self.path, (name, {**options, "precision": self.precision}))
        return self._bound(gpuep, session, *sessions.memory_of((name, options)))

    def _onnxruntime(self, provider: sessions.Provider, half: bool = False) -> Contender:
        import onnxruntime

        return self._bound(
            onnxruntime, sessions.onnxruntime_session(self.path, provider, half, timed=True), self.device, 0
        )

    def _bound(self, runtime, session, memory: str, device_id: int) -> Contender:
        binding = session.io_binding()
        for name, array in self.feed.items():
            binding.bind_ortvalue_input(name, runtime.OrtValue.ortvalue_from_numpy(array, memory, device_id))
        for output in session.get_outputs():
            binding.bind_output(output.name, memory, device_id)
        binding.synchronize_inputs()

        def on_device() -> None:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return Contender(on_device, lambda _: binding.copy_outputs_to_cpu(), partial(session.run, None, self.feed))


def _download(outputs: tuple[torch.Tensor, ...]) -> list[np.ndarray]:
    return [output.float().cpu().numpy() for output in outputs]
