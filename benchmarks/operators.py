"""Single operators on large inputs, beside onnxruntime on the processor, the worst ratio first.

A name selects every case that contains it, in any letter case. It exits with 1 if a case fails or is over 5x slower.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from benchmarks import measure, sessions
from gpuep.bench.accuracy import TOLERANCES, relative_error

MOST_SLOWDOWN = 5


class Random(NamedTuple):
    """A tensor that is made only if its case is chosen. It is fed, unless it is a weight."""

    shape: tuple[int, ...]
    dtype: type = np.float32
    low: float = -1
    high: float = 1
    weight: bool = False

    def make(self, random: np.random.Generator) -> np.ndarray:
        if np.dtype(self.dtype).kind == "f":
            return random.uniform(self.low, self.high, self.shape).astype(self.dtype)
        return random.integers(self.low, self.high, self.shape).astype(self.dtype)


class Case(NamedTuple):
    operator: str
    inputs: tuple  # Random, None for an input that is left out, or the content of a constant.
    attributes: dict
    outputs: int


def real(*shape: int) -> Random:
    return Random(shape)


def positive(*shape: int, weight: bool = False) -> Random:
    return Random(shape, low=0.1, high=2, weight=weight)


def weight(*shape: int) -> Random:
    return Random(shape, low=-0.05, high=0.05, weight=True)


def indices(limit: int, *shape: int) -> Random:
    return Random(shape, np.int64, 0, limit)


CASES: dict[str, Case] = {}


def case(name: str, *inputs: object, outputs: int = 1, **attributes: object) -> None:
    CASES[name] = Case(name.partition("-")[0], inputs, attributes, outputs)


SIDE = 2048
MATRIX, MASK, IMAGE = real(SIDE, SIDE), Random((SIDE, SIDE), bool, 0, 2), real(1, 64, 224, 224)
BYTES, SCALE = Random((512, 1024), np.uint8, 0, 128), np.float32(0.02)
BYTE_WEIGHTS = Random((1024, 1024), np.int8, -64, 64, weight=True)

for names, operands in {
    "Abs Neg Sign Ceil Floor Round Exp Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh IsNaN IsInf": [MATRIX],
    "Relu LeakyRelu Elu Selu Celu Gelu Sigmoid HardSigmoid HardSwish Softplus Softsign Mish Shrink": [MATRIX],
    "Softmax LogSoftmax Hardmax LpNormalization Trilu Transpose Identity": [MATRIX],
    "Log Sqrt Reciprocal": [positive(SIDE, SIDE)],
    "Add Sub Mul Max Min Equal Less Greater": [MATRIX, MATRIX],
    "Div Pow": [positive(SIDE, SIDE)] * 2,
    "Sum Mean": [MATRIX] * 3,
    "And Or Xor": [MASK, MASK],
    "Not NonZero": [MASK],
    "BitwiseAnd Mod": [Random((SIDE, SIDE), np.int32, 1, 1000)] * 2,
    "GlobalAveragePool GlobalMaxPool MeanVarianceNormalization": [IMAGE],
}.items():
    for name in names.split():
        case(name, *operands)
case("Add-row", MATRIX, real(SIDE))
case("Add-column", MATRIX, real(SIDE, 1))
case("Add-int64", indices(99, SIDE, SIDE), indices(99, SIDE, SIDE))
case("Pow-square", MATRIX, np.float32(2))
case("Clip", MATRIX, np.float32(-0.5), np.float32(0.5))
case("PRelu", IMAGE, weight(64, 1, 1))
case("Where", MASK, MATRIX, MATRIX)
case("Cast-float16", MATRIX, to=10)
case("Cast-int64", Random((SIDE, SIDE), high=1000), to=7)

for kind in "Sum", "Mean", "Max", "L2", "LogSumExp":
    for label, axes in {"rows": [1], "columns": [0], "all": [0, 1]}.items():
        case(f"Reduce{kind}-{label}", positive(SIDE, SIDE), axes)
case("ReduceProd", Random((SIDE, SIDE), low=0.99, high=1.01), [1])
case("ReduceSum-short", real(2**20, 4), [1])
for label, axis in {"rows": 1, "columns": 0}.items():
    case(f"ArgMax-{label}", MATRIX, axis=axis)
    case(f"CumSum-{label}", MATRIX, np.int64(axis))
case("CumSum-long", positive(2**22), np.int64(0))
case("Softmax-channels", IMAGE, axis=1)
case("TopK-few", real(64, 50000), [10], outputs=2)
case("TopK-short", real(20000, 16), [2], outputs=2)
case("TopK-long", real(1, 50000), [50000], outputs=2)
case("TopK-all", real(256, 4096), [4096], outputs=2)

case("LayerNormalization", real(4096, 768), weight(768), weight(768))
case("RMSNormalization", real(4096, 768), weight(768))
case("BatchNormalization", IMAGE, weight(64), weight(64), weight(64), positive(64, weight=True))
case("InstanceNormalization", IMAGE, weight(64), weight(64))
case("GroupNormalization", IMAGE, weight(64), weight(64), num_groups=8)
case("LRN", IMAGE, size=5)

case("MatMul", real(1024, 1024), weight(1024, 1024))
case("MatMul-fed", real(1024, 1024), real(1024, 1024))
case("MatMul-vector", real(1, 4096), weight(4096, 4096))
case("MatMul-batched", real(96, 128, 64), real(96, 64, 128))
case("Gemm", real(512, 1024), weight(1024, 1024), weight(1024), transB=1)
case("Einsum", real(8, 128, 12, 64), real(8, 128, 12, 64), equation="bqhd,bkhd->bhqk")
case("Attention", *[real(2, 12, 512, 64)] * 3)
case("Attention-causal", *[real(2, 12, 512, 64)] * 3, is_causal=1)
case("MatMulInteger", BYTES, BYTE_WEIGHTS)
case("QLinearMatMul", BYTES, SCALE, np.uint8(64), BYTE_WEIGHTS, SCALE, np.int8(0), np.float32(1), np.uint8(128))
case("QuantizeLinear", MATRIX, SCALE, np.uint8(128))
case("DequantizeLinear", Random((SIDE, SIDE), np.uint8, 0, 256), SCALE, np.uint8(128))
case("DynamicQuantizeLinear", MATRIX, outputs=3)
for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    case(name, real(200, 8, 256), weight(1, gates * 256, 256), weight(1, gates * 256, 256), hidden_size=256)
for label, (steps, batch, units, directions) in {
    "long": (1000, 1, 128, 1),
    "wide": (200, 1, 512, 1),
    "both": (80, 16, 256, 2),
}.items():
    matrices = [weight(directions, 4 * units, units)] * 2
    case(
        f"LSTM-{label}",
        real(steps, batch, units),
        *matrices,
        hidden_size=units,
        direction=["forward", "bidirectional"][directions - 1],
    )

case("Conv-3x3", real(1, 128, 56, 56), weight(128, 128, 3, 3), pads=[1] * 4)
case("Conv-1x1", real(1, 256, 56, 56), weight(256, 256, 1, 1))
case("Conv-stem", real(4, 3, 224, 224), weight(64, 3, 7, 7), pads=[3] * 4, strides=[2, 2])
case("Conv-depthwise", IMAGE, weight(64, 1, 3, 3), pads=[1] * 4, group=64)
case("Conv-grouped", real(1, 256, 56, 56), weight(256, 8, 3, 3), pads=[1] * 4, group=32)
case("Conv-1d", real(1, 128, 8192), weight(128, 128, 7), dilations=[3], pads=[9, 9])
case("Conv-3d", real(1, 32, 16, 56, 56), weight(32, 32, 3, 3, 3), pads=[1] * 6)
case("ConvTranspose-2d", real(1, 128, 56, 56), weight(128, 64, 4, 4), strides=[2, 2], pads=[1] * 4)
case("ConvTranspose-1d", real(1, 256, 1024), weight(256, 128, 16), strides=[8], pads=[4, 4])
case("ConvInteger", Random((1, 64, 56, 56), np.uint8, 0, 128), Random((64, 64, 3, 3), np.uint8, 0, 64, weight=True))
for name in "MaxPool", "AveragePool", "LpPool":
    case(name, IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
for mode in "nearest", "linear", "cubic":
    case(f"Resize-{mode}", real(1, 64, 112, 112), None, np.float32([1, 1, 2, 2]), mode=mode)
case("GridSample", real(1, 32, 224, 224), real(1, 224, 224, 2))

case("Transpose-channels", IMAGE, perm=[0, 2, 3, 1])
case("Transpose-heads", real(32, 128, 12, 64), perm=[0, 2, 1, 3])
case("Concat", MATRIX, MATRIX, axis=1)
case("Split", MATRIX, outputs=4, axis=1, num_outputs=4)
case("Slice", MATRIX, [1, 1], [-1, -1], [0, 1], [1, 2])
case("Tile", real(512, 512), [4, 4])
case("Expand", real(SIDE, 1), [SIDE, SIDE])
for mode in "constant", "reflect", "edge":
    case(f"Pad-{mode}", IMAGE, [0, 0, 3, 3] * 2, mode=mode)
case("DepthToSpace", IMAGE, blocksize=2)
case("SpaceToDepth", IMAGE, blocksize=2)
case("Gather-rows", weight(10000, 768), indices(10000, 4096))
case("Gather-columns", MATRIX, indices(SIDE, SIDE), axis=1)
case("GatherElements", MATRIX, indices(SIDE, SIDE, SIDE), axis=1)
case("GatherND", MATRIX, indices(SIDE, 2**20, 2))
case("ScatterElements", MATRIX, indices(SIDE, SIDE, 512), real(SIDE, 512), axis=1, reduction="add")
case("ScatterND", MATRIX, np.arange(0, SIDE, 2)[:, None], real(SIDE // 2, SIDE))
case("ScatterND-add", real(4096, 64), indices(4096, 20000, 1), real(20000, 64), reduction="add")
case("OneHot", indices(1000, 4096), np.int64(1000), np.float32([0, 1]))
case("Compress", MATRIX, Random((SIDE,), bool, 0, 2), axis=0)
case("Unique", indices(10000, 2**18))
case("DFT", real(256, 1024, 1), None, np.int64(1))
case("STFT", real(1, 160000, 1), np.int64(160), positive(512, weight=True))


def build(case: Case) -> tuple[bytes, dict[str, np.ndarray]]:
    """The model and its feed."""
    random, feed, constants = np.random.default_rng(0), {}, []
    names = ["" if given is None else f"input{index}" for index, given in enumerate(case.inputs)]
    for name, given in zip(names, case.inputs, strict=True):
        array = given.make(random) if isinstance(given, Random) else np.asarray(given)
        if isinstance(given, Random) and not given.weight:
            feed[name] = array
        elif name:
            constants.append(numpy_helper.from_array(array, name))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    outputs = [f"output{index}" for index in range(case.outputs)]
    node = helper.make_node(case.operator, names, outputs, **case.attributes)
    graph = helper.make_graph([node], "case", inputs, map(helper.make_empty_tensor_value_info, outputs), constants)
    return helper.make_model(
        graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)]
    ).SerializeToString(), feed


def time_case(case: Case, provider: sessions.Provider, rounds: int, seconds: float) -> dict[str, float]:
    model, feed = build(case)
    runtimes = {
        "gpuep": sessions.gpuep_session(model, provider, allow_host=True),
        "onnxruntime": sessions.onnxruntime_session(model, timed=True),
    }
    runs = {name: partial(session.run, None, feed) for name, session in runtimes.items()}
    # onnxruntime adds millions of numbers one by one in float32, so the scripts' usual tolerance is too strict.
    if (error := relative_error(*(run() for run in runs.values()))) > TOLERANCES["fp32"]:
        raise ValueError(f"the relative error is {error:.1e}")
    return measure.interleave(runs, rounds, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="as in: reduce conv-3x3")
    parser.add_argument("--provider", choices=sessions.PROVIDERS, default="opencl")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each runtime takes")
    parser.add_argument("--seconds", type=float, default=0.05, help="length of a turn")
    arguments = parser.parse_args()
    chosen = [name for name in CASES if any(part.lower() in name.lower() for part in arguments.names or [""])]
    if not chosen:
        parser.error(f"no case matches; the cases are {', '.join(CASES)}")

    provider, ratios, rows, failures = sessions.best_provider(arguments.provider), {}, {}, []
    # In another process, so that a kernel which crashes costs only its own case.
    start_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker = start_worker()
    for name in chosen:
        try:
            times = worker.submit(time_case, CASES[name], provider, arguments.rounds, arguments.seconds).result()
        except Exception as error:
            if isinstance(error, BrokenExecutor):
                worker = start_worker()
            failures.append(f"FAILED {name}: {type(error).__name__}: {error}".splitlines()[0])
            print(failures[-1], file=sys.stderr)
            continue
        ratios[name] = times["gpuep"] / times["onnxruntime"]
        rows[name] = [name, *(f"{time:.3f}" for time in times.values()), f"{ratios[name]:.2f}x"]
        print(*rows[name], file=sys.stderr)
    worker.shutdown()
    header = ["case", f"{arguments.provider} ms", "onnxruntime ms", "slowdown"]
    print(measure.table(header, [rows[name] for name in sorted(ratios, key=ratios.get, reverse=True)]))
    slow = sum(ratio > MOST_SLOWDOWN for ratio in ratios.values())
    print(
        "",
        *failures,
        f"Of {len(chosen)} cases, {slow} are over {MOST_SLOWDOWN}x slower and {len(failures)} failed.",
        sep="\n",
    )
    return 1 if slow or failures else 0


if __name__ == "__main__":
    sys.exit(main())
