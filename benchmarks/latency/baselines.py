"""The baseline servers, each configured with the settings that are fastest for these conversations."""

import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from engine.catalog import is_cpu_backend

REPOSITORY_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Baseline:
    name: str
    model_name: str  # The `model` field of a request.
    command: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    rollback_env: dict[str, str] = field(default_factory=dict)  # Overrides for histories whose end is rewritten.
    # False for a server whose kernels are not MLX's. Its timings do not reflect its cache, so tokens are compared.
    is_timed: bool = True

    @contextmanager
    def run_server(self, *, needs_rollback):
        """Start the server, yield its URL once the model responds, and stop it with SIGKILL."""
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            port = probe_socket.getsockname()[1]
        command = [*self.command, "--host", "127.0.0.1", "--port", str(port)]
        url = f"http://127.0.0.1:{port}/v1"
        env = os.environ | {"HF_HUB_OFFLINE": "1"} | self.env
        if needs_rollback:
            env |= self.rollback_env
        with (
            tempfile.TemporaryFile("w+") as log_file,
            subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=env, stdout=log_file, stderr=log_file) as process,
        ):
            try:
                while not self._is_ready(url):
                    if process.poll() is not None:
                        raise RuntimeError(f"{self.name} exited during startup with code {process.returncode}")
                    time.sleep(0.2)
                yield url
            except Exception as error:
                log_file.seek(0)
                error.add_note(f"The end of {self.name}'s log:\n{log_file.read()[-3000:]}")
                raise
            finally:
                process.kill()

    def _is_ready(self, url):
        body = {"model": self.model_name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        try:
            response = httpx.post(f"{url}/chat/completions", json=body, timeout=600, trust_env=False)
        except httpx.TransportError:
            return False
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            return False
        response.raise_for_status()
        return True


def build_mlx_lm(model_directory, cache_memory_bytes):
    command = (sys.executable, "-m", "tests.fakes.mlx_server", "--model", str(model_directory))
    if cache_memory_bytes:
        command += ("--prompt-cache-bytes", str(cache_memory_bytes))
    return Baseline("mlx_lm.server", "default_model", command)


def build_mlx_vlm(venv_directory, model_directory, cache_directory, cache_memory_bytes):
    env = {
        "APC_ENABLED": "1",
        "APC_DISK_PATH": str(cache_directory),
        "MLX_VLM_CACHE_HOME": str(cache_directory),
        # This moves the last checkpoint before the empty think block, which the chat template omits from the history.
        "APC_CHECKPOINT_GUARD_TOKENS": "5",
        # An append-only history needs no intermediate checkpoints, and each one takes time to copy.
        "APC_CHECKPOINT_INTERVAL_TOKENS": "0",
    }
    if cache_memory_bytes:
        env["APC_MEMORY_MAX_GB"] = str(cache_memory_bytes / 2**30)
    rollback_env = {
        # This is the default. A shorter interval saves less prefill time than its checkpoints take to copy.
        "APC_CHECKPOINT_INTERVAL_TOKENS": "2048",
        # The disk cache must start empty, because a history that is loaded instead of prefilled gets no checkpoints.
        "APC_DISK_PATH": f"{cache_directory}-rollback",
    }
    launcher_path = Path(__file__).with_name("mlx_vlm_server.py")
    command = (str(venv_directory / "bin/python"), "-I", str(launcher_path), "--model", str(model_directory))
    return Baseline("mlx-vlm", str(model_directory), command, env, rollback_env)


def build_llama_cpp(server_path, gguf_path, context_window, cache_memory_bytes):
    kv_dtype = "f32" if is_cpu_backend() else "f16"  # With MLX's dtype, a conversation takes the same memory.
    command = (str(server_path), "--model", str(gguf_path), "--offline", "--ctx-size", str(2 * context_window))
    command += ("--parallel", "1", "-ctk", kv_dtype, "-ctv", kv_dtype)
    if cache_memory_bytes:
        command += ("--cache-ram", str(math.ceil(cache_memory_bytes / 2**20)))
    # Dense checkpoints minimize prefill after a rollback, but evict the last one, which append-only histories need.
    rollback_env = {"LLAMA_ARG_BATCH": "64", "LLAMA_ARG_CHECKPOINT_EVERY_NT": "64"}
    return Baseline("llama.cpp", "default", command, rollback_env=rollback_env, is_timed=False)
