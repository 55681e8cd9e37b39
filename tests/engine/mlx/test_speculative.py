import random
from dataclasses import replace

import numpy as np
import pytest

from engine.mlx.speculative import PromptLookupDrafter, SpeculationBudget
from engine.model import SamplingParams
from tests.engine.request_helpers import build_request, generate_words, get_response
from tests.fakes import tiny_qwen

FILE_TEXT = "\n".join(f"{number}. {generate_words(9, number)}" for number in range(30))


@pytest.fixture
def pass_sizes(monkeypatch):
    """Record the token count of each forward pass, and keep speculation enabled regardless of timing."""
    from engine.mlx.prompt_cache import PromptCache

    sizes = []
    compute_logits = PromptCache.compute_logits

    def record_pass_size(cache, tokens):
        sizes.append(len(tokens))
        return compute_logits(cache, tokens)

    monkeypatch.setattr(PromptCache, "compute_logits", record_pass_size)
    monkeypatch.setattr(SpeculationBudget, "is_available", True)
    return sizes


async def test_file_rewrite_decodes_four_tokens_per_pass_with_same_logits(
    create_model, tiny_model_directory, pass_sizes, monkeypatch
):
    edited_text = FILE_TEXT.replace("\n4. ", "\n4. Done: ").replace("\n19.", " and more\n19.")
    create_scripted_sampler = tiny_qwen.build_scripted_sampler_factory(tiny_model_directory, lambda _: edited_text)
    logits_by_response = []

    def create_recording_sampler(request):
        scripted_sampler = create_scripted_sampler(request)
        response_logits = []
        logits_by_response.append(response_logits)

        def sample_token(logits):
            response_logits.append(np.array(logits[:200]))
            return scripted_sampler(logits)

        return sample_token

    model = create_model(sampler_factory=create_recording_sampler)
    request = build_request(f"Tick off the fourth.\n{FILE_TEXT}", max_tokens=999)
    await get_response(model, replace(request, max_tokens=1))
    pass_sizes.clear()
    response = await get_response(model, request)
    token_count = response.usage.output_tokens
    assert response.text == edited_text
    assert token_count / len(pass_sizes) >= 4
    assert response.usage.cached_tokens == response.usage.prompt_tokens - 1

    monkeypatch.setattr(SpeculationBudget, "is_available", False)
    baseline_response = await get_response(model, request)
    assert baseline_response.text == edited_text
    _, speculative_logits, baseline_logits = logits_by_response
    np.testing.assert_allclose(speculative_logits[:token_count], baseline_logits[:token_count], atol=1e-3)


@pytest.mark.parametrize("seed", [0, 1])
async def test_rejected_drafts_change_no_sampled_token_or_penalty(create_model, pass_sizes, monkeypatch, seed):
    draft_rng = random.Random(seed)
    sampler_rng = random.Random(seed)
    baseline_tokens = []

    def record_output(_, output_tokens):
        baseline_tokens[:] = output_tokens
        return []

    def draft_with_errors(_, output_tokens):
        start = len(output_tokens)
        correct_tokens = baseline_tokens[start : start + draft_rng.randrange(9)]
        if start <= 1:
            return []
        return [token if draft_rng.random() < 0.7 else baseline_tokens[0] for token in correct_tokens]

    monkeypatch.setattr("engine.mlx.sampler.secrets.randbits", sampler_rng.getrandbits)
    monkeypatch.setattr(PromptLookupDrafter, "draft_tokens", record_output)
    model = create_model()
    request = build_request("Go on", max_tokens=60, sampling=SamplingParams(1.0, 0.95, 20, 1.5))
    baseline_response = await get_response(model, request)

    monkeypatch.setattr(PromptLookupDrafter, "draft_tokens", draft_with_errors)
    sampler_rng.seed(seed)
    pass_sizes.clear()
    response = await get_response(model, request)
    assert response.text == baseline_response.text
    assert response.usage.output_tokens == 60
    assert sum(pass_sizes) > 80
    assert len(pass_sizes) < 60


async def test_draft_stops_at_eos_and_at_max_tokens(create_model, tiny_model_directory, pass_sizes):
    output = FILE_TEXT[:150]
    sampler_factory = tiny_qwen.build_scripted_sampler_factory(tiny_model_directory, lambda _: output)
    model = create_model(sampler_factory=sampler_factory)
    response = await get_response(model, build_request(FILE_TEXT, max_tokens=99))
    assert response.text == output.strip()
    truncated_response = await get_response(model, build_request(FILE_TEXT, max_tokens=21))
    assert truncated_response.finish_reason == "length"
    assert truncated_response.usage.output_tokens == 21
    assert 5 in pass_sizes


async def test_budget_disables_speculation_that_saves_no_time(create_model, monkeypatch):
    from engine.mlx.generation_request import GenerationRequest

    verified_drafts = []
    verify_draft = GenerationRequest._verify_draft

    def record_draft(request, cache, draft):
        verified_drafts.append(draft)
        return verify_draft(request, cache, draft)

    monkeypatch.setattr(PromptLookupDrafter, "draft_tokens", lambda _, output_tokens: [7] * 8 if output_tokens else [])
    monkeypatch.setattr(GenerationRequest, "_verify_draft", record_draft)
    monkeypatch.setattr(SpeculationBudget, "INITIAL_PASSES", 1.0)
    response = await get_response(create_model(), build_request("Go on", max_tokens=120))
    assert response.usage.output_tokens == 120
    assert 0 < len(verified_drafts) < 30  # Without the budget, every second pass would verify a draft.


def test_drafter_follows_longest_match_and_excludes_image_tokens():
    prefix = list(range(100, 116))
    prompt = np.array([*prefix, *range(1, 9), *prefix[8:], *range(21, 29), *range(200, 208), 5, -4, -6], np.int32)
    assert PromptLookupDrafter(prompt).draft_tokens(prefix[9:]) == []
    assert PromptLookupDrafter(prompt).draft_tokens(prefix[8:]) == [21, 22, 23, 24]
    assert PromptLookupDrafter(prompt).draft_tokens(prefix) == list(range(1, 9))
    assert PromptLookupDrafter(prompt).draft_tokens(list(range(200, 208))) == []


def test_drafter_resumes_after_edit_on_nearby_two_token_match():
    drafter = PromptLookupDrafter(np.arange(100, 300, dtype=np.int32))
    output_tokens = list(range(100, 116))
    assert drafter.draft_tokens(output_tokens) == list(range(116, 124))
    assert drafter.draft_tokens([*output_tokens, 7, 250, 251]) == []
    assert drafter.draft_tokens([*output_tokens, 7, 250, 251, 118, 119]) == [120, 121, 122, 123]
