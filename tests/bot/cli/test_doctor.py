"""`pinyon doctor`, run as a real process."""

from engine import catalog


async def test_doctor_reports_each_misconfiguration_with_its_fix(cli_harness, launchctl):
    cli_harness.bot.webhook_url = "https://example.org/hook"
    cli_harness.bot.can_read_group_messages = False
    cli_harness.bot.has_topics = True
    launchctl.install_executable(
        "pmset", "echo ' displaysleep 0'; echo ' sleep 1 (prevented by caffeinate)'; echo ' autorestart 0'"
    )
    launchctl.install_executable("fdesetup", "echo 'FileVault is On.'")
    cli_harness.home.mkdir()
    (cli_harness.home / "pinyon.db").write_text("not a database" * 100)

    result = await cli_harness.run(
        "doctor", PINYON_MODEL_URL=None, PINYON_MODEL=catalog.DEFAULT_MODEL, TELEGRAM_BOT_TOKEN_GHOST="123:wrong"
    )

    expected_fragments = [
        "deleteWebhook",
        "/setprivacy",
        "Disallow users to create new threads",
        "FAIL  TELEGRAM_BOT_TOKEN_GHOST",
        "no agent called ghost",
        "pinyon restore",
        "service install",
        "pmset -a sleep 0",
        "autorestart 1",
        "FileVault",
    ]
    if not catalog.fits_in_memory(catalog.DEFAULT_MODEL):
        expected_fragments.append("set PINYON_MODEL=")
    assert result.exit_code == 1
    assert [fragment for fragment in expected_fragments if fragment not in result.stdout] == []


async def test_doctor_checks_search_index_and_model(cli_harness):
    result = await cli_harness.run("doctor", TELEGRAM_ALLOWED_USERS=None)
    assert "ok    index" in result.stdout
    assert "pinyon pair" in result.stdout
    # The echo model cannot answer the self-test's question.
    assert [line.split(":")[0] for line in result.stdout.splitlines() if line.startswith("FAIL")] == ["FAIL  reply"]
