"""Quantised and com.microsoft operators, one node at a time, against onnxruntime."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import gpuep
from gpuep.ops.gguf import FORMATS
from tests.conftest import NUMPY
from tests.support import relative_error

random = np.random.default_rng(0)


@dataclass
class Weight:
    array: np.ndarray


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    random.bit_generator.state = np.random.default_rng(1).bit_generator.state


def real(*shape):
    return random.standard_normal(shape).astype(np.float32)


def weight(*shape):
    return Weight(real(*shape))


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(random.integers(int(limits.min), int(limits.max) + 1, shape)).astype(dtype)


def steps(*shape, size=0.02):
    return Weight(np.asarray(random.uniform(size / 2, size, shape), np.float32))


def int32(content):
    return np.array(content, np.int32)


def quantized(dtype, *shape, size=0.02):
    """Codes, scale and zero point."""
    return [codes(dtype, *shape), *grid(dtype, size)]


def grid(dtype, size):
    return [steps(size=size), Weight(np.array(121 if dtype == np.uint8 else -7, dtype))]


def case(name, op_type, *inputs, outputs="y", domain="com.microsoft", **attributes):
    """In `outputs` each letter is an output, and a dash leaves one out."""
    node = helper.make_node(
        op_type,
        ["" if each is None else f"input{place}" for place, each in enumerate(inputs)],
        [letter.strip("-") for letter in outputs],
        domain=domain,
        **attributes,
    )
    return pytest.param(node, dict(zip(node.input, inputs, strict=True)), id=f"{op_type}-{name}".strip("-"))


def model_of(node, inputs, opset=21):
    feed = {name: each for name, each in inputs.items() if isinstance(each, np.ndarray)}
    graph = helper.make_graph(
        [node],
        "one node",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
            for name, array in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [numpy_helper.from_array(each.array, name) for name, each in inputs.items() if isinstance(each, Weight)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed


def grouped(name, queries, past, ends, *extra, packed=False, **attributes):
    """Four query heads and two of key and value, all of size 16."""
    batch = len(ends)
    parts = [real(batch, queries, 128), None, None] if packed else [real(batch, queries, n) for n in (64, 32, 32)]
    cache = [None, None] if past is None else [real(batch, 2, past, 16) for _ in "kv"]
    lengths = [int32(ends) - 1, int32(max(ends))]
    outputs = attributes.pop("outputs", "ykv")
    inputs = (*parts, *cache, *lengths, *extra)
    return case(name, "GroupQueryAttention", *inputs, outputs=outputs, num_heads=4, kv_num_heads=2, **attributes)


def n_bits(name, bits, depth, *extra):
    blocks = -(-depth // 32)
    b = Weight(codes(np.uint8, 24, blocks, 4 * bits))
    return case(
        name, "MatMulNBits", real(2, 3, depth), b, steps(24, blocks), *extra, K=depth, N=24, bits=bits, block_size=32
    )


U8, I8 = np.uint8, np.int8
PROJECTED = (real(2, 5, 16), weight(16, 48), weight(48))
MASK = int32([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]])
ANGLES = (weight(20, 8), weight(20, 8))
TOKENS = (int32([[1, 5, 2, 0, 9], [3, 3, 8, 7, 6]]), MASK[::-1].copy())
TABLES = (weight(10, 16), weight(8, 16), weight(2, 16), weight(16), weight(16))
IMAGE = (real(2, 4, 6, 6), weight(6, 4, 3, 3), weight(6))

CASES = [
    case("", "Gelu", real(3, 8)),
    case("", "BiasGelu", real(3, 8), weight(8)),
    case("", "FastGelu", real(3, 8), weight(8)),
    case("", "QuickGelu", real(3, 8)),
    case("transposed", "FusedMatMul", real(2, 4, 3), real(2, 5, 4), transA=1, transB=1, alpha=0.5),
    case("batch", "FusedMatMul", real(3, 2, 6, 4), real(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1),
    case("", "FusedGemm", real(3, 4), weight(5, 4), weight(5), transB=1, activation="LeakyRelu", activation_alpha=0.3),
    case("clip", "FusedConv", *IMAGE, activation="Clip", activation_params=[0.0, 6.0], pads=[1, 1, 1, 1]),
    case("sum", "FusedConv", *IMAGE, real(2, 6, 4, 4), activation="HardSigmoid", activation_params=[0.3, 0.4]),
    case("", "SkipLayerNormalization", real(2, 3, 8), real(1, 3, 8), weight(8), weight(8), weight(8), outputs="y--s"),
    case("", "SkipSimplifiedLayerNormalization", real(2, 3, 8), real(2, 3, 8), weight(8), weight(8), outputs="y--s"),
    case("", "SimplifiedLayerNormalization", real(2, 3, 8), weight(8), domain=""),
    case("mask", "EmbedLayerNormalization", *TOKENS, *TABLES, MASK, outputs="yms"),
    case(
        "positions",
        "EmbedLayerNormalization",
        TOKENS[0],
        None,
        *TABLES[:2],
        None,
        *TABLES[3:],
        None,
        MASK * 3,
        outputs="ym",
    ),
    case("mask", "Attention", *PROJECTED, MASK, num_heads=2),
    case("lengths", "Attention", *PROJECTED, int32([5, 2]), None, real(1, 2, 5, 5), num_heads=2, scale=0.1),
    case("starts", "Attention", *PROJECTED, int32([5, 4, 1, 2]), num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    case("past", "Attention", *PROJECTED, None, real(2, 2, 2, 3, 8), outputs="yp", num_heads=2, unidirectional=1),
    case("cross", "MultiHeadAttention", real(2, 3, 16), real(2, 5, 16), real(2, 5, 8), weight(40), MASK, num_heads=2),
    case("cached", "MultiHeadAttention", real(2, 3, 16), real(2, 2, 5, 8), real(2, 2, 5, 8), weight(48), num_heads=2),
    case(
        "past",
        "MultiHeadAttention",
        real(2, 3, 16),
        real(2, 3, 16),
        real(2, 3, 16),
        None,
        None,
        real(2, 1, 3, 7),
        real(2, 2, 4, 8),
        real(2, 2, 4, 8),
        outputs="ykv",
        num_heads=2,
        unidirectional=1,
    ),
    case("offset", "RotaryEmbedding", real(2, 3, 32), np.array([4]), *ANGLES),
    case(
        "partial",
        "RotaryEmbedding",
        real(2, 2, 5, 24),
        MASK.astype(np.int64) * 7,
        *ANGLES,
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    grouped("prompt", 5, None, [5, 5]),
    grouped("empty-past", 5, 0, [5], *ANGLES, packed=True, do_rotary=1),
    grouped("decode", 1, 6, [7, 7], *ANGLES, do_rotary=1, rotary_interleaved=1),
    grouped("ragged", 1, 9, [7, 3], *ANGLES, do_rotary=1, outputs="ykv"),
    grouped("window", 3, 4, [7], local_window_size=3, softcap=2.0, scale=0.4),
    grouped("sink", 3, 4, [7], None, None, None, real(1, 4, 3, 7), weight(4)),
    grouped("smooth", 3, 4, [7], *ANGLES, np.array([[9, 2, 5]]), do_rotary=1, smooth_softmax=1),
    n_bits("4", 4, 128),
    n_bits("ragged", 4, 80, Weight(codes(U8, 24, 2)), None, weight(24)),
    n_bits("real-zeros", 4, 64, weight(24, 2)),
    n_bits("groups", 4, 64, None, Weight(int32(random.permutation(64) // 32))),
    n_bits("2", 2, 96),
    *(
        case(
            name,
            "MatMulBnb4",
            real(3, 40),
            Weight(codes(U8, 1100)),
            steps(35),
            K=40,
            N=55,
            block_size=64,
            quant_type=kind,
        )
        for kind, name in enumerate(["fp4", "nf4"])
    ),
    case("", "CDist", real(3, 8), weight(5, 8), metric="euclidean"),
    case("", "GridSample", real(1, 2, 4, 4), real(1, 3, 3, 2), mode="bilinear"),
    case("", "Trilu", real(4, 5), np.array(1), upper=0),
    n_bits("8", 8, 64, Weight(codes(U8, 24, 2))),
    case(
        "int4",
        "GatherBlockQuantized",
        Weight(codes(ml_dtypes.int4, 40, 48)),
        np.array([[3, -1], [0, 7]]),
        steps(40, 2),
        Weight(codes(ml_dtypes.int4, 40, 2)),
        block_size=32,
    ),
    case("bytes", "GatherBlockQuantized", Weight(codes(U8, 9, 16)), np.array([3, 8]), steps(9, 2), block_size=16),
    case(
        "blocks",
        "DequantizeLinear",
        Weight(codes(ml_dtypes.uint4, 70, 17)),
        steps(3, 17),
        Weight(codes(ml_dtypes.uint4, 3, 17)),
        axis=0,
        block_size=32,
        domain="",
    ),
    case("axis", "QuantizeLinear", real(3, 4, 5), steps(4), Weight(codes(I8, 4)), domain=""),
    case("", "DynamicQuantizeLinear", real(3, 4, 5), outputs="ysz", domain=""),
    case(
        "columns",
        "MatMulInteger",
        codes(U8, 2, 3, 70),
        Weight(codes(U8, 70, 5)),
        codes(U8),
        Weight(codes(U8, 5)),
        domain="",
    ),
    case("batch", "MatMulInteger", codes(I8, 2, 3, 7), codes(I8, 2, 7, 5), codes(I8), codes(I8), domain=""),
    case(
        "groups",
        "ConvInteger",
        codes(U8, 2, 4, 6, 6),
        Weight(codes(U8, 6, 2, 3, 3)),
        codes(U8),
        Weight(codes(U8)),
        group=2,
        pads=[1, 0, 2, 1],
        strides=[2, 1],
        domain="",
    ),
    case(
        "depthwise",
        "QLinearConv",
        *quantized(I8, 1, 4, 6, 6),
        Weight(codes(I8, 4, 1, 3, 3)),
        steps(4),
        Weight(np.zeros(4, I8)),
        *grid(I8, 0.1),
        Weight(int32([900, -70, 0, 5])),
        group=4,
        pads=[1, 1, 1, 1],
        domain="",
    ),
    case(
        "channels-last",
        "QLinearConv",
        *quantized(U8, 1, 6, 6, 4),
        Weight(codes(U8, 5, 4, 3, 3)),
        *grid(U8, 0.02),
        *grid(U8, 0.2),
        channels_last=1,
    ),
    case(
        "", "DynamicQuantizeMatMul", real(2, 3, 20), Weight(codes(U8, 20, 6)), steps(6), Weight(codes(U8, 6)), weight(6)
    ),
    case(
        "",
        "MatMulIntegerToFloat",
        codes(U8, 3, 20),
        Weight(codes(U8, 20, 6)),
        steps(),
        steps(),
        codes(U8),
        None,
        weight(6),
    ),
    case(
        "",
        "QGemm",
        *quantized(U8, 3, 20),
        *quantized(U8, 4, 20),
        Weight(int32([900, -70, 0, 5])),
        *grid(U8, 0.2),
        transB=1,
    ),
    case("real", "QGemm", *quantized(U8, 20, 3), *quantized(U8, 20, 4), transA=1, alpha=0.5),
    case(
        "",
        "QAttention",
        codes(U8, 2, 5, 16),
        Weight(codes(U8, 16, 48)),
        weight(48),
        steps(),
        steps(size=0.004),
        MASK,
        np.array(121, U8),
        Weight(np.array(130, U8)),
        num_heads=2,
    ),
    case(
        "",
        "QEmbedLayerNormalization",
        *TOKENS,
        *(Weight(codes(U8, *each.array.shape)) for each in TABLES),
        MASK,
        *(steps() for _ in TABLES),
        *(Weight(codes(U8)) for _ in TABLES),
        outputs="ym",
    ),
    case("", "QLinearAdd", *quantized(U8, 3, 8), *quantized(U8, 8), *grid(U8, 0.04)),
    case("", "QLinearMul", *quantized(I8, 3, 8), *quantized(I8, 3, 1), *grid(I8, 0.04)),
    case("", "QLinearSigmoid", *quantized(U8, 3, 8), *grid(U8, 0.01)),
    case("", "QLinearLeakyRelu", *quantized(I8, 3, 8), *grid(I8, 0.02), alpha=0.2),
    case(
        "",
        "QLinearSoftmax",
        *quantized(U8, 3, 4, 5),
        Weight(np.array(1 / 256, np.float32)),
        Weight(np.array(0, U8)),
        axis=1,
        opset=13,
    ),
    case(
        "",
        "QLinearAveragePool",
        *quantized(U8, 1, 6, 6, 3),
        *grid(U8, 0.02),
        kernel_shape=[3, 3],
        pads=[1, 1, 1, 1],
        channels_last=1,
    ),
    case("", "QLinearGlobalAveragePool", *quantized(U8, 2, 3, 4, 4), *grid(U8, 0.01)),
    case("", "QLinearConcat", *grid(U8, 0.02), *quantized(U8, 2, 3), *quantized(U8, 2, 4), axis=1),
    case("", "QLinearWhere", real(3, 8) > 0, *quantized(U8, 3, 8), *quantized(U8, 3, 8), *grid(U8, 0.02)),
    case("", "NhwcMaxPool", codes(U8, 1, 6, 6, 3), kernel_shape=[2, 2], strides=[2, 2]),
]


def run(model, feed, provider=(NUMPY, {})):
    options = gpuep.SessionOptions()
    if provider[0] != NUMPY:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return gpuep.InferenceSession(model, options, providers=[provider]).run(None, feed)


# Kernels are slow to compile, so devices get one case for each arrangement of primitives that is new here.
ON_DEVICES = (
    "Attention-past ConvInteger-groups DequantizeLinear-blocks DynamicQuantizeMatMul GatherBlockQuantized-int4 "
    "GroupQueryAttention-ragged MatMulInteger-batch MatMulNBits-ragged QLinearConv-depthwise RotaryEmbedding-partial"
)


@pytest.mark.parametrize(("node", "inputs"), CASES)
def test_numpy_matches_onnxruntime(node, inputs):
    compare(node, inputs, (NUMPY, {}))


@pytest.mark.parametrize("name", ON_DEVICES.split())
def test_providers_match_onnxruntime(name, provider):
    compare(*next(each.values for each in CASES if each.id == name), provider)


def compare(node, inputs, provider):
    model, feed = model_of(node, inputs)
    expected = onnxruntime.InferenceSession(model, providers=[NUMPY]).run(None, feed)
    for actual, wanted in zip(run(model, feed, provider), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            assert relative_error(actual, wanted) < 2e-5
        else:
            np.testing.assert_array_equal(actual, wanted)


def test_quantized_lstm_is_close_to_onnxruntime():
    # Of 7 bits, since onnxruntime's sums of two byte products saturate on processors without VNNI.
    weights = [Weight(codes(I8, 2, size, 32) // 2) for size in (6, 8)]
    parameters = [
        steps(2, 32, size=0.004),
        Weight(np.zeros((2, 32), I8)),
        steps(2, size=0.004),
        Weight(np.zeros(2, I8)),
    ]
    inputs = (real(5, 3, 6), *weights, weight(2, 64), None, real(2, 3, 8), None, None, *parameters)
    lstm = case("", "DynamicQuantizeLSTM", *inputs, outputs="yhc", hidden_size=8, direction="bidirectional")
    model, feed = model_of(*lstm.values)
    expected = onnxruntime.InferenceSession(model, providers=[NUMPY]).run(None, feed)
    # onnxruntime rounds the activations to 8 bits, and gpuep does not.
    assert max(map(relative_error, run(model, feed), expected)) < 2e-2


# No onnxruntime for the CPU has these, so they are compared with the operators that they stand for.
def test_group_norm_is_that_of_onnx_with_channels_last():
    x, skip, bias, parameters = real(2, 3, 3, 8), real(2, 8), real(8), (weight(8), weight(8))
    fused = case("", "SkipGroupNorm", x, *parameters, skip, bias, groups=2, activation=1)
    total = (x + skip[:, None, None] + bias).transpose(0, 3, 1, 2).copy()
    model, feed = model_of(*case("", "GroupNormalization", total, *parameters, num_groups=2, domain="").values)
    plain = onnxruntime.InferenceSession(model, providers=[NUMPY]).run(None, feed)[0].transpose(0, 2, 3, 1)
    assert relative_error(run(*model_of(*fused.values))[0], plain / (1 + np.exp(-plain))) < 2e-5


@pytest.mark.parametrize("shape", [(2, 5, 2, 3, 8), (2, 5, 2, 2, 8)], ids=["qkv", "kv"])
def test_packed_heads_equal_separate_ones(shape):
    packed = real(*shape)
    first = [] if shape[3] == 3 else [real(2, 4, 16)]
    parts = [packed[:, :, :, place].reshape(2, 5, 16) for place in range(shape[3])]
    actual, expected = (
        run(*model_of(*case("", "MultiHeadAttention", *first, *inputs, num_heads=2).values))[0]
        for inputs in ([packed], parts)
    )
    assert relative_error(actual, expected) < 2e-5


@pytest.mark.parametrize("rule", ["gated", "gated_delta"])
@pytest.mark.parametrize("decays", [2, 8], ids=["by-head", "by-element"])
def test_linear_attention_over_several_chunks(rule, decays):
    inputs = [real(1, 150, 16), real(1, 150, 8) / 3, real(1, 150, 6), real(1, 2, 4, 3), -abs(real(1, 150, decays)) / 9]
    inputs += [random.random((1, 150, 2), np.float32)] if rule == "gated_delta" else []
    one = case("", "LinearAttention", *inputs, outputs="ys", q_num_heads=4, kv_num_heads=2, update_rule=rule)
    model, feed = model_of(*one.values)
    expected = onnxruntime.InferenceSession(model, providers=[NUMPY]).run(None, feed)
    assert max(map(relative_error, run(model, feed), expected)) < 2e-5


@pytest.mark.parametrize("provider", ["opencl"], indirect=True)
@pytest.mark.parametrize(("dtype", "bits"), [(I8, 8), (ml_dtypes.int4, 4), (ml_dtypes.float4_e2m1fn, 4)])
def test_weights_stay_narrow_in_device_memory(dtype, bits, provider):
    weights, scales = (real(256, 64) * 2).astype(dtype), real(4, 64)
    one = case("", "DequantizeLinear", Weight(weights), Weight(scales), axis=0, block_size=64, domain="")
    session = gpuep.InferenceSession(model_of(*one.values)[0], providers=[provider])
    np.testing.assert_array_equal(session.run(None, {})[0], weights.astype(np.float32) * scales.repeat(64, 0))
    assert 1 <= session.explain({}).weight_bytes / (weights.size * bits / 8) < 1.2


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        (*case("", "QuantizeLinear", real(3, 4), steps(3), domain="").values, r"needs scales of \[4\]"),
        (*case("", "Attention", *PROJECTED, num_heads=3).values, "does not split into 3 heads"),
        (*case("", "Attention", *PROJECTED, num_heads=2, do_rotary=1).values, "does not support do_rotary"),
        (*case("", "RotaryEmbedding", real(1, 3, 16), np.array([18]), *ANGLES).values, "out of range"),
        (*n_bits("", 4, 64, Weight(codes(U8, 5))).values, "cannot reshape"),
        (*case("", "FusedConv", *IMAGE, activation="Sine").values, "activation is one of"),
    ],
)
def test_errors_name_the_cause(node, inputs, message):
    with pytest.raises(gpuep.GpuepError, match=message):
        run(*model_of(node, inputs))


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_runs_what_the_quantiser_writes(form, tmp_path):
    from onnxruntime import quantization

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        network (float[batch, 4, 8, 8] x) => (float[batch, 5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, kernel, shift)
            b = LeakyRelu(a)
            c = Add(b, x)
            d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            e = Sigmoid(d)
            f = Mul(d, e)
            g = Concat <axis = 1> (f, d)
            h = GlobalAveragePool(g)
            i = Flatten(h)
            j = MatMul(i, first)
            y = Gemm <transB = 1> (j, second, bias)
        }""")
    shapes = {"kernel": (4, 4, 3, 3), "shift": (4,), "first": (8, 6), "second": (5, 6), "bias": (5,)}
    model.graph.initializer.extend(numpy_helper.from_array(real(*shape), name) for name, shape in shapes.items())
    feed, path = {"x": real(3, 4, 8, 8)}, tmp_path / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8)
    else:
        reader = SimpleNamespace(get_next=partial(next, iter([feed]), None))
        types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        quantization.quantize_static(model, path, reader, quantization.QuantFormat[form], per_channel=True, **types)
    expected = onnxruntime.InferenceSession(path, providers=[NUMPY]).run(None, feed)
    # A tie that rounds the other way moves a result by a step, which is 1 / 255 of its range.
    assert relative_error(run(path, feed)[0], expected[0]) < 1e-2


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats_match_the_reference(name):
    elements, width, _ = FORMATS[name]
    one = case("", "DequantizePacked", codes(U8, 80 * width), format=name, shape=[40, 2 * elements], domain="")
    model, feed = model_of(*one.values, opset=29)
    with np.errstate(all="ignore"):  # Random bytes make some scales infinite.
        np.testing.assert_array_equal(run(model, feed)[0], ReferenceEvaluator(model).run(None, feed)[0])


def test_a_growing_cache_compiles_once(monkeypatch):
    def step(past):
        return model_of(*grouped("", 1, past, [past + 1], *ANGLES, do_rotary=1).values)

    model, feed = step(3)
    session = gpuep.InferenceSession(model, providers=[NUMPY])
    oracle = onnxruntime.InferenceSession(model, providers=[NUMPY])
    session.run(None, feed)
    monkeypatch.delattr("gpuep.ops.fused_attention.split_heads")  # Lowering again would fail.
    for past in range(4, 12):
        feed = step(past)[1]
        assert max(map(relative_error, session.run(None, feed), oracle.run(None, feed))) < 2e-5
