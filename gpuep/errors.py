"""Exceptions. They carry ONNX Runtime's class names and share one base."""


class GpuepError(Exception):
    """Base of every error that gpuep raises about a model, a feed or a device."""


class Fail(GpuepError):
    """A failure that no narrower class describes."""


class InvalidArgument(GpuepError):
    """A wrong name, type, shape, index or option."""


class MissingInput(InvalidArgument, ValueError):
    """A required input was not fed. ONNX Runtime raises ValueError here."""


class NoSuchFile(GpuepError):
    """A model or its external data does not exist."""


class InvalidProtobuf(GpuepError):
    """A file is not an ONNX model."""


class InvalidGraph(GpuepError):
    """A model parses but breaks ONNX's rules."""


class NotImplemented(GpuepError):
    """A valid operator, type or attribute that gpuep cannot run."""


class EPFail(GpuepError):
    """A provider or its driver failed."""


class OutOfRange(EPFail):
    """An activation left the range of the reduced precision that was asked for."""


class InvalidRequest(InvalidArgument, RuntimeError, ValueError):
    """A wrong use of the API, for which ONNX Runtime raises one of Python's own errors."""


class OutOfMemory(EPFail, MemoryError):
    """The device, or the option gpu_mem_limit, has no room."""


class ModelLoadCanceled(GpuepError):
    """`SessionOptions.set_load_cancellation_flag` ended a load."""


class NoModel(GpuepError):
    """Never raised. Programs for ONNX Runtime import it."""


class EngineError(GpuepError):
    """Never raised. Programs for ONNX Runtime import it."""


class RuntimeException(GpuepError):
    """Never raised. Programs for ONNX Runtime import it."""


class ModelLoaded(GpuepError):
    """Never raised. Programs for ONNX Runtime import it."""


class ModelRequiresCompilation(GpuepError):
    """A provider would have to compile, and `session.disable_model_compile` forbids it."""


class NotFound(GpuepError):
    """Never raised. Programs for ONNX Runtime import it."""


class DeviceReset(GpuepError):
    """Never raised. Programs for ONNX Runtime import it."""
