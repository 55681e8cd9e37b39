"""Questions about contracts and bank statements, in an agent's knowledge directory and in uploads."""

import re

from tests.fakes.model_server import build_tool_call
from tests.harness.images import build_image

KNOWLEDGE_DIRECTORY = "agents/assistant/knowledge"


def build_tool_call_script(tool_call):
    return lambda request: "Done." if request.tool_result else tool_call


def build_statement_csv(month):
    return f"Date,Shop,Paid\n2027-{month:02}-14,MILL,{month}.10\n2027-{month:02}-15,BUS,2\n"


async def add_indexed_document(harness, name, text):
    path = harness.write_file(f"{KNOWLEDGE_DIRECTORY}/{name}", text)
    await harness.app.knowledge.document_store.sync_directory(harness.home / KNOWLEDGE_DIRECTORY)
    return path


async def test_query_table_spans_the_directory_and_the_latest_upload(harness):
    for month in (1, 2):
        harness.write_file(f"{KNOWLEDGE_DIRECTORY}/Bank/2027-{month:02}.csv", build_statement_csv(month))
    corrected_csv = build_statement_csv(3)
    for csv_text in (corrected_csv.replace("3.10", "300"), corrected_csv):
        harness.ann.send_document("March, final.csv", csv_text.encode())
        await harness.wait_until_idle()

    sql = "SELECT sum(Paid) FROM t WHERE Shop = 'mill'"
    for file_selector, expected_total in (
        ("*.csv", "6.3"),
        ("bank", "3.2"),
        ("2027-*", "3.2"),
        ("2027-01, Bank/2027-02.csv, bank/2027-01.csv", "3.2"),
        (["Bank/*", "March, final.csv"], "6.3"),
        ("March, final.csv", "3.1"),
    ):
        harness.model.script = build_tool_call_script(build_tool_call("query_table", file=file_selector, sql=sql))
        request = await harness.run_turn("Groceries?")
        assert f"\n{expected_total}\nQueried" in request.tool_result, file_selector

    missing_file_call = build_tool_call("query_table", file="2027-01.csv, 2027-04.csv", sql=sql)
    harness.model.script = build_tool_call_script(missing_file_call)
    assert "There is no file 2027-04.csv" in (await harness.run_turn("And with April?")).tool_result


async def test_list_files_lists_every_file_when_no_name_matches(harness):
    harness.write_file(f"{KNOWLEDGE_DIRECTORY}/Flat/Tenancy 2026.md", "Two months' notice.")
    harness.write_file(f"{KNOWLEDGE_DIRECTORY}/Bank/statement-2027-01.csv", build_statement_csv(1))
    harness.model.script = build_tool_call_script(build_tool_call("list_files", match="lease"))
    request = await harness.run_turn("What changed between the two leases?")
    assert "use search_documents or list_files" in request.system_prompt
    assert request.tool_result.startswith("None of the 2 files")
    assert "Flat/Tenancy 2026.md" in request.tool_result

    harness.model.script = build_tool_call_script(build_tool_call("list_files", match="statement*2027"))
    assert "Tenancy" not in (await harness.run_turn("And the statements?")).tool_result


async def test_key_value_table_is_not_offered_for_queries(harness):
    harness.ann.send_document("cover.md", b"| Policy | TR-40917 |\n|--|--|\n| Premium | 84 |\n| Excess | 75 |\n")
    await harness.wait_until_idle()
    prompt = harness.model.turn_requests[-1].prompt
    assert "Excess" in prompt
    assert "table t" not in prompt


async def test_forget_ignores_common_terms_and_names_knowledge_files(harness):
    await add_indexed_document(harness, "Bank/letter.md", "Your Quillfeather account is closed.")
    harness.ann.send_document("q.txt", b"Statement for March 2027\nQuillfeather 4.75\nMill 1083.75\n", caption="Here")
    await harness.wait_until_idle()
    for reply in ("£75", "In March 2027.", "It was 1083.75"):
        harness.model.script = lambda request, reply=reply: reply
        await harness.run_turn("And?")

    confirmation = (await harness.run_command("/forget about Quillfeather")).text
    assert "1083.75" in confirmation
    assert "£75" not in confirmation
    assert "March 2027" not in confirmation
    assert "letter.md" in confirmation.partition("until you delete it:")[2]


async def test_send_file_returns_an_image_only_to_its_own_tenant(stopped_harness):
    stopped_harness.model.image_script = lambda request: "A receipt for a Quillfeather washer."
    harness = await stopped_harness.start(model_sees_images=True)
    harness.ann.send_image(build_image())
    await harness.wait_until_idle()
    await harness.run_command("/new")
    harness.model.script = build_tool_call_script(build_tool_call("search_memory", query="Quillfeather receipt"))
    search_result = (await harness.run_turn("Find the receipt")).tool_result
    message_reference = re.search(r"#\d+(?= .*Quillfeather washer)", search_result)[0]

    harness.model.script = build_tool_call_script(build_tool_call("send_file", name=message_reference))
    assert "has no photo" in (await harness.run_turn("Send it", harness.bob)).tool_result
    await harness.run_turn("Send it")
    (file_message,) = [message for message in harness.ann.received_messages if message.filename]
    assert file_message.filename.endswith(".jpg")
    assert file_message.file_bytes.startswith(b"\xff\xd8")


async def test_model_is_notified_once_when_an_injected_file_is_deleted(harness):
    path = await add_indexed_document(harness, "Travel cover.md", "The excess is £75.")
    assert "removed" not in (await harness.run_turn("What does the travel cover say?")).prompt
    path.unlink()
    for question in ("And the excess?", "Sure?"):
        assert (await harness.run_turn(question)).prompt.count("Travel cover.md has been removed") == 1


async def test_retrieved_chunk_is_labeled_as_separate_from_the_upload(harness):
    await add_indexed_document(harness, "policy.md", "Quillfeather cancellation costs a fee of £35.")
    harness.ann.send_document("gym.txt", b"Give 60 days' notice.", caption="Is there a Quillfeather cancellation fee?")
    await harness.wait_until_idle()
    assert "£35" in harness.model.turn_requests[-1].last_user_content.partition("not from what is sent now")[2]


async def test_non_ascii_csv_is_sent_with_a_byte_order_mark_for_excel(harness):
    for tool_call in (
        build_tool_call("write_file", name="q1.csv", text="Shop,Spent (£)\nCafé,3\n"),
        build_tool_call("write_file", name="q1.csv", old="Shop", text="Place"),
        build_tool_call("send_file", name="q1.csv"),
    ):
        harness.model.script = build_tool_call_script(tool_call)
        await harness.run_turn("Go on")
    received_files = [message.file_bytes for message in harness.ann.received_messages if message.filename]
    assert received_files == ["Place,Spent (£)\nCafé,3\n".encode("utf-8-sig")]
