"""Other libraries on the same CUDA card, behind one interface: CuPy and torch, and stand-ins on the test double.

Each works on a stream of its own, which is current inside `with`.
"""

import sys
from types import SimpleNamespace

import numpy as np

from gpuep.plan import dlpack

_CYCLES = 2 * 10**9  # About a second.


class CuPy:
    def __init__(self):
        import cupy

        self._cupy, self._stream = cupy, cupy.cuda.Stream(non_blocking=True)
        self.handle, self.take, self.read = self._stream.ptr, cupy.from_dlpack, cupy.asnumpy
        source = 'extern "C" __global__ void spin(long long n) { for (auto t = clock64(); clock64() - t < n;); }'
        self._spin = cupy.RawKernel(source, "spin")
        self._spin((1,), (1,), (np.int64(1),))  # Loading a kernel may wait for the device.

    def __enter__(self):
        self._stream.__enter__()
        return self

    def __exit__(self, *exception):
        self._stream.__exit__(*exception)

    def array(self, host):
        array = self._cupy.array(host)
        self._stream.synchronize()
        return array

    def address(self, array):
        return array.data.ptr

    def assign(self, destination, source):
        destination.data.copy_from_device_async(source.data, source.nbytes, self._stream)

    def lag(self):
        self._spin((1,), (1,), (np.int64(_CYCLES),))

    def is_behind(self):
        return not self._stream.done

    def capture(self, work):
        self._stream.begin_capture()
        try:
            work()
        finally:
            self._stream.end_capture()


class Torch:
    def __init__(self):
        import torch

        self._torch, self._stream = torch, torch.cuda.Stream()
        self.handle, self.take, self._current = (
            self._stream.cuda_stream,
            torch.from_dlpack,
            torch.cuda.stream(self._stream),
        )
        torch.cuda._sleep(1)

    def __enter__(self):
        self._current.__enter__()
        return self

    def __exit__(self, *exception):
        self._current.__exit__(*exception)

    def array(self, host):
        return self._torch.from_numpy(host).cuda()

    def read(self, array):
        return array.cpu().numpy()

    def address(self, array):
        return array.data_ptr()

    def assign(self, destination, source):
        destination.copy_(source)

    def lag(self):
        self._torch.cuda._sleep(_CYCLES)

    def is_behind(self):
        return not self._stream.query()

    def capture(self, work):
        with self._torch.cuda.graph(self._torch.cuda.CUDAGraph(), stream=self._stream):
            work()


class _Array:
    def __init__(self, library, region):
        self.library, self.region, self.device = library, region, SimpleNamespace(id=0)

    def memory(self):
        return self.library.card.array(self.region.address, self.region.shape, self.region.dtype)


class _WithInterface(_Array):
    @property
    def __cuda_array_interface__(self):
        region = self.region
        data, stream = (region.address, False), self.library.handle
        return {"version": 3, "data": data, "shape": region.shape, "typestr": region.dtype.str, "stream": stream}


class _WithDLPack(_Array):
    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.library.hold_back(stream or 1)
        return dlpack.write(self.region, (dlpack.CUDA, 0), max_version)


class _WithBoth(_WithInterface, _WithDLPack):
    pass


class StandIn:
    """On the double. Its arrays offer what those of `cupy`, `torch` or `numba` offer."""

    def __init__(self, card, manner, monkeypatch):
        self.card, self.handle = card, card.new_stream()
        self._kind = {"cupy": _WithBoth, "torch": _WithDLPack, "numba": _WithInterface}[manner]
        if manner == "torch":
            cuda = SimpleNamespace(current_stream=lambda device: SimpleNamespace(cuda_stream=self.handle))
            monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=_WithDLPack, cuda=cuda))

    def __enter__(self):
        self.card.setDevice(0)
        return self

    def __exit__(self, *exception):
        self.card.ctxSetCurrent(0)

    def hold_back(self, stream, behind=None):
        event = self.card.eventCreateWithFlags(0)
        self.card.eventRecord(event, behind or self.handle)
        self.card.streamWaitEvent(stream, event)

    def array(self, host):
        array = self._kind(self, dlpack.Region(self.card.allocate(host.nbytes), host.shape, host.dtype))
        array.memory()[...] = host
        return array

    def take(self, value):
        if self._kind is not _WithInterface:
            return self._kind(self, dlpack.read(value, self.handle))
        interface = value.__cuda_array_interface__
        self.hold_back(self.handle, behind=interface["stream"])
        region = dlpack.Region(interface["data"][0], interface["shape"], np.dtype(interface["typestr"]), value)
        return self._kind(self, region)

    def read(self, array):
        self.card.streamSynchronize(self.handle)
        return array.memory().copy()

    def address(self, array):
        return array.region.address

    def assign(self, destination, source):
        region = source.region
        self.card.memcpyAsync(destination.region.address, region.address, source.memory().nbytes, 4, self.handle)

    def lag(self):
        self.card.lag(self.handle)
        self.card.enqueue(self.handle, lambda: None)

    def is_behind(self):
        return not self.card.is_idle(self.handle)

    def capture(self, work):
        self.card.streamBeginCapture(self.handle, 0)
        try:
            work()
        finally:
            self.card.streamEndCapture(self.handle)  # It fails if the capture was spoiled.
