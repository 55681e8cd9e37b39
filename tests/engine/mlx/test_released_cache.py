"""Prompt cache files written by commit 4731bb3 are found and loaded."""

import hashlib
import zlib
from importlib.metadata import version

import numpy as np

from tests.engine.request_helpers import build_exchange, build_request, get_response
from tests.harness.released_home_4731bb3 import FIXTURE_DIRECTORY

RECORDED_DIRECTORY_NAME = "1-68548a21beece05e"
RECORDED_TOKEN_COUNT = 27
CHECKSUM_BYTES = 4


def compute_released_directory_name(model_directory):
    """Return the format version and the model fingerprint, as the release computes them."""
    import mlx.core as mx

    weights_path = (model_directory / "model.safetensors").resolve()
    fingerprint_input = (
        [(str(weights_path), weights_path.stat().st_size, weights_path.stat().st_mtime_ns)],
        (model_directory / "config.json").read_bytes(),
        (version("mlx"), version("mlx-lm"), mx.default_device() == mx.cpu),
    )
    return f"1-{hashlib.sha256(repr(fingerprint_input).encode()).hexdigest()[:16]}"


def compute_released_checksum(payload, directory_name, file_name):
    return zlib.crc32(payload, zlib.crc32(f"{directory_name}/{file_name}".encode())).to_bytes(CHECKSUM_BYTES)


def install_released_cache(cache_directory, model_directory):
    """Copy the recorded files with new checksums, because the checksum seed depends on the model's path and mtime."""
    target_directory = cache_directory / "prompts" / compute_released_directory_name(model_directory)
    target_directory.mkdir(parents=True)
    for path in (FIXTURE_DIRECTORY / "prompt_cache").iterdir():
        data = path.read_bytes()
        payload = data[:-CHECKSUM_BYTES]
        assert data[-CHECKSUM_BYTES:] == compute_released_checksum(payload, RECORDED_DIRECTORY_NAME, path.name)
        checksum = compute_released_checksum(payload, target_directory.name, path.name)
        (target_directory / path.name).write_bytes(payload + checksum)


async def test_released_cache_skips_prefill_and_gives_uncached_logits(create_model, tiny_model_directory, tmp_path):
    recorded_logits = []

    def sample_greedily(logits):
        recorded_logits.append(np.array(logits))
        return logits.argmax()

    async def generate_token(cache_directory):
        model = create_model(tiny_model_directory, cache_directory, sampler_factory=lambda _: sample_greedily)
        messages = (*build_exchange("Where is the old ferry?"), "And then?")
        recorded_logits.clear()
        response = await get_response(model, build_request(*messages, tenant="owner", cache_key="c3:w4", max_tokens=1))
        await model.close()
        return response.usage.cached_tokens, recorded_logits[0]

    install_released_cache(tmp_path / "released", tiny_model_directory)
    cached_token_count, logits = await generate_token(tmp_path / "released")
    assert cached_token_count == RECORDED_TOKEN_COUNT
    cached_token_count, expected_logits = await generate_token(tmp_path / "empty")
    assert cached_token_count == 0
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)
