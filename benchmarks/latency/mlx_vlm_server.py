"""Launch mlx-vlm's server with the BLAS library and dtype that Pinyon's engine uses.

This script runs in mlx-vlm's virtual environment, so it cannot import Pinyon.
"""

import ctypes
import sys
from contextlib import suppress

IS_CPU_BACKEND = sys.platform != "darwin"


def main():
    if IS_CPU_BACKEND:
        with suppress(OSError):
            ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    import mlx.core as mx
    import mlx_vlm
    from mlx_vlm import server

    def load_model(*args, **kwargs):
        # No request contains an image, so the vision tower's weights may be missing.
        model, processor = mlx_vlm.load(*args, strict=False, **kwargs)
        if IS_CPU_BACKEND:
            model.set_dtype(mx.float32)
            mx.eval(model.parameters())
        return model, processor

    server.generation.load = load_model
    server.main()


if __name__ == "__main__":
    main()
