"""The share of the context window that tool schemas may use."""

from engine.mlx.template import ChatTemplate
from engine.model import ModelMessage
from tests.fakes.web import FakeWeb

EXPECTED_PRIORITY_ORDER = (
    "remember",
    "search_memory",
    "schedule",
    "read_file",
    "search_documents",
    "list_files",
    "write_file",
    "query_table",
    "read_web",
    "search_web",
    "list_schedules",
    "cancel_schedule",
    "read_memory",
    "send_file",
    "write_note",
    "ask_agent",
    "hand_off",
)


def get_tool_names(context):
    return {schema.name for schema in context.tool_schemas}


async def test_small_context_omits_low_priority_tools_and_status_lists_them(harness):
    await harness.run_turn("Hello")
    all_names = get_tool_names(harness.get_context())
    assert "left out" not in (await harness.run_command("/status")).text

    harness.write_file("agents/assistant/persona.md", "---\nwindow: 3500\ntools: builtin, hand_off\n---\nHelp.")
    request = await harness.run_turn("Hello again")
    included_names = {tool["function"]["name"] for tool in request.body["tools"]}
    names_by_priority = [name for name in EXPECTED_PRIORITY_ORDER if name in all_names]
    assert included_names == {*names_by_priority[: len(included_names) - 1], "hand_off"}
    assert "search_memory" in included_names
    assert included_names < all_names

    status_lines = (await harness.run_command("/status")).text.splitlines()
    omitted_line = next(line for line in status_lines if "left out" in line)
    assert set(omitted_line.partition(": ")[2].split(", ")) == all_names - included_names


async def test_first_prompt_with_every_tool_is_under_2000_tokens(stopped_harness, tiny_model_directory):
    from mlx_lm.utils import load_tokenizer

    stopped_harness.network = FakeWeb()
    harness = await stopped_harness.start(web=True)
    template = ChatTemplate(load_tokenizer(tiny_model_directory))
    for agent_name in harness.app.context.personas.list_names():
        await harness.run_turn(f"/agent {agent_name}")
        await harness.run_turn("Hello")
        context = harness.get_context(agent_name)
        assert context.token_budget.context_window == 8192
        assert not context.omitted_tool_names
        assert get_tool_names(context) <= set(EXPECTED_PRIORITY_ORDER)
        request = context.build_request([ModelMessage("user", "Hello")])
        assert len(template.tokenize_prompt(request).tokens) < 2000
