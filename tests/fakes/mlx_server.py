"""Runs `mlx_lm.server` on loopback with the same BLAS library, dtype and chunked prefill as Pinyon's engine."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from engine.catalog import is_cpu_backend
from engine.mlx.model import preload_openblas

REPOSITORY_ROOT = Path(__file__).parents[2]


@contextmanager
def run_server(model_directory, *options, module="tests.fakes.mlx_server"):
    """Start the server in a subprocess, and yield its URL once the model is loaded."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    command = [sys.executable, "-m", module, "--model", str(model_directory)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*command, *options], cwd=REPOSITORY_ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            url = f"http://127.0.0.1:{port}/v1"
            while not _is_ready(url):
                if process.poll() is not None:
                    raise RuntimeError(f"mlx_lm.server did not start: run `{' '.join(command)}` to see why.")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    try:
        httpx.post(f"{url}/chat/completions", json=body, timeout=600).raise_for_status()
    except httpx.TransportError:
        return False
    return True


def load_model(*args, **kwargs):
    """Call `mlx_lm.load` with chunked prefill enabled, and convert the model to float32 on the CPU backend."""
    preload_openblas()
    import mlx.core as mx
    import mlx_lm

    from engine.mlx.delta_rule import enable_chunked_prefill

    enable_chunked_prefill()
    model, *other_results = mlx_lm.load(*args, **kwargs)
    if is_cpu_backend():
        model.set_dtype(mx.float32)
        mx.eval(model.parameters())
    return model, *other_results


def main():
    preload_openblas()
    from mlx_lm import server

    server.load = load_model
    server.main()


if __name__ == "__main__":
    main()
