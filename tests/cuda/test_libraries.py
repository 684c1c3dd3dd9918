"""What goes to cuBLASLt and cuDNN, and that it comes back right."""

import ctypes
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cuda.double import session_on_cuda
from tests.cuda.programs import NETWORK, assert_right, calls, images, normal, notes, program

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-3, "bf16": 2e-2}
EPILOGUES = program(
    """(float[N, 16] x, float[N, 24] r) => (float[N, 8] relu, float[N, 8] erf, float[N, 8] tanh, float[N, 24] sum) {
        a = Gemm(x, w1, b)  a2 = Relu(a)  relu = MatMul(a2, v1)
        c = Gemm(a2, w2, b)  c2 = Gelu(c)  erf = MatMul(c2, v2)
        d = Gemm(c2, w3, b)  d2 = Gelu<approximate = "tanh">(d)  tanh = MatMul(d2, v3)
        e = MatMul(d2, w4)  e2 = Add(r, e)  sum = Relu(e2)
    }""",
    b=normal(24),
    w1=normal(16, 24) / 4,
    **{f"w{n}": normal(24, 24, seed=n) / 4 for n in (2, 3, 4)},
    **{f"v{n}": normal(24, 8, seed=n) for n in (1, 2, 3)},
)


@pytest.mark.parametrize(
    ("precision", "fast_gelu", "gelus"),
    [("fp32", 1, 0), ("tf32", 0, 1), ("fp16", 0, 1), ("fp16", 1, 2), ("bf16", 0, 2)],
)
def test_epilogues(cuda, precision, fast_gelu, gelus):
    """The tanh form stands for the erf form only in bfloat16 or on request, and is not trusted with true float32."""
    session = session_on_cuda(EPILOGUES, precision=precision, fast_gelu=fast_gelu)
    feed = {"x": normal(9, 16), "r": normal(9, 24)}
    assert_right(session, EPILOGUES, feed, TOLERANCES[precision])
    made = calls(session, feed)
    assert {"cuBLASLt matmul+bias+relu", "cuBLASLt matmul+residual+relu"} <= set(made)
    assert made.count("cuBLASLt matmul+bias+gelu_tanh") == gelus
    if cuda:
        assert cuda.cublaslt.compute_types == {77 if precision == "tf32" else 68}


def test_operands_that_are_views(cuda):
    model = program(
        """(float[B, 9, 33] x, float[B, 10, 33] y, float[2, 3, 9, 8] z) =>
           (float[B, 9, 10] a, float[B, 33, 33] b, float[B, 9, 8] c, float[3, 2, 9, 8] d) {
            yt = Transpose<perm = [0, 2, 1]>(y)  a = MatMul(x, yt)
            xt = Transpose<perm = [0, 2, 1]>(x)  b = MatMul(xt, x)
            odd = Slice(x, one, end, two)  c = MatMul(odd, w)
            zt = Transpose<perm = [1, 0, 2, 3]>(z)  d = MatMul(zt, v)
        }""",
        one=np.array([1]),
        two=np.array([2]),
        end=np.array([33]),
        w=normal(32, 8),
        v=normal(8, 8),
    )
    session, feed = session_on_cuda(model), {"x": normal(3, 9, 33), "y": normal(3, 10, 33), "z": normal(2, 3, 9, 8)}
    assert_right(session, model, feed)
    assert calls(session, feed) == ["cuBLASLt matmul"] * 4
    assert_right(session, model, feed | {"x": normal(2, 9, 33), "y": normal(2, 10, 33)})


def test_a_sum_that_two_nodes_read_is_stored_before_its_activation(cuda):
    text = "(float[9, 16] x) => (float[9, 8] y, float[9, 8] z) { y = MatMul(x, w)  z = Relu(y) }"
    model, feed = program(text, w=normal(16, 8)), {"x": normal(9, 16)}
    session = session_on_cuda(model)
    assert_right(session, model, feed)
    assert calls(session, feed) == ["cuBLASLt matmul"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_convolutions(cuda, precision):
    model = program(
        """(float[2, 8, 9, 9] x, float[2, 8, 11] s, float[1, 8, 3, 4, 5] u) =>
           (float[?, ?, ?, ?] y, float[?, ?, ?] line, float[?, ?, ?, ?, ?] volume) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)  a2 = Relu(a)
            c = Conv<pads = [2, 2, 2, 2], dilations = [2, 2]>(a2, w, b)  c2 = Add(c, a2)  c3 = Relu(c2)
            y = Conv<pads = [0, 1, 1, 0], strides = [2, 1], group = 2>(c3, grouped)
            line = Conv<pads = [1, 1], strides = [2]>(s, w1, b)
            volume = Conv(u, w3)
        }""",
        w=normal(8, 8, 3, 3),
        grouped=normal(16, 4, 3, 2),
        w1=normal(8, 8, 3),
        w3=normal(8, 8, 2, 2, 2),
        b=normal(8),
    )
    feed = {"x": normal(2, 8, 9, 9), "s": normal(2, 8, 11), "u": normal(1, 8, 3, 4, 5)}
    if cuda:
        cuda.cudnn.plans_for_real = True
    session = session_on_cuda(model, precision=precision)
    assert_right(session, model, feed, TOLERANCES[precision])
    made = calls(session, feed)
    assert {"cuDNN conv+bias+relu", "cuDNN conv+bias+residual+relu"} <= set(made), notes(session, feed)
    if cuda:
        assert cuda.executed["cuDNN"] == len(made) == 5, notes(session, feed)


@pytest.mark.parametrize("taps", [1, 3])
def test_an_overflow_is_reported_through_the_libraries(cuda, taps):
    """The first layer gives infinity, and the second turns it into NaN, which its ReLU must not hide."""
    text = """(float[2, 8, 9, 9] x) => (float[2, 8, ?, ?] y) {
        a = Conv(x, large)  a2 = Relu(a)  b = Conv(a2, mixed)  b2 = Relu(b)  y = Conv(b2, mixed)
    }"""
    large = np.full((8, 8, taps, taps), 100, np.float32)
    session = session_on_cuda(
        program(text, large=large, mixed=large * np.float32([1, -1] * 4)[:, None, None]), precision="fp16"
    )
    feed = {"x": np.full((2, 8, 9, 9), 1000, np.float32)}
    assert len(calls(session, feed)) == 3
    with pytest.warns(UserWarning, match="beyond float16's range"):
        session.run(None, feed)


ATTENTION = program(
    """(float16[B, 4, Q, 16] q, float16[B, 2, K, 16] k, float16[B, 2, K, 16] v, float[B, 1, R, K] mask) =>
       (float16[B, Q, 4, 16] y) {
        o = Attention(q, k, v, mask)
        y = Transpose<perm = [0, 2, 1, 3]>(o)
    }"""
)


def attention_feed(masked, rows):
    mask = normal(2, 1, rows, 21)
    mask[0, :, :, :9] = mask[1, :, 0] = masked  # Padding on the left, and rows that see nothing at all.
    shapes = {"q": (2, 4, 19, 16), "k": (2, 2, 21, 16), "v": (2, 2, 21, 16)}
    return {name: normal(*shape, seed=ord(name), dtype=np.float16) for name, shape in shapes.items()} | {"mask": mask}


@pytest.mark.parametrize("rows", [19, 1])
def test_attention_with_grouped_heads_and_masks(cuda, rows):
    session = session_on_cuda(ATTENTION)
    for masked in (np.finfo(np.float32).min, -1e9, -np.inf):
        assert_right(session, ATTENTION, attention_feed(masked, rows), TOLERANCES["fp16"])
    feed = attention_feed(0, rows)
    assert calls(session, feed) == ["cuDNN attention"], notes(session, feed)
    if cuda:
        assert cuda.executed["cuDNN"] == 3


def test_cudnn_has_attention_plans_for_an_h100(card, monkeypatch):
    from gpuep_cuda import cudnn_graphs

    problems, plan = [], cudnn_graphs.plan
    monkeypatch.setattr(cudnn_graphs, "plan", lambda problem, **rest: problems.append(problem) or plan(problem, **rest))
    for rows in (19, 1):
        session_on_cuda(ATTENTION).explain(attention_feed(0, rows))
    command = [sys.executable, "-m", "tests.cuda.attention_plans"]
    done = subprocess.run(command, input=pickle.dumps(problems), capture_output=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr.decode()
    assert len(problems) >= 2 and [int(count) > 0 for count in done.stdout.split()] == [True] * len(problems)


def test_a_library_that_declines_leaves_the_work_to_a_generated_kernel(card):
    card.cublaslt.declines = card.cudnn.declines = True
    session = session_on_cuda(NETWORK)
    assert_right(session, NETWORK, images(5))
    assert calls(session, images(5)) == []
    assert re.search("cuDNN declined: told to decline.*CUBLAS_STATUS_NOT_SUPPORTED", notes(session, images(5)))


def test_a_missing_library_does_too(card, monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError
    from gpuep_cuda import cublaslt, cudnn_graphs

    def find_nothing(name):
        raise DynamicLibNotFoundError(name)

    for module, loader in (cublaslt, "library"), (cudnn_graphs, "frontend"):
        monkeypatch.setattr(module, "load_nvidia_dynamic_lib", find_nothing)
        monkeypatch.setattr(module, loader, card.loaders[loader].__wrapped__)
    session = session_on_cuda(NETWORK)
    assert_right(session, NETWORK, images(5))
    assert re.search("cuDNN or its frontend is not installed.*cuBLASLt is not installed", notes(session, images(5)))


def test_tuning_gives_right_values(cuda):
    assert_right(session_on_cuda(NETWORK, tune=1), NETWORK, images(6))


def test_tuning_picks_the_fastest_candidate_and_remembers_it(card, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUEP_CACHE_DIR", str(tmp_path))
    card.cublaslt.slowness, card.cudnn.slowness = [9, 2, 5], [9, 5, 2]
    session_on_cuda(NETWORK, tune=1).run(None, images(5))
    assert (set(card.cublaslt.used), card.cublaslt.used[-1], card.cudnn.used[-1]) == ({0, 1, 2}, 1, 2)
    for options, expected in ({"tune": 1}, ([1], [2])), ({}, ([0], [0])):
        card.cublaslt.used, card.cudnn.used = [], []
        session_on_cuda(NETWORK, **options).run(None, images(5))
        assert (card.cublaslt.used, card.cudnn.used) == expected


def test_the_binding_of_cublaslt_agrees_with_its_header(card, tmp_path):
    from cuda.pathfinder import find_nvidia_header_directory
    from gpuep_cuda import cublaslt

    checks = [f"{name} == {number}" for name, number in cublaslt.CONSTANTS.items()]
    checks += [f"sizeof(cublasLtMatmulHeuristicResult_t) == {ctypes.sizeof(cublaslt.Heuristic)}"]
    for name, _ in cublaslt.Heuristic._fields_:
        checks += [f"offsetof(cublasLtMatmulHeuristicResult_t, {name}) == {getattr(cublaslt.Heuristic, name).offset}"]
    for name, kinds in cublaslt.PROTOTYPES.items():
        widths = [-8 if kind in (ctypes.c_void_p, ctypes.c_char_p) else ctypes.sizeof(kind) for kind in kinds]
        checks += [f"std::is_same_v<decltype(widths({name})), Widths<{str(widths)[1:-1]}>>"]
    source = """
        #include <type_traits>
        #include <cublasLt.h>
        template <int...> struct Widths {};
        template <class T> constexpr int width = std::is_pointer_v<T> ? -8 : (int)sizeof(T);
        template <class R, class... P> Widths<width<R>, width<P>...> widths(R (*)(P...));
    """ + "".join(f"static_assert({check});\n" for check in checks)
    # The wheels leave out the compiler's own headers, of which a declaration needs only these words.
    (tmp_path / "crt").mkdir()
    words = ("__device_builtin__", "__align__(n)", "__builtin_align__(n)", "__host__", "__device__")
    (tmp_path / "crt/host_defines.h").write_text("".join(f"#define {word}\n" for word in words))
    for header in ("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"):
        (tmp_path / header).write_text("struct __half; struct __nv_bfloat16;\n")
    command = ["g++", "-fsyntax-only", "-I", tmp_path, "-I", find_nvidia_header_directory("cublas"), "-x", "c++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:3000]
