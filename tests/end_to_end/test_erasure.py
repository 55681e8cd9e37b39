"""Tests of the data that /forget must erase and the data that it must preserve."""

import asyncio
import errno
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from knowledge.search.lexicon import get_shared_lexicon
from memory import backups
from memory.erasure.query_matcher import QueryMatcher
from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, SECOND_USER_ID, build_filler_text, find_files_containing
from tests.harness.polling import wait_until

SQLITE_PAGE_BYTES = 4096


def find_messages_containing(harness, substring):
    """Return the text of every stored message that has `substring` in its text, context or metadata."""
    sql = "SELECT text FROM messages WHERE instr(text || context || details, ?)"
    return harness.app.store.db.fetch_column(sql, substring)


def build_leaking_script(secret):
    """Return a model script that repeats `secret` whenever the prompt contains it."""
    return lambda request: f"It is {secret}." if secret in request.prompt else "I do not know."


async def run_forget(harness, user=None, scope="exchange", **message_fields):
    """Send /forget with `scope`, confirm it, and assert that it succeeds."""
    confirmation = await harness.run_command(f"/forget {scope}", user, **message_fields)
    reply = await harness.press_button(confirmation, f"Forget {scope}", user)
    assert "Forgotten" in reply.text


@pytest.fixture
def group_owner(harness):
    """The owner as a member of a supergroup."""
    return harness.telegram.create_group(harness.bot, supergroup=True).get_user(OWNER_ID, "Ann")


async def test_forget_in_group_erases_answer_with_question(harness, group_owner):
    secret_message = group_owner.send_text("coder, my password is ZEBRA991")
    await harness.wait_until_idle()
    await run_forget(harness, group_owner, reply_to=secret_message)
    assert not find_messages_containing(harness, "ZEBRA991")


async def test_forget_in_group_erases_last_exchange_of_another_agent(harness, group_owner):
    await harness.run_turn("coder, my password is ZEBRA991", group_owner)
    await run_forget(harness, group_owner)
    assert not find_messages_containing(harness, "ZEBRA991")


async def test_forget_conversation_in_group_erases_every_agents_copy(harness, group_owner):
    await harness.run_turn("coder, my password is ZEBRA991", group_owner)
    await run_forget(harness, group_owner, "conversation")
    assert not find_messages_containing(harness, "ZEBRA991")


async def test_forget_erases_second_bots_copy_with_different_message_id(stopped_harness):
    second_bot = stopped_harness.telegram.add_bot("coder_bot")
    harness = await stopped_harness.start(agent_tokens={"coder": second_bot.token})
    user = harness.telegram.create_group(harness.bot, second_bot).get_user(OWNER_ID, "Ann")
    for text in ["assistant, hi", "coder, hi", "keep one", "keep two"]:
        user.send_text(text)
        await second_bot.wait_until_confirmed()
        await harness.wait_until_idle()
    secret_message = user.send_text("secret ZEBRA991")
    await second_bot.wait_until_confirmed()
    await harness.wait_until_idle()
    confirmation = await harness.run_command("/forget@pinyon_bot exchange", user, reply_to=secret_message)
    await harness.press_button(confirmation, "Forget exchange", user)
    assert not find_messages_containing(harness, "ZEBRA991")
    assert len(find_messages_containing(harness, "keep")) >= 6


async def test_forget_erases_checkpoint_memo_of_thread(harness):
    secret_message = harness.ann.send_text("my password is ZEBRA991")
    await harness.wait_until_idle()
    await harness.run_turn("other")
    await harness.run_command("/thread")
    await harness.run_turn("side")
    original_generate = harness.model._words

    async def generate_leaking_memo(request):
        if request.kind == "note" and "ZEBRA991" in request.prompt:
            return ["Password ZEBRA991 noted"]
        return await original_generate(request)

    harness.model._words = generate_leaking_memo
    await harness.run_command("/checkpoint")
    await harness.run_command("/back")
    await run_forget(harness, reply_to=secret_message)
    assert not find_messages_containing(harness, "ZEBRA991")


async def test_forget_erases_prompt_update_about_undone_note(harness):
    harness.model.script = lambda request: (
        "ok"
        if request.tool_result or "ZEBRA" not in request.user_text
        else build_tool_call("write_note", page="preferences", text="password ZEBRA991")
    )
    secret_message = harness.ann.send_text("my password is ZEBRA991")
    await harness.wait_until_idle()
    notice = next(message for message in harness.ann.received_messages if message.buttons)
    await harness.run_command("/new")
    await harness.run_turn("hi")
    await harness.press_button(notice, "Undo")
    await harness.run_turn("hi")
    await run_forget(harness, reply_to=secret_message)
    assert not find_messages_containing(harness, "ZEBRA991")


async def test_forget_erases_runs_of_scheduled_task(harness):
    schedule_call = build_tool_call("schedule", when="in 5 minutes", text="check ZEBRA991", task=True)
    harness.model.script = lambda request: "ok" if request.tool_result else schedule_call
    secret_message = harness.ann.send_text("check ZEBRA991 in five")
    await harness.wait_until_idle()
    harness.model.script = lambda request: "done"
    harness.clock_offset_seconds = 400
    await wait_until(lambda: "done" in harness.ann.received_texts)
    await harness.wait_until_idle()
    harness.clock_offset_seconds = 0
    await run_forget(harness, reply_to=secret_message)
    assert not find_messages_containing(harness, "ZEBRA991")


async def test_forget_preserves_earlier_manual_summary_edit(harness):
    await harness.run_turn("one")
    await harness.run_turn("two")
    await harness.run_command("/compact")
    summary_path = harness.app.memory.summaries.get_path(harness.get_context().conversation)
    summary_path.write_text("## Key facts\n- HANDWRITTEN")
    await harness.run_turn("three")
    await harness.run_turn("secret")
    await run_forget(harness)
    assert "HANDWRITTEN" in summary_path.read_text()


async def test_forget_preserves_summary_of_thread_that_branched_earlier(harness):
    await harness.run_turn("alpha")
    first_reply = harness.ann.received_messages[-1]
    secret_message = harness.ann.send_text("later secret")
    await harness.wait_until_idle()
    await harness.run_command("/thread", reply_to=first_reply)
    await harness.run_turn("side")
    await harness.run_command("/compact")
    assert harness.get_context().segment.summary
    await run_forget(harness, reply_to=secret_message)
    assert harness.get_context().segment.summary


async def test_forget_does_not_restore_summary_of_abandoned_branch(harness):
    await harness.run_turn("one")
    await harness.run_command("/checkpoint a")
    await harness.run_turn("two")
    harness.model.summary_script = lambda request: "- ABANDONED plan"
    await harness.run_command("/compact")
    await harness.run_command("/restore a")
    secret_message = harness.ann.send_text("secret")
    await harness.wait_until_idle()
    harness.model.summary_script = lambda request: "- fresh"
    await harness.run_command("/compact")
    await run_forget(harness, reply_to=secret_message)
    assert "ABANDONED" not in (await harness.run_turn("hi")).prompt


async def test_forget_preserves_unrelated_checkpoint(harness):
    secret_message = harness.ann.send_text("secret")
    await harness.wait_until_idle()
    note_call = build_tool_call("write_note", page="preferences", text="likes tea")
    harness.model.script = lambda request: "ok" if request.tool_result else note_call
    await harness.run_turn("I like tea")
    await harness.run_command("/checkpoint mine")
    await run_forget(harness, reply_to=secret_message)
    assert "mine" in (await harness.run_command("/checkpoints")).text


async def test_forget_preserves_unsent_reminder(harness):
    await harness.run_turn("secret")
    confirmation = await harness.run_command("/forget exchange")
    chat = harness.app.store.chats.get_or_create("otherbot", OWNER_ID, 0, "owner")
    harness.app.store.outbox.add(chat.id, "Reminder: pills")
    harness.ann.press_button(confirmation, "Forget exchange")
    await harness.ann.wait_for_reply("Forgotten")
    assert harness.app.store.outbox.get_next(chat.id)


async def test_forget_erases_exchange_that_contains_prompt_update(harness):
    await harness.run_turn("the gate is yellow")
    await harness.run_command("/pin I like tea")
    note_call = build_tool_call("write_note", page="codes", text="ZEBRA991")
    harness.model.script = lambda request: "Kept." if request.tool_result else note_call
    await harness.run_turn("my password is ZEBRA991")
    await run_forget(harness)
    assert find_files_containing(harness.home, "zebra991") == []
    assert find_files_containing(harness.home, "kept.") == []
    harness.model.script = lambda request: "Hello."
    prompt = (await harness.run_turn("hello")).prompt
    assert "gate is yellow" in prompt
    assert "I like tea" in prompt


@pytest.mark.parametrize("propagation", ["recall", "search", "reply", "pin"])
async def test_forget_erases_secret_from_another_conversations_summary(harness, propagation):
    secret_message = harness.ann.send_text("my ferret is called Vorlanthic")
    await harness.wait_until_idle()
    await harness.run_command("/new" if propagation == "recall" else "/agent coder")
    leaking_script = build_leaking_script("Vorlanthic")
    harness.model.script = leaking_script
    if propagation == "search":
        search_call = build_tool_call("search_memory", query="ferret")
        harness.model.script = lambda request: "Found." if request.tool_result else search_call
    if propagation == "pin":
        await harness.run_command("/pin", reply_to=secret_message)
    await harness.run_turn("what is my ferret called?", reply_to=secret_message if propagation == "reply" else None)
    harness.model.summary_script = lambda request: f"## Open tasks\n- mend the roof\n- {leaking_script(request)}"
    await harness.run_command("/compact")
    assert "Vorlanthic" in (await harness.run_command("/summary")).text
    await run_forget(harness, reply_to=secret_message)
    assert find_files_containing(harness.home, "vorlanthic") == []
    assert "mend the roof" in (await harness.run_command("/summary")).text


@pytest.mark.parametrize(
    ("secret", "derived_answer"),
    [
        ("my locker code is 4471", "It is 4471."),
        ("I have cancer", "You have cancer."),
        ("I am having an affair with my neighbour", "You said that you are seeing your neighbour."),
        ("мой пароль — черепаха", "Ваш пароль: черепаха."),
        ("我把钥匙藏在花盆下面", "钥匙在花盆下面。"),
        ("the wifi key is hunterzebra", build_filler_text(1, 4000) + " The key is hunterzebra."),
    ],
    ids=["number", "word", "paraphrase", "Russian", "Chinese", "long answer"],
)
async def test_forget_lists_and_erases_answer_that_repeats_secret(harness, secret, derived_answer):
    secret_message = harness.ann.send_text(secret)
    await harness.wait_until_idle()
    harness.model.script = lambda request: derived_answer if "before" in request.user_text else "Paris is the capital."
    await harness.run_turn("what did I tell you before?")
    await harness.run_turn("and France?")
    confirmation = await harness.run_command("/forget exchange", reply_to=secret_message)
    assert derived_answer[:60] in confirmation.text
    assert "Paris" not in confirmation.text
    await harness.press_button(confirmation, "Forget exchange")
    prompt = (await harness.run_turn("hello")).prompt
    assert derived_answer not in prompt
    assert "Paris is" in prompt
    assert "tell you before" in prompt


async def test_forget_preserves_answer_whose_term_has_another_source(harness):
    harness.model.script = lambda request: "Lisbon has trams, and Okonkwo likes them."
    await harness.run_turn("my friend is Okonkwo")
    harness.model.script = lambda request: "Noted."
    secret_message = harness.ann.send_text("Okonkwo was arrested over ibuprofen")
    await harness.wait_until_idle()
    harness.model.script = lambda request: "Ask Okonkwo."
    await harness.run_turn("who could help me move?")
    await harness.run_command("/agent coder")
    harness.model.script = lambda request: "Take ibuprofen."
    await harness.run_turn("what helps a headache?")
    await run_forget(harness, reply_to=secret_message)
    assert find_messages_containing(harness, "Ask Okonkwo")
    assert find_messages_containing(harness, "Take ibuprofen")


async def test_forget_preserves_other_tasks_and_manual_edits_in_summary(harness):
    secret_message = harness.ann.send_text("I breed zebrafish")
    await harness.wait_until_idle()
    await harness.run_turn("the roof leaks")
    summary = "## Open tasks\n- Mend the roof; feed the zebrafish\n## Key facts\n- zebrafish"
    harness.model.summary_script = lambda request: summary
    await harness.run_command("/compact")
    summary_path = harness.app.memory.summaries.get_path(harness.get_context().conversation)
    summary_path.write_text(summary_path.read_text() + "- HANDWRITTEN\n")
    await harness.run_turn("hello")
    summary_path.write_text(summary_path.read_text() + "- UNSEEN\n")
    await run_forget(harness, reply_to=secret_message)
    assert find_files_containing(harness.home, "zebrafish") == []
    prompt = (await harness.run_turn("hello")).prompt
    for expected_text in ("Mend the roof", "HANDWRITTEN", "UNSEEN"):
        assert expected_text in prompt
        assert expected_text in summary_path.read_text()


async def test_forget_of_question_preserves_manually_written_wiki_page(harness):
    page_path = harness.write_file("agents/assistant/wiki/owner/boat.md", "The boat's mooring is at Falmouth.")
    await harness.app.knowledge.document_store.sync_directory(page_path.parent)
    question = harness.ann.send_text("Is the boat's mooring still at Falmouth?")
    await harness.wait_until_idle()
    page_path.write_text(page_path.read_text() + "\nIt is blue.")
    await run_forget(harness, reply_to=question)
    assert "Falmouth" in page_path.read_text()


async def test_forget_preserves_pending_reminder_with_matching_substring(harness):
    """The erased message, "ok", is a substring of the reminder, "book the flights"."""
    schedule_call = build_tool_call("schedule", when="in 5 minutes", text="book the flights")
    harness.model.script = lambda request: request.tool_result or schedule_call
    await harness.run_turn("remind me")
    harness.model.script = lambda request: "ok"
    await harness.run_turn("ok")
    confirmation = await harness.run_command("/forget exchange")
    harness.bot.inject_fault("sendMessage", "hang")
    harness.clock_offset_seconds = 400
    await wait_until(harness.app.store.outbox.list_pending_chat_ids)
    harness.ann.press_button(confirmation, "Forget exchange")
    await wait_until(lambda: "ok" not in find_messages_containing(harness, "ok"))
    await harness.start()
    await harness.ann.wait_for_reply("Forgotten")
    assert any(text.startswith("Reminder") and "book the flights" in text for text in harness.ann.received_texts)


async def test_forget_preserves_newer_file_with_same_name(harness):
    first_upload = harness.ann.send_document("plan.txt", b"the old plan", caption="one")
    await harness.wait_until_idle()
    await harness.run_command("/knowledge remove plan.txt")
    harness.ann.send_document("plan.txt", b"the new plan", caption="two")
    await harness.wait_until_idle()
    await run_forget(harness, reply_to=first_upload)
    assert (harness.home / "agents/assistant/uploads/owner/plan.txt").read_bytes() == b"the new plan"


async def test_forget_erases_answers_derived_from_long_file(harness):
    content = f"{build_filler_text(1, 30_000)}\n\nThe heir is Vorlanthic.".encode()
    upload = harness.ann.send_document("long.txt", content, caption="keep")
    await harness.wait_until_idle()
    await harness.run_command("/new")
    harness.model.script = build_leaking_script("Vorlanthic")
    assert "Vorlanthic" in (await harness.run_command("who is the heir?")).text
    await run_forget(harness, reply_to=upload)
    assert find_files_containing(harness.home, "vorlanthic") == []
    assert find_files_containing(harness.home, "long.txt") == []


@pytest.mark.parametrize("scope", ["exchange", "everything"])
async def test_forget_erases_files_in_renamed_agent_directory(harness, scope):
    await harness.run_command("/agent coder")
    upload = harness.ann.send_document("tank.txt", b"zebrafish notes", caption="I breed zebrafish")
    await harness.wait_until_idle()
    await harness.run_command("/pin", reply_to=upload)
    harness.model.summary_script = lambda request: "- breeds zebrafish"
    await harness.run_command("/compact")
    await harness.stop()
    (harness.home / "agents/coder").rename(harness.home / "agents/hacker")
    await harness.start()
    await run_forget(harness, scope=scope, reply_to=upload)
    assert find_files_containing(harness.home, "zebrafish") == []


async def test_forget_about_lists_matches_and_erases_only_those(harness):
    await harness.run_turn("the divorce was hard on them", harness.bob)
    await harness.run_turn("the gate is yellow")
    await harness.run_turn("I am getting divorced")
    await harness.run_command("/pin my divorce lawyer is in Leeds")
    await harness.run_command("/pin I like tea")
    harness.write_file("agents/assistant/wiki/owner/todo.md", "buy milk\nsign the divorce papers\n")
    content = f"{build_filler_text(1, 30_000)}\n\nPetition for divorce".encode()
    harness.ann.send_document("papers.txt", content, caption="keep")
    await harness.wait_until_idle()
    schedule_call = build_tool_call("schedule", when="in 2 days", text="Divorce")
    harness.model.script = lambda request: "Set." if request.tool_result else schedule_call
    await harness.run_turn("remind me of the hearing")
    assert "found nothing" in (await harness.run_command("/forget about submarines")).text

    confirmation = await harness.run_command("/forget about my Divorce")
    for expected_text in ("getting divorced", "in Leeds", "sign the", "papers.txt", "Schedules"):
        assert expected_text in confirmation.text
    assert "yellow" not in confirmation.text
    assert "hard on them" not in confirmation.text

    await harness.press_button(confirmation, "Forget these")
    for erased_text in ("getting divorc", "leeds", "sign the", "petition", "my divorce"):
        assert find_files_containing(harness.home, erased_text) == [], erased_text
    other_tenant_texts = ["the divorce was hard on them", "Re: the divorce was hard on them"]
    assert find_messages_containing(harness, "ivorce") == other_tenant_texts
    assert "Nothing is scheduled" in (await harness.run_command("/schedules")).text
    for preserved_text in ("gate is yellow", "like tea", "buy milk", "of the hearing"):
        assert find_files_containing(harness.home, preserved_text), preserved_text


async def test_forget_about_in_group_requires_owner(harness):
    group = harness.telegram.create_group(harness.bot)
    await harness.run_turn("assistant, the gate is yellow", group.get_user(OWNER_ID, "Ann"))
    reply = await harness.run_command("/forget about gate", group.get_user(SECOND_USER_ID, "Bob"))
    assert "Only the owner" in reply.text


async def test_forget_on_full_disk_retains_backups_until_restart(harness, monkeypatch):
    await harness.run_turn("hello")
    await harness.run_turn("my password is ZEBRA991", harness.bob)
    backups.create_daily_backup(harness.app.home, 0)
    backup_path = harness.home / "backups/daily-1970-01-01.db"
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        confirmation = await harness.run_command("/forget exchange", harness.bob)
        reply = await harness.press_button(confirmation, "Forget exchange", harness.bob)
        assert "backups still hold it" in reply.text
        assert "free some disk space" in harness.ann.received_texts[-1]
        assert (await harness.run_command("hello", harness.bob)).text == "Re: hello"
    assert find_files_containing(harness.home, "zebra991") == [str(backup_path)]
    await harness.start()
    await wait_until(lambda: not backup_path.exists())
    assert find_files_containing(harness.home, "zebra991") == []


async def test_forget_does_not_block_status_stop_or_other_tenants(harness, monkeypatch):
    await harness.run_turn("my password is ZEBRA991")
    confirmation = await harness.run_command("/forget exchange")
    started_event = asyncio.Event()
    resume_event = asyncio.Event()

    async def block_cache_erasure(tenant):
        started_event.set()
        await resume_event.wait()

    monkeypatch.setattr(harness.app.model, "erase_caches", block_cache_erasure)
    harness.ann.press_button(confirmation, "Forget exchange")
    await started_event.wait()
    await harness.ann.send_and_wait("/status", "Running for")
    await harness.ann.send_and_wait("/stop", "nothing to stop")
    await harness.bob.send_and_wait("hello", "Re: hello")
    resume_event.set()
    await harness.ann.wait_for_reply("Forgotten")


async def test_export_and_erasure_plan_are_identical_in_worker_process(harness, monkeypatch):
    await harness.run_turn("my password is ZEBRA991")
    await harness.run_turn("Я живу в Порту " + build_filler_text(1))
    thread_export = await harness.run_command("/export")
    thread_confirmation = await harness.run_command("/forget about ZEBRA991")
    monkeypatch.setattr("memory.bulk_reads.MAX_IN_THREAD_MESSAGE_COUNT", 0)
    # With these classes deleted from this process, the commands can succeed only in a worker process.
    monkeypatch.delattr("memory.export.ExportRenderer")
    monkeypatch.delattr("memory.erasure.planner.ErasurePlanner")
    worker_export = await harness.run_command("/export")
    worker_confirmation = await harness.run_command("/forget about ZEBRA991")
    assert worker_export.file_bytes == thread_export.file_bytes
    assert worker_confirmation.text == thread_confirmation.text
    assert "ZEBRA991" in worker_confirmation.text
    assert "Forgotten" in (await harness.press_button(worker_confirmation, "Forget these")).text
    assert find_files_containing(harness.home, "zebra991") == []
    assert find_messages_containing(harness, "Порту")


async def test_interrupted_forget_completes_after_restart(harness, monkeypatch):
    secret_message = harness.ann.send_text("my password is ZEBRA991")
    await harness.wait_until_idle()
    await harness.run_command("/pin", reply_to=secret_message)
    await harness.run_turn("hello")
    confirmation = await harness.run_command("/forget exchange", reply_to=secret_message)
    document_store = harness.app.knowledge.document_store
    monkeypatch.setattr(document_store, "sync_directory", lambda directory: asyncio.Event().wait())
    harness.ann.press_button(confirmation, "Forget exchange")
    await wait_until(lambda: not find_messages_containing(harness, "ZEBRA991"))
    await harness.start()
    await harness.ann.wait_for_reply("Forgotten")
    assert find_files_containing(harness.home, "zebra991") == []
    assert find_messages_containing(harness, "Re: hello")


async def test_summary_orphaned_by_backup_restore_is_isolated_and_erased(harness):
    await harness.run_command("/help")
    backups.create_daily_backup(harness.app.home, 0)
    await harness.run_turn("my password is ZEBRA991")
    harness.model.summary_script = lambda request: "- password ZEBRA991"
    await harness.run_command("/compact")
    await harness.restore_backup(harness.home / "backups/daily-1970-01-01.db")
    assert "ZEBRA991" not in (await harness.run_turn("hello", harness.bob)).prompt
    assert "ZEBRA991" not in (await harness.run_command("/summary", harness.bob)).text
    await run_forget(harness, scope="everything")
    assert find_files_containing(harness.home, "zebra991") == []


async def test_forget_button_applies_only_to_its_own_confirmation(harness):
    await harness.run_turn("my password is ZEBRA991")
    await harness.run_turn("the gate is yellow")
    stale_confirmation = await harness.run_command("/forget about password")
    latest_confirmation = await harness.run_command("/forget about gate")
    assert "changed nothing" in (await harness.press_button(stale_confirmation, "Forget these")).text
    assert find_messages_containing(harness, "yellow")
    assert find_messages_containing(harness, "ZEBRA991")
    assert "Forgotten" in (await harness.press_button(latest_confirmation, "Forget these")).text
    assert "changed nothing" in (await harness.press_button(latest_confirmation, "Cancel")).text


async def test_forget_on_corrupt_database_retains_backups_and_alerts_owner(harness):
    await harness.run_turn("hello")
    await harness.run_turn("my password is ZEBRA991", harness.bob)
    backups.create_daily_backup(harness.app.home, 0)
    await harness.stop()
    database_path = harness.home / "pinyon.db"
    with closing(sqlite3.connect(database_path)) as db:
        (page_number,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'words_content'").fetchone()
    with database_path.open("r+b") as file:
        file.seek((page_number - 1) * SQLITE_PAGE_BYTES)
        file.write(b"\xff" * SQLITE_PAGE_BYTES)
    await harness.start()
    confirmation = await harness.run_command("/forget exchange", harness.bob)
    assert "could not erase all" in (await harness.press_button(confirmation, "Forget exchange", harness.bob)).text
    assert "damaged" in harness.ann.received_texts[-1]
    await harness.start()
    await harness.bob.send_and_wait("/status", "Running for")
    assert [path.name for path in harness.app.home.backups_directory.glob("daily-*")] == ["daily-1970-01-01.db"]


async def test_forget_reports_undeletable_file_and_erases_messages(harness, monkeypatch):
    original_unlink = Path.unlink

    def deny_upload_unlink(path, **kwargs):
        if path.name == "plan.txt":
            raise PermissionError(errno.EACCES, "Permission denied")
        original_unlink(path, **kwargs)

    harness.ann.send_document("plan.txt", b"the old plan", caption="ZEBRA991")
    await harness.wait_until_idle()
    monkeypatch.setattr(Path, "unlink", deny_upload_unlink)
    confirmation = await harness.run_command("/forget exchange")
    assert "Permission denied" in (await harness.press_button(confirmation, "Forget exchange")).text
    assert not find_messages_containing(harness, "ZEBRA991")


@pytest.mark.parametrize("source", ["pin", "undone pin", "file"])
async def test_forget_about_erases_answers_derived_from_pin_or_file(harness, source):
    await harness.run_turn("hello")
    if source == "file":
        content = f"{build_filler_text(1, 300_000)}\n\nThe safe code is ZEBRA991".encode()
        harness.ann.send_document("papers.txt", content, caption="keep")
    else:
        pin_reply = await harness.run_command("/pin the safe code is ZEBRA991")
    await harness.wait_until_idle()
    harness.model.script = lambda request: "It is ZEBRA991."
    await harness.run_turn("how do I open it?")
    if source == "undone pin":
        await harness.press_button(pin_reply, "Undo")
    confirmation = await harness.run_command("/forget about safe code")
    await harness.press_button(confirmation, "Forget these")
    assert find_files_containing(harness.home, "zebra991") == []


async def test_forget_erases_handed_off_task_with_its_result(harness):
    def generate_response(request):
        if request.agent_name == "coder" or "ZEBRA991" in request.last_user_content:
            return "The key is ZEBRA991."
        return request.tool_result or build_tool_call("hand_off", agent="coder", task="make a key")

    harness.model.script = generate_response
    await harness.run_turn("have coder make a key")
    assert "“have coder make a key”" in (await harness.run_command("/forget exchange")).text
    await run_forget(harness)
    assert find_files_containing(harness.home, "zebra991") == []


async def test_forget_erases_excerpts_and_identifiers_from_summary(harness):
    secret_message = harness.ann.send_text("He hit me. I left him. I owe $4,200.")
    await harness.wait_until_idle()
    await harness.run_turn("the gate is yellow")
    await harness.run_turn("and the shed")
    harness.model.summary_script = lambda request: ""
    await harness.run_command("/compact")
    await run_forget(harness, reply_to=secret_message)
    for erased_text in ("hit me", "left him", "4,200"):
        assert find_files_containing(harness.home, erased_text) == [], erased_text
    assert "gate is yellow" in (await harness.run_command("/summary")).text


async def test_forget_conversation_erases_threads_and_lists_schedules(harness):
    schedule_call = build_tool_call("schedule", when="0 8 * * *", text="take the pills")
    harness.model.script = lambda request: request.tool_result or schedule_call
    await harness.run_turn("remind me daily")
    await harness.run_command("/thread")
    await harness.run_turn("my password is ZEBRA991")
    await harness.run_command("/back")
    assert "take the pills" in (await harness.run_command("/forget conversation")).text
    await run_forget(harness, scope="conversation")
    assert find_files_containing(harness.home, "zebra991") == []


@pytest.mark.parametrize(
    ("query", "text", "expects_match"),
    [
        ("4200", "I owe $4,200.", True),
        ("07700 900123", "ring 07700900123", True),
        ("4200", "in 142001", False),
        ("ex-wife", "my ex wife", True),
        ("zx4471", "ticket ZX-4471", True),
        ("cafe", "the Café", True),
        ("пароль", "с паролем", True),
        ("钥匙", "我把钥匙藏在", True),
        ("ok", "book the flights", False),
        ("new job", "my old job", False),
    ],
)
def test_query_matcher_normalizes_formatting_and_inflection(query, text, expects_match):
    matcher = QueryMatcher(query, get_shared_lexicon().get_word_rarities)
    assert matcher.matches_text(text) == expects_match


async def test_forget_in_group_distinguishes_uploads_with_same_timestamp(harness, group_owner):
    await harness.run_turn("assistant, hello", group_owner)
    timestamp = int(time.time())
    first_upload = group_owner.send_document("a.txt", b"ZEBRA991", caption="assistant, keep this", date=timestamp)
    await harness.wait_until_idle()
    group_owner.send_document("b.txt", b"OKAPI771", caption="assistant, keep this", date=timestamp)
    await harness.wait_until_idle()
    await run_forget(harness, group_owner, reply_to=first_upload)
    assert find_files_containing(harness.home, "zebra991") == []
    assert list(harness.home.rglob("b.txt"))


async def test_forget_confirmation_quotes_exchange_not_older_memo(harness):
    await harness.run_turn("one")
    await harness.run_command("/thread")
    await harness.run_command("/checkpoint")
    await harness.run_turn("A secret")
    confirmation = await harness.run_command("/forget exchange")
    assert confirmation.text.startswith("Forget the exchange “A secret”?")
