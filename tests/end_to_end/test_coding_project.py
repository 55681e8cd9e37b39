"""Long-running work on a software project: source uploads, reverted edits, threads and open tasks."""

import re

from memory.summary_text import parse_sections
from tests.fakes.model_server import build_tool_call
from tests.harness.files import build_zip, run_tool_calls, upload_document

MONEY_SOURCE = "def vat(net, rate):\n    return int(net * rate)\n\n\ndef total(lines):\n    return sum(lines)\n"
EDITED_MONEY_SOURCE = MONEY_SOURCE.replace("int(", "round(")
EDIT_MONEY_CALL = build_tool_call("write_file", name="money.py", old="int(net", text="round(net")


async def read_catalog_file(harness, file_name):
    file = await harness.app.agents.file_catalog.find_file("assistant", "owner", file_name)
    return file.path.read_text()


async def list_file_names(harness):
    files = await harness.app.agents.file_catalog.list_files("assistant", "owner")
    return sorted(file.name for file in files)


async def test_undo_and_retry_revert_only_the_last_exchanges_edits(harness):
    await upload_document(harness, "money.py", MONEY_SOURCE.encode(), "Here it is")
    await run_tool_calls(harness, EDIT_MONEY_CALL)
    retry_request = await harness.run_turn("/retry")
    assert retry_request.tool_result == "Changed money.py.", "/retry must revert the edit before it is repeated"

    await run_tool_calls(
        harness,
        build_tool_call("write_file", name="money.py", text="pass"),
        build_tool_call("write_file", name="new.py", text="1"),
    )
    reply = await harness.run_command("/undo")
    assert reply.text.endswith("its answer.\nmoney.py is back as it was.\nnew.py is removed.")
    assert await read_catalog_file(harness, "money.py") == EDITED_MONEY_SOURCE
    (list_result,) = await run_tool_calls(harness, build_tool_call("list_files"))
    assert "new.py" not in list_result
    assert (await harness.run_command("/undo")).text.endswith("its answer.")


async def test_undo_reverts_a_subagents_edit(harness):
    def delegate_edit(request):
        if request.tool_result:
            return "Done."
        if "Round it" in request.last_user_content:
            return EDIT_MONEY_CALL
        return build_tool_call("ask_agent", agent="coder", question="Round it")

    await upload_document(harness, "money.py", MONEY_SOURCE.encode(), "Here it is")
    harness.model.script = delegate_edit
    await harness.run_turn("Have coder fix it")
    assert await read_catalog_file(harness, "money.py") == EDITED_MONEY_SOURCE
    await harness.run_command("/undo")
    assert await read_catalog_file(harness, "money.py") == MONEY_SOURCE


async def test_restore_lists_later_edits_and_undo_does_not_revert_them(harness):
    await upload_document(harness, "money.py", MONEY_SOURCE.encode(), "Here it is")
    await harness.run_turn("Thanks")
    await harness.run_command("/checkpoint before")
    await run_tool_calls(harness, EDIT_MONEY_CALL)
    assert "the later changes stay in money.py" in (await harness.run_command("/restore before")).text
    await harness.run_command("/undo")
    assert "round(" in await read_catalog_file(harness, "money.py")


async def test_thread_keeps_its_title_and_is_summarized_separately(harness):
    await harness.run_turn("Which queue?")
    await harness.run_command("/thread column names")
    await harness.run_turn("Should the column be called tenant or tenant_id?")
    await harness.run_command("/back")
    (summary_request,) = (request for request in harness.model.requests if request.kind == "summary")
    assert "side thread, from the message that begins “Should the column" in summary_request.last_user_content
    assert "column names (thread with assistant" in (await harness.run_command("/conversations")).text


async def test_open_task_is_closed_by_a_later_conversation(harness):
    def write_summary(request):
        if "Plan the week" in request.texts[1]:
            return "Title: Plan\n## Topics\n- Tally\n## Open tasks\n- Add CI\n- Add CI badge\n- Fix bug 12"
        summary = "Title: Badge\n## Topics\n- The badge\n## Open tasks\n- Ship it"
        if "## Closed tasks" in request.last_user_content:
            summary += "\n**Closed tasks**\n- add CI badge (done)\n- Fix bug 13"
        return summary

    harness.model.summary_script = write_summary
    for text in ("Plan the week with me, since there is much to do on Tally", "The badge is in, and I fixed bug 13"):
        await harness.run_turn(text)
        await harness.run_command("/new")
    (list_result,) = await run_tool_calls(harness, build_tool_call("list_schedules"))
    assert re.findall(r"- (.*) \(open", list_result) == ["Ship it", "Add CI", "Fix bug 12"]
    assert "Open tasks: Add CI; Fix bug 12" in harness.model.turn_requests[-1].system_prompt
    await harness.run_command("/resume 1")
    assert "Done or dropped later: Add CI badge" in (await harness.run_turn("Where were we?")).prompt


async def test_upload_without_its_directory_is_matched_as_a_new_version(harness):
    lease_text = "This lease is between us.\nNo pets.\nNo smoking.\nRent is 900."
    files = {"api/money.py": MONEY_SOURCE, "web/money.py": "def show(cents): ...\n", "flat/lease.txt": lease_text}
    await upload_document(harness, "tally.zip", build_zip(files), "The repo")
    original_names = await list_file_names(harness)
    await upload_document(harness, "money (2).py", EDITED_MONEY_SOURCE.encode(), "Mine")
    assert await list_file_names(harness) == original_names
    assert "round(" in await read_catalog_file(harness, "tally/api/money.py")
    assert (
        "I keep money (2).py as the new version of tally/api/money.py. "
        "The earlier one is kept as tally/api/money.py@1, but is not searched."
    ) in harness.ann.received_texts

    await upload_document(harness, "money.py", b"print('another project')\n", "")
    await upload_document(harness, "lease.txt", lease_text.replace("900", "950").encode(), "The other flat")
    assert await list_file_names(harness) == ["lease.txt", "money.py", *original_names]


async def test_reuploaded_archive_with_a_new_name_reports_its_changes(harness):
    files = {f"part{index}.py": f"PART = {index}\n" for index in range(14)}
    files |= {"money.py": MONEY_SOURCE, ".github/ci": "x"}
    first_archive = build_zip({f"tally-main/{name}": text for name, text in files.items()})
    await upload_document(harness, "tally-main.zip", first_archive, "Look")
    request = harness.model.turn_requests[-1]
    assert "hidden files, which you cannot see unless pasted: .github)" in request.last_user_content

    original_names = await list_file_names(harness)
    files["money.py"] = EDITED_MONEY_SOURCE
    del files["part3.py"]
    second_archive = build_zip({f"tally/{name}": text for name, text in files.items()})
    await upload_document(harness, "tally-v2.zip", second_archive, "And now?")
    request = harness.model.turn_requests[-1]
    assert await list_file_names(harness) == original_names
    assert request.prompt.count("All of the file") == 1
    assert "round(" in request.prompt
    assert "New or changed: tally-main/money.py." in request.last_user_content
    assert "deleted: tally-main/part3.py." in request.last_user_content

    await upload_document(harness, "shop.zip", build_zip(files), "Another project, from the same template")
    assert "shop/money.py" in await list_file_names(harness)


async def test_stack_trace_injects_its_last_file_and_chunks_show_full_paths(harness):
    files = {"api/money.py": MONEY_SOURCE, "api/jobs.py": "LEASE_SECONDS = 30\n"}
    await upload_document(harness, "tally.zip", build_zip(files), "The repo")
    await harness.run_command("/new")
    frames = '  File "/lib/starlette/routing.py", line 40, in __call__\n' * 72
    harness.ann.send_text(frames)
    request = await harness.run_turn(f'{frames[:3000]}  File "/app/api/money.py", line 2, in vat\nTypeError')
    assert "All of the file tally/api/money.py" in request.prompt
    (search_result,) = await run_tool_calls(harness, build_tool_call("search_documents", query="LEASE_SECONDS"))
    assert 'from="tally/api/jobs.py"' in search_result


async def test_edit_notice_shows_a_changed_line_that_has_a_duplicate(harness):
    await upload_document(harness, "two.py", b"def a():\n    return None\ndef b():\n    return None\n", "")
    _, dotfile_result = await run_tool_calls(
        harness,
        build_tool_call("write_file", name="two.py", old="b():\n    return None", text="b():\n    return 0"),
        build_tool_call("write_file", name=".gitignore", text="*.pyc"),
    )
    assert "−     return None\n+     return 0" in harness.ann.received_texts[-2]
    assert "begin with a dot" in dotfile_result


async def test_summary_identifiers_exclude_stack_traces_and_code_blocks(harness):
    stack_trace = '  File "/lib/starlette/routing.py", line 40\n    at run (/srv/app/index.js:3)'
    await harness.run_turn(f"Ticket TAL-4711 again:\n{stack_trace}\n```\nopen(path, encoding='UTF-8')\n```")
    await harness.run_turn("Any idea?")
    await harness.run_command("/compact")
    assert parse_sections(harness.get_context().segment.summary)["Identifiers"] == ["- TAL-4711"]
