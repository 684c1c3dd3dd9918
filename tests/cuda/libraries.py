"""Stand-ins for the calls of cuBLASLt and cuDNN that need a card.

The descriptors and graphs are the real libraries' own. They are read back, and evaluated with numpy on the double.
"""

import ctypes
import functools
import json
import math
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

import ml_dtypes
import numpy as np
from gpuep_cuda import cublaslt

NOT_SUPPORTED = 15
WORKSPACE_BYTES = 4096
H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "pciDeviceId": 0x2330,
    "cudaDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "warpSize": 32,
    "maxSharedMemoryPerBlock": 49152,
    "maxSharedMemoryPerBlockOptin": 232448,
    "reservedSharedMemoryPerBlock": 1024,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxCtasPerSM": 32,
    "maxThreadsPerSM": 2048,
    "maxThreadsPerBlock": 1024,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "totalGlobalMem": 81559 * 2**20,
    "l2CacheSize": 50 * 2**20,
    "memoryBusWidth": 5120,
    "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000,
}
_CUDA_TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
_CUDNN_TYPES = {"FLOAT": np.float32, "HALF": np.float16, "BFLOAT16": ml_dtypes.bfloat16}


def described_h100(cudnn):
    return {"device_property": cudnn.create_device_properties(json.dumps(H100)), "sm_version": 90}


class _Library:
    def __init__(self, card, real):
        self._card, self._real = card, real
        self.declines = False
        self.searches = 0  # How often it was asked for routines.
        self.slowness = [1, 1, 1]  # The time that each candidate takes.
        self.used = []  # The candidate of each call.
        self._warm = set()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def _enqueue(self, stream, identity, candidate, workspace, work):
        card = self._card
        assert card.ctxGetCurrent(), "the device is not current"
        assert identity in self._warm or not card.is_capturing(stream), "a first call may allocate or load code"
        self._warm.add(identity)
        card.counts["library_calls"] += not card.is_capturing(stream)

        def run():
            card.array(workspace, (WORKSPACE_BYTES,), np.uint8)[...] = 0xFF
            card.clock += self.slowness[candidate]
            self.used.append(candidate)
            with np.errstate(all="ignore"):
                work()

        card.enqueue(stream, run, self.name)


class CublasLt(_Library):
    name = "cuBLASLt"

    def __init__(self, card, real):
        super().__init__(card, real)
        self.compute_types = set()
        self._alignments = []

    def _read(self, kind, descriptor, attribute, ctype):
        value, written = ctype(), c_size_t()
        getter = getattr(self._real, f"cublasLt{kind}GetAttribute")
        assert getter(descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)), byref(written)) == 0
        return value.value

    def _matrix(self, layout):
        """The type, and the shape and strides as [batch, rows, columns]."""
        fields = c_uint32, c_int32, c_uint64, c_uint64, c_int64, c_int32, c_int64
        kind, order, rows, columns, leading, batch, step = (
            self._read("MatrixLayout", layout, *field) for field in enumerate(fields)
        )
        assert order == 0 and leading >= rows
        return (batch, rows, columns), _CUDA_TYPES[kind], (step, 1, leading)

    def _typed(self, name, arguments):
        """The arguments as the C function would get them, which also checks them against its prototype."""
        result, *parameters = cublaslt.PROTOTYPES[name]
        received = []
        ctypes.CFUNCTYPE(result, *parameters)(lambda *values: received.extend(values) or 0)(*arguments)
        return [c_void_p(v) if kind is c_void_p else v for v, kind in zip(received, parameters, strict=True)]

    def cublasLtCreate(self, handle):
        ctypes.cast(handle, ctypes.POINTER(c_void_p))[0] = 1
        return 0

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        _, _, a, b, c, d, preference, most, found, count = self._typed("cublasLtMatmulAlgoGetHeuristic", arguments)
        self.searches += 1
        types = [self._matrix(layout)[1] for layout in (a, b, c, d)]
        if self.declines or types[0] != types[1] or types[2] != types[3] or types[3] not in (types[0], np.float32):
            return NOT_SUPPORTED
        assert self._read("MatmulPreference", preference, 1, c_uint64) >= WORKSPACE_BYTES
        assert types[3] == np.float32 or self._read("MatmulPreference", preference, 3, c_uint32) == 2
        self._alignments.append([self._read("MatmulPreference", preference, at, c_uint32) for at in (5, 6, 7, 8)])
        for candidate, result in enumerate((cublaslt.Heuristic * min(most, 3)).from_address(found.value)):
            result.algo[:2] = len(self._alignments) - 1, candidate
            result.workspaceSize = WORKSPACE_BYTES
        c_int32.from_address(count.value).value = min(most, 3)
        return 0

    def cublasLtMatmul(self, *arguments):
        _, operation, alpha, *rest, algorithm, workspace, room, stream = self._typed("cublasLtMatmul", arguments)
        search, candidate = (c_uint64 * 2).from_address(algorithm.value)
        alpha, beta = (ctypes.c_float.from_address(scalar.value).value for scalar in (alpha, rest.pop(4)))
        matrices = [
            (address.value, *self._matrix(layout)) for address, layout in zip(rest[::2], rest[1::2], strict=True)
        ]
        assert all(each[0] % promised == 0 for each, promised in zip(matrices, self._alignments[search], strict=True))
        assert room >= WORKSPACE_BYTES and workspace.value % 256 == 0
        compute, *transposed, epilogue = (self._read("MatmulDesc", operation, at, c_int32) for at in (0, 3, 4, 7))
        bias = self._read("MatmulDesc", operation, 8, c_void_p)
        assert epilogue in (1, 2, 4, 6, 32, 36)
        self.compute_types.add(compute)

        def work():
            a, b, c, d = (self._card.array(*matrix) for matrix in matrices)
            assert not any(np.shares_memory(d, factor) for factor in (a, b))
            a, b = (
                x.astype(np.float32).mT if t else x.astype(np.float32) for x, t in zip((a, b), transposed, strict=True)
            )
            y = alpha * (a @ b) + (beta * c.astype(np.float32) if beta else 0)
            assert y.shape == d.shape
            if epilogue & 4:
                y += self._card.array(bias, (d.shape[1], 1), d.dtype).astype(np.float32)
            if epilogue & 32:
                y = 0.5 * y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
            d[...] = np.maximum(y, 0) if epilogue & 2 else y

        self._enqueue(stream.value, (search, candidate), candidate, workspace.value, work)
        return 0


class Cudnn(_Library):
    name = "cuDNN"
    plans_for_real = False  # Convolutions then also get cuDNN's own plans, for a described H100.

    def create_handle(self):
        return {"stream": 0}

    def set_stream(self, handle, stream):
        handle["stream"] = stream

    def pygraph(self, handle, **types):
        self.searches += 1
        return _Graph(self, self._real.pygraph(**types, **described_h100(self._real)))


class _Graph:
    def __init__(self, library, real):
        self._library, self._real = library, real

    def __getattr__(self, name):
        planning = name.startswith(("validate", "build_", "create_", "deselect_", "check_"))
        is_real = self._library.plans_for_real and not any(node.node_type.name == "SDPA" for node in self._real.nodes)
        if planning and self._library.declines:
            raise self._library.cudnnGraphNotSupportedError("told to decline")
        if name == "get_execution_plan_count" and not is_real:
            return lambda: 3
        if name == "get_plan_name_at_index" and not is_real:
            return lambda index: f"eng{index}"
        return (lambda *arguments: None) if planning and not is_real else getattr(self._real, name)

    def get_workspace_size_plan_at_index(self, index):
        return WORKSPACE_BYTES

    def execute_plan_at_index(self, pointers, workspace, index, handle):
        assert all(type(each) is int and each % 16 == 0 for each in (workspace, *pointers.values()))
        work = functools.partial(self._evaluate, dict(pointers))
        self._library._enqueue(handle["stream"], (self, index), min(index, 2), workspace, work)

    def _evaluate(self, pointers):
        def memory(tensor):
            dtype = _CUDNN_TYPES[tensor.data_type.name]
            return self._library._card.array(pointers[tensor.uid], tensor.dim, dtype, tensor.stride)

        known = {}
        for node in self._real.nodes:
            inputs = {
                port: known[tensor.uid] if tensor.is_virtual else memory(tensor).astype(np.float32)
                for port, tensor in node.inputs.items()
                if tensor is not None
            }
            output = next(iter(node.outputs.values()))
            known[output.uid] = _NODES[node.node_type.name](**inputs, **node.params)
            if not output.is_virtual:
                assert known[output.uid].shape == tuple(output.dim)
                memory(output)[...] = known[output.uid]


def _convolve(image, weight, stride, dilation, padding=None, pre_padding=None, post_padding=None):
    image = np.pad(image, [(0, 0), (0, 0), *zip(padding or pre_padding, padding or post_padding, strict=True)])
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(image, spans, range(2, image.ndim))
    windows = windows[:, :, *(slice(None, None, step) for step in (*stride, *dilation))]
    groups, taps = image.shape[1] // weight.shape[1], math.prod(weight.shape[2:])
    grouped = windows.reshape(len(image), groups, weight.shape[1], -1, taps)
    sums = np.einsum("ngcpt,gkct->ngkp", grouped, weight.reshape(groups, -1, weight.shape[1], taps), optimize=True)
    return sums.reshape(len(image), len(weight), *windows.shape[2 : image.ndim])


def _attend(q, k, v, attn_scale, generate_stats, bias=None):
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1) for each in (k, v))
    scores = q @ k.mT * np.float32(attn_scale) + (0 if bias is None else bias)
    peak = scores.max(-1, keepdims=True)
    # As flash attention does it: a rounded product for the peak, and a fused multiply-add for each score.
    factor = np.float32(math.log2(math.e))
    weights = np.exp2(
        (scores.astype(np.float64) * factor - np.where(peak == -np.inf, 0, peak) * factor).astype(np.float32)
    )
    total = weights.sum(-1, keepdims=True)
    return weights @ v / np.where(total == 0, 1, total)


def _pointwise(mode, **ports):
    return {"add": np.add, "relu": lambda x: np.maximum(x, 0)}[mode](*ports.values())


_NODES = {"CONV_FPROP": _convolve, "SDPA": _attend, "POINTWISE": _pointwise}
