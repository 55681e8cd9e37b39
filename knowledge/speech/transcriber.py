"""Transcribes audio with Whisper in a worker process, which keeps torch out of the daemon."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import structlog

from knowledge.errors import ParseError, translate_worker_errors
from runtime.environment import build_hub_environment
from runtime.process_pool import ProcessPool, WorkerLimits

# The result timeout allows for downloading the model. The idle timeout releases the model's memory.
WHISPER_LIMITS = WorkerLimits(result_timeout_seconds=1800, max_memory_bytes=12 * 2**30, idle_timeout_seconds=600)


class SpeechTranscriber:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._pool = ProcessPool(WHISPER_LIMITS, build_hub_environment)
        self._lock = asyncio.Lock()  # A concurrent call would start a second worker and load the model again.

    async def transcribe_audio(self, path: Path) -> str:
        """Return the transcript. Raise ParseError for corrupt, silent or overlong audio, or an unavailable model."""
        async with self._lock:
            try:
                with translate_worker_errors():
                    segments = self._pool.run(_transcribe_in_worker, self._model_name, str(path))
                    return " ".join([segment async for segment in segments])
            except ParseError as error:
                structlog.get_logger().warning("transcription_failed", cause=str(error))
                raise

    async def close(self) -> None:
        await self._pool.close()


def _transcribe_in_worker(model_name: str, path: str) -> Iterator[str]:
    from knowledge.speech import whisper

    return whisper.transcribe_audio(model_name, path)
