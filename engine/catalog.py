"""The model catalog: default model selection, sampling defaults and downloads from the Hugging Face Hub."""

import errno
import json
import re
import shutil
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from engine.memory_plan import GIB, MemoryPlan, ModelFootprint, build_memory_plan
from engine.model import DiskFullError, ModelConnectionError, ModelError, ModelRequest, SamplingParams
from runtime.environment import clamp_hub_timeouts
from runtime.root_cause import describe_root_cause, get_root_cause

DEFAULT_MODEL = "mlx-community/Qwen3.6-35B-A3B-4bit"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The memory that each model requires on a Mac, in order of preference. The default model is reported to swap at 32 GiB.
MAC_MODEL_MEMORY_GIB = {DEFAULT_MODEL: 48, "mlx-community/Qwen3.5-9B-4bit": 24, "mlx-community/Qwen3.5-4B-MLX-4bit": 16}
# macOS gives the GPU at least two thirds of the memory, unless iogpu.wired_limit_mb has been lowered.
MIN_WORKING_SET_FRACTION = 0.6
MIN_FREE_DISK_BYTES = 10**9  # A download leaves this much free, so that messages can still be stored.

# The sampling parameters that the model cards recommend.
QWEN_SAMPLING = SamplingParams(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5)
QWEN_THINKING_SAMPLING = SamplingParams(temperature=1.0, top_p=0.95, top_k=20, presence_penalty=1.5)
SMOLLM_SAMPLING = SamplingParams(temperature=0.2, top_p=0.9, top_k=50, presence_penalty=0)

_MODEL_FILE_PATTERNS = ["*.json", "model*.safetensors", "*.jinja", "*.txt", "tokenizer.model"]
_DISK_FULL_HINT = "free some space, or point HF_HOME at another disk."
_ENVIRONMENT_HINT = "check the HF_* and proxy environment variables."
# Neither the network nor the hub produces these root causes, so a retry cannot succeed.
_PERMANENT_ERRORS = (ArithmeticError, AttributeError, ImportError, TypeError)


def resolve_sampling_params(model_name: str, request: ModelRequest) -> SamplingParams:
    """Return the model card's parameters with the overrides in `request.sampling`. Unknown models use Qwen's card."""
    if "smollm" in model_name.lower():
        defaults = SMOLLM_SAMPLING
    elif request.max_thinking_tokens:
        defaults = QWEN_THINKING_SAMPLING
    else:
        defaults = QWEN_SAMPLING
    overrides = {name: value for name, value in asdict(request.sampling).items() if value is not None}
    return replace(defaults, **overrides)


def get_total_memory_bytes() -> int:
    return int(psutil.virtual_memory().total)


def is_cpu_backend() -> bool:
    return sys.platform != "darwin"


def get_gpu_working_set_bytes() -> int | None:
    if is_cpu_backend():
        return None
    from engine.mlx import device

    return device.get_gpu_working_set_bytes()


def plan_host_memory(
    footprint: ModelFootprint, context_window: int | None = None, cache_budget_bytes: int | None = None
) -> MemoryPlan:
    """Call `build_memory_plan` with the memory and the GPU working set of this machine."""
    return build_memory_plan(
        footprint, get_total_memory_bytes(), context_window, cache_budget_bytes, get_gpu_working_set_bytes()
    )


def select_default_model() -> str:
    return next(filter(fits_in_memory, MAC_MODEL_MEMORY_GIB), FALLBACK_MODEL)


def fits_in_memory(model_name: str) -> bool:
    """Return whether this machine can run the model. One that is neither listed nor on disk is assumed to fit."""
    if model_name in MAC_MODEL_MEMORY_GIB:
        required_bytes = MAC_MODEL_MEMORY_GIB[model_name] * GIB
        return (
            not is_cpu_backend()
            and get_total_memory_bytes() >= required_bytes
            and (get_gpu_working_set_bytes() or required_bytes) >= MIN_WORKING_SET_FRACTION * required_bytes
        )
    try:
        if model_directory := find_local_directory(model_name):
            plan_host_memory(estimate_footprint(model_directory))
    except ModelError:
        return False
    return True


def estimate_footprint(model_directory: Path) -> ModelFootprint:
    """Estimate the model's memory use from its config and file sizes, without loading it."""
    weight_bytes = sum(path.stat().st_size for path in model_directory.glob("model*.safetensors"))
    dtype_bytes = 4 if is_cpu_backend() else 2
    try:
        config = json.loads((model_directory / "config.json").read_bytes())
        if is_cpu_backend() and "quantization" not in config:
            weight_bytes *= 2  # The CPU backend upcasts 16-bit weights to float32.
        return ModelFootprint.from_config(config, weight_bytes, dtype_bytes)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{model_directory} does not describe a language model that MLX runs: check PINYON_MODEL."
        ) from error


def find_local_directory(model_name: str) -> Path | None:
    """Return `model_name` if it is a directory, or else its complete snapshot in the hub cache. Use no network."""
    model_directory = Path(model_name).expanduser()
    if model_directory.is_dir():
        return model_directory
    clamp_hub_timeouts()
    with suppress(OSError, ValueError):
        from huggingface_hub import snapshot_download

        snapshot = Path(snapshot_download(model_name, allow_patterns=_MODEL_FILE_PATTERNS, local_files_only=True))
        return snapshot if _is_snapshot_complete(snapshot) else None
    return None


def _is_snapshot_complete(directory: Path) -> bool:
    index_path = directory / "model.safetensors.index.json"
    shards = (
        json.loads(index_path.read_bytes())["weight_map"].values() if index_path.exists() else ["model.safetensors"]
    )
    required_files = {"config.json", "tokenizer.json", "tokenizer_config.json", *shards}
    if not all((directory / file_name).exists() for file_name in required_files):
        return False
    if (directory / "chat_template.jinja").exists():
        return True
    return b"chat_template" in (directory / "tokenizer_config.json").read_bytes()


def download_snapshot(model_name: str, show_progress: bool = False) -> Path:
    """Return the model's directory, blocking to download any missing files.

    Raise ModelConnectionError if a retry may succeed, and ModelError if it cannot.
    """
    if model_directory := find_local_directory(model_name):
        return model_directory
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars
    except ValueError as error:  # The import parses the HF_* environment variables.
        cause = describe_root_cause(error)
        raise ModelError(f"{model_name} cannot be downloaded ({cause}): {_ENVIRONMENT_HINT}") from error

    try:
        with disable_progress_bars():
            files = snapshot_download(model_name, allow_patterns=_MODEL_FILE_PATTERNS, dry_run=True)
        download_bytes = sum(file.file_size or 0 for file in files if file.will_download)
        _check_disk_space(model_name, download_bytes)
        with nullcontext() if show_progress else disable_progress_bars():
            return Path(snapshot_download(model_name, allow_patterns=_MODEL_FILE_PATTERNS))
    except DiskFullError:
        raise
    except Exception as error:  # huggingface_hub propagates the exceptions of three libraries.
        raise _classify_download_error(model_name, error) from error


def _check_disk_space(model_name: str, download_bytes: int) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    cache_directory = Path(HF_HUB_CACHE).resolve()
    existing_directory = next(filter(Path.exists, [cache_directory, *cache_directory.parents]))
    free_bytes = shutil.disk_usage(existing_directory).free
    required_bytes = download_bytes + MIN_FREE_DISK_BYTES
    if download_bytes and required_bytes > free_bytes:
        raise DiskFullError(
            f"The disk is too full to download {model_name}, which needs {required_bytes / 1e9:.1f} GB "
            f"where {free_bytes / 1e9:.1f} GB are free: {_DISK_FULL_HINT}"
        )


def _classify_download_error(model_name: str, error: Exception) -> ModelError:
    from huggingface_hub.errors import HFValidationError

    cause = describe_root_cause(error)
    responses = [getattr(exception, "response", None) for exception in (error, error.__cause__)]
    status_codes = {getattr(response, "status_code", None) for response in responses}
    if isinstance(error, HFValidationError) or status_codes & {401, 403, 404}:
        return ModelError(f"There is no directory or public model called {model_name} ({cause}): check PINYON_MODEL.")
    # The client's Rust extension reports the errno only in the message.
    errno_match = re.search(r"os error (\d+)", str(error))
    error_number = int(errno_match[1]) if errno_match else getattr(error, "errno", None)
    if error_number in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(f"The disk became full while {model_name} was downloading ({cause}): {_DISK_FULL_HINT}")
    if error_number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return ModelError(
            f"{model_name} cannot be saved ({cause}): point HF_HOME at a directory that Pinyon may write to."
        )
    if isinstance(get_root_cause(error), _PERMANENT_ERRORS):
        return ModelError(f"{model_name} cannot be downloaded ({cause}): {_ENVIRONMENT_HINT}")
    return ModelConnectionError(
        f"The download of {model_name} failed ({cause}): check the connection to the model hub."
    )
