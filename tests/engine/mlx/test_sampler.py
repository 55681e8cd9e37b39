import mlx.core as mx
import numpy as np

from engine.mlx.sampler import Sampler, select_top_k
from engine.model import SamplingParams

PROBABILITIES = [0.05, 0.3, 0.15, 0.4, 0.1]


def sample_tokens(logits, token_count, **params):
    sampler = Sampler(SamplingParams(**params))
    return [sampler(logits).item() for _ in range(token_count)]


def test_sampler_applies_top_k():
    tokens = sample_tokens(mx.log(mx.array(PROBABILITIES)), 200, temperature=1.0, top_p=1.0, top_k=3)
    assert set(tokens) == {1, 2, 3}


def test_sampler_applies_top_p():
    tokens = sample_tokens(mx.log(mx.array(PROBABILITIES)), 200, temperature=1.0, top_p=0.6, top_k=0)
    assert set(tokens) == {1, 3}


def test_presence_penalty_covers_whole_response():
    tokens = sample_tokens(-mx.arange(50) / 100, 52, temperature=0, presence_penalty=1.5)
    assert tokens == [*range(50), 0, 0]


def test_select_top_k_matches_full_sort():
    rng = np.random.default_rng(0)
    for vocabulary_size in (1, 63, 64, 65, 5000, 248_320):
        shuffled_logits = rng.permutation(vocabulary_size).astype(np.float32) - vocabulary_size
        for logits in (shuffled_logits, np.sort(shuffled_logits)):
            for count in (1, 20, 300):
                assert select_top_k(mx.array(logits), count).tolist() == np.argsort(-logits)[:count].tolist()
