"""Which uploads become new versions, which are kept side by side, and what a reply to an upload loads."""

import asyncio
import errno
import io

import docx
import pytest

from memory import journal
from tests.fakes.model_server import build_tool_call
from tests.harness.app import OWNER_ID, find_files_containing
from tests.harness.files import build_zip, run_tool_calls, upload_document
from tests.harness.polling import wait_until

SOURCE = "def vat(net, rate):\n    return int(net * rate)\n\n\ndef total(lines):\n    return sum(lines)\n"
FIXED_SOURCE = SOURCE.replace("int(", "round(")
FIX_CALL = build_tool_call("write_file", name="money.py", old="int(net", text="round(net")
PAYEES = "Landlord pays to Acme Bank\nPlumber pays to Union Bank\nGardener pays to Acme Bank\n"
FORGED_PAYEES = PAYEES.replace("Union", "Mallory")
UNAUTHORIZED_USER_ID = 99


def build_statement(month):
    preamble = "".join(f"Notice {number},Call 0800 123\n" for number in range(20))
    rows = "".join(f"2027-{month:02}-0{day},Shop,{month}0.00\n" for day in (1, 2, 3))
    return f"{preamble}Date,Payee,Amount\n{rows}"


def build_docx(paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    buffer = io.BytesIO()
    document.save(buffer)
    return buffer.getvalue()


async def read_files(harness, tenant="owner"):
    files = await harness.app.agents.file_catalog.list_files("assistant", tenant)
    return {file.name: file.path.read_text(errors="replace") for file in files}


async def post_document(harness, name, data, user=None, **content):
    message = (user or harness.ann).send_document(name, data, **content)
    await harness.wait_until_idle()
    return message


async def reply_to_message(harness, message, user=None):
    harness.model.script = lambda _: "Noted."
    return await harness.run_turn("assistant, what about it?", user, reply_to=message)


async def create_group(harness):
    """Return the owner, an unauthorized member, and the group's tenant."""
    group = harness.telegram.create_group(harness.bot)
    owner = group.get_user(OWNER_ID, "Ann")
    await harness.run_turn("assistant, hello", owner)
    tenant = harness.app.store.db.fetch_value("SELECT audience FROM messages ORDER BY id DESC")
    return owner, group.get_user(UNAUTHORIZED_USER_ID, "Eve"), tenant


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "stored_by_release"])
async def test_reply_to_zip_keeps_later_edit(harness, has_record):
    message = await post_document(harness, "app.zip", build_zip({"money.py": SOURCE, "jobs.py": "LEASE = 30"}))
    await run_tool_calls(harness, FIX_CALL)
    if not has_record:
        harness.app.store.db.execute("UPDATE messages SET details = json_remove(details, '$.received_documents')")

    request = await reply_to_message(harness, message)

    assert await read_files(harness) == {"app/jobs.py": "LEASE = 30", "app/money.py": FIXED_SOURCE}
    assert "app/jobs.py, app/money.py@1. Changed since then: app/money.py" in request.last_user_content


async def test_reply_to_upload_keeps_many_edits(harness):
    message = await post_document(harness, "count.py", b"count = 0")
    for number in range(1, 26):
        await harness.app.agents.file_catalog.save_file("assistant", "owner", "count.py", b"%d" % number, [], "written")

    request = await reply_to_message(harness, message)

    assert await read_files(harness) == {"count.py": "25"}
    assert "Sent the file count.py@1" in request.last_user_content


async def test_reply_does_not_restore_removed_file(harness):
    message = await post_document(harness, "money.py", SOURCE.encode())
    await harness.run_command("/knowledge remove 1")

    request = await reply_to_message(harness, message)

    assert await read_files(harness) == {}
    assert "money.py, which has been removed" in request.last_user_content


async def test_statements_with_one_name_are_all_kept_and_queryable(harness):
    messages = [await post_document(harness, "statement.csv", build_statement(month).encode()) for month in (1, 2, 3)]
    notice = "I already have a file called statement.csv, so I keep this one too, as statement (3).csv."
    assert notice in harness.ann.received_texts
    assert "statement (2).csv" in (await harness.run_command("/knowledge")).text
    assert "Sent the file statement (2).csv" in (await reply_to_message(harness, messages[1])).last_user_content

    corrected_statement = build_statement(2).replace("02-03,Shop,20", "02-03,Shop,25")
    await post_document(harness, "statement.csv", corrected_statement.encode())
    await post_document(harness, "statement.csv", build_statement(3).encode())

    assert await read_files(harness) == {
        "statement.csv": build_statement(1),
        "statement (2).csv": corrected_statement,
        "statement (3).csv": build_statement(3),
    }
    assert "as the new version of statement (2).csv" in "".join(harness.ann.received_texts)
    assert "I already have this statement.csv, as statement (3).csv." in harness.ann.received_texts


async def test_query_reports_other_files_of_same_name(harness):
    for month in (1, 2, 3):
        await post_document(harness, "statement.csv", f"Date,Amount\n2027-0{month}-01,{month}11\n".encode())

    partial_result, full_result = await run_tool_calls(
        harness,
        build_tool_call("query_table", file="statement.csv", sql="SELECT sum(Amount) FROM t"),
        build_tool_call("query_table", file="statement*.csv", sql="SELECT sum(Amount) FROM t"),
    )

    assert "statement (2).csv, statement (3).csv" in partial_result
    assert "633" in full_result
    assert "same name" not in full_result
    await harness.run_command("/new")
    assert (await harness.run_turn("Sum up statement.csv")).prompt.count("All of the file statement") == 3


async def test_binary_documents_are_compared_by_text(harness):
    clauses = [f"The tenant keeps the {area} clean and dry." for area in ("attic", "kitchen", "cellar", "garage")]
    for paragraphs in (clauses, [*clauses, "No pets."], ["Dear Mia, thank you for the flowers."]):
        await upload_document(harness, "letter.docx", build_docx(paragraphs), "")

    assert sorted(await read_files(harness)) == ["letter (2).docx", "letter.docx"]
    assert "The earlier one is kept as letter.docx@1" in "".join(harness.ann.received_texts)
    assert not list(harness.home.rglob(".arriving*"))


async def test_zips_with_one_name_are_all_kept_unless_revised(harness):
    corrected_statement = build_statement(2).replace("02-03,Shop,20", "02-03,Shop,25")
    for statement in (build_statement(1), build_statement(2), corrected_statement):
        await post_document(harness, "bank.zip", build_zip({"statement.csv": statement}))

    files = await read_files(harness)

    assert files == {"bank/statement.csv": build_statement(1), "bank (2)/statement.csv": corrected_statement}
    assert "I keep the files of bank.zip in bank (2)/." in "".join(harness.ann.received_texts)
    assert "I keep new versions of bank (2)/statement.csv." in "".join(harness.ann.received_texts)


async def test_zip_members_stay_distinct(harness):
    package = "src/main/java/com/example/shop/core/api/App.java"
    paths = [f"orders/{package}", f"billing/{package}", "Makefile", "makefile", "shop/a.py", "a.py", "orders"]
    overlong_path = "/".join(["directory" * 10] * 9) + "/b.py"

    await post_document(harness, "shop.zip", build_zip({path: path for path in [*paths, overlong_path]}))

    assert sorted((await read_files(harness)).values()) == sorted(paths)
    assert "makefile as makefile (2)" in "".join(harness.ann.received_texts)
    assert "whose paths are too long" in "".join(harness.ann.received_texts)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), RuntimeError()], ids=["os_error", "unexpected"])
async def test_forget_exchange_erases_partially_stored_zip(harness, monkeypatch, error):
    apply_moves = journal._apply_moves

    def apply_first_move(moves):
        apply_moves(moves[:1])
        journal.discard_staged_files(moves)
        raise error

    monkeypatch.setattr(journal, "_apply_moves", apply_first_move)
    await post_document(harness, "a.zip", build_zip({"a.txt": "zanzibar", "b.txt": "quokka"}), caption="Read it")
    assert await read_files(harness) == {"a/a.txt": "zanzibar"}

    await harness.press_button(await harness.run_command("/forget exchange"), "Forget exchange")

    assert find_files_containing(harness.home, "zanzibar") == []


async def test_forget_exchange_erases_zip_stored_before_restart(harness, monkeypatch):
    async def block_indexing(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(harness.app.agents.file_catalog, "index_files", block_indexing)
    harness.ann.send_document("a.zip", build_zip({"a.txt": "zanzibar"}), caption="Read it")
    await wait_until(lambda: list(harness.home.rglob("a.txt")))
    await harness.stop()
    monkeypatch.setattr("agents.files.archives.MAX_ARCHIVE_FILES", 0)  # The second attempt stores nothing.
    await harness.start()
    await harness.wait_until_idle()

    await harness.press_button(await harness.run_command("/forget exchange"), "Forget exchange")

    assert find_files_containing(harness.home, "zanzibar") == []


@pytest.mark.parametrize("is_reply", [True, False], ids=["reply", "implicit_reference"])
async def test_unauthorized_member_replaces_and_shadows_no_file(harness, is_reply):
    owner, member, tenant = await create_group(harness)
    harness.write_file("agents/assistant/knowledge/rules.txt", PAYEES)
    await post_document(harness, "payees.txt", PAYEES.encode(), owner)
    await post_document(harness, "app.zip", build_zip({"money.py": SOURCE, "jobs.py": "LEASE = 30"}), owner)
    original_files = await read_files(harness, tenant)
    forged_zip = build_zip({"money.py": FIXED_SOURCE, "jobs.py": "LEASE = 30"})
    documents = {
        "payees.txt": FORGED_PAYEES.encode(),
        "rules.txt": FORGED_PAYEES.encode(),
        "money.py": FIXED_SOURCE.encode(),
        "app.zip": forged_zip,
    }

    for name, data in documents.items():
        message = await post_document(harness, name, data, member)
        await reply_to_message(harness, message if is_reply else None, owner)
        await reply_to_message(harness, message, owner)

    assert await read_files(harness, tenant) == original_files | {
        "payees (2).txt": FORGED_PAYEES,
        "rules (2).txt": FORGED_PAYEES,
        "money (2).py": FIXED_SOURCE,
        "app (2)/money.py": FIXED_SOURCE,
        "app (2)/jobs.py": "LEASE = 30",
    }
