import pytest

from runtime.errors import ToolError
from tests.harness.app import AppHarness

SOURCE_MESSAGE_ID = 41


async def test_catalog_resolves_names_within_tenant_and_never_as_paths(tmp_path):
    async with AppHarness(tmp_path / "home") as harness:
        harness.write_file("agents/coder/knowledge/guides/Style Guide.md", "Tabs.")
        harness.write_file("agents/coder/knowledge/config.py", "shared")
        harness.write_file("agents/assistant/wiki/owner/shopping.md", "- eggs")
        harness.write_file("agents/assistant/wiki/owner/pins.md", "- only the assistant's")
        await harness.start()
        catalog = harness.app.agents.file_catalog

        for agent, data in (("assistant", b"one"), ("coder", b"two"), ("coder", b"two")):
            saved_file = await catalog.save_file(agent, "owner", "../config.py", data, [SOURCE_MESSAGE_ID])
        assert saved_file.name == "config.py"
        assert saved_file.version == 2
        assert await catalog.list_source_message_ids("owner", saved_file) == [SOURCE_MESSAGE_ID]

        for name, expected_text, is_read_only in [
            ("CONFIG.PY", "two", False),
            ("config.py@1", "one", True),
            ("config.py@2", "two", False),
            ("knowledge/config.py", "shared", True),
            ("style-guide", "Tabs.", True),
            ("shopping", "- eggs", False),
        ]:
            file = await catalog.find_file("coder", "owner", name)
            assert file.path.read_text() == expected_text
            assert file.is_read_only == is_read_only

        for name in ("config.py@3", "config", "pins", "../persona.md", str(harness.home / "pinyon.db"), ""):
            with pytest.raises(ToolError):
                await catalog.find_file("coder", "owner", name)
        assert await catalog.list_files("assistant", "user8") == []
