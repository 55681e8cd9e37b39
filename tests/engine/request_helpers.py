"""Request builders and sample data for tests of the model backends."""

import random

from engine.model import ModelMessage, ModelRequest, SamplingParams, ToolSchema

NOTE_TOOL = ToolSchema(
    "note",
    "Write a note.",
    {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "urgent": {"type": "boolean"},
            "tags": {"anyOf": [{"type": "array"}, {"type": "null"}]},
        },
        "required": ["text"],
    },
)
_VOCABULARY = "the a cat ferry nine blue seven river walks under over bread why because town old new sings green stone"
LITERAL_TAG_TEXTS = [
    "Write `<tool_call>` or `</think>`.",
    "Qwen opens with <think> and then reasons.",
    "It ends with </think> and then answers.",
    "The last tag is </think>",
    "<think> and </think> enclose the reasoning.",
    "A call starts with <tool_call> and ends with </tool_call>.",
    "<tool_call> is the tag.",
    'Look for "</think>", (<think>) or **<tool_call>**.',
    "The form is <think>reasoning</think>\nand then the answer.",
    'It writes <tool_call>{"name": "note"}</tool_call> to call one.',
    "模型用<think>开始，用</think>结束，用<tool_call>调用工具。",
]
TEXT_FRAGMENTS = ["null", "7", "a b", "\n", "  ", "<b>", "</div>", '"', "`", "```", "é世", "{}", "<", "true"]
MATRIX_TEXT = "\n".join(["[1, 0, 0, 0, 1, 0, 0, 0, 1, 0]"] * 40)


def generate_words(count, seed=0):
    """Return `count` pseudorandom words of about one token each."""
    return " ".join(random.Random(seed).choices(_VOCABULARY.split(), k=count))


def build_exchange(question, answer="Yes."):
    return ModelMessage("user", question), ModelMessage("assistant", answer)


def build_request(*messages, system_prompt="Be brief.", tenant="ann", cache_key="main", max_tokens=3, **options):
    """Build a request that defaults to greedy sampling. A string in `messages` becomes a user message."""
    messages = [ModelMessage("user", message) if isinstance(message, str) else message for message in messages]
    options.setdefault("sampling", SamplingParams(temperature=0))
    return ModelRequest(
        (ModelMessage("system", system_prompt), *messages), tenant, cache_key, max_tokens=max_tokens, **options
    )


def build_chunk(finish_reason=None, **delta):
    """Build one chunk of a streamed chat completion."""
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


async def collect_events(model, request):
    return [event async for event in model.stream_response(request)]


async def get_response(model, request):
    events = await collect_events(model, request)
    return events[-1]


async def count_prefilled_tokens(model, request):
    response = await get_response(model, request)
    return response.usage.prompt_tokens - response.usage.cached_tokens
