"""Whether a compiled model suits a device: for an application to ask, and checked at load."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache as remember
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuep import cache, errors
from gpuep.providers import options as provider_options
from gpuep.providers import stamps
from gpuep.providers.artifacts import NO_COMPILING, Artifacts
from gpuep.providers.factory import OrtEpDevice
from gpuep.providers.notice import warn
from gpuep.providers.policy import Policy
from gpuep.providers.registry import registry
from gpuep.providers.selection import Request, Selection, Started
from gpuep.providers.stamps import METADATA_PREFIX, Verdict

if TYPE_CHECKING:
    from gpuep.model.model import Model

MUST_BE_OPTIMAL = "session.fail_on_suboptimal_compiled_model"
_RECOMPILE = "`gpuep compile` and ModelCompiler take this file as their input, and compile it for this device."


def get_compatibility_info_from_model(model_path: str | os.PathLike[str], ep_name: str) -> str | None:
    """The stamp of what a provider has compiled into a model, or None. The payload is not read."""
    return _stored_info(Path(model_path), ep_name)


def get_compatibility_info_from_model_bytes(model_data: bytes, ep_name: str) -> str | None:
    return _stored_info(model_data, ep_name)


def _stored_info(source: Path | bytes, ep_name: str) -> str | None:
    from gpuep.model import files

    if not ep_name:
        raise errors.InvalidRequest("The provider's name is empty.")
    try:
        proto, _ = files.read_file(source) if isinstance(source, Path) else files.read_buffer(source)
    except errors.GpuepError as error:
        raise errors.InvalidRequest(str(error)) from error
    return next((entry.value for entry in proto.metadata_props if entry.key == METADATA_PREFIX + ep_name), None)


def get_model_compatibility_for_ep_devices(ep_devices: Sequence[OrtEpDevice], compatibility_info: str) -> Verdict:
    """The worst verdict of these devices, which are all of one provider."""
    if not all(isinstance(device, OrtEpDevice) for device in ep_devices) or not isinstance(compatibility_info, str):
        raise TypeError("Give a list of OrtEpDevice, and the string from get_compatibility_info_from_model.")
    if len({device.ep_name for device in ep_devices}) != 1:
        raise errors.InvalidRequest(f"Give at least one device, all of one provider, not {list(ep_devices)}.")
    return max(stamps.judge(device, compatibility_info)[0] for device in ep_devices)


def shaping_options(device: OrtEpDevice, options: Mapping[str, str]) -> dict[str, str]:
    """Those that compiled code depends on."""
    neutral = {*provider_options.ABOUT_THE_PROCESS, *device.factory.neutral_options}
    return {key: options[key] for key in sorted(options) if key not in neutral}


def artifacts_for(model: Model, started: Started) -> Artifacts:
    device, compiled = started.device, model.compiled
    if (info := stamps.compatibility_info(device)) is None:
        return Artifacts()
    scope = remember(lambda: cache.key(model.digest(), info, shaping_options(device, started.options)))
    # A payload from another build or driver is left alone whole.
    suits = compiled is not None and model.custom_metadata.get(METADATA_PREFIX + device.ep_name) == info
    return Artifacts(scope, device.device.name, compiled.payload.read if compiled and suits else None)


def check_weights(model: Model) -> None:
    """The weights lie outside the payload, where its checksum does not reach."""
    recorded = model.compiled and model.compiled.digests.get(stamps.build_of(stamps.__name__))
    if recorded and recorded != model.digest():
        raise errors.InvalidGraph(
            "The compiled model's weights are altered or damaged: their checksum does not match. "
            "Copy or download it again, or compile the original model again."
        )


def origin_of(config: Mapping[str, str]) -> Path | None:
    """What stands for the path of a model that is given as bytes."""
    if folder := config.get("session.model_external_initializers_file_folder_path"):
        return Path(folder, "model.onnx").absolute()
    path = config.get("ep.context_file_path")
    return Path(path).absolute() if path else None


def model_metadata(model: Model) -> dict[str, str]:
    return {**model.custom_metadata, **model.metadata}


def select(model: Model, wish: Any, config: Mapping[str, str]) -> Selection:
    """A compiled model brings its providers and their options as defaults, and is checked against what starts."""
    if (compiled := model.compiled) is not None:
        defaults = {
            provider_options.config_key(name, key): value
            for name, options in compiled.options.items()
            for key, value in options.items()
            # `use_tf32` would lose to a precision in the same layer.
            if not (key == "precision" and provider_options.config_key(name, "use_tf32") in config)
        }
        config = {**defaults, **config}
        if wish is None or wish is Policy.MAX_PERFORMANCE:
            wish = [_request(model, name, config) for name in compiled.options]
    selection = Selection(wish, config, model.weight_bytes, model_metadata(model))
    if compiled is not None:
        selection.contenders = []
        _check_source(compiled.source, selection)
    for started in selection.started:
        _check(model, started, config)
    return selection


def _request(model: Model, name: str, config: Mapping[str, str]) -> Request:
    if name not in registry().names():
        raise errors.NotImplemented(f"The model was compiled for {name!r}, which is not registered. {_RECOMPILE}")
    info, devices = model.custom_metadata.get(METADATA_PREFIX + name, ""), registry().devices(name)
    if len(devices) < 2 or provider_options.config_key(name, "device_id") in config:
        return Request(name)
    return Request(name, devices=(min(devices, key=lambda device: stamps.judge(device, info)[0]),))


def _check_source(source: str, selection: Selection) -> None:
    if source not in (names := [started.device.ep_name for started in selection.started]):
        raise errors.NotImplemented(
            f"The model's EPContext node was compiled for {source!r}, but {selection.request} gives "
            f"{' and '.join(names)}. Name no provider, or compile it for another: `gpuep compile` and ModelCompiler "
            "take this file as their input."
        )


def _check(model: Model, started: Started, config: Mapping[str, str]) -> None:
    device, compiled = started.device, model.compiled
    info = model.custom_metadata.get(METADATA_PREFIX + device.ep_name)
    verdict, reason = (Verdict.EP_NOT_APPLICABLE, "") if info is None else stamps.judge(device, info)
    if verdict == Verdict.EP_SUPPORTED_OPTIMAL and compiled and device.ep_name in compiled.options:
        then, now = shaping_options(device, compiled.options[device.ep_name]), shaping_options(device, started.options)
        changed = [key for key in then | now if then.get(key) != now.get(key)]
        if reason := "; ".join(f"the option {key} was {then.get(key)!r} and is {now.get(key)!r}" for key in changed):
            verdict = Verdict.EP_SUPPORTED_PREFER_RECOMPILATION
    place = f"{device.ep_name} on {device.device}"
    if verdict == Verdict.EP_UNSUPPORTED:
        raise errors.InvalidGraph(f"The compiled model cannot run with {place}: {reason}. {_RECOMPILE}")
    stale = f"The compiled model is out of date for {place}: {reason}."
    is_stale = verdict == Verdict.EP_SUPPORTED_PREFER_RECOMPILATION
    if is_stale and config.get(MUST_BE_OPTIMAL) == "1":
        raise errors.InvalidGraph(f"{stale} {MUST_BE_OPTIMAL} is set. {_RECOMPILE}")
    if config.get(NO_COMPILING) == "1" and (is_stale or (compiled is None and stamps.stamp_of(device))):
        cause = f"{stale} {_RECOMPILE}" if is_stale else f"The model is not compiled for {place}. Use ModelCompiler."
        raise errors.ModelRequiresCompilation(f"{NO_COMPILING} is set. {cause}")
    if is_stale:
        warn(f"{stale} It is compiled again at its first run, as a plain model is. {_RECOMPILE}")
