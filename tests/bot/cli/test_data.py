"""The subcommands of `bot.cli.data`, run as real processes."""

import asyncio
import json


async def test_concurrent_commands_need_neither_daemon_nor_model(cli_harness):
    cli_harness.env |= {"PINYON_MODEL_URL": None, "PINYON_MODEL": str(cli_harness.directory / "no such model")}
    (cli_harness.directory / "tea.md").write_text("Oolong is steeped for three minutes.")
    message = {
        "id": 41,
        "type": "message",
        "date": "2024-05-01T10:00:00",
        "from": "Ann",
        "text": "The key is in the shed",
    }
    (cli_harness.directory / "result.json").write_text(json.dumps({"name": "Ann", "id": 1, "messages": [message]}))
    results = await asyncio.gather(cli_harness.run("ingest", "tea.md"), cli_harness.run("import", "result.json"))
    assert [(result.exit_code, result.stderr) for result in results] == [(0, "")] * 2

    document_search, message_search, unknown_agent_search = await asyncio.gather(
        cli_harness.run("search", "--knowledge", "--json", "oolong"),
        cli_harness.run("search", "--json", "-", stdin_text=f"shed\n\n{'zebra ' * 20_000}\n"),
        cli_harness.run("search", "--agent", "nobody", "shed"),
    )
    assert [hit["source"] for hit in json.loads(document_search.stdout)] == ["tea.md"]
    hits_per_query = [json.loads(line) for line in message_search.stdout.splitlines()]
    assert [[hit["source_id"] for hit in hits] for hits in hits_per_query] == [["41"], [], []]
    assert unknown_agent_search.exit_code == 1
    assert unknown_agent_search.stderr.startswith("There is no agent called nobody")


async def test_backup_of_running_home_restores_new_agent_and_messages(cli_harness):
    await cli_harness.start_daemon()
    assert (await cli_harness.run("add-agent", "chef", "Plans meals.")).exit_code == 0
    assert (await cli_harness.run("chat", "--agent", "chef", stdin_text="saffron")).stdout == "You said saffron\n"
    assert "There is no directory unmounted" in (await cli_harness.run("backup", "unmounted/")).stderr
    archive_path = (await cli_harness.run("backup")).stdout.strip()
    assert "is running" in (await cli_harness.run("restore", archive_path)).stderr

    cli_harness.env["PINYON_HOME"] = cli_harness.directory / "restored"
    assert (await cli_harness.run("restore", archive_path)).exit_code == 0
    export_result, search_result = await asyncio.gather(
        cli_harness.run("export"), cli_harness.run("search", "--agent", "Chef", "saffron")
    )
    assert "You said saffron" in export_result.stdout
    assert "saffron" in search_result.stdout


async def test_rename_agent_lists_manual_steps_with_and_without_daemon(cli_harness):
    agent_bot = cli_harness.telegram.add_bot()
    result = await cli_harness.run("rename-agent", "assistant", "jeeves")
    assert result.exit_code == 0
    assert "jeeves/persona.md still says “assistant”" in result.stdout

    await cli_harness.start_daemon(TELEGRAM_BOT_TOKEN_CODER=agent_bot.token)
    result = await cli_harness.run("rename-agent", "coder", "smith", TELEGRAM_BOT_TOKEN_CODER=agent_bot.token)
    assert "TELEGRAM_BOT_TOKEN_CODER: rename it to TELEGRAM_BOT_TOKEN_SMITH" in result.stdout

    await cli_harness.owner.send_and_wait("answer hello")
    (cli_harness.home / "agents/jeeves").rename(cli_harness.home / "agents/Old Jeeves")
    assert "`pinyon rename-agent jeeves 'Old Jeeves'`" in (await cli_harness.run("doctor", "--quick")).stdout

    result = await cli_harness.run("rename-agent", "smith", "researcher")
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1
    assert "already there" in result.stderr
