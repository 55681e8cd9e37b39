"""The names of subcommands and MCP tools are documented, so renaming a function must not change them."""

from bot.cli import root_group
from bot.control.mcp_tools import TOOLS_BY_NAME


def test_subcommand_names_match_documented_names():
    expected = (
        "add-agent backup chat doctor export import ingest mcp pair rename-agent restore run search service status"
    )
    assert " ".join(sorted(root_group.commands)) == expected
    assert sorted(root_group.commands["service"].commands) == ["install", "logs", "restart", "status", "uninstall"]


def test_mcp_tool_names_match_documented_names():
    assert list(TOOLS_BY_NAME) == ["search_memory", "read_memory", "list_checkpoints", "write_note", "save_checkpoint"]
