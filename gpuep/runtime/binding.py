"""IOBinding."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuep.errors import InvalidRequest
from gpuep.ir.dtypes import Array
from gpuep.plan.array import DeviceArray, copy, on_device, transfer_stream
from gpuep.plan.device import Device
from gpuep.plan.dlpack import Region
from gpuep.plan.pool import shared_pool
from gpuep.plan.run import Destination
from gpuep.plan.tensor import DeviceTensor, to_host
from gpuep.runtime import places
from gpuep.runtime.options import RunOptions
from gpuep.runtime.values import OrtValue, duplicate

if TYPE_CHECKING:
    from gpuep.runtime.opened import Opened
    from gpuep.runtime.session import InferenceSession


class _Pointer(OrtValue):
    """Memory that nothing keeps alive, so a run waits until it is done with it."""


class IOBinding:
    """Inputs and outputs that stay in place from run to run. Each thread needs its own."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._inputs: dict[str, Any] = {}
        # A value to write into, or the device on which each run makes a new one. None is the host.
        self._outputs: dict[str, OrtValue | Device | None] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Each run reads the array as it is then."""
        self.session._opened().gate.input(name)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """An OrtValue, or anything else that a feed may hold."""
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int | None,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Dense memory at a pointer, or on OpenCL in a cl_mem. The caller keeps it alive."""
        self.bind_cpu_input(name, self._pointer(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int | None = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no pointer each run gives a new tensor on that device, whatever its shape."""
        if buffer_ptr is None:
            self._bind_output(name, self._device(device_type, device_id))
        elif element_type is None or shape is None:
            raise InvalidRequest(f"Output {name!r} has a buffer_ptr, so it needs element_type and shape too.")
        else:
            self._bind_output(name, self._pointer(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Each run writes into this OrtValue, or this array of any library. It may be bound as an input too."""
        value = OrtValue.from_dlpack(ortvalue)
        if isinstance(tensor := value._tensor(), np.ndarray) and not tensor.flags.writeable:
            raise InvalidRequest(f"Output {name!r} cannot be written into a read-only array.")
        self._bind_output(name, value)

    def _bind_output(self, name: str, target: OrtValue | Device | None) -> None:
        self.session._opened().gate.outputs([name])
        self._outputs[name] = target

    def _device(self, name: str, number: int | None) -> Device | None:
        own = self.session._opened().device  # It may be in the caller's context.
        return own if own and (own.name, own.number) == (name, number or 0) else places.find_device(name, number)

    def _pointer(
        self, name: str, number: int | None, element_type: Any, shape: Sequence[int], address: int
    ) -> OrtValue:
        region = Region(int(address), places.checked_shape(shape), places.element_dtype(element_type))
        return _Pointer(places.view(self._device(name, number), region))

    def run(self, opened: Opened, options: RunOptions | None) -> None:
        """What `run_with_iobinding` does."""
        if not self._outputs:
            raise InvalidRequest("No output is bound. Call bind_output or bind_ortvalue_output first.")
        self._results = None  # Unless the caller has kept them, their memory serves this run.
        feeds = opened.gate.feeds(self._inputs)
        is_fed = _overlaps(feeds.values())
        wishes: dict[str, Destination] = {}
        for name, target in self._outputs.items():
            if not isinstance(target, OrtValue):
                wishes[name] = True if target else None
            elif isinstance(tensor := target.content(), DeviceArray):
                # A later stage may still read the input, so it is overwritten only at the end.
                wishes[name] = True if is_fed(tensor) else tensor
        results = keep_apart(opened.run(feeds, tuple(self._outputs), options, wishes), feeds.values())
        for (name, target), result in zip(self._outputs.items(), results, strict=True):
            if isinstance(target, OrtValue):
                _check_fit(name, target.content(), result)
        delivered = [self._deliver(opened, name, result) for name, result in zip(self._outputs, results, strict=True)]
        if options is None or not options.defers():
            for value in (*self._inputs.values(), *self._outputs.values()):
                if isinstance(value, _Pointer) and isinstance(tensor := value.content(), DeviceArray):
                    tensor.acquire(None, write=True)
                    tensor.check()
        self._results = delivered

    def _deliver(self, opened: Opened, name: str, result: Any) -> OrtValue:
        target = self._outputs[name]
        if isinstance(target, OrtValue):
            if (tensor := target.content()) is not result:
                on_one_device = isinstance(tensor, DeviceArray) and isinstance(result, DeviceArray)
                copy(tensor, result, (opened.stream or transfer_stream(tensor.device)) if on_one_device else None)
            return target
        if target is None or not isinstance(result, np.ndarray | DeviceTensor) or result.dtype.hasobject:
            return OrtValue(to_host(result), opened.gate.output_types[name])
        return OrtValue(on_device(result, shared_pool(target)))

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order of binding."""
        if self._results is None:
            raise InvalidRequest("This IOBinding has no outputs yet. Call run_with_iobinding first.")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            duplicate(value.numpy()) if value.device_name() == "cpu" else value.numpy() for value in self.get_outputs()
        ]

    def synchronize_inputs(self) -> None:
        """Wait for all of the caller's work on the devices that bound pointers lie on."""
        for device in {value._device() for value in self._inputs.values() if isinstance(value, _Pointer)}:
            if device is not None:
                device.synchronize()

    def synchronize_outputs(self) -> None:
        for value in self._results or ():
            value.synchronize()

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = None


def keep_apart(results: Sequence[Any], feeds: Iterable[Any]) -> list[Any]:
    """Copy each result that is a feed or an earlier result, since every output belongs to the caller."""
    seen, apart = set(map(id, feeds)), []
    for result in results:
        apart.append(duplicate(result) if id(result) in seen else result)
        seen.add(id(result))
    return apart


def _overlaps(values: Iterable[Any]) -> Callable[[DeviceArray], bool]:
    """A test for whether a tensor may share memory with any of these."""
    spans = sorted((one.block.address, one.block.address + one.nbytes) for one in values if type(one) is DeviceArray)
    furthest = [0, *accumulate((end for _, end in spans), max)]
    return lambda one: furthest[bisect_left(spans, (one.block.address + one.nbytes, 0))] > one.block.address


def _check_fit(name: str, tensor: Array | DeviceArray, result: Any) -> None:
    if not isinstance(result, np.ndarray | DeviceTensor):
        raise InvalidRequest(f"Output {name!r} is no tensor, so it cannot be written into one. Use bind_output.")
    if (tensor.shape, tensor.dtype) != (result.shape, result.dtype):
        raise InvalidRequest(
            f"Output {name!r} is {result.dtype}{list(result.shape)}, but is bound to "
            f"{tensor.dtype}{list(tensor.shape)}. Bind memory that fits, or call bind_output with no pointer."
        )
