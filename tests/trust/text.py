"""Models in ONNX's text syntax, whose nodes are named after their first output."""

import onnx.parser

import gpuep


def parse(text, opset=21):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> graph {text}')
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    return model


def open_graph(provider, text, opset=21):
    """A function from feeds to the first output, on one InferenceSession."""
    session = gpuep.InferenceSession(parse(text, opset).SerializeToString(), providers=[provider])
    return lambda **feeds: session.run(None, feeds)[0]
