"""What the rewrites find in real architectures, from both of torch's exporters."""

import pytest

from benchmarks.models import EXPORTERS, Model
from tests.rewrites.support import Rewritten

LAYERS = 2


def rewritten(name, exporter):
    model = Model(name, tiny=True)
    return Rewritten(model.export(exporter), model.feed(2, 9))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("name", "other_products"), [("bert", 0), ("vit", 1), ("gpt2", 1), ("whisper", 0)])
def test_a_transformer_layer_is_attention_two_norms_and_four_products(name, other_products, exporter):
    graph = rewritten(name, exporter)
    assert graph.count["attention"] == LAYERS
    assert graph.count["normalize"] == 2 * LAYERS + 1
    assert graph.count["matmul"] == 4 * LAYERS + other_products
    assert graph.count["gelu"] + graph.count["gelu_tanh"] == LAYERS + 2 * (name == "whisper")
    assert not {"softmax", "reduce", "erf", "tanh"} & graph.count.keys()
    assert len({each.inputs[3:] for each in graph.all("attention")}) == 1, "the layers share one mask"


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_resnet_keeps_only_its_residual_sums_and_one_transpose(exporter):
    count = rewritten("resnet50", exporter).count
    assert (count["add"], count["multiply"], count["subtract"], count["transpose"]) == (4, 0, 0, 1)
