"""The shared allocators: one pool a device, for OrtValues and for sessions that set `session.use_env_allocators`."""

from collections.abc import Mapping

from gpuep.errors import InvalidRequest
from gpuep.plan.pool import MemoryReport, Pool, shared_pool
from gpuep.providers.memory import OrtMemoryInfo
from gpuep.providers.options import requested
from gpuep.runtime import places

_KEYS = (
    "max_mem arena_extend_strategy initial_chunk_size_bytes max_dead_bytes_per_chunk initial_growth_chunk_size_bytes "
    "max_power_of_two_extend_bytes"
)


class OrtArenaCfg:
    """Only `max_mem` has an effect, and 0 means no limit. The first argument may be a dict of all the settings."""

    def __init__(
        self,
        max_mem: int | Mapping[str, int] = 0,
        arena_extend_strategy: int = -1,
        initial_chunk_size_bytes: int = -1,
        max_dead_bytes_per_chunk: int = -1,
    ) -> None:
        settings = max_mem if isinstance(max_mem, Mapping) else {"max_mem": max_mem}
        for key in settings.keys() - _KEYS.split():
            raise InvalidRequest(f"An OrtArenaCfg has no setting {key!r}. It has {', '.join(_KEYS.split())}.")
        self.max_mem = int(settings.get("max_mem", 0))


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_cfg: OrtArenaCfg | None) -> None:
    """For the CPU, where it has no effect: numpy's allocator is shared already."""
    if mem_info.name != "Cpu":
        raise InvalidRequest(f"{mem_info.name} is a device's memory. Use create_and_register_allocator_v2.")


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, options: Mapping[str, str], arena_cfg: OrtArenaCfg | None
) -> None:
    """Set the limit of a device's shared allocator, from `max_mem` or the option `gpu_mem_limit`."""
    device, pinned = places.find_memory(mem_info)
    option = requested(provider_type, {}, {key: str(value) for key, value in options.items()}).get("gpu_mem_limit", 0)
    if device is not None and not pinned:
        shared_pool(device).limit = max(arena_cfg.max_mem if arena_cfg else 0, 0) or int(option) or None


def _pool(device_type: str, device_id: int) -> Pool:
    device = places.find_device(device_type, device_id)
    if device is None:
        raise InvalidRequest("gpuep keeps no pool of the host's memory.")
    return shared_pool(device)


def memory_report(device_type: str, device_id: int = 0) -> MemoryReport:
    """What a device's shared allocator holds."""
    return _pool(device_type, device_id).report()


def release_memory(device_type: str, device_id: int = 0) -> None:
    """Give the spare memory of a device's shared allocator back to the driver."""
    _pool(device_type, device_id).trim()
