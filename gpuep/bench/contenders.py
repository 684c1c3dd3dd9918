"""The ways to run a model that are compared: each provider, device and precision, and the peers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpuep.bench import peers
from gpuep.bench.peers import Function, Source
from gpuep.errors import Fail, InvalidArgument, InvalidRequest
from gpuep.providers import names
from gpuep.providers.api import get_ep_devices
from gpuep.providers.factory import CPU, CUDA, OrtEpDevice
from gpuep.providers.options import PRECISIONS
from gpuep.runtime.session import InferenceSession

Provider = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Contender:
    name: str  # Of a provider or a peer.
    device: str
    precision: str = "fp32"
    options: dict[str, str] = field(default_factory=dict)

    @property
    def is_peer(self) -> bool:
        return self.name in peers.NAMES

    def ep_device(self) -> OrtEpDevice:
        """For a peer, gpuep's own entry for the same hardware."""
        name = self.name if not self.is_peer else CUDA if self.options else CPU
        return _devices(name, self.options)[0]

    def session(self, model: Source) -> InferenceSession:
        return open_session(model, (self.name, {**self.options, "precision": self.precision}))

    def open(self, model: Source) -> tuple[Function, InferenceSession | None]:
        if self.name == "openvino":
            return peers.openvino_function(model), None
        if self.name == "onnxruntime":
            provider = (CUDA, {**self.options, "use_tf32": "0"}) if self.options else (CPU, {})
            return partial(peers.onnxruntime_session(model, *provider, flush_denormals=True).run, None), None
        session = self.session(model)
        return partial(session.run, None), session


def as_source(model: Any) -> Source:
    """A form that peers and other processes can load too."""
    if isinstance(model, str | os.PathLike):
        return os.path.abspath(model)
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    if not isinstance(model, bytes):
        raise TypeError(f"A model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}.")
    return model


def open_session(model: Source, provider: tuple[str, Mapping[str, Any]]) -> InferenceSession:
    session = InferenceSession(model, providers=[provider])
    if session.get_providers()[0] != provider[0]:
        raise Fail(f"{session.get_providers()[0]} ran in place of {provider[0]}. Unset GPUEP_PROVIDER.")
    return session


def list_contenders(
    model: Source, providers: Sequence[Provider] | None, precisions: Sequence[str] | None, peer_names: Sequence[str]
) -> list[Contender]:
    if any(isinstance(given, str) for given in (providers, precisions, peer_names)):
        raise InvalidRequest("providers, precisions and peers are lists, not single names.")
    for precision in set(precisions or ()) - set(PRECISIONS):
        raise InvalidArgument(f"Unknown precision {precision!r}. The precisions are {', '.join(PRECISIONS)}.")
    found: dict[str, Contender] = {}
    for entry in providers or dict.fromkeys(device.ep_name for device in get_ep_devices()):
        name, given = (entry, {}) if isinstance(entry, str) else entry
        name, options = names.expand(name), {key: str(value) for key, value in given.items()}
        if not (devices := _devices(name, options)):
            open_session(model, (name, options))  # Its error has the reason and the remedy.
        asked = [options.pop("precision")] if "precision" in options else precisions or PRECISIONS
        for device in devices:
            details = [device.ep_metadata.get("platform")]
            details += [f"{key}={value}" for key, value in options.items() if key != "device_id"]
            label = ", ".join([str(device.device), *filter(None, details)])
            settings = {**options, "device_id": device.ep_options["device_id"]}
            for precision in asked:
                # numpy always computes in float32, and only NVIDIA's libraries have TF32.
                if precision == "fp32" or name == CUDA or (name != CPU and precision != "tf32"):
                    found[f"{name} {label} {precision}"] = Contender(name, label, precision, settings)
    if not found:
        raise InvalidArgument(
            "None of these providers has that precision: numpy has only fp32, and only CUDA has tf32."
        )
    return [*found.values(), *(contender for name in dict.fromkeys(peer_names) for contender in _peer(name))]


def _devices(name: str, options: Mapping[str, str]) -> list[OrtEpDevice]:
    return [
        device
        for device in get_ep_devices()
        if device.ep_name == name and options.get("device_id") in (None, device.ep_options["device_id"])
    ]


def _peer(name: str) -> list[Contender]:
    library = peers.library(name)
    found = [Contender(name, str(_devices(CPU, {})[0].device))]
    if name == "onnxruntime" and CUDA in library.get_available_providers():
        cards = _devices(CUDA, {})
        found += [Contender(name, str(it.device), options={"device_id": it.ep_options["device_id"]}) for it in cards]
    return found
