"""RNN, GRU and LSTM against onnxruntime."""

import numpy as np
import pytest

from gpuep.errors import InvalidArgument
from tests.kernels.nodes import assert_same, check_against_onnxruntime, node_model, oracle, run_node, session_on

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(op_type, steps, batch, units, directions, lengths=None, features=5):
    random, columns = np.random.default_rng(steps), GATES[op_type] * units

    def normal(*shape, scale=1.0):
        return random.normal(0, scale, shape).astype(np.float32)

    arrays = [
        normal(steps, batch, features),
        normal(directions, columns, features, scale=0.5),
        normal(directions, columns, units, scale=units**-0.5),
        normal(directions, 2 * columns),
        None if lengths is None else np.array(lengths, np.int32),
        normal(directions, batch, units),
    ]
    return arrays + [normal(directions, batch, units), normal(directions, 3 * units)] * (op_type == "LSTM")


def output_count(op_type):
    return 3 if op_type == "LSTM" else 2


@pytest.mark.parametrize(
    ("op_type", "shape", "attributes"),
    [
        ("LSTM", (6, 7, 37, 2, [6, 0, 3, 1, 6, 5, 2]), {"direction": "bidirectional", "clip": 1.5}),
        ("LSTM", (3, 1, 259, 1), {"input_forget": 1}),
        ("LSTM", (1, 3, 8, 2), {"direction": "bidirectional"}),
        ("GRU", (5, 3, 20, 1, [2, 5, 4]), {"direction": "reverse"}),
        ("GRU", (5, 2, 20, 1), {"linear_before_reset": 1, "clip": 0.8}),
        ("GRU", (1, 2, 4, 1), {}),
        (
            "RNN",
            (4, 2, 3, 2),
            {"direction": "bidirectional", "activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3]},
        ),
    ],
)
def test_matches_onnxruntime(provider, op_type, shape, attributes):
    inputs = operands(op_type, *shape)
    settings = {"constants": [1, 2, 3], "hidden_size": shape[2], **attributes}
    check_against_onnxruntime(provider, op_type, inputs, output_count(op_type), tolerance=1e-4, **settings)


@pytest.mark.parametrize(
    "activations",
    [("HardSigmoid", "ScaledTanh", "Elu"), ("Softsign", "Affine", "ThresholdedRelu"), ("Sigmoid", "Softplus", "Relu")],
)
@pytest.mark.parametrize("provider", ["cpu", "opencl"], indirect=True)
def test_activations_take_their_parameters_in_order(provider, activations):
    settings = {"activations": activations, "activation_alpha": [0.3, 0.7, 0.9], "activation_beta": [0.4, 0.6]}
    check_against_onnxruntime(
        provider, "LSTM", operands("LSTM", 3, 2, 4, 1), 3, tolerance=1e-4, hidden_size=4, **settings
    )


def test_one_session_serves_any_length_and_batch(provider):
    model, _ = node_model("LSTM", operands("LSTM", 2, 2, 6, 1)[:3], 3, constants=[1, 2], dynamic=[0], hidden_size=6)
    session, expected = session_on(provider, model), oracle(model)
    for steps, batch in [(4, 9), (30, 11), (2, 1)]:
        feeds = {"input0": operands("LSTM", steps, batch, 6, 1)[0]}
        assert_same(session.run(None, feeds), expected.run(None, feeds), 1e-4)


@pytest.mark.parametrize("length", [-1, 4])
def test_impossible_length_fails_the_run(provider, length):
    with pytest.raises(InvalidArgument, match="out of range"):
        run_node(provider, "RNN", operands("RNN", 3, 2, 4, 1, [2, length]), hidden_size=4)
