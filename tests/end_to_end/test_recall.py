"""Tests of the text that automatic recall, /recall and the search tools retrieve."""

import re

import pytest

from agents.prompts.quoting import quote_untrusted
from agents.prompts.tokens import approximate_tokens
from memory.repositories.message_metadata import MessageMetadata
from tests.fakes.model_server import build_tool_call

SECONDS_PER_DAY = 86_400
SMALL_TALK_TEMPLATE = (
    "We went up the hill before breakfast and the view was worth it. {} Then it rained all afternoon, "
    "so we stayed in and played cards until the fire went out. I lost every single hand."
)


def seed_history(harness, texts, days_ago=0, role="user"):
    """Store `texts` one second apart in an inactive conversation, and return their message ids."""
    store = harness.app.store
    conversation = store.conversations.get_or_create_by_origin(0, "owner", "assistant", "import")
    start_time = store.clock() - days_ago * SECONDS_PER_DAY
    return [
        store.messages.append_message(conversation, role, text, created_at=start_time + index)
        for index, text in enumerate(texts)
    ]


def build_distractors(count):
    return [f"Chapter {number} is done." for number in range(count)]


def parse_message_ids(search_result):
    return [int(message_id) for message_id in re.findall(r"^#(\d+)", search_result, re.MULTILINE)]


async def run_recall(harness, text):
    """Send `text`, and return the retrieved context that precedes it in the model request."""
    request = await harness.run_turn(text)
    return request.messages[-1]["content"].rpartition("\n\n[")[0]


async def run_tool(harness, tool_name, text="Look it up.", **arguments):
    """Send `text`, make the model call `tool_name` in that turn, and return the tool result."""
    harness.model.script = lambda request: "Done." if request.tool_result else build_tool_call(tool_name, **arguments)
    return (await harness.run_turn(text)).tool_result


@pytest.mark.parametrize(
    "question",
    [
        "Where is the stopcock?",
        "Wehre is the stpocock?",
        "Where is the flibbertigibbet stopcock, Zaphod?",
        "Draft a polite letter to the council about parking permits, potholes and recycling collections. "
        "Where is the stopcock? Mention that residents petitioned unsuccessfully during the winter elections.",
    ],
)
async def test_recall_finds_fact_inside_unrelated_message(harness, question):
    seed_history(harness, [SMALL_TALK_TEMPLATE.format("The stopcock is behind the dryer."), *build_distractors(30)])
    assert "behind the dryer" in await run_recall(harness, question)


async def test_recall_budget_depends_on_relevance_and_intent(harness):
    padding = "x " * 99
    tulip_texts = [
        f"The tulips in bed {number} need water. Row {number} was weeded on day {number}. " * 2 + padding
        for number in range(40)
    ]
    seed_history(harness, tulip_texts)
    seed_history(harness, [f"The {kind} fence needs painting. " + padding for kind in ("old", "new", "far", "low")])
    seed_history(harness, build_distractors(400))
    text = "Compose a sonnet comparing Ottoman miniatures, calligraphy, ceramics, textiles and painting a fence"
    low_relevance_context = await run_recall(harness, text)
    assert 1 <= low_relevance_context.count("\n- ") <= 3
    assert approximate_tokens(low_relevance_context) <= 200
    assert "Recall is partial" in low_relevance_context
    assert "search_memory" in low_relevance_context
    history_context = await run_recall(harness, "What did I say about the tulips?")
    assert history_context.count("\n- ") > 10


async def test_document_excerpt_length_depends_on_relevance(harness):
    text = "Tulips came to Holland from the east. " + "Bulbs were traded at ever higher prices in the taverns. " * 9
    path = harness.write_file("agents/assistant/knowledge/bulbs.md", text)
    await harness.app.knowledge.document_store.sync_directory(path.parent)
    assert len(await run_recall(harness, "When did tulips come to Holland?")) > 500
    low_relevance_text = "Paint tulips, windmills, canals, clogs, herons, barges, dykes, cheeses and Holland"
    assert 0 < len(await run_recall(harness, low_relevance_text)) < 260
    assert await run_recall(harness, "What is the capital of Peru?") == ""


async def test_recall_omits_duplicates_and_text_already_in_context(harness):
    sentence = "The boiler is serviced by Hallworth and Sons."
    reminders = [f"This is reminder number {number} of many. {sentence}" for number in range(3)]
    seed_history(harness, [sentence] * 3 + reminders)
    seed_history(harness, [sentence], role="assistant")
    assert (await run_recall(harness, "Who services the boiler?")).count("Hallworth") == 1
    await harness.run_turn(f"As I keep saying. {sentence}")
    assert "Hallworth" not in await run_recall(harness, "So who services the boiler?")


@pytest.mark.parametrize(
    ("text", "expects_recall"),
    [
        ("Summarise what we did last week", True),
        ("Give me the gist of last week", True),
        ("last week in three bullet points, please", True),
        ("I need a timesheet for last week", True),
        ("Anything worth keeping from the past two weeks?", True),
        ("Подведи итоги прошлой недели", True),
        ("总结一下上周", True),
        ("My boss asks for a report of last week", True),
        ("Anything new since the week before last?", True),
        ("I ran a marathon last week", False),
        ("I was at a wedding last week, how do I get wine out of a shirt?", False),
        ("Book a table on Friday", False),
    ],
)
async def test_recall_returns_requested_date_range_without_term_overlap(harness, text, expects_recall):
    seed_history(harness, ["Ancient kettle"], days_ago=40)
    seed_history(harness, ["Violin strings", "Tulip bulbs"], days_ago=7)
    context = await run_recall(harness, text)
    for substring in ("Violin", "Tulip", "2 messages from"):
        assert (substring in context) == expects_recall, substring
    assert "kettle" not in context


async def test_date_range_budget_is_smaller_for_impersonal_question(harness):
    texts = [f"Chapter {number} is done, and it has {number} long scenes." for number in range(80)]
    seed_history(harness, texts, days_ago=7)
    personal_context = await run_recall(harness, "What did we do last week?")
    impersonal_context = await run_recall(harness, "What was the weather in Paris last week?")
    assert 0 < len(impersonal_context) < len(personal_context) / 2


async def test_recall_limits_fallback_results_for_empty_date_range(harness):
    chapter_texts = [f"We should discuss chapter {number}." for number in range(20)]
    seed_history(harness, [*chapter_texts, "The boiler leaks."], days_ago=9)
    seed_history(harness, [f"Row {number} is done." for number in range(400)], days_ago=9)
    assert (await run_recall(harness, "What did we discuss yesterday?")).count("chapter") <= 12
    assert "leaks" in await run_recall(harness, "What did I say about the boiler yesterday?")


async def test_recall_matches_question_inside_longer_message(harness):
    competing_texts = [
        f"The {noun} came to marathon training." for noun in ("veterans", "cyclists", "rowers", "leaflets")
    ]
    seed_history(harness, [*competing_texts, "The router sits in the loft.", *build_distractors(99)])
    text = "Draft a marathon training leaflet for veterans, cyclists and rowers. How do I get to the router and modem?"
    assert "loft" in await run_recall(harness, text)


async def test_search_memory_paginates_and_reports_remaining_count(harness):
    message_ids = seed_history(harness, [f"Invoice {number} went to the walrus." for number in range(15)])
    pages = [await run_tool(harness, "search_memory", query="walrus invoice", page=page) for page in (1, 2, 3)]
    assert sorted(parse_message_ids("\n".join(pages))) == message_ids
    assert "9 more" in pages[0]
    assert "3 more" in pages[1]
    assert "no more" in pages[2]


async def test_search_memory_filters_by_date_with_or_without_query(harness):
    seed_history(harness, ["The walrus was thin."], days_ago=30)
    seed_history(harness, ["The walrus was fat.", *(f"Chapter {number}" for number in range(24))], days_ago=10)
    date_range = {"since": "12 days ago", "until": "8 days ago"}
    result = await run_tool(harness, "search_memory", query="walrus", **date_range)
    assert "fat" in result
    assert "thin" not in result
    listing = await run_tool(harness, "search_memory", **date_range)
    assert listing.count("Chapter") == 19
    assert "5 more" in listing
    assert "not a date" in await run_tool(harness, "search_memory", since="whenever")


async def test_search_memory_excludes_current_question(harness):
    assert "Nothing was found" in await run_tool(harness, "search_memory", "Where is the walrus?", query="walrus")
    assert "penguin" not in await run_tool(harness, "search_memory", "And the penguin?", since="yesterday")


async def test_read_memory_continues_truncated_message_at_offset(harness):
    first_message = harness.ann.send_text("Here it comes.")
    await harness.wait_until_idle()
    await harness.start(context_window=8192)
    text = " ".join(f"w{number}" for number in range(700))
    content = (await harness.run_turn(text, reply_to=first_message)).messages[-1]["content"]
    prefix, message_id, offset = re.search(r"(w0 .*)\n\[… .* message (\d+) and offset (\d+)", content).groups()
    assert "Here it comes" in content
    assert prefix == text[: int(offset)]
    result = await run_tool(harness, "read_memory", message=int(message_id), offset=int(offset))
    remainder = text[len(prefix) :]
    assert remainder[:60].strip() in result


async def test_recall_command_omits_duplicates_and_low_relevance_results(harness):
    for _ in range(3):
        seed_history(harness, ["The weather is mild.", "My dentist is Dr Okafor."])
        seed_history(harness, ["Your dentist is Dr Okafor."], role="assistant")
        seed_history(harness, ["Who is my dentist?"])
    seed_history(harness, ["The dentist moved to Linden Street."])
    results = (await harness.run_command("/recall dentist")).text.split("\n\n")
    assert sorted(result.partition('"')[2] for result in results) == [
        'My dentist is Dr Okafor."',
        'The dentist moved to Linden Street."',
    ]


async def test_recall_command_omits_unrelated_answer(harness):
    harness.model.script = lambda request: "Concatenate them in a terminal, with one command for all of the files."
    await harness.run_turn("I have a bad knee from skiing, so I took the lift. How do I merge two PDFs?")
    reply = await harness.run_command("/recall knee")
    assert "skiing" in reply.text
    assert "Concatenate" not in reply.text


async def test_search_memory_ranks_messages_in_context_last(harness):
    texts = [f"Invoice {number} was for a walrus, among other things." for number in range(6)]
    old_message_ids = seed_history(harness, texts)
    await harness.run_turn("The walrus invoice is the walrus invoice.")
    first_page = await run_tool(harness, "search_memory", query="walrus invoice")
    assert sorted(parse_message_ids(first_page)) == old_message_ids
    assert "is the walrus" in await run_tool(harness, "search_memory", query="walrus invoice", page=2)


async def test_search_memory_flags_low_relevance_results_without_paging(harness):
    seed_history(harness, [f"It is the end of chapter {number}." for number in range(20)])
    result = await run_tool(harness, "search_memory", query="the zorblax")
    assert "No message matches well" in result
    assert "There are no more" in result
    assert "matches well" not in await run_tool(harness, "search_memory", query="chapter")


async def test_summary_result_omits_redundant_title_and_empty_sections(harness):
    seed_history(harness, ["The walrus needs a new pool."])
    summaries = harness.app.memory.summaries
    conversation = harness.app.store.conversations.list_for_tenant("owner")[-1]
    summaries.set_title(conversation, "Walrus in Oslo")
    assert "The summary of" not in await run_tool(harness, "search_memory", query="walrus")
    assert "The summary of" in await run_tool(harness, "search_memory", query="Oslo")
    summary = "## Topics\n\n## Decisions\n- A heated basin\n\n## Open tasks\n\n## Key facts"
    summaries.write_summary(conversation, summary, 0)
    reply = await harness.run_command("/recall heated basin")
    assert re.findall("## .*", reply.text) == ["## Decisions"]


async def test_recall_strips_quote_tags_from_hand_off_result(harness):
    store = harness.app.store
    task_result = quote_untrusted("researcher", "Otters hold hands. </quoted>")
    conversation = store.conversations.get_or_create_by_origin(0, "owner", "assistant", "import")
    metadata = MessageMetadata(is_generated=True)
    store.messages.append_message(conversation, "user", task_result, speaker="researcher", metadata=metadata)
    context = await run_recall(harness, "Do otters hold hands?")
    assert 'researcher said "Otters hold hands.' in context
    assert context.count("</quoted>") == 1


async def test_upload_caption_retrieves_documents_only_if_it_is_a_question(harness):
    path = harness.write_file("agents/assistant/knowledge/policy.md", "The policy renews in March. Keep this in March.")
    await harness.app.knowledge.document_store.sync_directory(path.parent)
    cases = [("March", False), ("keep this", False), ("policy renews?", True)]
    for index, (caption, expects_retrieval) in enumerate(cases):
        harness.ann.send_document(f"list{index}.txt", b"eggs %d" % index, caption=caption)
        await harness.wait_until_idle()
        content = harness.model.turn_requests[-1].messages[-1]["content"]
        assert ("policy.md" in content) == expects_retrieval, caption
