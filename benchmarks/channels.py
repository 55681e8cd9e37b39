"""Measure the latency of every feature on every interface, with an empty home directory and with a large one.

    python -m benchmarks.channels [--large-home DIRECTORY]

The real daemon runs against a fake Bot API server and an instant model. Search uses keywords only; vector search at
scale is measured by benchmarks.search_speed. Each figure is the median of five, from the request to the arrival of the
reply, unless its label says "once" or "maximum".
"""

import asyncio
import json
import re
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

from mcp import Client, StdioServerParameters

from benchmarks.app_client import open_app_client
from benchmarks.common import create_argument_parser, suppress_info_logs
from benchmarks.instant_model import InstantModel
from benchmarks.synthetic_data import TextGenerator
from memory.home import DEFAULT_AGENT
from memory.repositories.chats import OWNER_TENANT
from tests.fakes.model_server import FakeModelServer, build_tool_call
from tests.fakes.telegram import FakeTelegram
from tests.harness.daemon import OWNER_ID, DaemonProcess
from tests.harness.history_import import build_chatgpt_conversation
from tests.harness.images import build_image

ROUND_COUNT = 5
GUEST_ID = 8
CONTEXT_WINDOW = 65_536
HISTORY_SPAN_SECONDS = 5 * 365 * 86_400  # The large home's messages are spread over five years.
REQUEST_DELAY_SECONDS = 0.1
REPLY_TIMEOUT_SECONDS = 900
COMMAND_TARGET_SECONDS = 0.1  # The target for a chat command that does not call the model.

QUERY = "the harbour insurance letter"
FACTS = [
    "I keep bees",
    "I live in Porto",
    "I play the oboe",
    "I am vegetarian",
    "I teach geology",
    "I drive a Saab",
    "I speak Welsh",
    "I collect stamps",
    "I row on Sundays",
    "I am allergic to kiwi",
]
# Each command is mapped to a substring of its reply. An empty string accepts any reply.
EXPECTED_REPLY_BY_COMMAND = {
    # The thread commands precede /checkpoint, because /restore would otherwise return to the thread.
    **dict.fromkeys(("/thread", "/back"), ""),
    **dict.fromkeys(("/status", "/help", "/checkpoint", "/checkpoints", "/summary", "/think off", "/agent"), ""),
    **dict.fromkeys(("/pin tea", "/knowledge", "/schedules", "/people", "/stop"), ""),
    "/memory": "What I know about you",
    "/persona": "This is",
    "/timezone Lisbon": "Europe/Lisbon",
    f"/recall {QUERY}": "",
    "/retry": "Re: ",
    "/undo": "",
    "/forget": "Forget",
    "/restore": "",
}
STATUS_REPLY_TEXT = "Running for"
TERMINAL_COMMANDS = ("/status", "/memory", "/persona", "/timezone Lisbon")
CLI_ARGUMENT_LISTS = [["--help"], ["status"], ["search", QUERY], ["search", "--knowledge", QUERY]]


async def build_large_home(home_directory, channel_name, message_count, chunk_count):
    """Create a home directory with one conversation that spans years, and a directory of documents."""
    generator = TextGenerator()
    async with open_app_client(home_directory, InstantModel(CONTEXT_WINDOW), embedding_model="") as client:
        app = client.app
        client.chat = app.store.chats.get_or_create(channel_name, OWNER_ID, 0, OWNER_TENANT)
        for _ in range(message_count // 1000):
            client.seed_history((generator.generate_text(5, 30), generator.generate_text(10, 50)) for _ in range(500))
            await client.run_background_tasks()
        knowledge_directory = app.home.get_knowledge_directory(DEFAULT_AGENT)
        for index in range(chunk_count // 100):
            text = "\n\n".join(generator.generate_text(70, 95) for _ in range(100))
            (knowledge_directory / f"{index}.txt").write_text(text)
        await app.knowledge.document_store.sync_directory(knowledge_directory)
        await app.memory.recall.index_pending()
        pending_extractions = app.store.pending_extractions
        pending_extractions.move_to_backlog(list(pending_extractions.get_enqueue_times(client.conversation.id)))
        latest_id = app.store.messages.get_latest_id(OWNER_TENANT)
        seconds_per_message = HISTORY_SPAN_SECONDS / latest_id
        app.store.db.execute("UPDATE messages SET created = created - (? - id) * ?", latest_id, seconds_per_message)


def build_model_response(request):
    """Call the tool that the user's message names. Echo a tool error, so that it is not timed as a success."""
    if request.tool_result is not None:
        return request.tool_result if request.tool_result.startswith("Error") else "Done."
    match request.user_text.split(": ", 1):
        case ["remember", fact]:
            return build_tool_call("remember", fact=fact, quote=fact)
        case ["write_file", filename]:
            return build_tool_call("write_file", name=filename, text="# Plan\nPaint the gate.\n")
        case ["query_table", filename]:
            return build_tool_call("query_table", file=filename, sql="SELECT sum(amount) FROM t")
        case [("read_file" | "send_file") as tool_name, filename]:
            return build_tool_call(tool_name, name=filename)
    return f"Re: {request.user_text[-200:]}"


def build_tool_arguments(round_index):
    """Return an argument for each tool. The files are those uploaded in the corresponding Telegram round."""
    file_index = round_index % ROUND_COUNT
    return {
        "remember": FACTS[round_index],
        "read_file": f"notes{file_index}.txt",
        "write_file": f"plan{file_index}.md",
        "send_file": f"notes{file_index}.txt",
        "query_table": f"bank{file_index}.csv",
    }


class TelegramTimer:
    """Records the reply latency of one Telegram user's actions."""

    def __init__(self, user, latencies):
        self.user = user
        self._latencies = latencies

    async def measure_action(self, label, action, expected_text):
        """Call `action`, and return the first reply that contains `expected_text`."""
        await asyncio.sleep(REQUEST_DELAY_SECONDS)
        self.user.mark_all_read()  # An unsolicited message, such as the context warning, is not the reply.
        start_time = time.monotonic()
        action()
        reply = await self.user.wait_for_reply(expected_text, timeout_seconds=REPLY_TIMEOUT_SECONDS)
        self._latencies["Telegram", label].append(reply.sent_at - start_time)
        return reply

    async def measure_message(self, label, text, expected_text):
        return await self.measure_action(label, partial(self.user.send_text, text), expected_text)


async def measure_telegram_round(timer, round_index, generator):
    user = timer.user

    def send_burst():
        for index in range(5):
            user.send_text(f"And part {index}")

    await timer.measure_message("a message", f"What about {QUERY}?", "Re: ")
    await timer.measure_message("a question about a period", "What did we talk about last month?", "Re: ")
    await timer.measure_action("a burst of five", send_burst, "part 4")
    notes = generator.generate_numbered_lines(200)
    rows = "".join(f"2026-03-{index % 28 + 1:02},shop {index},{index}.{round_index}5\n" for index in range(1000))
    table = f"day,payee,amount\n{rows}"
    uploads = {
        "a text file of 200 lines": partial(user.send_document, f"notes{round_index}.txt", notes.encode()),
        "a PDF of 10 pages": partial(user.send_document, f"letter{round_index}.pdf", generator.generate_pdf(10)),
        "a CSV of 1,000 rows": partial(user.send_document, f"bank{round_index}.csv", table.encode()),
        "an image": partial(user.send_image, build_image(size=(1280, 960 + round_index))),
    }
    for label, send_upload in uploads.items():
        await timer.measure_action(label, partial(send_upload, caption="What is this?"), "Re: ")
    for tool_name, argument in build_tool_arguments(round_index).items():
        await timer.measure_message(f"a turn that calls `{tool_name}`", f"{tool_name}: {argument}", "Done.")
    await timer.measure_message("a message", "Is the harbour open?", "Re: ")
    for command, expected_text in EXPECTED_REPLY_BY_COMMAND.items():
        await timer.measure_message(f"`{command.split()[0]}`", command, expected_text)

    listing = await timer.measure_message("`/conversations`", "/conversations", "▸")
    previous_label_prefix = re.search(r"▸ (\d+\. )", listing.text)[1]
    await timer.measure_message("`/new` with a title", f"/new Boats {round_index}", "called")
    listing = await timer.measure_message("`/conversations`", "/conversations", "Boats")
    [resume_label] = (label for label in listing.buttons if label.startswith(previous_label_prefix))
    await timer.measure_action("resuming a conversation", partial(user.press_button, listing, resume_label), "Back in")


@asynccontextmanager
async def measure_concurrent_requests(operation_name, bot, latencies):
    """During the block, repeat the owner's /status and a guest's message, and record the maximum latency of each."""
    stop_event = asyncio.Event()

    async def repeat_request(label, user, text, expected_text):
        samples = []
        while not (samples and stop_event.is_set()):
            start_time = time.monotonic()
            user.send_text(text)
            reply = await user.wait_for_reply(expected_text, timeout_seconds=REPLY_TIMEOUT_SECONDS)
            samples.append(reply.sent_at - start_time)
            await asyncio.sleep(REQUEST_DELAY_SECONDS)
        latencies["Telegram", f"concurrent {label} (maximum; {operation_name})"].append(max(samples))

    owner = bot.get_private_user(OWNER_ID)
    guest = bot.get_private_user(GUEST_ID, "Bob")
    async with asyncio.TaskGroup() as task_group:
        task_group.create_task(repeat_request("`/status`", owner, "/status", STATUS_REPLY_TEXT))
        task_group.create_task(repeat_request("message from another user", guest, "Is it raining?", "Re: "))
        yield
        stop_event.set()


async def wait_for_export(user, start_index):
    """Return the first message from `start_index` on that is an exported file or reports the size limit."""
    while True:
        for message in user.received_messages[start_index:]:
            if message.filename or "50 MB" in message.text:
                return message
        await asyncio.sleep(0.02)


async def measure_full_scan_commands(timer, bot, latencies):
    """Measure /forget and /export, which read the whole message log."""
    user = timer.user
    await timer.measure_message("a message", "The safe's code is ZX-4471", "Re: ")
    async with measure_concurrent_requests("preview", bot, latencies):
        preview = await timer.measure_message(
            "`/forget about`, the preview (once)", "/forget about ZX-4471", "Forget what I found"
        )
    async with measure_concurrent_requests("confirmation", bot, latencies):
        confirm = partial(user.press_button, preview, "Forget these")
        await timer.measure_action("`/forget about`, confirmed, with its new backup (once)", confirm, "Forgotten")
    async with measure_concurrent_requests("export", bot, latencies):
        start_time = time.monotonic()
        start_index = len(user.received_messages)
        user.send_text("/export")
        reply = await wait_for_export(user, start_index)
        label = "`/export` (once; rejected at 50 MB in the large home)"
        latencies["Telegram", label].append(reply.sent_at - start_time)


async def measure_telegram(bot, latencies):
    timer = TelegramTimer(bot.get_private_user(OWNER_ID), latencies)
    generator = TextGenerator()
    await timer.user.send_and_wait("Is the harbour open?", "Re: ")
    await bot.get_private_user(GUEST_ID, "Bob").send_and_wait("Is it raining?", "Re: ")
    for round_index in range(ROUND_COUNT):
        await measure_telegram_round(timer, round_index, generator)
    await measure_full_scan_commands(timer, bot, latencies)


async def start_cli(daemon, working_directory, *arguments):
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "bot", *arguments),
        env=daemon.env,
        cwd=working_directory,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )


async def measure_terminal(daemon, latencies, working_directory):
    process = await start_cli(daemon, working_directory, "chat")

    async def measure_message(label, text, expected_text):
        await asyncio.sleep(REQUEST_DELAY_SECONDS)
        start_time = time.monotonic()
        process.stdin.write(f"{text}\n".encode())
        await asyncio.wait_for(process.stdout.readuntil(expected_text.encode()), REPLY_TIMEOUT_SECONDS)
        latencies["Terminal", label].append(time.monotonic() - start_time)

    for round_index in range(ROUND_COUNT):
        await measure_message("a message", f"What about {QUERY}?", "Re: ")
        await measure_message("a question about a period", "What did we talk about last month?", "Re: ")
        for tool_name, argument in build_tool_arguments(ROUND_COUNT + round_index).items():
            await measure_message(f"a turn that calls `{tool_name}`", f"{tool_name}: {argument}", "Done.")
        for command in TERMINAL_COMMANDS:
            expected_text = EXPECTED_REPLY_BY_COMMAND[command] or STATUS_REPLY_TEXT
            await measure_message(f"`{command.split()[0]}`", command, expected_text)
        await measure_message("`/new` with a title", f"/new Gates {round_index}", "called")
        await measure_message("`/conversations`", "/conversations", "/resume")
    await process.communicate(b"")


async def measure_cli(daemon, latencies, working_directory, bot):
    async def measure_command(label, *arguments, stdin_bytes=b""):
        start_time = time.monotonic()
        process = await start_cli(daemon, working_directory, *arguments)
        await process.communicate(stdin_bytes)
        assert process.returncode == 0, f"{arguments} exited with code {process.returncode}"
        latencies["Command line", label].append(time.monotonic() - start_time)

    generator = TextGenerator()
    for round_index in range(ROUND_COUNT):
        for arguments in CLI_ARGUMENT_LISTS:
            command = " ".join(argument for argument in arguments if argument != QUERY)
            await measure_command(f"`{command}`", *arguments)
        (working_directory / f"note{round_index}.txt").write_text(f"The spare key is in drawer {round_index}.")
        await measure_command("`ingest`, one file", "ingest", f"note{round_index}.txt")
        conversations = []
        for index in range(10):
            texts = [generator.generate_text(10, 50) for _ in range(20)]
            conversations.append(build_chatgpt_conversation(f"{round_index}-{index}", "Old", *texts))
        (working_directory / "conversations.json").write_text(json.dumps(conversations))
        await measure_command("`import`, 200 messages", "import", "conversations.json")
        await measure_command("`chat`, one message from a pipe", "chat", stdin_bytes=f"What about {QUERY}?\n".encode())
    await measure_command("`export` (once)", "export")
    await measure_command("`backup` (once)", "backup")
    async with measure_concurrent_requests("rename", bot, latencies):
        await measure_command("`rename-agent` (once)", "rename-agent", DEFAULT_AGENT, "butler")


async def measure_mcp(daemon, latencies):
    server = StdioServerParameters(command=sys.executable, args=["-m", "bot", "mcp"], env=daemon.env)
    arguments_by_tool = {
        "search_memory": {"query": QUERY},
        "read_memory": {"message_id": 1},
        "write_note": {"text": "The gate is yellow"},
        "save_checkpoint": {"label": "timed"},
        "list_checkpoints": {},
    }
    async with Client(server) as client:
        for _ in range(ROUND_COUNT):
            for tool_name, arguments in arguments_by_tool.items():
                start_time = time.monotonic()
                result = await client.call_tool(tool_name, arguments)
                latencies["MCP", f"`{tool_name}`"].append(time.monotonic() - start_time)
                assert not result.is_error, f"{tool_name} failed: {result.content}"


async def measure_home(template_directory=None, message_count=0, chunk_count=0):
    """Return latency samples by (interface, label).

    If `message_count` is not 0, the home is a copy of `template_directory`, which is built if it does not exist.
    """
    latencies = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        home_directory = working_directory / "home"
        async with FakeTelegram() as telegram, FakeModelServer(CONTEXT_WINDOW, record_requests=False) as model_server:
            bot = telegram.add_bot()
            model_server.script = build_model_response
            if message_count:
                if not template_directory.exists():
                    await build_large_home(template_directory, str(bot.id), message_count, chunk_count)
                shutil.copytree(template_directory, home_directory)
            settings = {"TELEGRAM_ALLOWED_USERS": f"{OWNER_ID},{GUEST_ID}", "PINYON_MODEL_SEES_IMAGES": "true"}
            start_time = time.monotonic()
            async with DaemonProcess(home_directory, telegram, bot, model_server, **settings) as daemon:
                await bot.get_private_user(OWNER_ID).send_and_wait("/status")
                latencies["Telegram", "startup to a `/status` reply (once)"].append(time.monotonic() - start_time)
                await measure_telegram(bot, latencies)
                await measure_terminal(daemon, latencies, working_directory)
                await measure_mcp(daemon, latencies)
                await measure_cli(daemon, latencies, working_directory, bot)
    return latencies


def format_latency(label, seconds):
    """Format `seconds` as Markdown, in bold if `label` is a command that misses COMMAND_TARGET_SECONDS."""
    text = f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    has_target = label.startswith(("`/", "resuming", "concurrent `/status`")) and label != "`/retry`"
    return f"**{text}**" if has_target and seconds > COMMAND_TARGET_SECONDS else text


async def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--messages", type=int, default=500_000)
    parser.add_argument("--chunks", type=int, default=100_000)
    parser.add_argument("--large-home", type=Path, help="where the large home is built, or reused from an earlier run")
    options = parser.parse_args()
    suppress_info_logs()
    empty_home_latencies = await measure_home()
    with tempfile.TemporaryDirectory() as temporary_directory:
        template_directory = options.large_home or Path(temporary_directory, "large")
        large_home_latencies = await measure_home(template_directory, options.messages, options.chunks)
    print("| Interface | Operation | Empty home | Large home |\n|---|---|--:|--:|")
    previous_interface = ""
    for interface, label in empty_home_latencies:
        cells = ["" if interface == previous_interface else interface, label]
        for latencies in (empty_home_latencies, large_home_latencies):
            cells.append(format_latency(label, median(latencies[interface, label])))
        print("|", " | ".join(cells).strip(), "|")
        previous_interface = interface


if __name__ == "__main__":
    asyncio.run(main())
