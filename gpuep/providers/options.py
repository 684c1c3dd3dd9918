"""Provider options: the device's defaults, then config entries, then explicit options."""

import difflib
from collections.abc import Mapping

from gpuep.errors import InvalidArgument
from gpuep.providers.factory import OrtEpDevice
from gpuep.providers.notice import warn

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
SHARED_ALLOCATOR = "use_env_allocators"
# They have no bearing on what is compiled, and each is a whole number.
ABOUT_THE_PROCESS = ("device_id", "gpu_mem_limit", "user_compute_stream", SHARED_ALLOCATOR)
_FLAGS = {"0": "fp32", "false": "fp32", "1": "tf32", "true": "tf32"}


def config_key(provider: str, option: str) -> str:
    return f"ep.{provider.lower()}.{option}"


def requested(provider: str, config: Mapping[str, str], explicit: Mapping[str, str]) -> dict[str, str]:
    """What the application asked of a provider, with `use_tf32` folded into `precision`."""
    prefix = config_key(provider, "")
    entries = {key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)}
    options = {SHARED_ALLOCATOR: "1"} if config.get(f"session.{SHARED_ALLOCATOR}") == "1" else {}
    for layer in entries, explicit:
        options |= layer
        flag = options.pop("use_tf32", None)
        if flag is not None and flag.lower() not in _FLAGS:
            raise InvalidArgument(f"{provider}'s option use_tf32 must be 0 or 1, not {flag!r}.")
        if flag is not None and "precision" not in layer and options.get("precision", "fp32") in _FLAGS.values():
            options["precision"] = _FLAGS[flag.lower()]
    for key in (*ABOUT_THE_PROCESS, "threads"):
        if key in options:
            if not options[key].isdecimal():
                raise InvalidArgument(f"{provider}'s option {key} must be a whole number, not {options[key]!r}.")
            options[key] = str(int(options[key]))
    return options


def complete(device: OrtEpDevice, asked: Mapping[str, str]) -> dict[str, str]:
    """The checked options that a provider is created with."""
    options = device.ep_options
    allowed = {**dict.fromkeys((*options, *ABOUT_THE_PROCESS)), "precision": PRECISIONS, **device.factory.option_values}
    for key, value in asked.items():
        if key not in allowed:
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(key, allowed, n=1))
            warn(f"{device.ep_name} has no option {key!r}, so it is ignored.{hint}")
        elif (values := allowed[key]) is not None and value not in values:
            raise InvalidArgument(f"{device.ep_name}'s option {key} must be one of {', '.join(values)}, not {value!r}.")
        elif key != "device_id":  # It has already picked the device.
            options[key] = value
    return options
