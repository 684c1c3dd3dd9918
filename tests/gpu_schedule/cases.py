"""A small model for each kind of kernel that the gpu schedule writes, and for each of their edges.

Run as a module, it checks the cases that it is given by name, which is how Oclgrind gets to see them.
"""

import sys
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

import gpuep
from gpuep.codegen import gpu_writer
from tests.support import relative_error
from tests.text_models import as_written, feed_for, model, normal


@dataclass
class Case:
    content: bytes
    kernels: str  # The kinds that it launches at the first sizes.
    sizes: list = field(default_factory=lambda: [{}])
    groups: int = 64  # That fill the device. With few, a small problem gets the tiles of a large one.
    mask: object = None  # Makes the input `mask` from its shape.
    tolerance: float = 2e-6


def attention(query, key, value, mask=None, kind="float", shared=1, **case):
    inputs = f"{kind}[{query}] q, {kind}[{key}] k, {kind}[{value}] v" + (f", {kind}[{mask[0]}] mask" if mask else "")
    repeat = "{0}5 = Unsqueeze({0}, two) {0}6 = Expand({0}5, times) {0}4 = Reshape({0}6, merged)"
    repeat = repeat if shared > 1 else "{0}4 = Identity({0})"
    body = f"""{repeat.format("k")} {repeat.format("v")}
        t = Transpose<perm=[0,1,3,2]>(k4) s = MatMul(q, t) scale = CastLike(factor, s) scaled = Mul(s, scale)
        masked = {"Add(scaled, mask)" if mask else "Identity(scaled)"} w = Softmax(masked) y = MatMul(w, v4)"""
    heads, size = query.split(",")[1::2]
    grouping = {"two": [2], "times": [shared, 1, 1], "merged": [0, int(heads), -1, int(size)]} if shared > 1 else {}
    return Case(model(inputs, body, factor=0.25, **grouping), mask=mask and mask[1], **case)


def causal(shape):
    return np.where(np.tri(*shape[-2:], shape[-1] - shape[-2], dtype=bool), 0, -np.inf) + np.zeros(shape)


def early_keys(shape):
    """Leaves the first 70 keys open, but none for the second query, which then weighs them all equally."""
    mask = np.zeros(shape)
    mask[..., 70:] = mask[..., 1:2, :] = np.finfo(np.float32).min
    return mask


def late_keys(shape):
    return np.where(np.arange(shape[-1]) < shape[-1] - 5, -np.inf, 0) + np.zeros(shape)


def linear(x, depth, columns, kind="float", dtype=np.float32, **case):
    weights = {"w": normal(depth, columns, dtype=dtype), "b": normal(columns, dtype=dtype)}
    return Case(model(f"{kind}[{x},{depth}] x", "p = MatMul(x, w) s = Add(p, b) y = Abs(s)", **weights), **case)


def unary(inputs, body, kernels, sizes=({},), **weights):
    return Case(model(inputs, body, **weights), kernels, list(sizes))


def integers(*shape, dtype=np.int8):
    return (normal(*shape) * 40).astype(np.int64).astype(dtype)


def four_bits(rows, kernels):
    body = "y = com.microsoft.MatMulNBits<K=128, N=24, bits=4, block_size=32>(x, w, s)"
    return unary(f"float[{rows},128] x", body, kernels, w=integers(24, 4, 16, dtype=np.uint8), s=normal(96))


def eight_bits(rows, kernels):
    body = "d = DequantizeLinear(w, s) y = MatMul(x, d)"
    return unary(f"float[{rows},128] x", body, kernels, w=integers(128, 24), s=normal(24))


HALF = {"kind": "float16", "tolerance": 1e-3}
CASES = {
    "pointwise": unary("float[N,3] x", "y = Tanh(x)", "pointwise", [{"N": 5}, {"N": 301}]),
    "pointwise in turns": unary("float[N] x", "y = Abs(x)", "pointwise", [{"N": 2**13 + 3}, {"N": 9}]),
    "pointwise vectors": unary(
        "float16[N,8] x, bool[N,8] c, float16[N,1] z", "y = Where(c, x, z)", "pointwise", [{"N": 2**10 + 1}, {"N": 3}]
    ),
    "concat vectors": unary(
        "float[2,N,8] x, float[2,3,8] z", "y = Concat<axis=1>(x, z)", "pointwise", [{"N": 2**9}, {"N": 2}]
    ),
    "transpose": unary(
        "float[2,N,5,37] x", "t = Transpose<perm=[0,3,1,2]>(x) y = Relu(t)", "transpose", [{"N": 9}, {"N": 2}]
    ),
    "softmax": unary("float[3,N] x", "y = Softmax(x)", "reduce", [{"N": 300}, {"N": 7}]),
    "softmax of columns": unary("float[N,70,11] x", "y = Softmax<axis=1>(x)", "reduce", [{"N": 2}]),
    "layer norm": unary("float[N,136] x", "y = LayerNormalization(x, g)", "reduce", [{"N": 5}], g=normal(136)),
    "sum of a transpose": unary("int64[40,6] x", "t = Transpose(x) y = ReduceSum(t, a)", "reduce", a=[1]),
    "long softmax": unary("float[1,N] x", "y = Softmax(x)", "reduce reduce_part", [{"N": 2**15 + 5}]),
    "long columns": unary("float[4100,3] x", "y = ReduceMax(x, a)", "reduce reduce_part", a=[0]),
    "pool": unary("float[1,3,9,8] x", "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "reduce"),
    "depthwise conv": unary(
        "float[1,N,24,8] x",
        """t = Transpose<perm=[0,3,1,2]>(x) c = Conv<pads=[1,1,1,1], group=8>(t, w)
        p = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(c) y = Transpose<perm=[0,2,3,1]>(p)""",
        "reduce_vectors",
        [{"N": 12}, {"N": 2}],
        w=normal(8, 1, 3, 3),
    ),
    "vectors of 8-bit floats": unary(
        "float[2048,4] x",
        "e = Cast<to=17>(x) t = Cast<to=1>(e) s = ReduceMax(t) y = Neg(t)",
        "pointwise reduce",
        outputs="y, s",
    ),
    "matmul": linear("N", 37, 21, kernels="matmul", sizes=[{"N": 35}, {"N": 6}]),
    "matmul of 4 by 4": linear("70", 20, 68, kernels="matmul", groups=4),
    "matmul of 8 by 8": linear("130", 18, 100, kernels="matmul", groups=1),
    "matmul of halves": linear("2,N", 24, 40, dtype=np.float16, kernels="matmul", sizes=[{"N": 9}], **HALF),
    "matmul of doubles": linear("40", 9, 36, "double", np.float64, kernels="matmul", groups=1, tolerance=1e-14),
    "matmul in parts": linear("9", 1030, 12, kernels="matmul add_parts"),
    "matmul narrower than a tile": linear("5", 5, 1040, kernels="matmul"),
    "batched matmul": Case(
        model("float[2,20,N] x, float[2,20,36] z", "t = Transpose<perm=[0,2,1]>(x) y = MatMul(t, z)"),
        "matmul",
        [{"N": 40}],
        groups=1,
    ),
    "integer matmul": unary("int8[9,40] x", "y = MatMulInteger(x, w)", "matmul", w=integers(40, 20)),
    "matrix by vectors": linear("3", 72, 19, kernels="reduce"),
    "8-bit matmul": eight_bits(9, "matmul"),
    "8-bit matrix by vector": eight_bits(1, "reduce"),
    "4-bit matmul": four_bits(9, "matmul"),
    "4-bit matrix by vector": four_bits(1, "reduce"),
    "conv": Case(
        model(
            "float[1,3,N,9] x",
            "c = Conv<pads=[1,1,1,1], strides=[2,1]>(x, w) y = Conv<pads=[1,0,1,2], group=2>(c, v)",
            w=normal(8, 3, 3, 3),
            v=normal(6, 4, 3, 3),
        ),
        "conv",
        [{"N": 13}],
        groups=1,
    ),
    "patches": unary("float[1,3,9,12] x", "y = Conv<strides=[4,4]>(x, w)", "matmul", w=normal(5, 3, 4, 4)),
    "attention": attention(
        "1,2,Q,20", "1,2,K,20", "1,2,K,12", kernels="attention", sizes=[{"Q": 19, "K": 70}, {"Q": 5, "K": 3}]
    ),
    "wide attention": attention("1,1,66,9", "1,1,17,9", "1,1,17,131", kernels="attention", groups=1),
    "causal attention": attention("1,1,40,4", "1,1,260,4", "1,1,260,4", ("40,260", causal), kernels="attention"),
    "attention that skips": attention(
        "1,1,Q,4", "1,1,K,4", "1,1,K,4", ("Q,K", early_keys), kernels="attention", sizes=[{"Q": 20, "K": 270}]
    ),
    "grouped attention": attention("1,4,7,8", "1,2,9,8", "1,2,9,8", shared=2, kernels="attention", **HALF),
    "attention of doubles": attention(
        "1,1,33,4", "1,1,9,4", "1,1,9,70", kind="double", kernels="attention", groups=1, tolerance=1e-14
    ),
    "decoding": attention("1,2,2,6", "1,2,300,6", "1,2,300,5", kernels="attention_row"),
    "decoding in parts": attention(
        "1,2,1,8",
        "1,1,K,8",
        "1,1,K,8",
        ("1,K", late_keys),
        shared=2,
        kernels="attention_row attention_parts",
        sizes=[{"K": 150}, {"K": 3}],
        groups=8,
    ),
}


def check(case, provider):
    session = gpuep.InferenceSession(case.content, providers=[provider])
    oracle = as_written(case.content)
    with mock.patch.object(gpu_writer, "_LEAST_GROUPS", case.groups):
        for sizes in case.sizes:
            feed = feed_for(case.content, **sizes)
            if case.mask:
                feed["mask"] = case.mask(feed["mask"].shape).astype(feed["mask"].dtype)
            for actual, expected in zip(session.run(None, feed), oracle.run(None, feed), strict=True):
                assert actual.dtype == expected.dtype
                assert relative_error(actual, expected) < case.tolerance
    return session


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, flush=True)
        session = check(CASES[name], ("OpenCLExecutionProvider", {"schedule": "gpu"}))
        # Oclgrind is the same device everywhere, so on it each case must reach the kernels that it is meant for.
        assert {kernel.name.rpartition("_")[0] for kernel in session.explain().kernels} == {
            *CASES[name].kernels.split()
        }
