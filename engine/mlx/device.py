"""Properties of the Metal device."""

import mlx.core as mx


def get_gpu_working_set_bytes() -> int | None:
    """Return the memory that macOS lets the GPU use, or None without Metal.

    The limit is two thirds of the total memory on some Macs and three quarters on others.
    """
    return int(mx.device_info()["max_recommended_working_set_size"]) if mx.metal.is_available() else None
