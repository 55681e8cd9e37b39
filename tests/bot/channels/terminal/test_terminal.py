import asyncio
import json
import re
import signal
import sys

from bot.channels.terminal.renderer import TerminalRenderer
from tests.fakes.model_server import FakeModelServer, build_tool_call
from tests.harness.app import find_files_containing
from tests.harness.cli import REPOSITORY_ROOT
from tests.harness.polling import wait_until

CTRL_C = "\x03"
UP = "\x1b[A"
LEFT = "\x1b[D"


async def test_run_without_token_prints_hint_and_answers_piped_lines_in_order(cli_harness):
    result = await cli_harness.run("run", stdin_text="one\n\n/checkpoint\ntwo\n/export\nthree", TELEGRAM_BOT_TOKEN=None)
    lines = result.stdout.splitlines()
    assert result.exit_code == 0
    assert "@BotFather" in result.stderr
    assert [line for line in lines if line.startswith("You said")] == ["You said one", "You said two", "You said three"]
    assert lines[0] == "You said one"
    assert "checkpoint" in lines[1].lower()
    [saved_path] = cli_harness.directory.glob("*.md")
    assert "You said two" in saved_path.read_text()
    assert f"Saved as {saved_path}" in lines


async def test_ctrl_c_stops_streaming_reply_and_then_exits(cli_harness):
    terminal = await cli_harness.start_in_terminal("chat", "--agent", "coder")
    await terminal.expect_output("talking to coder")
    await terminal.expect_output(">", then_send="answer slowly\r")
    await terminal.expect_output("said", then_send=CTRL_C)
    await terminal.expect_output("Stopped", then_send="again\r")
    await terminal.expect_output("You said again\r\n")
    while terminal.process.returncode is None:  # The first SIGINT may arrive before the chat is idle.
        terminal.process.send_signal(signal.SIGINT)
        await asyncio.wait([asyncio.ensure_future(terminal.process.wait())], timeout=5)
    assert terminal.process.returncode == 0
    assert "You said slowly" not in terminal.output


async def test_line_editor_supports_history_and_paste_and_drops_erased_lines(cli_harness):
    await cli_harness.start_daemon()
    await cli_harness.run("chat", stdin_text="from yesterday")
    terminal = await cli_harness.start_in_terminal("chat")
    await terminal.expect_output("talking to")
    await terminal.expect_output(">", then_send=UP)
    await terminal.expect_output("yesterday", then_send=f"{LEFT * 3}-\r")
    await terminal.expect_output(
        "You said yester-day\r\n", then_send="\x1b[200~" + "a long line " * 100 + "\rzebra\x1b[201~\r"
    )
    await terminal.expect_output("You said zebra\r\n", then_send="/forget\r")
    assert "You said line" not in terminal.output
    await terminal.expect_output("Cancel")
    await terminal.expect_output("", then_send=re.search(r"type (/forget .*)\r", terminal.output)[1] + "\r")
    await terminal.expect_output("Forgotten", then_send=f"{UP}!\r")
    await terminal.expect_output("You said yester-day!")
    assert not find_files_containing(cli_harness.home, "zebra")


async def test_chat_yields_host_to_daemon_and_survives_its_crash(cli_harness):
    chat = await cli_harness.start("chat")
    chat.stdin.write(b"answer slowly\nlast\n")
    chat.stdin.close()
    await wait_until(lambda: cli_harness.model.stalled_count == 1)
    daemon = await cli_harness.start_daemon()
    await wait_until(lambda: cli_harness.model.stalled_count == 2)
    assert (await cli_harness.run("chat", stdin_text="meanwhile")).stdout == "You said meanwhile\n"
    daemon.kill()
    await wait_until(lambda: cli_harness.model.stalled_count == 3)
    cli_harness.model.resume_event.set()
    assert await chat.stdout.read() == b"You said slowly\nYou said last\n"


async def test_approval_by_typed_command_does_not_block_pipe(cli_harness):
    agent_directory = cli_harness.home / "agents/assistant"
    agent_directory.mkdir(parents=True)
    (agent_directory / "persona.md").write_text("---\ntools: [outside]\n---\nYou help.")
    server = {"command": sys.executable, "args": [str(REPOSITORY_ROOT / "tests/fakes/mcp_server.py"), "stdio"]}
    (cli_harness.home / "mcp.json").write_text(json.dumps({"mcpServers": {"outside": server}}))
    result = await asyncio.wait_for(
        cli_harness.run("chat", stdin_text="call:outside__echo\n/approve\ncall:outside__echo\n"), 120
    )
    assert result.exit_code == 0
    assert result.stdout.count("Approve: type /approve") == 2
    assert result.stdout.count("You said") == 1


def test_renderer_shows_working_status_without_activity(capsys):
    partial_lines = []
    renderer = TerminalRenderer(partial_lines.append)
    renderer.render_activity("", "", is_idle=False)
    renderer.print_message("Done.", [], "")
    assert (capsys.readouterr().out, partial_lines) == ("Done.\n", ["Working…", ""])


def test_renderer_handles_restarted_draft_and_strips_escape_sequences(capsys):
    partial_lines = []
    renderer = TerminalRenderer(partial_lines.append)
    for draft in ("Hel", "Hello\nth", "Go", "Good \x1b[2Jday\nto"):
        renderer.render_activity(draft, "", is_idle=False)
    renderer.print_message("Good \x1b[2Jday\nto you", [], "")
    assert (capsys.readouterr().out, partial_lines) == ("Hello\nGood [2Jday\nto you\n", ["Hel", "th", "Go", "to", ""])


def test_renderer_prints_each_status_once_to_pipe(capsys):
    renderer = TerminalRenderer(None)
    for status in ("Reading: 5% of 900 tokens", "Reading: 60% of 900 tokens", "", "Thinking"):
        renderer.render_activity("", status, is_idle=False)
    assert capsys.readouterr() == ("", "Reading: 5% of 900 tokens\nThinking\n")


async def test_sent_file_is_saved_byte_for_byte(cli_harness):
    image_path = cli_harness.home / "agents/assistant/uploads/owner/logo.png"
    image_path.parent.mkdir(parents=True)
    image_path.write_bytes(b"\x89PNG\xff\r\n")
    async with FakeModelServer() as model:
        model.script = lambda request: "There." if request.tool_result else build_tool_call("send_file", name="logo")
        cli_harness.home.joinpath("agents/assistant/persona.md").write_text("Help.")
        result = await cli_harness.run("chat", stdin_text="send it", PINYON_MODEL_URL=model.url)
    saved_path = cli_harness.directory / "logo.png"
    assert result.stdout.splitlines() == [f"Saved as {saved_path}", "There."]
    assert saved_path.read_bytes() == image_path.read_bytes()


def test_renderer_merges_buttons_into_matching_list_lines(capsys):
    buttons = [("2. Tax", "/resume 2"), ("1. A long ti", "/resume 1"), ("Older ones", "/conversations after 2")]
    TerminalRenderer(None).print_message("2. Tax (coder)\n1. A long title (coder)", buttons, "")
    assert capsys.readouterr().out.splitlines() == [
        "2. Tax (coder): type /resume 2",
        "1. A long title (coder): type /resume 1",
        "  Older ones: type /conversations after 2",
    ]
