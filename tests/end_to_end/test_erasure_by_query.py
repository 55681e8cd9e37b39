"""`/forget about` searches each file as a whole, in both its source and its parsed text."""

import base64
import io
import random
import zipfile

import docx
import pytest

from tests.fakes.model_server import build_tool_call
from tests.harness.app import build_filler_text, find_files_containing
from tests.harness.files import run_tool_calls, upload_document

FILLER_TEXT = build_filler_text(1, 1200)
SCRIPT_HTML = '<html><body><p>Shop</p><script>const key = "a\\nZq7x4471Kp";</script></body></html>'
ENCODED_MAIL = (
    "Subject: Shop\nContent-Type: text/html\nContent-Transfer-Encoding: base64\n\n"
    + base64.encodebytes(SCRIPT_HTML.encode()).decode()
)


async def forget_query(harness, query):
    confirmation = await harness.run_command(f"/forget about {query}")
    assert "Forgotten" in (await harness.press_button(confirmation, "Forget these")).text


def list_uploaded_names(harness):
    home = harness.app.home
    return sorted(home.parse_file_path(path)[2] for path in home.list_uploaded_files("owner"))


@pytest.mark.parametrize(
    ("name", "content", "query"),
    [
        ("shop.html", SCRIPT_HTML, "zq7x4471kp"),
        ("shop.eml", ENCODED_MAIL, "zq7x4471kp"),
        ("shop.html", "<p>Shop</p><!-- caf&eacute; password -->", "café password"),
        ("diary.txt", f"Zelphine {FILLER_TEXT} oolong", "oolong zelphine"),
        ("bank.txt", "IBAN DE89 3704 0044\n  0532 0130 00", "DE89370400440532013000"),
    ],
    ids=["script", "encoded_mail", "comment", "distant_words", "iban"],
)
async def test_forget_about_erases_matching_upload(harness, name, content, query):
    await upload_document(harness, name, content.encode(), "first")
    await upload_document(harness, "other.txt", b"Nothing but oolong", "second")
    await forget_query(harness, query)
    assert list_uploaded_names(harness) == ["other.txt"]


async def test_forget_about_erases_previous_version_only(harness):
    await upload_document(harness, "shop.html", SCRIPT_HTML.encode(), "first")
    await upload_document(harness, "shop.html", SCRIPT_HTML.replace("Zq7x4471Kp", "").encode(), "second")
    await forget_query(harness, "zq7x4471kp")
    assert find_files_containing(harness.home, "zq7x4471kp") == []
    assert list_uploaded_names(harness) == ["shop.html"]


async def test_forget_about_erases_document_with_match_in_metadata(harness):
    document = docx.Document()
    document.add_paragraph("Shop")
    document.core_properties.comments = "Card 4111 - 1111 - 1111 - 1111"
    buffer = io.BytesIO()
    document.save(buffer)
    assert zipfile.ZipFile(buffer).getinfo("docProps/core.xml").compress_type == zipfile.ZIP_DEFLATED
    await upload_document(harness, "shop.docx", buffer.getvalue(), "first")
    await forget_query(harness, "4111111111111111")
    assert list_uploaded_names(harness) == []


async def test_forget_about_ignores_common_word_in_markup_and_binary_data(harness):
    encoded_image = "A" * 60 + "/footer+" + "A" * 60
    html = f'<p>Shop</p><footer>Open</footer><img src="data:image/png;base64,{encoded_image}">'
    await upload_document(harness, "shop.html", html.encode(), "first")
    await upload_document(harness, "dump.bin", random.Random(0).randbytes(999) + b"\0 footer \0", "second")
    assert list_uploaded_names(harness) == ["dump.bin", "shop.html"]
    assert "Files:" not in (await harness.run_command("/forget about footer")).text


async def test_forget_about_removes_match_that_spans_lines_of_written_file(harness):
    lines = ["Zelphine", FILLER_TEXT, "oolong", "4111 1111", "2222 3333", "milk"]
    await run_tool_calls(harness, build_tool_call("write_file", name="list.txt", text="\n".join(lines)))
    await forget_query(harness, "zelphine oolong")
    await forget_query(harness, "4111111122223333")
    [path] = harness.app.home.list_written_files("owner")
    assert path.read_text().splitlines() == [FILLER_TEXT, "milk"]
    assert find_files_containing(harness.home, "zelphine") == []


async def test_forget_exchange_redacts_answer_that_repeats_identifier_from_source(harness):
    upload_message = harness.ann.send_document("shop.html", SCRIPT_HTML.encode(), caption="first")
    await harness.wait_until_idle()
    harness.model.script = lambda request: "It is Zq7x4471Kp."
    await harness.run_turn("What is in the script?")
    confirmation = await harness.run_command("/forget exchange", reply_to=upload_message)
    await harness.press_button(confirmation, "Forget exchange")
    assert find_files_containing(harness.home, "zq7x4471kp") == []


@pytest.mark.parametrize(
    ("user_form", "model_form"),
    [
        ("GB29NWBK60161331926819", "GB29 NWBK 6016 1331 9268 19"),
        ("53 12 98 76 45", "5312987645"),
    ],
)
async def test_forget_exchange_redacts_answer_that_regroups_code(harness, user_form, model_form):
    secret_message = harness.ann.send_text(f"Mine: {user_form}")
    await harness.wait_until_idle()
    harness.model.script = lambda request: f"Use {model_form}."
    await harness.run_turn("Which one?")
    confirmation = await harness.run_command("/forget exchange", reply_to=secret_message)
    await harness.press_button(confirmation, "Forget exchange")
    assert find_files_containing(harness.home, model_form.lower()) == []
