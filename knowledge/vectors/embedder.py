"""The embedding model. It is loaded only in a child process, which keeps its libraries out of the daemon."""

import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

from runtime.environment import build_hub_environment
from runtime.root_cause import describe_root_cause

MAX_WINDOW_TOKENS = 256  # A single embedding of a longer text loses too much detail.
RESERVED_WINDOW_TOKENS = 4  # The part of each window that is not filled with text.
SPECIAL_TOKEN_COUNT = 2  # The tokenizer adds a start token and an end token.
# A message that is similar to one of these, in any language, is classified as small talk.
SMALL_TALK_EXAMPLES = (
    *("Hello!", "Good morning", "Good evening", "Good night", "Goodbye", "See you soon", "How are you?", "What's new?"),
    *("Thank you very much", "Okay", "Yes", "No", "I understand", "Very good!", "Sorry", "Ha ha", "Have a good day"),
)
BASELINE_PROBE_TEXTS = (
    "The train to the coast leaves at nine.",
    "How do I sort a list in place?",
    "My sister has started to learn the violin.",
    "Interest rates rose again last quarter.",
    "Simmer the onions until they are soft.",
    "Who won the match on Sunday?",
)


class SentenceTransformerModel:
    """An embedding model that is loaded through sentence-transformers."""

    def __init__(self, model_name: str) -> None:
        from sentence_transformers import SentenceTransformer

        try:
            self._model = SentenceTransformer(model_name, device="cpu", local_files_only=True)
        except OSError, ValueError:  # The model is not in the cache.
            self._model = SentenceTransformer(model_name, device="cpu")
        self.max_sequence_length: int = self._model.max_seq_length or MAX_WINDOW_TOKENS

    def get_token_offsets(self, text: str) -> list[int]:
        encoding = self._model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoding["offset_mapping"]]

    def embed_documents(self, texts: list[str]) -> Any:
        return self._model.encode_document(texts, batch_size=len(texts), normalize_embeddings=True)

    def embed_queries(self, texts: list[str]) -> Any:
        return self._model.encode_query(texts, normalize_embeddings=True)


class Embedder:
    """Converts texts to unit vectors."""

    def __init__(self, model_name: str) -> None:
        import numpy as np

        from knowledge.vectors import minilm

        self.model_name = model_name
        self._model = minilm.MiniLM() if model_name == minilm.MODEL_NAME else SentenceTransformerModel(model_name)
        self._window_tokens = min(self._model.max_sequence_length, MAX_WINDOW_TOKENS) - RESERVED_WINDOW_TOKENS
        self.small_talk_embeddings = np.array(self.embed_queries(SMALL_TALK_EXAMPLES))
        self.baseline_similarity = self._measure_baseline_similarity()

    def _measure_baseline_similarity(self) -> float:
        """Return the mean similarity of unrelated texts, which is about 0 for MiniLM and 0.7 for E5."""
        embeddings = self.embed_documents(list(BASELINE_PROBE_TEXTS))
        probe_count = len(embeddings)
        off_diagonal_sum = (embeddings @ embeddings.T).sum() - probe_count
        return float(off_diagonal_sum / (probe_count**2 - probe_count))

    def embed_documents(self, texts: list[str]) -> Any:
        return self._model.embed_documents(texts)

    def embed_queries(self, texts: Sequence[str]) -> list[Any]:
        """Return one embedding per query: the normalized sum of the embeddings of its first and last windows."""
        windows_by_query = [self._select_query_windows(text) for text in texts]
        embeddings = iter(self._model.embed_queries([window for windows in windows_by_query for window in windows]))
        vector_sums: list[Any] = [sum(islice(embeddings, len(windows))) for windows in windows_by_query]
        return [vector / math.sqrt(vector @ vector) for vector in vector_sums]

    def _select_query_windows(self, text: str) -> list[str]:
        """Return the first and last windows, because a long query usually has its question at one end."""
        windows = [window for window, _ in self.split_into_windows(text)]
        return [windows[0], windows[-1]] if len(windows) > 1 else windows

    def split_into_windows(self, text: str) -> Iterator[tuple[str, int]]:
        """Yield windows of equal token count that the model does not truncate, each with that count."""
        token_offsets = self._model.get_token_offsets(text)
        token_count = len(token_offsets)
        window_count = math.ceil(token_count / self._window_tokens) or 1
        split_offsets = [token_offsets[token_count * index // window_count] for index in range(1, window_count)]
        for start, end in pairwise([0, *split_offsets, len(text)]):
            yield text[start:end], token_count // window_count + SPECIAL_TOKEN_COUNT


def download_embedding_model(model_name: str) -> bool:
    """Download the model in a child process, and return whether that succeeded.

    The child loads the model, because only the library knows which files it needs.
    """
    command = [sys.executable, "-P", "-m", __name__, model_name]
    return subprocess.run(command, env=build_hub_environment(), check=False).returncode == 0


if __name__ == "__main__":
    try:
        Embedder(sys.argv[1])
    except Exception as error:  # The parent shares stderr, and adds the advice.
        sys.exit(f"The embedding model {sys.argv[1]} could not be loaded ({describe_root_cause(error)}).")
