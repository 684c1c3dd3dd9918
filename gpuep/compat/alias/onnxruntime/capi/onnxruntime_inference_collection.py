"""gpuep's public names, at another place where clients look for onnxruntime's."""

from gpuep import *  # noqa: F403
