"""A GPU-first ONNX runtime with ONNX Runtime's Python API."""

from gpuep.compat import install_as_onnxruntime
from gpuep.errors import (
    DeviceReset,
    EngineError,
    EPFail,
    Fail,
    GpuepError,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    ModelLoaded,
    ModelRequiresCompilation,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    OutOfMemory,
    RuntimeException,
)
from gpuep.hardware.device import OrtDeviceVendorId, OrtHardwareDevice, OrtHardwareDeviceType
from gpuep.ops.custom import register_custom_op
from gpuep.plan.pool import MemoryReport
from gpuep.providers.api import (
    get_all_opkernel_def,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
    get_hardware_device_ep_incompatibility_details,
    get_hardware_devices,
    get_registered_ep_kernel_defs,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from gpuep.providers.catalog import (
    CatalogProvider,
    ExecutionProviderCatalog,
    ExecutionProviderCertification,
    ExecutionProviderReadyResult,
    ExecutionProviderReadyResultState,
    ExecutionProviderReadyState,
)
from gpuep.providers.execution import ExecutionProvider, NodeGroup
from gpuep.providers.factory import (
    EpFactory,
    Incompatibility,
    OrtDeviceEpIncompatibilityReason,
    OrtEpDevice,
    OrtSyncStream,
)
from gpuep.providers.kernels import KernelDef, KernelDefBuilder, KernelRegistry, NodeInfo
from gpuep.providers.memory import (
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from gpuep.providers.policy import OrtExecutionProviderDevicePolicy
from gpuep.providers.registry import get_virtual_device
from gpuep.providers.stamps import OrtCompiledModelCompatibility, Stamp
from gpuep.runtime.allocators import (
    OrtArenaCfg,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    memory_report,
    release_memory,
)
from gpuep.runtime.binding import IOBinding
from gpuep.runtime.compatibility import (
    get_compatibility_info_from_model,
    get_compatibility_info_from_model_bytes,
    get_model_compatibility_for_ep_devices,
)
from gpuep.runtime.compiler import ModelCompiler, OrtCompileApiFlags, OrtExternalInitializerInfo
from gpuep.runtime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    preload_dlls,
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
)
from gpuep.runtime.explanation import Explanation, OrtEpAssignedNode, OrtEpAssignedSubgraph
from gpuep.runtime.metadata import ModelMetadata, NodeArg
from gpuep.runtime.opened import set_seed
from gpuep.runtime.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from gpuep.runtime.places import OrtDevice
from gpuep.runtime.session import InferenceSession
from gpuep.runtime.values import OrtValue, copy_tensors
from gpuep.version import VERSION

__version__ = VERSION
__all__ = [
    "CatalogProvider",
    "DeviceReset",
    "EPFail",
    "EngineError",
    "EpFactory",
    "ExecutionMode",
    "ExecutionOrder",
    "ExecutionProvider",
    "ExecutionProviderCatalog",
    "ExecutionProviderCertification",
    "ExecutionProviderReadyResult",
    "ExecutionProviderReadyResultState",
    "ExecutionProviderReadyState",
    "Explanation",
    "Fail",
    "GpuepError",
    "GraphOptimizationLevel",
    "IOBinding",
    "Incompatibility",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "KernelDef",
    "KernelDefBuilder",
    "KernelRegistry",
    "MemoryReport",
    "ModelCompiler",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelMetadata",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NodeGroup",
    "NodeInfo",
    "NotFound",
    "NotImplemented",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtCompileApiFlags",
    "OrtCompiledModelCompatibility",
    "OrtDevice",
    "OrtDeviceEpIncompatibilityReason",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtExternalInitializerInfo",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSyncStream",
    "OrtValue",
    "OutOfMemory",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "Stamp",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_opkernel_def",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_compatibility_info_from_model",
    "get_compatibility_info_from_model_bytes",
    "get_device",
    "get_ep_devices",
    "get_hardware_device_ep_incompatibility_details",
    "get_hardware_devices",
    "get_model_compatibility_for_ep_devices",
    "get_registered_ep_kernel_defs",
    "get_version_string",
    "get_virtual_device",
    "install_as_onnxruntime",
    "memory_report",
    "preload_dlls",
    "print_debug_info",
    "register_custom_op",
    "register_execution_provider_library",
    "release_memory",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_execution_provider_library",
]


def get_version_string() -> str:
    return VERSION
