"""Erasure of a web page that several exchanges have read."""

import pytest

from tests.fakes.model_server import build_tool_call
from tests.fakes.web import FakeWeb, build_html_response
from tests.harness.app import find_files_containing

SECRET_WORDS = ["zqgvbzhwp", "zqcfbvnfx"]


@pytest.mark.parametrize("erasure_order", [SECRET_WORDS, SECRET_WORDS[::-1]], ids="-".join)
async def test_forget_exchange_erases_each_version_of_a_page(stopped_harness, erasure_order):
    harness = stopped_harness
    harness.model.script = lambda request: (
        "I know of " + ", ".join(word for word in SECRET_WORDS if word in request.prompt)
        if request.tool_result
        else build_tool_call("read_web", url="https://news.example/today")
    )
    messages_by_word = {}
    async with FakeWeb() as harness.network:
        await harness.start(web=True, search_url="http://search.example")
        for word in SECRET_WORDS:
            harness.network.pages["news.example/today"] = build_html_response("Today", f"The secret word is {word}")
            messages_by_word[word] = harness.ann.send_text("please read https://news.example/today")
            await harness.wait_until_idle()

        for word in erasure_order:
            confirmation = await harness.run_command("/forget exchange", reply_to=messages_by_word[word])
            await harness.press_button(confirmation, "Forget exchange")
            assert not find_files_containing(harness.home, word)
