"""A numpy implementation of the default embedding model.

Under sentence-transformers the model takes 850 MB, of which 400 MB are the imports of torch and transformers and
300 MB are the tokenizer's trie of 250,000 tokens. This module reads the same files and produces the same vectors,
which a test verifies.
"""

import base64
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from threadpoolctl import threadpool_limits

MODEL_NAME = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LAYER_COUNT = 12
ATTENTION_HEAD_COUNT = 12
HIDDEN_SIZE = 384
LAYER_NORM_EPSILON = 1e-12
BOS_TOKEN_ID = 0
EOS_TOKEN_ID = 2
UNK_TOKEN_ID = 3
WORD_EMBEDDINGS_KEY = "embeddings.word_embeddings.weight"
FLOAT32_BYTES = 4
THREAD_COUNT = min(os.cpu_count() or 1, 4)


class MiniLM:
    """A BERT encoder with mean pooling."""

    max_sequence_length = 128

    def __init__(self) -> None:
        # OpenBLAS threads busy-wait for each other, which makes a query 30 times slower when all cores are in use.
        threadpool_limits(1, "blas")
        self._executor = ThreadPoolExecutor(THREAD_COUNT)
        tokenizer_proto = _convert_to_sentencepiece(_fetch_model_file("tokenizer.json"))
        self._tokenizer = SentencePieceProcessor(model_proto=tokenizer_proto)
        # A safetensors file consists of an 8-byte header length, a JSON header and the tensor data.
        self._weights_file = _fetch_model_file("model.safetensors").open("rb", buffering=0)
        header_length = int.from_bytes(self._weights_file.read(8), "little")
        header = json.loads(self._weights_file.read(header_length))
        data_offset = self._weights_file.tell()
        # The word embeddings are 80% of the file and are read on demand. With mmap, resident memory would keep growing.
        self._word_embeddings_offset = data_offset + header.pop(WORD_EMBEDDINGS_KEY)["data_offsets"][0]
        self._weights = {
            name: np.ascontiguousarray(self._read_tensor(data_offset + tensor["data_offsets"][0], tensor["shape"]).T)
            for name, tensor in header.items()
            if name.endswith((".weight", ".bias"))
        }

    def get_token_offsets(self, text: str) -> list[int]:
        return [start for start, _ in self._tokenizer.encode(text, out_type="offset_mapping")["offsets"]]

    def embed_documents(self, texts: list[str]) -> Any:
        """Return one unit vector per text, dividing `texts` among `THREAD_COUNT` threads."""
        batch_size = math.ceil(len(texts) / THREAD_COUNT)
        batches = map(list, batched(texts, batch_size, strict=False))
        return np.concatenate(list(self._executor.map(self.embed_queries, batches)))

    def embed_queries(self, texts: list[str]) -> Any:
        """Return one unit vector per text. The sequences are packed into one array, which avoids padding."""
        sequences = [
            [BOS_TOKEN_ID, *self._tokenizer.encode(text)[: self.max_sequence_length - 2], EOS_TOKEN_ID]
            for text in texts
        ]
        boundaries = np.cumsum([len(token_ids) for token_ids in sequences])[:-1]
        hidden_states = np.concatenate([self._embed_tokens(token_ids) for token_ids in sequences])
        hidden_states = self._apply_layer_norm("embeddings", hidden_states)
        for layer_index in range(LAYER_COUNT):
            layer_name = f"encoder.layer.{layer_index}"
            hidden_states += self._apply_self_attention(layer_name, hidden_states, boundaries)
            hidden_states = self._apply_layer_norm(f"{layer_name}.attention.output", hidden_states)
            hidden_states += self._apply_feed_forward(layer_name, hidden_states)
            hidden_states = self._apply_layer_norm(f"{layer_name}.output", hidden_states)
        vectors = np.array([sequence_states.mean(axis=0) for sequence_states in np.split(hidden_states, boundaries)])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _read_tensor(self, offset: int, shape: list[int]) -> Any:
        data = os.pread(self._weights_file.fileno(), FLOAT32_BYTES * math.prod(shape), offset)
        return np.frombuffer(data, np.float32).reshape(shape)

    def _embed_tokens(self, token_ids: list[int]) -> Any:
        offsets = (self._word_embeddings_offset + FLOAT32_BYTES * HIDDEN_SIZE * token_id for token_id in token_ids)
        word_embeddings = np.array([self._read_tensor(offset, [HIDDEN_SIZE]) for offset in offsets])
        position_embeddings = self._weights["embeddings.position_embeddings.weight"].T[: len(token_ids)]
        token_type_embedding = self._weights["embeddings.token_type_embeddings.weight"].T[0]
        return word_embeddings + position_embeddings + token_type_embedding

    def _apply_self_attention(self, layer_name: str, hidden_states: Any, boundaries: Any) -> Any:
        """Apply attention within each packed sequence. `boundaries` are the row indices that separate sequences."""
        projections = [
            np.split(self._apply_linear(f"{layer_name}.attention.self.{name}", hidden_states), boundaries)
            for name in ("query", "key", "value")
        ]
        outputs = [_compute_attention(query, key, value) for query, key, value in zip(*projections, strict=True)]
        return self._apply_linear(f"{layer_name}.attention.output.dense", np.concatenate(outputs))

    def _apply_feed_forward(self, layer_name: str, hidden_states: Any) -> Any:
        activations = _apply_gelu(self._apply_linear(f"{layer_name}.intermediate.dense", hidden_states))
        return self._apply_linear(f"{layer_name}.output.dense", activations)

    def _apply_linear(self, module_name: str, hidden_states: Any) -> Any:
        output = hidden_states @ self._weights[f"{module_name}.weight"]
        output += self._weights[f"{module_name}.bias"]
        return output

    def _apply_layer_norm(self, module_name: str, hidden_states: Any) -> Any:
        """Normalize `hidden_states` in place and return it."""
        hidden_states -= hidden_states.mean(axis=1, keepdims=True)
        variance = np.vecdot(hidden_states, hidden_states)[:, None] / HIDDEN_SIZE
        hidden_states /= np.sqrt(variance + LAYER_NORM_EPSILON)
        hidden_states *= self._weights[f"{module_name}.LayerNorm.weight"]
        hidden_states += self._weights[f"{module_name}.LayerNorm.bias"]
        return hidden_states


def _compute_attention(query: Any, key: Any, value: Any) -> Any:
    """Return multi-head scaled dot-product attention over one sequence."""
    scaled_query = _split_heads(query) / math.sqrt(HIDDEN_SIZE / ATTENTION_HEAD_COUNT)
    scores = scaled_query @ _split_heads(key).swapaxes(1, 2)
    scores -= scores.max(axis=2, keepdims=True)
    np.exp(scores, out=scores)
    output = scores @ _split_heads(value) / scores.sum(axis=2, keepdims=True)
    return output.swapaxes(0, 1).reshape(-1, HIDDEN_SIZE)


def _split_heads(projection: Any) -> Any:
    """Reshape (tokens, hidden size) to (heads, tokens, head size)."""
    return projection.reshape(len(projection), ATTENTION_HEAD_COUNT, -1).swapaxes(0, 1)


def _apply_gelu(x: Any) -> Any:
    """Return the tanh approximation of GELU. numpy has no erf, and scipy's would double the inference time."""
    output = x * x  # The remaining steps run in place, because an allocation costs more than the arithmetic.
    output *= 0.0356774081
    output += 0.7978845608
    output *= x
    np.tanh(output, out=output)
    output += 1
    output *= x
    output *= 0.5
    return output


def _fetch_model_file(filename: str) -> Path:
    """Return the path of `filename` in the sentence-transformers cache. Contact the hub only on a cache miss."""
    cache_directory = os.environ.get("SENTENCE_TRANSFORMERS_HOME")
    cached_path = try_to_load_from_cache(MODEL_NAME, filename, cache_directory)
    if isinstance(cached_path, str):
        return Path(cached_path)
    return Path(hf_hub_download(MODEL_NAME, filename, cache_dir=cache_directory))


def _convert_to_sentencepiece(tokenizer_path: Path) -> bytes:
    """Convert a `tokenizer.json` file to a serialized SentencePiece model.

    The hub's own SentencePiece file has different token ids, and sentence-transformers does not download it.
    """
    tokenizer = json.loads(tokenizer_path.read_bytes())
    proto = ModelProto()
    proto.normalizer_spec.precompiled_charsmap = base64.b64decode(tokenizer["normalizer"]["precompiled_charsmap"])
    for token, score in tokenizer["model"]["vocab"]:
        proto.pieces.add(piece=token, score=score)
    for special_token in tokenizer["added_tokens"]:
        proto.pieces[special_token["id"]].type = ModelProto.SentencePiece.CONTROL
    proto.pieces[UNK_TOKEN_ID].type = ModelProto.SentencePiece.UNKNOWN
    return bytes(proto.SerializeToString())
