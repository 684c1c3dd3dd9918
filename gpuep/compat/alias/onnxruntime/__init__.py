"""gpuep, under onnxruntime's name."""

import pkgutil
from importlib.metadata import PathDistribution
from pathlib import Path

from gpuep import *  # noqa: F403
from gpuep.version import VERSION

from . import capi as capi

__gpuep_version__ = VERSION
# Clients compare this with releases of ONNX Runtime, so it is the one whose API gpuep follows.
__version__ = PathDistribution(Path(__file__).parent.with_suffix(".dist-info")).version
# The model tools of an installed onnxruntime, such as its quantiser, are plain Python and stay importable.
__path__ = pkgutil.extend_path([str(Path(__file__).parent)], __name__)


def get_version_string() -> str:  # type: ignore[no-redef]
    return __version__
