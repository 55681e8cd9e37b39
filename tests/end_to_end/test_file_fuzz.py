"""Randomized test that every file has the content that the last visible action left, even after a crash.

The oracle is a dictionary of expected contents. Only the user's actions and the messages in the chat update it. It is
compared with the disk after every step, and with the listings and the files that the user requests.
"""

import random
import re
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.fakes.model_server import build_tool_call
from tests.fakes.telegram import FakeMessage, FakeUser
from tests.harness.app import OWNER_ID, SECOND_USER_ID
from tests.harness.crashes import InProcessCrasher, KilledDaemon
from tests.harness.files import build_zip
from tests.harness.fuzzing import (
    CONSONANTS,
    SEEDS,
    STEP_COUNT,
    UNAUTHORIZED_USER_ID,
    annotate_failure,
    create_tenant_users,
    is_in_group,
    list_bot_messages,
)

CONTEXT_WINDOW_TOKENS = 262_144  # No compaction occurs, so /undo reaches every exchange.
CRASH_PROBABILITY = 0.25
KILL_COUNT = 2
PINS_NAME = "wiki/pins.md"
UPLOAD_NAMES = ["statement.txt", "script.py"]
WRITTEN_NAMES = ["plan.txt", "drafts/letter.md", "wiki/shopping.md"]
ZIP_ENTRY_NAMES = ["readme.md", *(f"{module}/src/main/java/com/a/b/c/d/App.java" for module in ("billing", "orders"))]
LISTING_LINE_PATTERN = re.compile(r"^(\d+)\. (.+?)(?: \(written by an agent\))?$", re.MULTILINE)


@dataclass(frozen=True)
class EditRequest:
    """An edit that the user asks for. Without `old_line`, it replaces the file or, if `is_note`, appends a line."""

    name: str
    new_line: str
    old_line: str = ""
    is_note: bool = False

    def build_call(self):
        if self.is_note:
            return build_tool_call("write_note", page=self.name.removeprefix("wiki/"), text=self.new_line)
        return build_tool_call("write_file", name=self.name, text=self.new_line, old=self.old_line)

    def compute_content(self, content):
        if self.is_note:
            line = f"- {self.new_line}\n"
            return content if line in content else content + line
        return content.replace(self.old_line, self.new_line) if self.old_line else f"{self.new_line}\n"


@dataclass
class VisibleEdit:
    request: EditRequest
    notice: FakeMessage
    content_before: str
    content_after: str
    is_undone: bool = False


@dataclass
class Exchange:
    request: EditRequest | None = None
    edit: VisibleEdit | None = None


@dataclass
class RemovedFile:
    name: str
    content: str
    confirmation: FakeMessage


@dataclass
class TenantState:
    """What the user of one chat has seen. An absent file and an empty file both have the content ""."""

    name: str
    user: FakeUser
    contents: dict[str, str] = field(default_factory=dict)
    exchanges: list[Exchange] = field(default_factory=list)
    edits: list[VisibleEdit] = field(default_factory=list)
    uploads: list[FakeMessage] = field(default_factory=list)
    listed_files: list[tuple[str, str]] = field(default_factory=list)  # The number and name in every past listing.
    listed_pins: list[tuple[str, str]] = field(default_factory=list)
    removed_files: dict[str, RemovedFile] = field(default_factory=dict)  # The key is the listed number.
    shared_files: dict[str, RemovedFile] = field(default_factory=dict)

    def get_content(self, name):
        return self.contents.get(name, "")

    def set_content(self, name, content):
        self.contents[name] = content
        if not content:
            del self.contents[name]

    def remove_line(self, name, text):
        self.set_content(name, self.get_content(name).replace(f"- {text}\n", ""))

    def revert_edit(self, edit):
        """Apply Undo to the expected contents, and return the text that the reply must contain."""
        name = edit.request.name
        if edit.is_undone:
            return "already undone"
        if edit.request.is_note:
            edit.is_undone = True
            if edit.content_before != edit.content_after:
                self.remove_line(name, edit.request.new_line)
            return "note"
        if self.get_content(name) != edit.content_after:
            return f"{name} has changed since" if name in self.contents else f"{name} has been removed"
        edit.is_undone = True
        self.set_content(name, edit.content_before)
        return f"{name} is back as it was" if edit.content_before else f"{name} is "


def read_directory(directory):
    """Return the content of each visible, non-empty file under `directory`, keyed by relative path."""
    paths = [path for path in directory.rglob("[!.]*") if path.is_file() and path.stat().st_size]
    return {str(path.relative_to(directory)): path.read_bytes().decode() for path in paths}


def join_texts(messages):
    return "\n".join(message.text for message in messages)


def find_undoable_message(messages):
    return next((message for message in messages if "Undo" in message.buttons), None)


class FileFuzzer:
    """Performs random file operations through the chat. `crasher` is an `InProcessCrasher` or a `KilledDaemon`."""

    def __init__(self, harness, crasher, seed):
        self.agent_directory = harness.home / "agents" / "assistant"
        self.crasher = crasher
        self.rng = random.Random(seed)
        self.tenants = [TenantState(name, user) for name, user in create_tenant_users(harness).items()]
        self.calls_by_text = {}
        self.action_log = []
        self.event_counts = Counter()
        self.should_crash = False
        self.has_crashed = False
        harness.model.context_window = CONTEXT_WINDOW_TOKENS
        harness.model.script = self.generate_response

    def generate_response(self, request):
        match = re.search(r"do task \d+", request.user_text)
        return self.calls_by_text[match[0]] if match and request.tool_result is None else "Done."

    def generate_line(self):
        return "line " + "".join(self.rng.choices(CONSONANTS, k=10))

    def generate_content(self):
        """Return unique lines with mixed line endings and indentation."""
        return "".join(
            self.rng.choice(["", "    "]) + self.generate_line() + self.rng.choice(["\n", "\r\n"]) for _ in range(4)
        )

    async def run_step(self, *, should_crash, action=None):
        """Perform `action`, or a random one, as a random tenant. Then compare every file with the oracle."""
        tenant = self.rng.choices(self.tenants, weights=[4, 1, 2][: len(self.tenants)])[0]
        weighted_actions = [
            *[self.edit_file] * 6,
            *[self.upload_file, self.press_undo, self.reply_to_upload, self.remove_listed_file] * 2,
            *[self.write_note, self.list_files] * 2,
            self.upload_zip,
            self.upload_as_unauthorized_member,
            self.undo_exchange,
            self.retry_exchange,
            self.share_listed_file,
            self.restore_file,
            self.download_file,
            self.pin_lines,
            self.remove_listed_pin,
        ]
        action = action or self.rng.choice(weighted_actions)
        self.action_log.append(f"{tenant.name}: {action.__name__}")
        self.should_crash = should_crash
        with annotate_failure(self.action_log):
            await action(tenant)
            self.assert_files_match_oracle()

    async def collect_replies(self, tenant, description):
        """Return the replies to the update that was just sent. The application may crash while it handles it."""
        message_count = len(list_bot_messages(tenant.user))
        if self.should_crash:
            self.crasher.schedule_crash(self.rng)
            self.should_crash = False
        self.has_crashed = await self.crasher.wait_until_idle()
        self.event_counts["crash"] += self.has_crashed
        replies = list_bot_messages(tenant.user)[message_count:]
        self.action_log.append(f"    {description}{' (crash)' * self.has_crashed} -> {replies}")
        assert "went wrong" not in join_texts(replies)
        return replies

    async def send_command(self, tenant, command):
        tenant.user.send_text(command)
        return await self.collect_replies(tenant, command)

    async def request_call(self, tenant, call):
        text = f"do task {len(self.calls_by_text)}"
        self.calls_by_text[text] = call
        tenant.exchanges.append(Exchange())
        tenant.user.send_text(f"assistant, {text}")
        return await self.collect_replies(tenant, call)

    async def request_edit(self, tenant, request):
        replies = await self.request_call(tenant, request.build_call())
        tenant.exchanges[-1].request = request
        self.record_edit(tenant, replies)

    def record_edit(self, tenant, replies):
        """Apply the request of the last exchange to the oracle if, and only if, `replies` contain its notice."""
        exchange = tenant.exchanges[-1]
        request = exchange.request
        content_before = tenant.get_content(request.name)
        content_after = request.compute_content(content_before)
        notice = find_undoable_message(replies)
        exchange.edit = None
        if not notice:
            assert self.has_crashed or not content_before or content_before == content_after
            return
        assert request.new_line in notice.text
        exchange.edit = VisibleEdit(request, notice, content_before, content_after)
        tenant.edits.append(exchange.edit)
        tenant.set_content(request.name, content_after)
        self.event_counts["edit"] += 1

    async def edit_file(self, tenant):
        names = [name for name in tenant.contents if name != PINS_NAME]
        if names and self.rng.random() < 0.7:
            name = self.rng.choice(names)
            old_line = self.rng.choice(re.findall(r"line \w+", tenant.contents[name]))
            await self.request_edit(tenant, EditRequest(name, self.generate_line(), old_line))
        else:
            await self.request_edit(tenant, EditRequest(self.rng.choice(WRITTEN_NAMES), self.generate_line()))

    async def write_note(self, tenant):
        """Append a new line, or a duplicate of an existing one, to a wiki page."""
        name = self.rng.choice(["wiki/shopping.md", "wiki/diary.md"])
        existing_lines = re.findall(r"- (line \w+)", tenant.get_content(name))
        line = self.rng.choice([self.generate_line(), *existing_lines[:1]])
        await self.request_edit(tenant, EditRequest(name, line, is_note=True))

    async def press_undo(self, tenant):
        """Press Undo on a recent notice, which may be superseded or undone already."""
        if not tenant.edits:
            return
        edit = self.rng.choice(tenant.edits[-4:])
        tenant.user.press_button(edit.notice, "Undo")
        reply_text = join_texts(await self.collect_replies(tenant, f"Undo {edit.request}"))
        expected_text = tenant.revert_edit(edit)
        assert expected_text in reply_text or (self.has_crashed and "already undone" in reply_text)

    async def undo_exchange(self, tenant):
        if not tenant.exchanges:
            return
        assert "Undone" in join_texts(await self.send_command(tenant, "/undo"))
        if edit := tenant.exchanges.pop().edit:
            tenant.revert_edit(edit)

    async def retry_exchange(self, tenant):
        if not tenant.exchanges:
            return
        exchange = tenant.exchanges[-1]
        replies = await self.send_command(tenant, "/retry")
        if exchange.edit:
            tenant.revert_edit(exchange.edit)
        if exchange.request:
            self.record_edit(tenant, replies)

    async def send_upload(self, tenant, name, data):
        message = tenant.user.send_document(name, data, caption="assistant, keep this")
        tenant.uploads.append(message)
        tenant.exchanges.append(Exchange())
        return await self.collect_replies(tenant, name)

    async def upload_file(self, tenant):
        """Upload unrelated content under a common name. If the name is taken, the reply must give the new name."""
        name = self.rng.choice(UPLOAD_NAMES)
        content = self.generate_content()
        reply_text = join_texts(await self.send_upload(tenant, name, content.encode()))
        stem, suffix = name.split(".")
        new_names = set(re.findall(rf"{stem} \(\d+\)\.{suffix}", reply_text)) - tenant.contents.keys()
        stored_name = new_names.pop() if new_names else name
        assert stored_name not in tenant.contents
        tenant.set_content(stored_name, content)

    async def upload_zip(self, tenant):
        stem = "".join(self.rng.choices(CONSONANTS, k=6))
        entries = {name: self.generate_content() for name in ZIP_ENTRY_NAMES}
        await self.send_upload(tenant, f"{stem}.zip", build_zip(entries))
        tenant.contents |= {f"{stem}/{name}": content for name, content in entries.items()}

    async def reply_to_upload(self, tenant):
        if tenant.uploads:
            message = self.rng.choice(tenant.uploads)
            tenant.exchanges.append(Exchange())
            tenant.user.send_text("assistant, about this", reply_to=message)
            await self.collect_replies(tenant, f"reply to {message.filename}")

    async def upload_as_unauthorized_member(self, _):
        """Post a file under a name in use, and have the owner ask about it. It may only be added under a free name."""
        tenant = next(tenant for tenant in self.tenants if is_in_group(tenant.user))
        content = self.generate_content()
        member = tenant.user.chat.get_user(UNAUTHORIZED_USER_ID, "Ann")
        message = member.send_document(self.rng.choice(UPLOAD_NAMES), content.encode(), caption="Use this one")
        await self.collect_replies(tenant, message.filename)
        self.assert_files_match_oracle()
        tenant.exchanges.append(Exchange())
        tenant.user.send_text("assistant, about this", reply_to=message)
        await self.collect_replies(tenant, "reply")
        (stored_name,) = [name for name, stored in self.read_tenant_files(tenant).items() if stored == content]
        assert stored_name not in tenant.contents
        tenant.set_content(stored_name, content)

    async def download_file(self, tenant):
        if tenant.contents:
            name = self.rng.choice(list(tenant.contents))
            replies = await self.request_call(tenant, build_tool_call("send_file", name=name))
            received_contents = {reply.file_bytes.decode() for reply in replies if reply.filename}
            assert received_contents == {tenant.contents[name]} or (self.has_crashed and not received_contents)

    async def list_files(self, tenant):
        reply_text = (await self.send_command(tenant, "/knowledge"))[-1].text
        entries = LISTING_LINE_PATTERN.findall(reply_text.partition("\n\n")[0])
        assert {name for _, name in entries} == {name for name in tenant.contents if not name.startswith("wiki/")}
        tenant.listed_files += entries

    async def run_numbered_command(self, tenant, subcommand, confirmation_text, files_by_number):
        """Use a number from any earlier listing. The command may affect only the file that was listed under it."""
        if not tenant.listed_files:
            await self.list_files(tenant)
        if not tenant.listed_files:
            return
        number, name = self.rng.choice(tenant.listed_files)
        replies = await self.send_command(tenant, f"/knowledge {subcommand} {number}")
        if confirmation_text not in join_texts(replies):
            return
        assert f"{name} {confirmation_text}" in join_texts(replies)
        if number not in files_by_number:
            files_by_number[number] = RemovedFile(name, tenant.contents.pop(name), replies[-1])

    async def remove_listed_file(self, tenant):
        await self.run_numbered_command(tenant, "remove", "is removed", tenant.removed_files)

    async def share_listed_file(self, tenant):
        await self.run_numbered_command(tenant, "share", "is now shared", tenant.shared_files)

    async def restore_file(self, tenant):
        """Press Undo on the confirmation of a removal or a share. It must fail if the name has been reused."""
        candidates = [(files, number) for files in (tenant.removed_files, tenant.shared_files) for number in files]
        if not candidates:
            return
        files_by_number, number = self.rng.choice(candidates)
        file = files_by_number[number]
        tenant.user.press_button(file.confirmation, "Undo")
        reply_text = join_texts(await self.collect_replies(tenant, f"Undo {file.confirmation}"))
        if file.name in tenant.contents:
            assert "Another file is named" in reply_text
            return
        assert re.search(rf"{re.escape(file.name)} is (back|no longer shared)", reply_text)
        tenant.set_content(file.name, files_by_number.pop(number).content)

    async def pin_lines(self, tenant):
        for line in (self.generate_line(), self.generate_line()):
            if "Pinned" in join_texts(await self.send_command(tenant, f"/pin {line}")):
                tenant.set_content(PINS_NAME, f"{tenant.get_content(PINS_NAME)}- {line}\n")
        listing = join_texts(await self.send_command(tenant, "/memory"))
        tenant.listed_pins += re.findall(r"^(\d+)\. pins: (.+)$", listing, re.MULTILINE)

    async def remove_listed_pin(self, tenant):
        """Remove two pins by their numbers in any earlier listings."""
        if not tenant.listed_pins:
            await self.pin_lines(tenant)
        for number, line in self.rng.sample(tenant.listed_pins, 2):
            reply_text = join_texts(await self.send_command(tenant, f"/memory remove {number}"))
            assert f"Removed: {line}" in reply_text or line not in tenant.get_content(PINS_NAME)
            tenant.remove_line(PINS_NAME, line)

    def read_tenant_files(self, tenant):
        uploads = read_directory(self.agent_directory / "uploads" / tenant.name)
        written_files = read_directory(self.agent_directory / "written" / tenant.name)
        assert not uploads.keys() & written_files.keys()
        wiki_pages = read_directory(self.agent_directory / "wiki" / tenant.name)
        return uploads | written_files | {f"wiki/{name}": content for name, content in wiki_pages.items()}

    def assert_files_match_oracle(self):
        for tenant in self.tenants:
            assert self.read_tenant_files(tenant) == tenant.contents
        shared_contents = [file.content for tenant in self.tenants for file in tenant.shared_files.values()]
        assert sorted(read_directory(self.agent_directory / "knowledge").values()) == sorted(shared_contents)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", SEEDS)
async def test_files_match_last_visible_action(stopped_harness, monkeypatch, seed):
    fuzzer = FileFuzzer(stopped_harness, InProcessCrasher(stopped_harness, monkeypatch), seed)
    await stopped_harness.start()
    for _ in range(STEP_COUNT):
        await fuzzer.run_step(should_crash=fuzzer.rng.random() < CRASH_PROBABILITY)
    assert fuzzer.event_counts["edit"]
    assert fuzzer.event_counts["crash"]


@pytest.mark.parametrize("seed", SEEDS[::2])
async def test_files_match_last_visible_action_after_sigkill(stopped_harness, seed):
    daemon = KilledDaemon(stopped_harness, TELEGRAM_ALLOWED_USERS=f"{OWNER_ID},{SECOND_USER_ID}")
    fuzzer = FileFuzzer(stopped_harness, daemon, seed)
    del fuzzer.tenants[1:]
    async with daemon:
        await fuzzer.run_step(should_crash=False, action=fuzzer.upload_zip)
        while fuzzer.event_counts["crash"] < KILL_COUNT:
            await fuzzer.run_step(should_crash=False, action=fuzzer.edit_file)
            write_action = fuzzer.rng.choice([fuzzer.edit_file, fuzzer.edit_file, fuzzer.upload_zip, fuzzer.press_undo])
            await fuzzer.run_step(should_crash=True, action=write_action)
            for action in (fuzzer.reply_to_upload, fuzzer.download_file, fuzzer.press_undo):
                await fuzzer.run_step(should_crash=False, action=action)
