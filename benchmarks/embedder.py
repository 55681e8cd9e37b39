"""Compare the numpy implementation of the default embedding model with sentence-transformers.

    python -m benchmarks.embedder DATA [--sample 150]

Tokens and windows are compared for every text in XQuAD, LoCoMo and BEAM, and vectors and CPU time for a sample.
"""

import random
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.chat_datasets import load_beam, load_locomo
from benchmarks.common import create_argument_parser
from benchmarks.xquad import LANGUAGES, load_xquad
from knowledge.vectors import minilm
from knowledge.vectors.embedder import Embedder
from knowledge.vectors.indexer import MAX_STEP_TOKENS


def iter_datasets(data_directory):
    """Yield the name, documents and queries of each data set."""
    for language in LANGUAGES:
        paragraphs_by_filename, questions = load_xquad(data_directory, language)
        yield f"XQuAD {language}", list(paragraphs_by_filename.values()), [question.text for question in questions]
    for name, load_chats in ("LoCoMo", load_locomo), ("BEAM", load_beam):
        chats = load_chats(data_directory)
        documents = [message.text for chat in chats for message in chat.messages]
        yield name, documents, [question.text for chat in chats for question in chat.questions]


def iter_batches(windows):
    """Batch `windows`, which are pairs of text and token count, as the vector worker does."""
    pending_windows = sorted(windows, key=lambda window: window[1])
    while pending_windows:
        _, max_token_count = pending_windows[-1]
        batch_size = max(MAX_STEP_TOKENS // max_token_count, 1)
        yield [text for text, _ in pending_windows[-batch_size:]]
        del pending_windows[-batch_size:]


def measure_embedding(embed, batch):
    """Return the vectors of `batch` and the CPU seconds that they took."""
    start_time = time.process_time()
    vectors = embed(batch)
    return vectors, time.process_time() - start_time


def compare_embeddings(embed, embed_reference, batches):
    """Return a summary line. The implementations alternate, so that machine load affects both equally."""
    total_seconds = 0.0
    total_reference_seconds = 0.0
    cosines = []
    for batch in batches:
        vectors, cpu_seconds = measure_embedding(embed, batch)
        reference_vectors, reference_cpu_seconds = measure_embedding(embed_reference, batch)
        total_seconds += cpu_seconds
        total_reference_seconds += reference_cpu_seconds
        cosines += [float(vector @ reference) for vector, reference in zip(vectors, reference_vectors, strict=True)]
    cpu_ratio = total_seconds / total_reference_seconds
    return f"{len(cosines)}, minimum cosine {min(cosines):.6f}, {cpu_ratio:.0%} of the CPU time"


def is_tokenized_identically(embedder, reference, text):
    tokens = [embedder._model._tokenizer.encode(window) for window, _ in embedder.split_into_windows(text)]
    # The slice removes the start and end tokens, which only the reference tokenizer adds.
    reference_tokens = [
        reference._model._model.tokenizer(window)["input_ids"][1:-1] for window, _ in reference.split_into_windows(text)
    ]
    return tokens == reference_tokens


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sample", type=int, default=150, help="windows per data set")
    options = parser.parse_args()
    model_name = minilm.MODEL_NAME
    embedder = Embedder(model_name)
    with patch.object(minilm, "MODEL_NAME", None):  # Embedder loads every other name with sentence-transformers.
        reference = Embedder(model_name)

    for name, documents, queries in iter_datasets(options.data):
        texts = documents + queries
        mismatch_count = sum(not is_tokenized_identically(embedder, reference, text) for text in texts)
        print(f"{name}: {mismatch_count} of {len(texts):,} texts have different tokens or windows")
        rng = random.Random(1)
        windows = [window for text in documents for window in reference.split_into_windows(text)]
        window_batches = iter_batches(rng.sample(windows, options.sample))
        print("    windows:", compare_embeddings(embedder.embed_documents, reference.embed_documents, window_batches))
        query_batches = [[query] for query in rng.sample(queries, options.sample // 3)]
        print("    queries:", compare_embeddings(embedder.embed_queries, reference.embed_queries, query_batches))


if __name__ == "__main__":
    main()
