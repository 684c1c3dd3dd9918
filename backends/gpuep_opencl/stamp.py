"""What an OpenCL binary depends on."""

import pyopencl as cl
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from gpuep.providers.stamps import Stamp


def processor_features() -> list[str]:
    return sorted(name for name, present in __cpu_features__.items() if present)


def stamp(device: cl.Device) -> Stamp:
    """A driver's update may rename a device, so the target is only its kind."""
    details = {
        "device": device.name.strip(),
        "driver": f"{device.platform.name} {device.platform.version} {device.driver_version}",
        "compute units": str(device.max_compute_units),
    }
    if device.type & cl.device_type.CPU:
        return Stamp("CPU", details | {"instruction sets": " ".join(processor_features())})
    return Stamp(f"GPU of vendor {device.vendor_id:#06x}", details)
