"""Prompt lookup decoding: output that has started to copy earlier text will probably continue to copy it.

Draft tokens are verified in one forward pass. Each is accepted only if the sampler selects it, so speculation does not
change the output.
"""

from array import array

import numpy as np

# Each pair is a match length and the draft length that it allows. Shorter matches are rejected so often that they slow
# down chat responses.
MATCH_AND_DRAFT_LENGTHS = ((8, 4), (16, 8), (32, 16))
MAX_DRAFT_TOKENS = MATCH_AND_DRAFT_LENGTHS[-1][1]
MIN_COPY_MATCH_TOKENS = 16  # A match of this length indicates that the output is copying.
# After an edit, copying usually resumes near its last source position, so a shorter match is sufficient there.
LOCAL_SEARCH_TOKENS = 32
LOCAL_MATCH_AND_DRAFT_LENGTH = (2, 4)
_BYTES_PER_TOKEN = 4


class PromptLookupDrafter:
    """Drafts tokens for one response by searching for the output's suffix in the prompt and in the earlier output."""

    def __init__(self, prompt_tokens: np.typing.NDArray[np.int32]) -> None:
        # A byte search needs no n-gram index, which would take longer to build than most responses take to decode.
        self._buffer = bytearray(prompt_tokens.tobytes())
        self._prompt_bytes = prompt_tokens.nbytes
        # The last detected copy ended at this byte offset in the buffer, and at this token index in the output.
        self._copy_source_offset = 0
        self._copy_output_index = -LOCAL_SEARCH_TOKENS

    def draft_tokens(self, output_tokens: list[int]) -> list[int]:
        """Return the tokens after the last of the longest matches. `output_tokens` may only grow between calls."""
        buffer = self._buffer
        buffered_count = (len(buffer) - self._prompt_bytes) // _BYTES_PER_TOKEN
        buffer.extend(array("i", output_tokens[buffered_count:]).tobytes())
        draft = []
        for match_length, draft_length in MATCH_AND_DRAFT_LENGTHS:
            if len(output_tokens) < match_length:
                break
            suffix = buffer[-match_length * _BYTES_PER_TOKEN :]
            match_offset = buffer.rfind(suffix, 0, -_BYTES_PER_TOKEN)
            if match_offset < 0:
                break
            match_end = match_offset + len(suffix)
            draft = self._read_draft(match_end, draft_length)
            if match_length >= MIN_COPY_MATCH_TOKENS:
                self._copy_source_offset = match_end
                self._copy_output_index = len(output_tokens)
        if not draft and len(output_tokens) < self._copy_output_index + LOCAL_SEARCH_TOKENS:
            return self._draft_near_last_copy()
        return draft

    def _draft_near_last_copy(self) -> list[int]:
        match_length, draft_length = LOCAL_MATCH_AND_DRAFT_LENGTH
        suffix = self._buffer[-match_length * _BYTES_PER_TOKEN :]
        search_end = self._copy_source_offset + LOCAL_SEARCH_TOKENS * _BYTES_PER_TOKEN
        match_offset = self._buffer.find(suffix, self._copy_source_offset, search_end)
        return self._read_draft(match_offset + len(suffix), draft_length) if match_offset >= 0 else []

    def _read_draft(self, byte_offset: int, token_count: int) -> list[int]:
        """Return the tokens at `byte_offset`, or an empty list if it is unaligned or they include image tokens."""
        if byte_offset % _BYTES_PER_TOKEN:
            return []
        tokens = array("i", self._buffer[byte_offset : byte_offset + token_count * _BYTES_PER_TOKEN]).tolist()
        return tokens if min(tokens, default=0) >= 0 else []  # Image tokens are negative.


class SpeculationBudget:
    """The time that speculation has recently saved, in forward passes. Speculation needs a positive balance."""

    # The balance is clamped, so that neither one slow pass nor a long run of accepted drafts has a lasting effect.
    MIN_PASSES = -4.0
    MAX_PASSES = 32.0
    INITIAL_PASSES = 8.0
    # Every non-speculative pass adds this amount, so that speculation is eventually retried. It is also the relative
    # overhead when drafts never save time.
    REFILL_PER_PASS = 0.01

    def __init__(self) -> None:
        self._balance = self.INITIAL_PASSES

    @property
    def is_available(self) -> bool:
        return self._balance > 0

    def add_passes(self, pass_count: float) -> None:
        self._balance = max(self.MIN_PASSES, min(self.MAX_PASSES, self._balance + pass_count))
