"""Plans for an H100 stay as short as benchmarks/launches.py finds them, judged from models with fewer layers."""

from collections import Counter
from importlib.util import find_spec

import pytest

from benchmarks.launches import MOST_LAUNCHES, explain, spilled_bytes
from benchmarks.models import EXPORTERS, Model
from tests.support import require
from tests.text_models import feed_for, model, normal

require(find_spec("cuda") and find_spec("cudnn"), "the extra cuda13")


def makers(name, exporter):
    """How many launches each library has; None stands for the generated kernels."""
    tiny = Model(name, tiny=True)
    report = explain(tiny.export(exporter), tiny.feed(), precision="fp16")
    assert not report.host_nodes
    assert not spilled_bytes(report)
    return Counter(kernel.library for kernel in report.kernels)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("name", "products", "others"), [("bert", 8, 4), ("vit", 10, 2)])
def test_a_transformer_layer_is_eight_launches(name, products, others, exporter):
    count = makers(name, exporter)
    assert (count["cuBLASLt"], count["cuDNN"]) == (products, 2)
    assert count[None] <= 5 + 2 + others  # Norms, GELUs, and the work before the layers.
    assert count.total() + 8 * (12 - 2) <= MOST_LAUNCHES[name]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_resnet_is_a_launch_for_each_convolution(exporter):
    count = makers("resnet50", exporter)
    assert count["cuBLASLt"] + count["cuDNN"] == 16
    assert count[None] <= 4  # The image's layout, two pools and the classifier.


def test_a_vector_times_a_matrix_after_a_norm_stores_only_vectors():
    body = "n = LayerNormalization(x, g) y = MatMul(n, w)"
    content = model("float[1,256] x", body, g=normal(256), w=normal(256, 512))
    report = explain(content, feed_for(content))
    assert report.launches == 2
    assert report.arena_bytes <= 4 * (256 + 256 + 512)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_largest_tiles_fit_in_registers(precision):
    body = """p = MatMul(x, w) q = Gelu(p) t = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, t) z = Add(s, mask)
        e = Softmax(z) y = MatMul(e, q)"""
    content = model("float[8,8,N,32] x, float[N,N] mask", body, w=normal(32, 128))
    report = explain(content, feed_for(content, N=512), precision=precision, libraries="0")
    assert [kernel.name.partition("_")[0] for kernel in report.kernels][-2:] == ["matmul", "attention"]
    assert not spilled_bytes(report)
