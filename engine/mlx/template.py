"""Converts requests to tokens. Each turn is rendered and tokenized once, so the cost does not grow with the history."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from engine.chat_format import ZERO_WIDTH_SPACE, ChatFormatter
from engine.memory_plan import SNAPSHOT_INTERVAL_TOKENS, TURN_SNAPSHOT_COUNT
from engine.mlx.vision.image import ImageInput, ImageSpan, ImageTokenFormat
from engine.model import ModelError, ModelMessage, ModelRequest, ToolCall, ToolSchema
from engine.parsing.output_parser import CONTROL_TAGS, THINK_END_TAG, THINK_START_TAG

type Tokens = np.typing.NDArray[np.int32]
type Messages = tuple[ModelMessage, ...]

MAX_CACHED_TOKENS = 1_000_000
# A chat template renders only whole conversations, so fragments are rendered between these and then extracted.
_DUMMY_SYSTEM_MESSAGE = ModelMessage("system", "s")
_DUMMY_USER_MESSAGE = ModelMessage("user", "a")
_OTHER_DUMMY_USER_MESSAGE = ModelMessage("user", "b")
_ESCAPE_PATTERN = re.compile(rf"(?<=[<\[]){ZERO_WIDTH_SPACE}")


@dataclass(frozen=True, eq=False)
class TokenizedPrompt:
    """The tokens of a request."""

    tokens: Tokens
    snapshot_positions: frozenset[int]  # A later prompt is likely to diverge from this one at these positions.
    response_prefix_length: int = 0  # This many trailing tokens are the start of the response.
    ends_in_thinking: bool = False  # The prompt ends inside a thinking block.
    images: tuple[ImageSpan, ...] = ()


class _Fragment(NamedTuple):
    """A contiguous part of a prompt. The positions of its images are relative to its first token."""

    tokens: Tokens
    images: tuple[ImageSpan, ...] = ()


class ChatTemplate:
    """The model's chat template and tokenizer. Instances are thread-safe."""

    def __init__(self, tokenizer: Any, image_format: ImageTokenFormat | None = None) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        # Some tokenizer files retain the truncation and padding settings that were used in training.
        self._backend.no_truncation()
        self._backend.no_padding()
        added_tokens = self._backend.get_added_tokens_decoder()
        self._formatter = ChatFormatter(token.content for token in added_tokens.values())
        self._skipped_token_ids = {
            token_id for token_id, token in added_tokens.items() if token.special and token.content not in CONTROL_TAGS
        }
        self._fragment_cache: OrderedDict[tuple[str, Hashable], _Fragment] = OrderedDict()
        self._cached_token_count = 0
        self._lock = threading.Lock()
        self.eos_token_ids = frozenset(tokenizer.eos_token_ids)
        self.think_start_token_id = self._backend.token_to_id(THINK_START_TAG)
        self.think_end_token_id = self._backend.token_to_id(THINK_END_TAG)
        self._image_format = image_format
        # Fail at load time if the model has no usable chat template.
        self._render_messages((_DUMMY_SYSTEM_MESSAGE, _DUMMY_USER_MESSAGE))
        self._is_incremental = self._probe_incremental_rendering()
        if image_format and not self._probe_image_placeholders(image_format.placeholder_token_id):
            self._image_format = None

    @property
    def supports_images(self) -> bool:
        return self._image_format is not None

    def tokenize_prompt(self, request: ModelRequest) -> TokenizedPrompt:
        """Tokenize the messages of `request`, followed by the generation prompt and the response prefix."""
        messages = request.messages
        enable_thinking = request.max_thinking_tokens > 0 and not request.response_prefix
        if self._is_incremental:
            tail_start = max((index for index, message in enumerate(messages) if message.role == "user"), default=1)
            history = self._tokenize_completed_turns(request, messages[:tail_start])
            tail_text = self._render_current_turn(messages[tail_start:], enable_thinking)
        else:
            tail_start = 0
            history = []
            tail_text = self._render_messages(messages, request.tools, enable_thinking=enable_thinking)
        tail = self._expand_image_placeholders(request.tenant, self.encode_text(tail_text), messages[tail_start:])
        prefix_tokens = self.encode_text(self._formatter.escape_control_tokens(request.response_prefix))
        tokens, images = _concatenate_fragments([*history, tail, _Fragment(prefix_tokens)])
        return TokenizedPrompt(
            tokens,
            _select_snapshot_positions(history, len(tokens)),
            response_prefix_length=len(prefix_tokens),
            ends_in_thinking=tail_text.rstrip().endswith(THINK_START_TAG),
            images=images,
        )

    def tokenize_history(self, request: ModelRequest) -> TokenizedPrompt:
        """Return the common prefix of all prompts that append a user message to the messages of `request`."""
        if self._is_incremental:
            history = self._tokenize_completed_turns(request, request.messages)
        else:
            renderings = [
                self._render_messages((*request.messages, message), request.tools)
                for message in (_DUMMY_USER_MESSAGE, _OTHER_DUMMY_USER_MESSAGE)
            ]
            common_text = commonprefix(renderings)  # noqa: RUF071 (The arguments are text, not paths.)
            stable_tokens = self.encode_text(common_text)[:-1]  # The last token may merge with the text that follows.
            history = [self._expand_image_placeholders(request.tenant, stable_tokens, request.messages)]
        tokens, images = _concatenate_fragments(history)
        return TokenizedPrompt(tokens, _select_snapshot_positions(history, len(tokens)), images=images)

    def encode_text(self, text: str) -> Tokens:
        # Splitting at ChatFormatter's escape characters removes them, but still prevents escaped text from becoming a
        # control token. The batch call releases the GIL.
        encodings = self._backend.encode_batch_fast(_ESCAPE_PATTERN.split(text), add_special_tokens=False)
        return np.array([token for encoding in encodings for token in encoding.ids], np.int32)

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        """Decode `tokens`, skipping all special tokens except the control tags that the output parser needs."""
        return str(self._backend.decode([token for token in tokens if token not in self._skipped_token_ids], False))

    def erase_caches(self, tenant: str) -> None:
        with self._lock:
            for key in [key for key in self._fragment_cache if key[0] == tenant]:
                self._cached_token_count -= len(self._fragment_cache.pop(key).tokens)

    def _tokenize_completed_turns(self, request: ModelRequest, messages: Messages) -> list[_Fragment]:
        """Return one fragment for the system prompt, followed by one for each turn."""
        tenant = request.tenant
        turn_starts = [
            index for index, message in enumerate(messages) if index == 1 or (index and message.role == "user")
        ]
        turns = [messages[start:end] for start, end in pairwise([*turn_starts, len(messages)])]

        def tokenize_system_prompt(source: tuple[ModelMessage, Sequence[ToolSchema]]) -> _Fragment:
            return _Fragment(self.encode_text(self._render_system_prompt(*source)))

        def tokenize_turn(turn: Messages) -> _Fragment:
            return self._expand_image_placeholders(tenant, self.encode_text(self._render_completed_turn(turn)), turn)

        # Images directly before the current turn may be new files at old paths, so that turn bypasses the cache.
        uncached_turns = [turns.pop()] if turns and _get_image_paths(turns[-1][-1]) else []
        return [
            self._get_or_build_fragment(tenant, (messages[0], request.tools), tokenize_system_prompt),
            *(self._get_or_build_fragment(tenant, turn, tokenize_turn) for turn in turns),
            *map(tokenize_turn, uncached_turns),
        ]

    def _expand_image_placeholders(self, tenant: str, tokens: Tokens, messages: Messages) -> _Fragment:
        """Replace each image placeholder in `tokens` with the tokens of the corresponding image in `messages`."""
        paths = [path for message in messages for path in _get_image_paths(message)]
        image_format = self._image_format
        if not (paths and image_format):
            return _Fragment(tokens)

        def tokenize_image(source: tuple[Path, Hashable]) -> _Fragment:
            image = ImageInput.from_path(source[0], image_format.token_side_pixels)
            return _Fragment(image.compute_tokens(), (ImageSpan(0, image),))

        placeholder_indices = np.flatnonzero(tokens == image_format.placeholder_token_id)
        leading_tokens, *sections = np.split(tokens, placeholder_indices)  # Each section starts with a placeholder.
        fragments = [_Fragment(leading_tokens)]
        for path, section in zip(paths, sections, strict=True):
            fragments.append(self._get_or_build_fragment(tenant, (path, _get_file_version(path)), tokenize_image))
            fragments.append(_Fragment(section[1:]))
        return _concatenate_fragments(fragments)

    def _get_or_build_fragment(
        self, tenant: str, source: Hashable, build_fragment: Callable[[Any], _Fragment]
    ) -> _Fragment:
        """Return `build_fragment(source)`, memoized per tenant in an LRU cache of MAX_CACHED_TOKENS tokens."""
        key = (tenant, source)
        with self._lock:
            fragment = self._fragment_cache.pop(key, None)
            if fragment is not None:
                self._fragment_cache[key] = fragment
                return fragment
        fragment = build_fragment(source)
        with self._lock:
            if key not in self._fragment_cache:
                self._cached_token_count += len(fragment.tokens)
            self._fragment_cache[key] = fragment
            while self._cached_token_count > MAX_CACHED_TOKENS:
                _, evicted_fragment = self._fragment_cache.popitem(last=False)
                self._cached_token_count -= len(evicted_fragment.tokens)
        return fragment

    def _render_system_prompt(self, system_message: ModelMessage, tools: Sequence[ToolSchema]) -> str:
        text = self._render_messages((system_message, _DUMMY_USER_MESSAGE), tools)
        return text.removesuffix(self._dummy_user_text)

    def _render_completed_turn(self, turn: Messages) -> str:
        text = self._render_messages((_DUMMY_SYSTEM_MESSAGE, *turn, _DUMMY_USER_MESSAGE))
        return text.removeprefix(self._dummy_system_text).removesuffix(self._dummy_user_text)

    def _render_current_turn(self, turn: Messages, enable_thinking: bool) -> str:
        text = self._render_messages((_DUMMY_SYSTEM_MESSAGE, *turn), enable_thinking=enable_thinking)
        return text.removeprefix(self._dummy_system_text)

    def _probe_incremental_rendering(self) -> bool:
        """Return whether separately rendered turns equal the whole rendering, with tools and thinking, as for Qwen.

        This also records the text of the dummy messages, which rendering a single turn requires.
        """
        tools = (ToolSchema("t", "d", {"properties": {}}),)
        tool_call = ToolCall("1", "t", {})
        current_turn = (
            _OTHER_DUMMY_USER_MESSAGE,
            ModelMessage("assistant", "", (tool_call,)),
            ModelMessage("tool", "r", tool_call_id=tool_call.id),
        )
        completed_turn = (*current_turn, ModelMessage("assistant", "c"))
        conversation = (_DUMMY_SYSTEM_MESSAGE, *completed_turn, *completed_turn, *current_turn)
        dummy_messages = (_DUMMY_SYSTEM_MESSAGE, _DUMMY_USER_MESSAGE)
        try:
            extended_text = self._render_messages((*dummy_messages, _DUMMY_USER_MESSAGE))
            self._dummy_user_text = extended_text.removeprefix(self._render_messages(dummy_messages))
            self._dummy_system_text = self._render_system_prompt(_DUMMY_SYSTEM_MESSAGE, ())
            system_text = self._render_system_prompt(_DUMMY_SYSTEM_MESSAGE, tools)
            history_text = system_text + 2 * self._render_completed_turn(completed_turn)
            return all(
                history_text + self._render_current_turn(current_turn, enable_thinking)
                == self._render_messages(conversation, tools, enable_thinking=enable_thinking)
                for enable_thinking in (False, True)
            )
        except ModelError:
            return False

    def _probe_image_placeholders(self, placeholder_token_id: int) -> bool:
        """Return whether the template renders one placeholder token per image."""
        message = ModelMessage("user", "a", image_paths=(Path(), Path()))
        try:
            text = self._render_messages((_DUMMY_SYSTEM_MESSAGE, message))
        except ModelError, TypeError:  # A text-only template may try to concatenate the content list with a string.
            return False
        return bool(np.count_nonzero(self.encode_text(text) == placeholder_token_id) == 2)

    def _format_message(self, message: ModelMessage) -> dict[str, Any]:
        fields = self._formatter.format_message(message)
        image_paths = _get_image_paths(message)
        if self._image_format and image_paths:
            image_parts = [{"type": "image"} for _ in image_paths]
            fields["content"] = [*image_parts, {"type": "text", "text": fields["content"]}]
        return fields

    def _render_messages(
        self, messages: Messages, tools: Sequence[ToolSchema] = (), *, enable_thinking: bool | None = None
    ) -> str:
        """Apply the chat template. Unless `enable_thinking` is None, the text ends with the generation prompt."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                [self._format_message(message) for message in messages],
                tools=self._formatter.format_tools(tools) or None,
                add_generation_prompt=enable_thinking is not None,
                enable_thinking=bool(enable_thinking),
                tokenize=False,
            )
        except (TemplateError, ValueError) as error:
            raise ModelError(
                "The model's chat template is missing or refuses this conversation: set PINYON_MODEL to a chat model."
            ) from error
        return text


def _get_image_paths(message: ModelMessage) -> tuple[Path, ...]:
    return message.image_paths if message.role == "user" else ()


def _get_file_version(path: Path) -> Hashable:
    """Return a value that changes when the file at `path` is replaced, or None if the file is inaccessible."""
    with suppress(OSError):
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_ctime_ns
    return None


def _concatenate_fragments(fragments: Sequence[_Fragment]) -> _Fragment:
    offsets = accumulate((len(fragment.tokens) for fragment in fragments), initial=0)
    images = tuple(
        ImageSpan(offset + span.start, span.image)
        for offset, fragment in zip(offsets, fragments, strict=False)
        for span in fragment.images
    )
    return _Fragment(np.concatenate([fragment.tokens for fragment in fragments]), images)


def _select_snapshot_positions(history: Sequence[_Fragment], prompt_length: int) -> frozenset[int]:
    """Return the end of the system prompt, the ends of the last turns, and positions at a fixed interval."""
    fragment_ends = list(accumulate(len(fragment.tokens) for fragment in history))
    periodic_positions = range(SNAPSHOT_INTERVAL_TOKENS, prompt_length, SNAPSHOT_INTERVAL_TOKENS)
    return frozenset({*fragment_ends[:1], *fragment_ends[-TURN_SNAPSHOT_COUNT:], *periodic_positions} - {0})
