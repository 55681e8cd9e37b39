import random
from dataclasses import replace
from unittest.mock import Mock

import pytest

from engine.chat_format import ChatFormatter
from engine.mlx.template import ChatTemplate
from engine.model import ModelMessage, ToolCall
from tests.engine.request_helpers import NOTE_TOOL, build_exchange, build_request, generate_words
from tests.fakes import tiny_qwen

NUMBERED_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
)
CONTROL_TOKENS = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<repo_name>", *tiny_qwen.CONTROL_TAGS]


@pytest.fixture(scope="module")
def shared_tokenizer(tiny_model_directory):
    from mlx_lm.utils import load_tokenizer

    return load_tokenizer(tiny_model_directory)


@pytest.fixture
def tokenizer(shared_tokenizer):
    shared_tokenizer.chat_template = tiny_qwen.read_chat_template()
    return shared_tokenizer


def generate_conversation(rng):
    messages = []
    for turn in range(rng.randint(0, 6)):
        messages += [ModelMessage("user", f" {generate_words(5, turn)}\n") for _ in range(rng.randint(0, 2))]
        for _ in range(rng.randint(0, 2)):
            tool_calls = (ToolCall("1", "note", {"text": "да", "tags": ["a"]}),) * rng.randint(1, 2)
            messages.append(ModelMessage("assistant", rng.choice(["", "Wait."]), tool_calls))
            messages += [ModelMessage("tool", "ok") for _ in tool_calls]
        if rng.randint(0, 1):
            messages.append(ModelMessage("assistant", generate_words(4, turn)))
    return messages


def tokenize_whole_request(tokenizer, request):
    """Return the tokens that the tokenizer produces when it renders all messages in one call."""
    formatter = ChatFormatter()
    return tokenizer.apply_chat_template(
        [formatter.format_message(message) for message in request.messages],
        tools=formatter.format_tools(request.tools) or None,
        add_generation_prompt=True,
        enable_thinking=bool(request.max_thinking_tokens),
    )


@pytest.mark.parametrize("template_name", ["qwen3_6_v2", "qwen3_6", "qwen3_5_think", "qwen2_5", "numbered"])
def test_prompt_matches_whole_rendering_and_history_is_its_prefix(tokenizer, template_name):
    is_numbered = template_name == "numbered"
    tokenizer.chat_template = NUMBERED_TEMPLATE if is_numbered else tiny_qwen.read_chat_template(template_name)
    template = ChatTemplate(tokenizer)
    rng = random.Random(0)
    for _ in range(25):
        history = generate_conversation(rng)
        tools = (NOTE_TOOL,) if rng.randint(0, 1) else ()
        max_thinking_tokens = rng.choice([0, 9])
        messages = (*history, "Now?", *generate_conversation(rng)[:3])
        request = build_request(*messages, tools=tools, max_thinking_tokens=max_thinking_tokens)
        expected_tokens = tokenize_whole_request(tokenizer, request)
        assert template.tokenize_prompt(request).tokens.tolist() == expected_tokens
        history_tokens = template.tokenize_history(build_request(*history, tools=tools)).tokens.tolist()
        assert history_tokens
        assert history_tokens == expected_tokens[: len(history_tokens)]


@pytest.mark.parametrize(
    ("template_name", "is_incremental"),
    [("qwen3_6_v2", True), ("qwen3_5_nothink", True), ("qwen3_8_v2", False), ("smollm3", False), ("glm4moe", False)],
)
def test_template_is_rendered_whole_if_thinking_changes_history(tokenizer, template_name, is_incremental):
    tokenizer.chat_template = tiny_qwen.read_chat_template(template_name)
    template = ChatTemplate(tokenizer)
    request = build_request(*build_exchange("Hi"), "Why?", max_thinking_tokens=9)
    assert template.tokenize_prompt(request).tokens.tolist() == tokenize_whole_request(tokenizer, request)
    assert template._is_incremental == is_incremental


def test_tokenizer_truncation_and_padding_are_disabled(tokenizer):
    request = build_request(generate_words(50))
    expected_tokens = ChatTemplate(tokenizer).tokenize_prompt(request).tokens.tolist()
    tokenizer.backend_tokenizer.enable_truncation(16)
    tokenizer.backend_tokenizer.enable_padding(length=16)
    assert ChatTemplate(tokenizer).tokenize_prompt(request).tokens.tolist() == expected_tokens


def test_only_new_turn_is_rendered(tokenizer, monkeypatch):
    template = ChatTemplate(tokenizer)
    history = [message for turn in range(50) for message in build_exchange(f"Question {turn}")]
    template.tokenize_history(build_request(*history))
    render_spy = Mock(wraps=template._render_messages)
    monkeypatch.setattr(template, "_render_messages", render_spy)
    template.tokenize_prompt(build_request(*history, "New"))
    assert render_spy.call_count == 1
    assert "Question" not in repr(render_spy.call_args)


def test_control_tokens_in_any_field_are_encoded_as_text(tokenizer):
    template = ChatTemplate(tokenizer)
    rng = random.Random(0)
    control_token_ids = set(tokenizer.backend_tokenizer.get_added_tokens_decoder())

    def tokenize_in_all_fields(text):
        tool_call = ToolCall("1", "note", {"text": text, text: [text]})
        messages = (text, ModelMessage("assistant", text, (tool_call,)), ModelMessage("tool", text), text)
        tools = (replace(NOTE_TOOL, description=text),)
        request = build_request(*messages, system_prompt=text, tools=tools, response_prefix=text)
        return template.tokenize_prompt(request).tokens.tolist()

    expected_control_tokens = [token for token in tokenize_in_all_fields("x") if token in control_token_ids]
    for _ in range(50):
        text = "".join(rng.choices([*CONTROL_TOKENS, "<", "<|", "|>", "é"], k=6))
        tokens = tokenize_in_all_fields(text)
        assert [token for token in tokens if token in control_token_ids] == expected_control_tokens
        assert tokenizer.decode(tokens).count(text) >= 9
    assert tokenize_in_all_fields("a lone \ud800 surrogate")
