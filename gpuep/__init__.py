"""A GPU-first ONNX runtime with ONNX Runtime's Python API."""

from gpuep.errors import (
    EPFail,
    Fail,
    GpuepError,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
)
from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDevice, OrtHardwareDeviceType
from gpuep.providers.api import (
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
    get_hardware_device_ep_incompatibility_details,
    get_hardware_devices,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from gpuep.providers.factory import (
    EpFactory,
    Incompatibility,
    OrtDeviceEpIncompatibilityReason,
    OrtEpDevice,
    OrtSyncStream,
)
from gpuep.providers.memory import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from gpuep.providers.policy import OrtExecutionProviderDevicePolicy
from gpuep.providers.registry import get_virtual_device
from gpuep.runtime.explanation import Explanation, OrtEpAssignedNode, OrtEpAssignedSubgraph
from gpuep.runtime.metadata import ModelMetadata, NodeArg
from gpuep.runtime.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from gpuep.runtime.session import InferenceSession, set_seed
from gpuep.version import VERSION

__version__ = VERSION
__all__ = [
    "EPFail",
    "EpFactory",
    "ExecutionMode",
    "ExecutionOrder",
    "Explanation",
    "Fail",
    "GpuepError",
    "GraphOptimizationLevel",
    "Incompatibility",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtAllocatorType",
    "OrtDeviceEpIncompatibilityReason",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSyncStream",
    "RunOptions",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_ep_devices",
    "get_hardware_device_ep_incompatibility_details",
    "get_hardware_devices",
    "get_version_string",
    "get_virtual_device",
    "register_execution_provider_library",
    "set_seed",
    "unregister_execution_provider_library",
]


def get_version_string() -> str:
    return VERSION
