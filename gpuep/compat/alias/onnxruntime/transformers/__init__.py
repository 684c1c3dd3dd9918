"""Helpers for transformer models: gpuep's `io_binding_helper`, and the tools of an installed onnxruntime."""

import pkgutil
import sys

__path__ = pkgutil.extend_path(__path__, __name__)
# Those tools import each other by bare names.
sys.path.extend(__path__[1:])
