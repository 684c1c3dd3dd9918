"""gpuep under onnxruntime's name.

The folder `alias` holds a package called onnxruntime. It is found by an entry in the module path, and not by an import
hook, because child processes inherit a path.
"""

import sys
from pathlib import Path

from gpuep.errors import InvalidRequest

ALIAS = Path(__file__).with_name("alias")


def install_as_onnxruntime() -> None:
    """Make `import onnxruntime` give gpuep, in this process and in the workers that `multiprocessing` starts."""
    imported = sys.modules.get("onnxruntime")
    if imported is not None and not hasattr(imported, "__gpuep_version__"):
        raise InvalidRequest(
            "onnxruntime is imported already, and what imported it would go on using it. "
            "Call install_as_onnxruntime() before other imports, or run the program with `gpuep exec`."
        )
    sys.path[:] = [str(ALIAS), *(entry for entry in sys.path if entry != str(ALIAS))]
