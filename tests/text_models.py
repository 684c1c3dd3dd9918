"""Small models from ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime


def model(inputs, body, outputs="y", opset=21, **weights):
    """The bytes of a model. A weight that is a Python number becomes a float32 or int64 scalar."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(f"{header} test ({inputs}) => ({outputs}) {{ {body} }}")
    for name, content in weights.items():
        array = np.asarray(content, np.float32 if isinstance(content, float) else None)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return onnx.shape_inference.infer_shapes(proto).SerializeToString()


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def feed_for(content, **sizes):
    """Seeded inputs, with the named axes at the given sizes."""
    feed = {}
    for seed, each in enumerate(onnx.load_from_string(content).graph.input, 1):
        tensor = each.type.tensor_type
        shape = [sizes[axis.dim_param] if axis.dim_param else axis.dim_value for axis in tensor.shape.dim]
        dtype, numbers = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), normal(*shape, seed=seed)
        feed[each.name] = (
            numbers > -0.5 if dtype.kind == "b" else (numbers * (9 if dtype.kind in "iu" else 1)).astype(dtype)
        )
    return feed


def as_written(content):
    """onnxruntime, with no rewrites of its own."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(content, options)
