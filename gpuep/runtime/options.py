"""SessionOptions and RunOptions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuep.errors import Fail, InvalidArgument, InvalidRequest, ModelLoadCanceled
from gpuep.providers import names
from gpuep.providers.factory import OPENCL, OrtEpDevice
from gpuep.providers.notice import warn
from gpuep.providers.options import config_key
from gpuep.providers.policy import Policy
from gpuep.providers.registry import registry
from gpuep.providers.selection import Delegate, Request
from gpuep.runtime.places import checked_shape

if TYPE_CHECKING:
    from gpuep.model.model import Model, Signature
    from gpuep.runtime.values import OrtValue

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    """How to choose devices and load the model. The attributes that tune ONNX Runtime's executor have no effect."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""  # Gets the model as it is: gpuep optimises for a device, not in ONNX.
    _dimensions: dict[str, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False)
    _cancelled: bool = field(default=False, init=False)
    _config: dict[str, str] = field(default_factory=dict, init=False)
    _requests: list[Request] = field(default_factory=list, init=False)
    _rule: Policy | Delegate | None = field(default=None, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_session_config_entry(self, key: str) -> str:
        return _get_entry(self._config, key)

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fix the size of every axis with this name."""
        (self._dimensions[dim_name],) = checked_shape([dim_value])

    def add_free_dimension_override_by_denotation(self, denotation: str, dim_value: int) -> None:
        """No effect: the axis stays free, and takes that size like any other."""

    def add_initializer(self, name: str, ortvalue: OrtValue) -> None:
        """Use this value in place of the model's initializer, if it has one of that name."""
        self._initializers[name] = np.array(ortvalue)

    def add_external_initializers(self, names: Sequence[str], ortvalues: Sequence[OrtValue]) -> None:
        if len(names) != len(ortvalues):
            raise InvalidRequest(f"{len(names)} names need as many values, not {len(ortvalues)}.")
        for name, value in zip(names, ortvalues, strict=True):
            self.add_initializer(name, value)

    def register_custom_ops_library(self, library_path: str) -> None:
        raise Fail(
            f"gpuep cannot load {library_path}, which is built for ONNX Runtime's C interface. Write the operator in "
            "Python, and add it with register_custom_op."
        )

    def set_load_cancellation_flag(self, value: bool) -> None:
        """While it is set, building an InferenceSession with these options ends with ModelLoadCanceled."""
        self._cancelled = value

    def check_cancellation(self) -> None:
        if self._cancelled:
            raise ModelLoadCanceled("Loading was cancelled by set_load_cancellation_flag.")

    def overrides(self) -> tuple[Mapping[str, int], Mapping[str, Any]]:
        """The sizes of named axes, and the initializers."""
        return self._dimensions, self._initializers

    def adapt(self, model: Model) -> Model:
        """The model with the sizes and initializers that these options override."""
        if not (self._dimensions or self._initializers):
            return model

        def fixed(signature: Signature) -> Signature:
            shape = signature.shape and tuple(self._dimensions.get(str(axis), axis) for axis in signature.shape)
            return replace(signature, shape=shape)

        given = {name: array for name, array in self._initializers.items() if name in model.initializers}
        for name, array in given.items():
            own = model.initializers[name]
            if (own.shape, own.dtype) != (array.shape, array.dtype):
                raise InvalidRequest(
                    f"Initializer {name!r} is {own.dtype}{list(own.shape)}, not {array.dtype}{list(array.shape)}."
                )
        inputs, outputs = list(map(fixed, model.inputs)), list(map(fixed, model.outputs))
        return replace(model, inputs=inputs, outputs=outputs, initializers=model.initializers | given)

    def set_provider_selection_policy(self, policy: Policy) -> None:
        if not isinstance(policy, Policy):
            raise TypeError(f"The policy must be an OrtExecutionProviderDevicePolicy, not {policy!r}.")
        self._rule = policy

    def set_provider_selection_policy_delegate(self, delegate: Delegate) -> None:
        """`delegate(ep_devices, model_metadata, runtime_metadata, max_selections)` returns devices, best first."""
        if not callable(delegate):
            raise TypeError(f"The delegate must be callable, not {delegate!r}.")
        self._rule = delegate

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        names.check(name, registry().names())
        self._requests.append(Request(name, _strings(options)))

    def add_provider_for_devices(self, ep_devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> None:
        """Use one provider on the first of these devices that starts."""
        devices, explicit = tuple(ep_devices), _strings(options)
        if not all(isinstance(device, OrtEpDevice) for device in devices):
            raise TypeError("ep_devices must hold OrtEpDevice objects, as get_ep_devices() returns them.")
        if len({device.factory for device in devices}) != 1:
            raise InvalidArgument(f"Give at least one device, all of one provider, not {list(devices)}.")
        name = devices[0].ep_name
        self._requests.append(Request(name, explicit, devices))
        self._config |= {config_key(name, key): value for key, value in explicit.items()}

    def has_providers(self) -> bool:
        return bool(self._requests) or self._rule is not None

    def snapshot(self) -> tuple[Sequence[Request] | Policy | Delegate | None, dict[str, str]]:
        """The choice of devices and the config entries, as they stand now."""
        threads = (
            {config_key(OPENCL, "threads"): str(self.intra_op_num_threads)} if self.intra_op_num_threads > 0 else {}
        )
        return tuple(self._requests) or self._rule, threads | self._config


@dataclass(slots=True, eq=False)
class RunOptions:
    seed: int | None = None  # Fixes the random operators for one run.
    terminate: bool = False  # Ends runs before their next stage or turn of a loop.
    only_execute_path_to_fetches: bool = False
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        _add_entry(self._config, key, value)

    def get_run_config_entry(self, key: str) -> str:
        return _get_entry(self._config, key)

    def defers(self) -> bool:
        return self._config.get("disable_synchronize_execution_providers") == "1"

    def shrinks(self) -> bool:
        return bool(self._config.get("memory.enable_memory_arena_shrinkage"))


def parse_providers(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> list[Request]:
    """The arguments `providers` and `provider_options` of InferenceSession."""
    providers = () if providers is None else providers
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InvalidRequest(f"providers must be a list of names or (name, options) pairs, not {providers!r}.")
    entries: Sequence[Any] = providers
    if options:
        if len(options) != len(providers) or not all(isinstance(name, str) for name in providers):
            raise InvalidRequest("With provider_options, providers must be a list of as many names.")
        entries = list(zip(providers, options, strict=True))
    requests: dict[str, Request] = {}
    for entry in entries:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str(name), Mapping() | None) if name in requests:
                warn(f"{name} is listed twice; the second entry is ignored.")
            case (str(name), Mapping() | None as given):
                requests[name] = Request(name, {str(key): str(value) for key, value in (given or {}).items()})
            case _:
                raise InvalidRequest(f"Each provider must be a name or a (name, dict) pair, not {entry!r}.")
    return list(requests.values())


def _strings(options: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(options, Mapping) or not all(isinstance(text, str) for pair in options.items() for text in pair):
        raise TypeError(f"Keys and values must be strings, not {options!r}.")
    return dict(options)


def _add_entry(config: dict[str, str], key: str, value: str) -> None:
    entry = _strings({key: value})
    if not 1 <= len(key) <= 1024 or len(value) > 8192:
        raise InvalidRequest("A config key takes 1 to 1024 characters, and a value at most 8192.")
    config |= entry


def _get_entry(config: dict[str, str], key: str) -> str:
    if key not in config:
        raise InvalidRequest(f"No config entry {key!r} is set.")
    return config[key]
