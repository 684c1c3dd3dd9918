"""From what an application asked for to started providers, with a reason for each device that was weighed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from gpuep.errors import EPFail, Fail, InvalidArgument
from gpuep.hardware.device import OrtHardwareDevice, OrtHardwareDeviceType
from gpuep.providers import names, options, policy
from gpuep.providers.factory import CPU, OrtEpDevice
from gpuep.providers.notice import warn
from gpuep.providers.policy import Policy
from gpuep.providers.registry import registry

if TYPE_CHECKING:
    from gpuep.providers.execution import ExecutionProvider

Delegate: TypeAlias = Callable[[list[OrtEpDevice], dict[str, str], dict[str, str], int], Sequence[OrtEpDevice]]
NO_FALLBACK = "session.disable_cpu_ep_fallback"
FORK_ADVICE = (
    "GPU drivers do not survive a fork, and the parent of this process had loaded them. "
    "Use multiprocessing's 'spawn' start method, or fork before gpuep looks at the devices."
)


@dataclass(frozen=True)
class Request:
    """One provider that was asked for, by name or on given devices, of which the first that starts is used."""

    name: str
    options: Mapping[str, str] = field(default_factory=dict)
    devices: tuple[OrtEpDevice, ...] = ()


@dataclass(frozen=True)
class Weighing:
    """What became of one provider on one device."""

    provider: str
    device: str | None
    chosen: bool
    reason: str
    measured: float | None = None  # Milliseconds a run, or joules under MAX_EFFICIENCY.


@dataclass(frozen=True)
class Started:
    device: OrtEpDevice
    options: Mapping[str, str]
    provider: ExecutionProvider


def start(device: OrtEpDevice, settings: Mapping[str, str]) -> Started:
    if not device.factory.survives_fork and not device.device.is_virtual and registry().machine.was_forked():
        raise EPFail(FORK_ADVICE)
    try:
        return Started(device, settings, device.factory.create_provider(device, settings))
    except (InvalidArgument, EPFail):
        raise
    except Exception as error:
        raise EPFail(f"{type(error).__name__}: {error}") from error


class Selection:
    """The choice for one InferenceSession.

    `started` is in priority order and includes numpy. Where a policy measures, `contenders` lists the devices that
    are still to be compared, and `started` is provisional.
    """

    def __init__(
        self,
        wish: Sequence[Request] | Policy | Delegate | None,
        config: Mapping[str, str],
        weight_bytes: int,
        metadata: Mapping[str, str],
    ) -> None:
        self.config, self._weight_bytes = config, weight_bytes
        self.allow_fallback = config.get(NO_FALLBACK) != "1"
        self.policy: Policy | None = None
        self.started: list[Started] = []
        self.contenders: list[OrtEpDevice] = []
        self._weighed: dict[object, Weighing] = {}
        self._problems: list[str] = []
        if override := os.environ.get("GPUEP_PROVIDER"):
            self.request, name = f"GPUEP_PROVIDER={override}", names.expand(override)
            same = [request for request in wish if request.name == name] if isinstance(wish, Sequence) else []
            self._follow(same[:1] or [Request(name)], "GPUEP_PROVIDER names it.")
        elif wish is None or isinstance(wish, Policy):
            self.policy = Policy.DEFAULT if wish is None else wish
            self.request = f"policy {self.policy.name}"
            self._apply(self.policy)
        elif callable(wish):
            self.request = "the selection delegate"
            self._delegate(wish, metadata)
        else:
            self.request = f"providers {', '.join(request.name for request in wish)}"
            self._follow(wish, "It was asked for.")
        if not self.started:
            raise EPFail(" ".join([f"No usable provider for {self.request}.", *self._problems]))
        if self._problems:
            first = self.started[0].device
            warn(" ".join([*self._problems, f"Using {first.ep_name} on {first.device}."]))
        if all(started.device.ep_name != CPU for started in self.started):
            self.started.append(self.start(registry().devices(CPU)[0]))

    @property
    def weighed(self) -> tuple[Weighing, ...]:
        return tuple(sorted(self._weighed.values(), key=lambda weighing: not weighing.chosen))

    def note(self, device: OrtEpDevice, chosen: bool, reason: str, measured: float | None = None) -> None:
        self._weighed[device] = Weighing(device.ep_name, str(device.device), chosen, reason, measured)

    def start(self, device: OrtEpDevice, explicit: Mapping[str, str] | None = None) -> Started:
        return start(device, options.complete(device, options.requested(device.ep_name, self.config, explicit or {})))

    def _try(self, device: OrtEpDevice, reason: str, explicit: Mapping[str, str] | None = None) -> bool:
        try:
            self.started.append(self.start(device, explicit))
        except EPFail as error:
            cause = f"failed to start: {str(error).rstrip('.')}."
            self.note(device, False, f"It {cause}")
            self._problems.append(f"{device.ep_name} on {device.device} {cause}")
            return False
        self.note(device, True, reason)
        return True

    def _follow(self, requests: Sequence[Request], reason: str) -> None:
        listed = [request.name for request in requests]
        for request in requests:
            if not request.devices:  # A device stays usable after its library is unregistered.
                names.check(request.name, registry().names())
            if listed.count(request.name) > 1:
                raise Fail(f"{request.name} was added twice. Add each provider once.")
        if CPU in listed and not self.allow_fallback:
            raise InvalidArgument(f"{CPU} was asked for, but {NO_FALLBACK} forbids it. Drop one of the two.")
        for request in requests:
            devices = iter(self._devices_for(request))
            why = f"It comes after {self.started[0].device.ep_name} in the list." if self.started else reason
            chosen = next((device for device in devices if self._try(device, why, request.options)), None)
            for device in devices:
                self.note(device, False, f"A provider uses one device, and {chosen and chosen.device} comes first.")

    def _devices_for(self, request: Request) -> Sequence[OrtEpDevice]:
        name = request.name
        # Devices that were handed over are an explicit choice, which a config entry does not overrule.
        wanted = options.requested(name, {} if request.devices else self.config, request.options).get("device_id")
        offered = request.devices or registry().devices(name)
        if matching := [device for device in offered if wanted in (None, device.ep_options["device_id"])]:
            if request.devices:
                return matching
            if wanted is None and policy.kind(matching[0]) == policy.OTHER_CPU:
                # Whoever names OpenCL most likely means the GPU, and not the CPU driver that stands in for it.
                self._problems += registry().gaps(name)
            return matching[:1]
        if offered:
            known = "; ".join(f"{device.ep_options['device_id']} is {device.device}" for device in offered)
            cause = f"It has no device_id {wanted} ({known})."
        else:
            cause = registry().absence(name)
        self._weighed[name] = Weighing(name, None, False, cause)
        self._problems.append(f"{name} is unusable. {cause}")
        return []

    def _delegate(self, delegate: Delegate, metadata: Mapping[str, str]) -> None:
        devices = policy.ranked(self._real_devices())
        try:
            picked = delegate(list(devices), dict(metadata), {}, max(8, len(devices)))
        except Exception as error:
            raise Fail(f"The selection delegate raised {type(error).__name__}: {error}") from error
        if not isinstance(picked, Sequence) or not picked or not all(isinstance(one, OrtEpDevice) for one in picked):
            raise Fail(f"The selection delegate must return a non-empty list of OrtEpDevice, not {picked!r}.")
        if len(set(picked)) < len(picked):
            raise InvalidArgument("The selection delegate returned a device twice. Return each at most once.")
        for device in devices:
            self.note(device, False, "The delegate did not pick it.")
        groups: dict[str, list[OrtEpDevice]] = {}
        for device in picked:
            if self.allow_fallback or device.ep_name != CPU:
                groups.setdefault(device.ep_name, []).append(device)
        if not groups:
            raise Fail(f"The selection delegate picked only {CPU}, which {NO_FALLBACK} forbids.")
        self._follow([Request(name, {}, tuple(group)) for name, group in groups.items()], "The delegate picked it.")

    def _real_devices(self) -> list[OrtEpDevice]:
        return [device for device in registry().all_devices() if not device.device.is_virtual]

    def _apply(self, chosen_policy: Policy) -> None:
        # PREFER_CPU needs no look at the GPUs, which keeps the process free to fork.
        on_cpu = chosen_policy == Policy.PREFER_CPU
        devices = policy.ranked(registry().devices(CPU) if on_cpu else self._real_devices())
        order = policy.ORDERS[chosen_policy]
        excluded = {device: reason for device in devices if (reason := self._exclusion(device, chosen_policy))}
        tight = {device for device in devices if not self._fits(device, self._weight_bytes * 5 // 4 + 2**29)}
        candidates = sorted(
            (device for device in devices if device not in excluded),
            key=lambda device: (order.index(policy.kind(device)), device in tight),
        )
        while candidates and not self._try(candidates[0], self._why_first(candidates[0], chosen_policy, devices)):
            del candidates[0]
        for device in candidates[1:]:
            cramped = device in tight and candidates[0] not in tight
            reason = (
                "It has little memory free." if cramped else policy.why_behind(device, candidates[0], chosen_policy)
            )
            self.note(device, False, reason)
        for device, reason in excluded.items():
            self.note(device, False, reason)
        gaps = [] if on_cpu else self._gaps(devices, excluded, order[: order.index(policy.NUMPY)])
        if not candidates:
            raise Fail(
                " ".join([f"{self.request} found only {CPU}, which {NO_FALLBACK} forbids.", *self._problems, *gaps])
            )
        if candidates[0].device.type == OrtHardwareDeviceType.CPU:
            self._problems += gaps
        self.contenders = _contenders(candidates, chosen_policy)
        for device in self.contenders:
            self.note(device, device is candidates[0], "Not measured yet: the first run decides.")

    def _exclusion(self, device: OrtEpDevice, chosen_policy: Policy) -> str | None:
        kind, asked = policy.kind(device), options.requested(device.ep_name, self.config, {})
        if kind not in policy.ORDERS[chosen_policy]:
            return f"{chosen_policy.name} does not consider {kind}; MAX_PERFORMANCE does."
        if kind == policy.NUMPY and not self.allow_fallback:
            return f"{NO_FALLBACK} forbids it."
        if kind != policy.NUMPY and asked.get("device_id") not in (None, device.ep_options["device_id"]):
            return f"A config entry asks for device_id {asked['device_id']}."
        needed = self._weight_bytes // (2 if asked.get("precision") in ("fp16", "bf16") else 1)
        if not self._fits(device, needed):
            free = registry().machine.free_memory(device.device) or 0
            return f"The model's weights take {needed / 2**20:.0f} MiB, and only {free / 2**20:.0f} MiB are free."
        return None

    def _fits(self, device: OrtEpDevice, needed: int) -> bool:
        free = registry().machine.free_memory(device.device)
        return free is None or needed <= free

    def _why_first(self, device: OrtEpDevice, chosen_policy: Policy, devices: Sequence[OrtEpDevice]) -> str:
        reason = f"First usable in {chosen_policy.name}'s order: {', '.join(policy.ORDERS[chosen_policy])}."
        if chosen_policy == Policy.PREFER_CPU or device.device.type != OrtHardwareDeviceType.CPU:
            return reason
        hardware = [*registry().machine, *(other.device for other in devices)]
        return reason if any(one.type == OrtHardwareDeviceType.GPU for one in hardware) else f"No GPU found. {reason}"

    def _gaps(
        self, devices: Sequence[OrtEpDevice], excluded: Mapping[OrtEpDevice, str], preferred: Sequence[str]
    ) -> list[str]:
        """Note the pairs that do not work, and return what keeps the model off GPUs of the `preferred` kinds."""
        machine = registry().machine
        gaps: dict[str, OrtHardwareDevice] = {}
        for hardware in machine:
            offered = [device for device in devices if device.device is hardware]
            hidden = machine.is_hidden(hardware)
            causes = [excluded[device] for device in offered[:1] if device in excluded]
            for name in registry().names() if hardware is not machine.cpu else ():
                reason = registry().incompatibility(name, hardware)
                if reason and (not reason.wrong_kind or (hidden and name != CPU)):
                    self._weighed[name, hardware] = Weighing(name, str(hardware), False, str(reason))
                    causes += [] if offered or (hidden and machine.hides_all_on_purpose) else [str(reason)]
            if hardware.type == OrtHardwareDeviceType.GPU and policy.hardware_kind(hardware) in preferred:
                gaps = dict.fromkeys(causes, hardware) | gaps  # Identical cards share one message.
        # A driver's fault may be the reason why a GPU is not even listed.
        sources = ("cuda", "opencl") if policy.DISCRETE in preferred else ()
        faults = [fault for source in sources for fault in machine.survey(source).faults]
        untold = [f"{fault}." for fault in faults if not any(fault in gap for gap in gaps)]
        unused = {hardware: [cause for cause in gaps if gaps[cause] is hardware] for hardware in gaps.values()}
        return [" ".join([f"{hardware} is not used.", *causes]) for hardware, causes in unused.items()] + untold


def _contenders(candidates: Sequence[OrtEpDevice], chosen_policy: Policy) -> list[OrtEpDevice]:
    if chosen_policy == Policy.MAX_EFFICIENCY:
        # Joules can only be compared with joules, so a device without a meter keeps its place in the order.
        metered = [device for device in candidates if registry().machine.energy_meter(device.device)]
        candidates = metered if metered[:1] == list(candidates[:1]) else []
    elif chosen_policy != Policy.MAX_PERFORMANCE:
        return []
    distinct: dict[tuple[str, ...], OrtEpDevice] = {}
    for device in candidates:  # One of several identical cards stands for them all.
        distinct.setdefault(fingerprint(device), device)
    return list(distinct.values()) if len(distinct) > 1 else []


def fingerprint(device: OrtEpDevice) -> tuple[str, ...]:
    """All that a device's speed depends on, and nothing that tells it from an identical one."""
    hardware, metadata = device.device.metadata, device.ep_metadata
    return (
        device.ep_name,
        device.device.name,
        *(hardware.get(key, "") for key in ("peak_gflops", "cores", "driver_version")),
        *(metadata.get(key, "") for key in ("version", "platform", "os_driver_version")),
    )
