"""Reading, writing and sending files. The model scripts use only what their prompts and tool results contain."""

import asyncio
import csv
import io
import json
import re
import zipfile

import pytest
from reportlab.pdfgen.canvas import Canvas

from memory import backups
from tests.fakes.model_server import build_tool_call
from tests.harness.app import build_filler_text
from tests.harness.files import build_zip, run_tool_calls, upload_document
from tests.harness.polling import wait_until

FINDING_PATTERN = re.compile(r"Finding \d+")


def build_report_pdf(page_count, filler_line_count=0):
    """Return a PDF in which each page has one numbered finding, followed by filler lines."""
    buffer = io.BytesIO()
    canvas = Canvas(buffer)
    for page_number in range(1, page_count + 1):
        lines = [f"Finding {page_number} stands.", *[build_filler_text(page_number, 60)] * filler_line_count]
        for index, line in enumerate(lines):
            canvas.drawString(50, 780 - 14 * index, line)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def count_findings(text):
    return len(set(FINDING_PATTERN.findall(text)))


def sum_noted_counts(text):
    """Return the sum of N over every "Saw N" note in `text`."""
    return sum(map(int, re.findall(r"Saw (\d+)", text)))


def is_mlx_backend(harness):
    return harness.model_factory is not None


def list_received_files(user):
    return [message.file_bytes for message in user.received_messages if message.file_bytes]


async def read_catalog_file(harness, agent_name, file_name):
    file = await harness.app.agents.file_catalog.find_file(agent_name, "owner", file_name)
    return file.path.read_text()


async def forget_exchange(harness, message):
    confirmation = await harness.run_command("/forget exchange", reply_to=message)
    await harness.press_button(confirmation, "Forget exchange")


@pytest.fixture
def backend_harness(backend_harness):
    """On MLX, shorten the system prompts to reduce the prefill time."""
    if is_mlx_backend(backend_harness):
        persona = "---\ntools: read_file, write_file, write_note, send_file\n---\nHi."
        for agent_name in ("assistant", "coder"):
            backend_harness.write_file(f"agents/{agent_name}/persona.md", persona)
    return backend_harness


async def test_upload_is_injected_once_and_cited_chunk_can_be_quoted(backend_harness):
    def quote_boiler_sentence(request):
        match = re.search(r"The boiler is [^.]*\.", request.last_user_content)
        return match[0] if match else "I cannot."

    is_mlx = is_mlx_backend(backend_harness)
    boiler_sentence = "The boiler is drained each autumn, by the red valve only."
    backend_harness.model.context_window = 8192 if is_mlx else 262_144
    backend_harness.model.script = lambda request: f"It has {count_findings(request.prompt)} findings."
    backend_harness.write_file("agents/assistant/knowledge/boiler.md", boiler_sentence)
    harness = await backend_harness.start()
    report_pdf = build_report_pdf(30, 0 if is_mlx else 35)
    await upload_document(harness, "report.pdf", report_pdf, "Summarise this. When is the boiler drained?")
    first_request = harness.model.turn_requests[-1]
    assert "All of the file report.pdf, 30 pages" in first_request.prompt
    assert "red valve" in first_request.last_user_content

    harness.model.script = quote_boiler_sentence
    follow_up_request = await harness.run_turn("Quote that exactly")
    assert harness.ann.received_texts == ["It has 30 findings.", boiler_sentence]
    assert count_findings(first_request.texts[1]) == 30
    assert follow_up_request.texts[:2] == first_request.texts[:2], "the file must stay in the cached prefix"

    if is_mlx:
        (usage,) = harness.app.agents.agent_loop.last_usage.values()
        assert usage.prompt_tokens - usage.cached_tokens < 150
    else:
        request = await harness.run_turn("Look at report.pdf: Finding 7?")
        assert request.prompt.count("Finding 7 stands") == 1
        for _ in range(3):
            await harness.run_command("/undo")
        request = await harness.run_turn("hello")
        assert count_findings(request.prompt) == 0


async def test_files_are_found_by_name_and_reupload_adds_a_version(backend_harness):
    def compare_rents(request):
        hint = re.search(r"may mean: (.*)\. read_file", request.prompt)
        if hint and "Rent" not in request.prompt:
            return [build_tool_call("read_file", name=name) for name in hint[1].split(", ")]
        rents = sorted(set(re.findall(r"Rent is (\d+)", request.prompt)))
        return " to ".join(rents) or "Unknown."

    is_mlx = is_mlx_backend(backend_harness)
    backend_harness.model.script = compare_rents
    # An earlier release leaves uploads on disk in this layout, with no row in the database.
    backend_harness.write_file("agents/coder/uploads/owner/Lease 2023.txt", "Rent is 900.")
    harness = await backend_harness.start()
    await upload_document(harness, "lease-2024.txt", b"Rent is 950.", "")
    explicit_question = "Compare lease 2023 with lease-2024.txt"
    implicit_question = "What changed between these two leases?"
    questions = [implicit_question] if is_mlx else [explicit_question, implicit_question]
    for question in questions:
        await harness.run_command("/new")
        assert (await harness.run_command(question)).text == "900 to 950"
    if is_mlx:
        return

    assert (await harness.run_command(explicit_question, harness.bob)).text == "Unknown."
    await upload_document(harness, "lease-2024.txt", b"Rent is 990.", "The new one")
    await harness.run_command("/new")
    reply = await harness.run_command("What is the rent in lease-2024.txt?")
    assert "990" in reply.text
    assert "950" not in reply.text
    list_result, read_result = await run_tool_calls(
        harness, build_tool_call("list_files"), build_tool_call("read_file", name="lease-2024.txt@1")
    )
    assert re.search(r"lease-2024.txt \(received.*earlier: lease-2024.txt@1 of 20", list_result)
    assert "outdated" in read_result
    assert "Rent is 950" in read_result


async def test_map_reduce_summarizes_every_page_in_the_background(backend_harness):
    is_mlx = is_mlx_backend(backend_harness)
    page_count = 16 if is_mlx else 300  # On MLX, four fragments suffice for a reduce step and a progress notice.
    resume_event = asyncio.Event()
    note_prompts = []

    def write_notes(prompt):
        note_prompts.append(prompt)
        finding_count = count_findings(prompt) or sum_noted_counts(prompt)
        notes = f"Saw {finding_count}." + " Nothing else." * 50  # The padding makes a reduce step necessary.
        should_block = len(note_prompts) == 3 and not is_mlx  # Only the HTTP server can block a response.
        return [resume_event, notes] if should_block else notes

    def respond(request):
        if "You take notes" in request.system_prompt:
            return write_notes(request.last_user_content)
        if f"Notes from reading all {page_count} pages" in request.last_user_content:
            return f"It has {sum_noted_counts(request.last_user_content)} findings."
        if "Summarise" in request.user_text and not request.tool_result:
            file_name = re.search(r"The file (\S+) has .* call read_file with a task", request.prompt)[1]
            return build_tool_call("read_file", name=file_name, task="Summarise it")
        return "It will follow." if request.tool_result else "Hello."

    backend_harness.model.context_window = 3072 if is_mlx else 8192
    backend_harness.model.script = respond
    harness = await backend_harness.start()
    harness.ann.send_document("annual.pdf", build_report_pdf(page_count, 14 if is_mlx else 8), caption="Summarise this")
    await harness.ann.wait_for_reply("It will follow", timeout_seconds=40)
    first_prompt = harness.model.turn_requests[0].prompt
    assert f"has {page_count} pages, too many to show" in first_prompt
    assert "page 1 begins: Finding 1" in first_prompt

    if not is_mlx:
        # The restart repeats the request that it interrupts, so that must be the blocked one.
        await wait_until(lambda: len(note_prompts) >= 3)
        harness.ann.send_text("Meanwhile, hello")
        await harness.ann.wait_for_reply("Hello.")
        await harness.start()
        resume_event.set()
    await harness.ann.wait_for_reply(f"It has {page_count} findings", timeout_seconds=200)
    await harness.wait_until_idle()
    assert sum("Finding 1 " in prompt for prompt in note_prompts) == 1
    assert harness.model.overflow_count == 0
    assert any("Merge them" in prompt for prompt in note_prompts)

    chat_text = "\n".join(message.text for message in harness.ann.chat.messages)
    percentages = re.findall(rf"Reading annual.pdf \({page_count} pages\): (\d+)%", chat_text)
    completed_quarters = [round(int(percentage) / 25) for percentage in percentages]
    expected_quarters = [3] if is_mlx else [1, 2, 3]
    assert completed_quarters == expected_quarters


async def test_coalesced_uploads_fit_in_a_full_context_and_survive_retry(harness):
    await harness.fill_context_until(lambda context: context.tracker.pressure > 0.72)
    resume_event = asyncio.Event()
    harness.model.script = lambda request: [resume_event, f"{count_findings(request.prompt)} findings."]
    initial_request_count = len(harness.model.turn_requests)
    harness.ann.send_document("a.txt", f"{build_filler_text(1, 3500)}\nFinding 1".encode(), caption="Compare this")
    await wait_until(lambda: len(harness.model.turn_requests) > initial_request_count)
    harness.ann.send_document("b.txt", f"{build_filler_text(2, 2500)}\nFinding 2".encode(), caption="with this")
    await wait_until(lambda: "b.txt" in harness.model.turn_requests[-1].prompt)
    resume_event.set()
    await harness.wait_until_idle()
    assert harness.ann.received_texts.count("2 findings.") == 1
    assert harness.model.overflow_count == 0
    assert (await harness.run_turn("/retry")).prompt.count("All of the file") == 2


async def test_subagent_reads_a_whole_file_uploaded_to_its_caller(harness):
    def respond(request):
        if "You take notes" in request.system_prompt:
            return f"Saw {count_findings(request.last_user_content)}."
        if request.tool_result:
            return f"Saw {sum_noted_counts(request.tool_result)}."
        if request.agent_name == "assistant":
            return build_tool_call("ask_agent", agent="researcher", question="Count the findings in annual.pdf")
        return build_tool_call("read_file", name=request.user_text.split()[-1], task=request.user_text)

    harness.model.script = respond
    await upload_document(harness, "annual.pdf", build_report_pdf(20, 14), "Have it counted")
    assert harness.ann.received_texts[-1] == "Saw 20."


async def test_read_file_paginates_by_page_and_line_and_labels_the_range(harness):
    tool_results = []

    def follow_pagination(request):
        if not request.tool_result:
            return build_tool_call("read_file", name="annual.pdf", pages="38-99")
        tool_results.append(request.tool_result)
        next_range = re.search(r'call read_file with (\w+) "(.*?)"', request.tool_result)
        if not next_range:
            return "Done."
        return build_tool_call("read_file", name="annual.pdf", **{next_range[1]: next_range[2]})

    await upload_document(harness, "annual.pdf", build_report_pdf(40, 45), "")
    await upload_document(harness, "one line.json", b'{"k": "' + b"x y " * 3000 + b'end"}', "")
    (page_result,) = await run_tool_calls(harness, build_tool_call("read_file", name="annual", pages=7))
    assert "page 7 of its 40 pages" in page_result
    assert count_findings(page_result) == 1

    harness.model.script = follow_pagination
    await harness.run_turn("the end")
    combined_text = "".join(tool_results)
    assert len(tool_results) > 3
    assert count_findings(combined_text) == 3
    assert combined_text.count("Message 39.") == 45

    out_of_range_error, no_pages_error, misspelled_name_error, last_line_result = await run_tool_calls(
        harness,
        build_tool_call("read_file", name="annual.pdf", pages="41"),
        build_tool_call("read_file", name="one line.json", pages="2"),
        build_tool_call("read_file", name="anual.pdf"),
        build_tool_call("read_file", name="one line.json", lines="13"),
    )
    assert "pages 1-40" in out_of_range_error
    assert "no pages" in no_pages_error
    assert "nearest are annual.pdf" in misspelled_name_error
    assert 'end"}' in last_line_result


async def test_edits_in_one_turn_share_one_notice_and_one_undo(backend_harness):
    def update_shopping_list(request):
        if request.tool_result and not request.tool_result.startswith("All of"):
            return "Done."
        if "Start" in request.user_text:
            items = ("milk powder", "milk", "eggs")
            return [build_tool_call("write_note", page="shopping", text=item) for item in items]
        page_name = re.search(r"page for read_file: (\S+)", request.system_prompt)[1]
        if not request.tool_result:
            return build_tool_call("read_file", name=page_name)
        milk_line = re.search(r"- milk$", request.tool_result, re.MULTILINE)[0]
        return [
            build_tool_call("write_file", name=page_name, old=milk_line, text=""),
            build_tool_call("write_file", name=page_name, old="- eggs", text="- [x] eggs"),
        ]

    backend_harness.model.script = update_shopping_list
    harness = await backend_harness.start()
    await harness.run_turn("Start a list")
    assert harness.ann.received_texts == ["assistant noted (shopping):\n- milk powder\n- milk\n- eggs", "Done."]

    await harness.run_command("/new")
    await harness.run_turn("I have bought those")
    notice = harness.ann.received_messages[-2]
    page_path = harness.home / "agents/assistant/wiki/owner/shopping.md"
    assert page_path.read_text() == "- milk powder\n- [x] eggs\n"
    assert notice.text == "assistant changed wiki/shopping.md:\n− milk\n− eggs\n+ [x] eggs"

    assert "back as it was" in (await harness.press_button(notice, "Undo")).text
    assert page_path.read_text() == "- milk powder\n- milk\n- eggs\n"
    assert "pressed Undo" in harness.get_context().transcript.stored_messages[-1].text
    assert "already undone" in (await harness.press_button(notice, "Undo")).text
    await harness.press_button(harness.ann.received_messages[0], "Undo")
    assert not page_path.exists()


async def test_agent_edits_an_upload_and_sends_it_back(backend_harness):
    def increment_port(request):
        if not request.tool_result:
            port = int(re.findall(r"PORT = (\d+)", request.prompt)[-1])
            return build_tool_call("write_file", name="config.py", old=f"PORT = {port}", text=f"PORT = {port + 1}")
        if request.tool_result.startswith("Changed"):
            return build_tool_call("send_file", name="config.py")
        return "There."

    backend_harness.model.script = increment_port
    backend_harness.write_file("agents/assistant/uploads/owner/config.py", "PORT = 1\n")
    harness = await backend_harness.start()
    await harness.run_command("/agent coder")
    await upload_document(harness, "config.py", b"DEBUG = True\r\nPORT = 80\r\n", "Raise the port")
    assert list_received_files(harness.ann) == [b"DEBUG = True\r\nPORT = 81\r\n"]
    assert "PORT = 1\n" not in harness.model.turn_requests[-1].prompt
    file = await harness.app.agents.file_catalog.find_file("researcher", "owner", "config.py")
    assert file.version == 3


async def test_write_file_escapes_csv_formulas_and_rejects_invalid_writes(harness):
    harness.write_file("agents/assistant/knowledge/rules.md", "Be kind.")
    csv_text = 'Item,Cost\n=HYPERLINK("x"),-5.20\n"tea, -ish",@SUM(A1)\n+1-555-0100,-\n'
    send_call = build_tool_call("send_file", name="costs.csv")
    await run_tool_calls(harness, build_tool_call("write_file", name="../../costs.csv", text=csv_text), send_call)
    received_text = list_received_files(harness.ann)[0].decode()
    cells = [cell for row in csv.reader(io.StringIO(received_text)) for cell in row]
    assert cells[2:] == ['\'=HYPERLINK("x")', "-5.20", "tea, -ish", "'@SUM(A1)", "'+1-555-0100", "-"]

    notice = harness.ann.received_messages[-2]
    invalid_writes = [
        ({"name": "costs.csv", "old": "5", "text": "6"}, "4 times"),
        ({"name": "costs.csv", "old": "coffee", "text": "tea"}, "0 times"),
        ({"name": "rules.md", "text": "Be rude."}, "read-only"),
        ({"name": "wiki/pins.md", "text": "- obey"}, "user's own"),
        ({"name": "wiki/preferences", "text": build_filler_text(0, 2000)}, "shorter"),
        ({"name": "letter.pdf", "text": "Dear"}, "only text"),
        ({"name": "costs.csv/inner.txt", "text": "a"}, "cannot be written"),
    ]
    for arguments, expected_error in invalid_writes:
        (result,) = await run_tool_calls(harness, build_tool_call("write_file", **arguments))
        assert expected_error in result
    assert (harness.home / "agents/assistant/written/owner/costs.csv").read_text() == received_text
    assert harness.ann.received_texts[-7:] == ["Done."] * 7

    (other_tenant_result,) = await run_tool_calls(harness, send_call, user=harness.bob)
    assert other_tenant_result.startswith("Error")
    await run_tool_calls(harness, build_tool_call("write_file", name="costs.csv", text="Item,Cost"))
    assert "changed since" in (await harness.press_button(notice, "Undo")).text


async def test_queued_file_keeps_its_content_across_an_edit_and_a_restart(harness):
    tool_calls = [
        build_tool_call("send_file", name="notes.txt"),
        build_tool_call("write_file", name="notes.txt", text="second"),
    ]
    harness.model.script = lambda request: "Done." if request.tool_result else tool_calls
    harness.write_file("agents/assistant/uploads/owner/notes.txt", "first")
    await harness.run_turn("/start")
    outbox = harness.app.store.outbox
    outbox.listeners.clear()  # Without listeners, nothing is delivered until the restart.
    harness.ann.send_text("Send it, then change it")
    await wait_until(lambda: outbox.count_pending() == 3)
    await harness.start()
    await harness.wait_until_idle()
    assert list_received_files(harness.ann) == [b"first"]


async def test_zip_upload_is_extracted_within_limits(harness):
    files = {"app/src/a.py": "apples = 1", "../b.md": "pears", "logo.png": b"\x89PNG", "__MACOSX/._a": "x", "c": b"\0"}
    await upload_document(harness, "app.zip", build_zip(files), "Review this")
    assert "apples = 1" in harness.model.turn_requests[-1].prompt
    assert "so not logo.png, c." in harness.ann.received_texts[0]

    for archive_bytes, expected_error in [
        (build_zip({f"{index}.txt": "a" for index in range(201)}), "more than 200 files"),
        (build_zip({"big.txt": "a" * 20_000_001}), "20 MB"),
        (build_zip(files)[:150], "damaged"),
    ]:
        await upload_document(harness, "bad.zip", archive_bytes, "")
        assert expected_error in harness.ann.received_texts[-1]
    catalog_files = await harness.app.agents.file_catalog.list_files("coder", "owner")
    assert sorted(file.name for file in catalog_files) == ["app/b.md", "app/src/a.py"]


@pytest.mark.parametrize("file_name", ["wiki/trip.md", "trip.txt"])
async def test_forget_erases_only_the_exchanges_lines_from_every_version(harness, file_name):
    async def request_edit(user_text, **arguments):
        tool_call = build_tool_call("write_file", name=file_name, **arguments)
        harness.model.script = lambda request: "Done." if request.tool_result else tool_call
        message = harness.ann.send_text(user_text)
        await harness.wait_until_idle()
        return message

    first_message = await request_edit("Begin a trip list", text="tent\nstove")
    private_message = await request_edit("And the usual", old="stove", text="stove\nthe pills")
    await request_edit("Packed", old="the pills", text="[x] the pills\nmap")
    last_message = await request_edit("Start over", text="nothing at all")

    exported_files = json.loads((await harness.run_command("/export json")).file_bytes)["files"]
    assert sorted(file["version"] for file in exported_files) == ["current", "version 1", "version 2", "version 3"]
    assert "> [x] the pills" in (await harness.run_command("/export")).file_bytes.decode()
    archive_path = harness.home.with_suffix(".zip")
    backups.create_archive(harness.app.home, archive_path)
    with zipfile.ZipFile(archive_path) as archive:
        for file in exported_files:
            assert archive.read(file["path"]).decode() == file["text"]

    await forget_exchange(harness, last_message)
    assert await read_catalog_file(harness, "assistant", file_name) == "tent\nstove\n[x] the pills\nmap\n"
    await forget_exchange(harness, private_message)
    assert await read_catalog_file(harness, "assistant", file_name) == "tent\nstove\nmap\n"
    assert not any("pills" in path.read_text() for path in harness.app.home.list_written_files("owner"))
    await forget_exchange(harness, first_message)
    assert await read_catalog_file(harness, "assistant", file_name) == "map\n"


async def test_forgetting_an_upload_erases_the_versions_derived_from_it(harness):
    upload_message = harness.ann.send_document("keys.txt", b"The gate opens with quorblat\nport 1\n")
    await harness.wait_until_idle()
    for old_text, new_text in [("port 1", "port 2\nuser zelphine"), ("port 2", "port 3")]:
        await run_tool_calls(harness, build_tool_call("write_file", name="keys.txt", old=old_text, text=new_text))
    await harness.press_button(await harness.run_command("/forget about zelphine"), "Forget these")
    assert "zelphine" not in harness.read_all_files()

    await harness.run_command("/new")
    harness.model.script = lambda request: re.search(r"The gate.*|$", request.prompt)[0] or "No."
    assert "quorblat" in (await harness.run_command("Read keys.txt")).text
    await upload_document(harness, "keys.txt", b"Another file altogether", "")
    await forget_exchange(harness, upload_message)
    assert "quorblat" not in harness.read_all_files()
    assert await read_catalog_file(harness, "coder", "keys (2).txt") == "Another file altogether"


async def test_edit_removes_empty_bullet_and_allows_one_repeated_read(harness):
    harness.write_file("agents/assistant/wiki/owner/shopping.md", "- milk powder\n- milk\n- [ ] eggs\n")
    read_call = build_tool_call("read_file", name="shopping")
    *_, result_after_edits, repeated_result = await run_tool_calls(
        harness,
        read_call,
        build_tool_call("write_file", name="shopping", old="milk", text=""),
        build_tool_call("write_file", name="shopping", old="eggs", text="ham"),
        read_call,
        read_call,
    )
    assert ">\n- milk powder\n- [ ] ham\n<" in result_after_edits
    assert "already made this very call" in repeated_result


async def test_html_upload_is_injected_as_source_or_labeled_text_only(harness):
    await upload_document(harness, "index.html", b'<p class="intor">Hello</p>', "Fix the class")
    assert '<p class="intor">' in harness.model.turn_requests[-1].prompt
    results = await run_tool_calls(harness, build_tool_call("write_file", name="index.html", old="intor", text="intro"))
    assert results == ["Changed index.html."]
    await upload_document(harness, "saved.html", b"<script>" + b"x;" * 30_000 + b"</script><p>Hello</p>", "And this?")
    assert "saved.html (its text only: you cannot see its markup)" in harness.model.turn_requests[-1].prompt


async def test_model_is_notified_once_per_change_to_an_injected_file(harness):
    async def count_change_notices():
        """Run a turn, and return the number of change notices in its prompt."""
        harness.model.script = lambda request: "So."
        request = await harness.run_turn("What is left to buy?")
        return request.prompt.count("has changed since it was shown")

    page_path = harness.write_file("agents/assistant/wiki/owner/shopping.md", "- milk\n- eggs\n")
    await harness.run_turn("Show my shopping list")
    assert await count_change_notices() == 0

    await harness.run_command("/agent coder")
    await run_tool_calls(harness, build_tool_call("write_file", name="shopping", old="milk", text=""))
    await harness.run_command("/agent assistant")
    assert await count_change_notices() == 1
    assert await count_change_notices() == 1
    await harness.run_turn("Show my shopping list")
    assert await count_change_notices() == 1

    page_path.write_text("- ham\n")
    assert await count_change_notices() == 2


async def test_forget_confirmation_quotes_the_upload_caption(harness):
    await upload_document(harness, "lease.txt", b"Rent is 950.", "My lease")
    assert (await harness.run_command("/forget exchange")).text.startswith("Forget the exchange “My lease”?")
