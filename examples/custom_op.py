"""A custom operator for the built-in providers. It is one of the plan's launches, so no tensor leaves the device.

python examples/custom_op.py [PROVIDER]
"""

import sys

import numpy as np

import gpuep

OPENCL = """
__kernel void snake(__global const float* x, __global float* y, const long count, const float alpha) {
  const long i = get_global_id(0);
  if (i < count) y[i] = x[i] + sin(alpha * x[i]) * sin(alpha * x[i]) / alpha;
}
"""
# A cupy.RawKernel serves as well as its source.
CUDA = """
extern "C" __global__ void snake(const float* x, float* y, const long long count, const float alpha) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] + sinf(alpha * x[i]) * sinf(alpha * x[i]) / alpha;
}
"""

gpuep.register_custom_op(
    "Snake",
    "com.example",
    numpy=lambda x, alpha=1.0: x + np.sin(alpha * x) ** 2 / alpha,
    opencl=OPENCL,
    cuda=CUDA,
    arguments=lambda x, alpha=1.0: (x.size, alpha),
)

MODEL = """<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
example (float[N] x) => (float[N] y) {
    positive = Abs(x)
    bent = com.example.Snake <alpha = 2.0> (positive)
    y = Add(bent, x)
}"""


def main() -> None:
    import onnx

    session = gpuep.InferenceSession(onnx.parser.parse_model(MODEL), providers=sys.argv[1:])
    print(session.run(None, {"x": np.array([-1, 0, 2], np.float32)})[0])
    print(session.explain())


if __name__ == "__main__":
    main()
