"""The model requests that convert one image to text."""

import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from agents.context.background_client import BackgroundModelClient, build_background_request
from agents.context.context import ContextFactory, ConversationContext
from agents.context.window_limits import DEFAULT_CONTEXT_WINDOW
from agents.crash_marker import MAX_CRASH_COUNT
from agents.prompts.images import (
    CAPTION_IMAGE_PROMPT,
    IMAGE_TRANSCRIBER_SYSTEM_PROMPT,
    TRUNCATED_TRANSCRIPTION_PROMPT,
    format_in_context_caption_instruction,
)
from agents.prompts.token_budget import TokenBudget
from engine.model import InvalidImageError, ModelMessage, ModelRequest, ModelResponse, Priority, SamplingParams
from knowledge.documents import DocumentStore
from knowledge.errors import ParseError
from memory.home import Home

MAX_TRANSCRIPTION_TOKENS = 2500  # This is enough for a page of small print.
# A presence penalty would alter a number that occurs twice on a page.
TRANSCRIPTION_SAMPLING = SamplingParams(temperature=0.2, presence_penalty=0)


@dataclass(kw_only=True)
class ImageTranscriber:
    """Converts images to text. A transcription returns "" if the model fails, and raises ParseError for a bad image."""

    home: Home
    document_store: DocumentStore
    context_factory: ContextFactory
    background_client: BackgroundModelClient

    def __post_init__(self) -> None:
        # A crash leaves its temporary renditions behind.
        shutil.rmtree(self.home.temporary_renditions_directory, ignore_errors=True)

    def is_vision_supported(self) -> bool:
        model_profile = self.context_factory.model.get_status().profile
        return bool(model_profile and model_profile.supports_images)

    async def transcribe_in_context(self, context: ConversationContext, rendition_path: Path) -> str:
        """Return a caption, requested after the conversation's prompt so that a single-cache server retains it."""
        instruction = format_in_context_caption_instruction(caption_instruction=CAPTION_IMAGE_PROMPT)
        message = ModelMessage("user", instruction, image_paths=(rendition_path,))
        max_tokens = min(MAX_TRANSCRIPTION_TOKENS, context.token_budget.response_tokens)
        request = replace(
            build_background_request(context, [message]), max_tokens=max_tokens, sampling=TRANSCRIPTION_SAMPLING
        )
        job_name = rendition_path.name
        with self._count_crashes(job_name):
            response = await self.background_client.run_resumable_request(request, job_name, context.conversation.id)
        return _extract_transcription(response)

    async def transcribe_standalone(
        self, rendition_path: Path, instruction: str, tenant: str, priority: Priority
    ) -> str:
        """Return the model's response to `instruction` and the image, in a prompt without history."""
        messages = (
            ModelMessage("system", IMAGE_TRANSCRIBER_SYSTEM_PROMPT),
            ModelMessage("user", instruction, image_paths=(rendition_path,)),
        )
        context_window = self.context_factory.window_limits.get_model_context_window() or DEFAULT_CONTEXT_WINDOW
        max_tokens = min(MAX_TRANSCRIPTION_TOKENS, TokenBudget(context_window).file_tokens)
        request = ModelRequest(
            messages, tenant, "picture", priority=priority, max_tokens=max_tokens, sampling=TRANSCRIPTION_SAMPLING
        )
        job_name = rendition_path.name
        try:
            with self._count_crashes(job_name):
                response = await self.background_client.run_resumable_request(request, job_name)
        except InvalidImageError as error:
            raise ParseError(str(error)) from error
        finally:
            self.context_factory.model.release_cache(request.cache_key)
        return _extract_transcription(response)

    @asynccontextmanager
    async def create_temporary_rendition(self, path: Path, page_number: int, name: str) -> AsyncIterator[Path]:
        """Yield a rendition of a page of `path`, or of the image if `page_number` is 0, and delete it on exit."""
        self.home.temporary_renditions_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        with TemporaryDirectory(dir=self.home.temporary_renditions_directory) as directory:
            yield await self.document_store.write_jpeg_rendition(path, page_number, Path(directory, f".{name}"))

    @contextmanager
    def _count_crashes(self, rendition_name: str) -> Iterator[None]:
        """Raise ParseError if the rendition has crashed the process MAX_CRASH_COUNT times.

        The stored count is incremented on entry and deleted on exit, so that it persists only after a crash.
        """
        db = self.context_factory.store.db
        state_key = f"crashes on {rendition_name}"
        try:
            crash_count = db.get_state(state_key, 0)
            if crash_count >= MAX_CRASH_COUNT:
                raise ParseError("It brings the model down.")
            db.set_state(state_key, crash_count + 1)
            yield
        finally:
            db.delete_state(state_key)


def _extract_transcription(response: ModelResponse | None) -> str:
    """Return the text of `response` with a note if it was truncated, or "" if it is not a transcription."""
    if not response or response.tool_calls:
        return ""
    text = response.text.strip()
    if text and response.finish_reason != "stop":
        return f"{text}\n{TRUNCATED_TRANSCRIPTION_PROMPT}"
    return text
