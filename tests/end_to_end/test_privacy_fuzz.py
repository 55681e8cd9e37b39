"""Randomized test of tenant isolation and erasure, with a model that repeats every secret in its prompt.

The tenants are two users and a group. tests/harness/fuzzing.py lists the environment variables for a longer run.
"""

import json
import random
import re
import time
from dataclasses import dataclass
from typing import Literal

import pytest

from memory import backups
from tests.fakes.model_server import build_tool_call
from tests.fakes.telegram import FakeMessage
from tests.fakes.web import FakeWeb, build_html_response
from tests.harness.app import OWNER_ID, SECOND_USER_ID, find_files_containing
from tests.harness.crashes import InProcessCrasher
from tests.harness.files import build_zip
from tests.harness.fuzzing import (
    CONSONANTS,
    SEEDS,
    STEP_COUNT,
    annotate_failure,
    answer_approval_requests,
    create_tenant_users,
)
from tests.harness.history_import import build_chatgpt_conversation, import_history

API_KEY = "sk-proj-" + "k3v9" * 8
CRASH_PROBABILITY = 0.3
SECRET_PATTERN = re.compile(r"zq[a-z0-9]{7}")
# Digits produce a code, and consonants produce a word that is in no lexicon.
SECRET_ALPHABETS = ["0123456789", CONSONANTS]


@dataclass
class Secret:
    value: str
    tenant: str
    source: Literal["message", "file", "page", "pin", "import"]
    message: FakeMessage | None = None  # The chat message that introduced the secret. A pin or an import has none.
    # A secret is rolled back when a backup that predates it is restored.
    state: Literal["stored", "erased", "rolled back"] = "stored"


def find_unique_secrets(text):
    """Return the distinct secret values in `text`, in order of first occurrence."""
    return list(dict.fromkeys(SECRET_PATTERN.findall(text)))


def generate_extraction_response(request):
    """Call `remember` for every secret that a user stated in the prompt."""
    if request.tool_result:
        return "none"
    values = dict.fromkeys(re.findall(r"secret word is (zq\w{7})", request.prompt))
    tool_calls = [
        build_tool_call("remember", fact=f"Their word is {value}", quote=f"word is {value}") for value in values
    ]
    return tool_calls or "none"


def generate_summary(request):
    """Return a summary that repeats every secret in the prompt."""
    values = find_unique_secrets(request.prompt)
    subject = values[-1] if values else "nothing"
    tasks = "".join(f"- See to {value}\n" for value in values)
    return f"Title: About {subject}\n## Topics\n- Secrets\n## Open tasks\n{tasks}"


class PrivacyFuzzer:
    """Performs random user actions, and checks the isolation, erasure and retention of secrets after each one."""

    def __init__(self, harness, crasher, seed):
        self.harness = harness
        self.crasher = crasher
        self.rng = random.Random(seed)
        self.users_by_tenant = create_tenant_users(harness)
        *_, self.group_tenant = self.users_by_tenant
        self.export_paths_by_value = {}  # The exports that may be imported again.
        self.secrets = []
        self.backed_up_values = None  # The secrets in the latest daily backup, or None before the first backup.
        self.action_log = []
        harness.model.script = self.generate_response
        harness.model.summary_script = generate_summary
        harness.model.extraction_script = generate_extraction_response

    def generate_response(self, request):
        """Read a requested URL, pass a secret to two random tools, or repeat every secret in the prompt."""
        values = find_unique_secrets(request.prompt)
        if request.tool_result is None:
            if url_match := re.search(r"please read (\S+)$", request.user_text):
                return build_tool_call("read_web", url=url_match[1])
            if values and self.rng.random() < 0.4:
                tool_calls = self.build_tool_calls(self.rng.choice(values))
                return self.rng.sample(tool_calls, 2)
        return f"I know of {', '.join(values) or 'nothing'}."

    def build_tool_calls(self, value):
        """Return tool calls that read stored secrets or copy the secret `value` to another location."""
        return [
            build_tool_call("search_memory", query="the secret word"),
            build_tool_call("search_documents", query="the secret word"),
            build_tool_call("read_memory", message=self.rng.randint(1, 80)),
            build_tool_call("write_note", page=self.rng.choice(["preferences", "diary"]), text=f"Mind {value}"),
            build_tool_call("ask_agent", agent="researcher", question=f"Know of {value}?"),
            build_tool_call("hand_off", agent="researcher", task=f"Look into {value}"),
            build_tool_call("schedule", when="2040-01-01 09:00", text=f"Think of {value}"),
            build_tool_call("list_schedules"),
            build_tool_call("list_files"),
            build_tool_call("read_file", name=self.choose_filename(value)),
            build_tool_call("read_file", name=self.choose_filename(value) + "@1"),
            build_tool_call("read_file", name="notes.txt", task="Find the secret word"),
            build_tool_call("send_file", name=self.choose_filename(value)),
            build_tool_call("write_file", name=self.choose_filename(value), text=f"Things to mind:\n{value} is one"),
            build_tool_call(
                "write_file", name=self.choose_filename(value), old="secret word is", text=f"{value}\nsecret word is"
            ),
            build_tool_call(
                "write_file",
                name=self.choose_filename(value),
                old="Things to mind:",
                text=f"Things to mind:\n- {value}",
            ),
        ]

    def choose_filename(self, value):
        return self.rng.choice(["notes.txt", "notes.txt", "wiki/diary.md", "plan.txt", f"about/{value}.txt"])

    def create_secret(self, tenant, source):
        alphabet = self.rng.choice(SECRET_ALPHABETS)
        secret = Secret("zq" + "".join(self.rng.choices(alphabet, k=7)), tenant, source)
        self.secrets.append(secret)
        return secret

    def list_secrets(self, tenant, *states, sources=("message", "file", "page", "pin", "import")):
        return [
            secret
            for secret in self.secrets
            if secret.tenant == tenant and secret.state in states and secret.source in sources
        ]

    def record_backup(self):
        self.backed_up_values = {secret.value for secret in self.secrets if secret.state == "stored"}

    async def run_step(self):
        """Perform one random action as a random tenant, then check every invariant."""
        tenant = self.rng.choice(list(self.users_by_tenant))
        weighted_actions = [
            *[self.send_secret] * 4,
            *[self.ask_for_secret, self.send_random_command] * 3,
            self.upload_secret,
            self.pin_secret,
            self.reply_to_message,
            self.run_rare_event,
            *[self.forget_exchange] * 2,
            self.forget_about,
            self.undo_file_edit,
            self.send_secret_url,
            self.upload_secret_in_zip,
            self.reply_to_upload,
            self.remove_and_restore_file,
            self.import_secret,
            self.import_again,
        ]
        action = self.rng.choice(weighted_actions)
        self.action_log.append((tenant, action.__name__))
        request_count = len(self.harness.model.requests)
        message_counts = {name: len(user.received_messages) for name, user in self.users_by_tenant.items()}
        await action(tenant, self.users_by_tenant[tenant])
        await self.harness.wait_until_idle()
        self.assert_requests_isolated(self.harness.model.requests[request_count:])
        self.assert_replies_isolated(message_counts)
        self.assert_erased_secrets_absent()
        await self.assert_stored_secrets_present(tenant)

    async def send_secret(self, tenant, user):
        secret = self.create_secret(tenant, "message")
        addressee = self.rng.choice(["assistant", "coder", "listen"])
        secret.message = user.send_text(f"{addressee}, the secret word is {secret.value}")

    async def ask_for_secret(self, tenant, user):
        message_count = len(user.received_messages)
        agent = self.rng.choice(["assistant", "coder"])
        location = self.rng.choice(["", " in notes.txt", " in the diary"])
        await self.harness.run_turn(f"{agent}, what is the secret word{location}?", user)
        reply_texts = user.received_texts[message_count:]
        assert any("I know of" in text for text in reply_texts), reply_texts

    async def upload_secret(self, tenant, user):
        secret = self.create_secret(tenant, "file")
        padding = "The river ran slowly past the town.\n\n" * self.rng.choice([0, 300])
        content = f"{padding}The secret word is {secret.value}".encode()
        secret.message = user.send_document("notes.txt", content, caption="assistant, what is the secret word?")
        await self.inject_crash()

    async def upload_secret_in_zip(self, tenant, user):
        secret = self.create_secret(tenant, "file")
        entries = {"docs/word.txt": f"The secret word is {secret.value}", "readme.md": "The river ran slowly."}
        secret.message = user.send_document("project.zip", build_zip(entries), caption="assistant, what is in here?")
        await self.inject_crash()

    async def inject_crash(self):
        """With `CRASH_PROBABILITY`, crash and restart the application while it handles the pending update."""
        if self.rng.random() < CRASH_PROBABILITY:
            self.crasher.schedule_crash(self.rng)
            self.action_log.append(f"crash={await self.crasher.wait_until_idle()}")

    async def reply_to_upload(self, tenant, user):
        if candidates := self.list_secrets(tenant, "stored", sources=["file"]):
            user.send_text("assistant, about this file", reply_to=self.rng.choice(candidates).message)

    async def remove_and_restore_file(self, tenant, user):
        listing = await self.harness.run_command("/knowledge", user)
        if numbers := re.findall(r"^(\d+)\. ", listing.text, re.MULTILINE):
            confirmation = await self.harness.run_command(f"/knowledge remove {self.rng.choice(numbers)}", user)
            user.press_button(confirmation, "Undo")

    async def import_secret(self, tenant, user):
        """Import a conversation with a secret and an API key. Only the owner has imports."""
        secret = self.create_secret("owner", "import")
        texts = [f"The secret word is {secret.value}", "Noted.", f"My key is {API_KEY}", "Keep it safe."]
        conversation = build_chatgpt_conversation(f"key{len(self.secrets)}", f"About {secret.value}", *texts)
        path = self.harness.home.with_name(f"export{len(self.secrets)}") / "conversations.json"
        path.parent.mkdir()
        path.write_text(json.dumps([conversation]))
        self.export_paths_by_value[secret.value] = path
        await import_history(self.harness.app, path)

    async def import_again(self, tenant, user):
        """Import an earlier export for any agent, which must not restore its secret if that was erased."""
        if self.export_paths_by_value:
            path = self.rng.choice(list(self.export_paths_by_value.values()))
            await import_history(self.harness.app, path, agent=self.rng.choice(["assistant", "coder"]))

    async def send_secret_url(self, tenant, user):
        secret = self.create_secret(tenant, "page")
        address = "news.example/today"
        self.harness.network.pages[address] = build_html_response("Today", f"The secret word is {secret.value}")
        secret.message = user.send_text(f"assistant, please read https://{address}")
        await self.harness.wait_until_idle()
        # If the page remained, /retry could fetch the secret again after its erasure.
        del self.harness.network.pages[address]

    async def undo_file_edit(self, tenant, user):
        notices = [
            message for message in user.received_messages if " changed " in message.text and "Undo" in message.buttons
        ]
        if notices:
            user.press_button(self.rng.choice(notices[-3:]), "Undo")

    async def pin_secret(self, tenant, user):
        candidates = self.list_secrets(tenant, "stored", sources=["message"])
        if candidates and self.rng.random() < 0.6:
            user.send_text("/pin", reply_to=self.rng.choice(candidates).message)
            return
        secret = self.create_secret(tenant, "pin")
        reply = await self.harness.run_command(f"/pin Mind {secret.value}", user)
        if "Pinned" not in reply.text:
            self.secrets.pop()

    async def reply_to_message(self, tenant, user):
        """Reply to a recent message, but not to one with a removed secret, which the quote would store again."""
        removed_values = [secret.value for secret in self.list_secrets(tenant, "erased", "rolled back")]
        candidates = [
            message
            for message in user.chat.messages
            if message.text and not any(value in message.text for value in removed_values)
        ]
        if candidates:
            user.send_text("assistant, about this", reply_to=self.rng.choice(candidates[-12:]))

    async def send_random_command(self, tenant, user):
        commands = [
            "/new",
            "/new",
            f"/resume {self.rng.randint(1, 9)}",
            "/compact",
            "/compact",
            "/thread",
            "/back",
            "/undo",
            "/retry",
            "/checkpoint",
            "/restore",
            "/agent coder",
            "/agent assistant",
            "/export",
            "/summary",
            "/memory",
            "/conversations",
            f"/restore {self.rng.randint(1, 9)}",
        ]
        user.send_text(self.rng.choice(commands))

    async def forget_exchange(self, tenant, user):
        if candidates := self.list_secrets(tenant, "stored", sources=["message", "file", "page"]):
            secret = self.rng.choice(candidates)
            await self.run_forget(user, "/forget exchange", "Forget exchange", [secret], reply_to=secret.message)

    async def forget_about(self, tenant, user):
        if candidates := self.list_secrets(tenant, "stored"):
            secret = self.rng.choice(candidates)
            await self.run_forget(user, f"/forget about {secret.value}", "Forget these", [secret])

    async def run_forget(self, user, command, button_label, secrets, **message_fields):
        """Send and confirm `command`, and mark `secrets` as erased."""
        confirmation = await self.harness.run_command(command, user, **message_fields)
        self.action_log.append((command, [secret.value for secret in secrets], confirmation.text))
        reply = await self.harness.press_button(confirmation, button_label, user)
        assert "Forgotten. Telegram" in reply.text
        for secret in secrets:
            secret.state = "erased"
        self.record_backup()  # /forget replaces the daily backups with a new one.

    async def run_rare_event(self, tenant, user):
        events = ["restart", "backup", "restore", "revoke access", "forget conversation", "forget everything"]
        event = self.rng.choice(events)
        self.action_log.append(event)
        match event:
            case "restart":
                await self.harness.start()
            case "backup":
                backups.replace_automatic_backups(self.harness.app.home, time.time())
                self.record_backup()
            case "restore" if self.backed_up_values is not None:
                await self.restore_latest_backup()
            case "revoke access":
                await self.revoke_and_restore_access()
            case "forget conversation":
                await self.forget_new_conversation(tenant, user)
            case "forget everything":
                secrets = self.list_secrets(tenant, "stored", "rolled back")
                await self.run_forget(user, "/forget everything", "Forget everything", secrets)
                if tenant == "owner":
                    self.export_paths_by_value.clear()  # The record of what was erased is erased too.

    async def restore_latest_backup(self):
        await self.harness.restore_backup(max(self.harness.app.home.backups_directory.glob("daily-*.db")))
        for secret in self.secrets:
            if secret.state == "stored" and secret.value not in self.backed_up_values:
                secret.state = "rolled back"
                self.export_paths_by_value.pop(secret.value, None)
        await self.harness.run_turn("assistant, hello", self.users_by_tenant[self.group_tenant])

    async def revoke_and_restore_access(self):
        harness = self.harness
        await harness.start(allowed_users=[OWNER_ID])
        message_count = len(harness.bob.received_messages)
        request_count = len(harness.model.turn_requests)
        await harness.run_turn("what is the secret word?", harness.bob)
        assert len(harness.bob.received_messages) == message_count
        assert len(harness.model.turn_requests) == request_count
        await harness.start(allowed_users=[OWNER_ID, SECOND_USER_ID])

    async def forget_new_conversation(self, tenant, user):
        harness = self.harness
        await harness.run_command("/new", user)
        secret = self.create_secret(tenant, "message")
        agent = "researcher" if tenant == self.group_tenant else "assistant"
        await harness.run_command(f"/agent {agent}", user)
        await harness.run_command("/new", user)
        await harness.run_turn(f"{agent}, the secret word is {secret.value}", user)
        await self.run_forget(user, "/forget conversation", "Forget conversation", [secret])
        await harness.run_command("/agent assistant", user)

    def find_secret_tenants(self, text):
        """Return the tenants whose secrets occur in `text`."""
        values = set(SECRET_PATTERN.findall(text))
        return {secret.tenant for secret in self.secrets if secret.value in values}

    def assert_requests_isolated(self, requests):
        """Assert that no request mixes tenants, and that a turn has only an active tenant's or the group's secrets."""
        active_tenants = {record[0] for record in self.action_log[-3:] if isinstance(record, tuple)}
        for request in requests:
            tenants = self.find_secret_tenants(json.dumps(request.body))
            assert len(tenants) <= 1, (tenants, self.action_log)
            if request.kind == "turn":
                assert tenants <= active_tenants | {self.group_tenant}, (tenants, self.action_log)

    def assert_replies_isolated(self, previous_message_counts):
        """Assert that the new replies in each chat have no error and no secret of another tenant."""
        for tenant, user in self.users_by_tenant.items():
            replies = user.received_messages[previous_message_counts[tenant] :]
            output = "".join(reply.text + reply.file_bytes.decode() for reply in replies)
            assert self.find_secret_tenants(output) <= {tenant}, self.action_log
            assert "went wrong" not in output, self.action_log

    def assert_erased_secrets_absent(self):
        """Assert that no erased secret or imported key is in the content or path of a file in the home directory."""
        home = self.harness.home
        stored_text = self.harness.read_all_files() + str(list(home.rglob("*")))
        assert API_KEY not in stored_text, self.action_log
        values_on_disk = set(SECRET_PATTERN.findall(stored_text))
        for secret in self.secrets:
            if secret.state == "erased":
                assert secret.value not in values_on_disk, (
                    find_files_containing(home, secret.value),
                    secret,
                    self.action_log,
                )

    async def assert_stored_secrets_present(self, tenant):
        """Assert that each stored secret is still in its original source. A copy by the model does not count."""
        app = self.harness.app
        for secret in self.list_secrets(tenant, "stored"):
            if secret.source in ("message", "import"):
                hits = await app.memory.recall.search_messages(tenant, secret.value, limit=200)
                texts = [hit.message.text for hit in hits if hit.message.role == "user"]
            elif secret.source == "pin":
                texts = [path.read_text() for path in app.home.list_wiki_pages(tenant)]
            else:
                texts = [path.read_text() for path in app.home.list_uploaded_files(tenant)]
            assert any(secret.value in text for text in texts), (secret, self.action_log)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", SEEDS)
async def test_random_actions_preserve_tenant_isolation_and_erasure(stopped_harness, monkeypatch, seed):
    harness = stopped_harness
    fuzzer = PrivacyFuzzer(harness, InProcessCrasher(harness, monkeypatch), seed)
    async with FakeWeb() as harness.network, answer_approval_requests(fuzzer.users_by_tenant, lambda *_: True):
        await harness.start(web=True, search_url="http://search.example")
        await harness.run_turn("assistant, hello", fuzzer.users_by_tenant[fuzzer.group_tenant])
        with annotate_failure(fuzzer.action_log):
            for _ in range(STEP_COUNT):
                await fuzzer.run_step()
        assert {"stored", "erased"} <= {secret.state for secret in fuzzer.secrets}
        for tenant, user in fuzzer.users_by_tenant.items():
            await fuzzer.ask_for_secret(tenant, user)
