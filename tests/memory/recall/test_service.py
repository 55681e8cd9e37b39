"""Tests recall with keyword search only. tests/knowledge/vectors/test_worker.py covers recall with vectors."""

import asyncio
import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from memory.recall.indexer import MAX_BATCH_CHARS, MessageIndexer, get_sentence_namespace
from memory.recall.selector import RecallBudget
from memory.recall.service import RecallService

TIMEZONE = ZoneInfo("Asia/Tokyo")
WEAK_EVIDENCE_TOKENS = 190
CHARS_PER_TOKEN = 4
MESSAGE_HEADER_CHARS = 40


def parse_timestamp(local_time):
    return datetime.fromisoformat(local_time).replace(tzinfo=TIMEZONE).timestamp()


def count_tokens(result):
    return sum(len(recalled.text) + MESSAGE_HEADER_CHARS for recalled in result.memories) // CHARS_PER_TOKEN


class RecallHarness:
    """A recall service over a real store and keyword index, with the clock fixed on Wednesday, 12 March 2025."""

    def __init__(self, store, search_index):
        store.clock = lambda: parse_timestamp("2025-03-12 08:00")
        self.store = store
        self.search_index = search_index
        self.service = RecallService(store, search_index, TIMEZONE)

    def add_message(self, text, role="user", tenant="ann", agent="a", local_time="2025-01-01", **fields):
        conversation = self.store.conversations.get_or_create_by_origin(0, tenant, agent, "test")
        created_at = parse_timestamp(local_time)
        return self.store.messages.append_message(conversation, role, text, created_at=created_at, **fields)

    def add_filler_messages(self, count=5, **fields):
        for number in range(count):
            self.add_message(f"Chapter {number} needs another edit.", **fields)

    def count_chunks(self):
        return self.store.db.fetch_value("SELECT count(*) FROM passages")

    async def recall_messages(
        self, query, recent_texts=(), excluded_ids=(), max_chars=6500, tenant="ann", agent="a", prompt_text=""
    ):
        """Index pending messages, run recall for one turn, and assert that the result fits the budget."""
        await self.service.index_pending()
        budget = RecallBudget(max_chars // CHARS_PER_TOKEN, WEAK_EVIDENCE_TOKENS, count_tokens, prompt_text)
        result = await self.service.recall_for_turn(
            tenant, agent, query, recent_texts=recent_texts, excluded_ids=set(excluded_ids), budget=budget
        )
        assert count_tokens(result) <= budget.max_tokens
        return result.memories

    async def recall_text(self, query, **options):
        return "\n".join(recalled.text for recalled in await self.recall_messages(query, **options))


@pytest.fixture
def harness(store, keyword_index):
    return RecallHarness(store, keyword_index)


async def test_recall_from_small_history_returns_only_requested_facts(harness):
    harness.add_message("My dog is called Rex.")
    assert "Rex" in await harness.recall_text("What's my dog's name?")
    for text in "Hello, thanks!", "I live in Lisbon.", "我的生日是三月五号。", "Мою кошку зовут Мурка.":
        harness.add_message(text)
    assert "Lisbon" in await harness.recall_text("Where do I live?")
    assert "Lisbon" in await harness.recall_text("Thanks! So where do I live?")
    assert "三月五号" in await harness.recall_text("我的生日是哪天？")
    assert "Мурка" in await harness.recall_text("Как зовут кошку?")
    for query in "hello", "thanks a lot!", "👍", "", "спасибо", "谢谢":
        assert await harness.recall_text(query, recent_texts=["My dog barks."]) == "", query
    for query in "What is my passport number?", "What is it?":
        assert await harness.recall_text(query) == "", query


async def test_recall_omits_excluded_abandoned_and_unsearchable_messages(harness):
    excluded_id = harness.add_message("The walrus is grey.")
    abandoned_id = harness.add_message("The walrus is pink.")
    harness.add_message("The walrus is hidden.", is_searchable=False)
    harness.add_message("The walrus is large.")
    for is_abandoned, expected_words in (True, ["large."]), (False, ["pink.", "large."]):
        harness.store.db.update_row("messages", abandoned_id, abandoned=is_abandoned)
        results = await harness.recall_messages("walrus", excluded_ids=[excluded_id])
        assert [result.text.split()[-1] for result in results] == expected_words


async def test_recall_isolates_tenants_and_agents(harness):
    rng = random.Random(1)
    scopes = [(tenant, agent) for tenant in ("ann", "bob") for agent in "ab"]
    for _ in range(80):
        tenant, agent = rng.choice(scopes)
        harness.add_message(
            "walrus?", tenant=tenant, agent=agent, local_time="2025-03-11 12:00", edited_message_id=rng.randrange(40)
        )
    for tenant, agent in scopes:
        for query in "walrus", "what did I say yesterday?":
            results = await harness.recall_messages(query, tenant=tenant, agent=agent)
            assert {(result.message.tenant, result.message.agent) for result in results} == {(tenant, agent)}


async def test_search_covers_all_agents_and_memos_of_one_tenant(harness):
    harness.add_message("walrus one")
    harness.add_message("walrus two", agent="b")
    harness.add_message("walrus three", tenant="bob")
    harness.add_message("walrus memo", role="memo", agent="b")
    tenant_results = await harness.service.search_messages("ann", "walrus")
    assert {result.text for result in tenant_results} == {"walrus one", "walrus two", "walrus memo"}
    agent_results = await harness.service.search_messages("ann", "walrus", agent="b")
    assert [result.text for result in agent_results] == ["walrus two"]


async def test_recall_finds_any_part_of_a_multi_batch_message(harness):
    harness.add_message(" ".join(f"entry K{number}X7 is ordinary" for number in range(1000, 3000)))
    boundary_number = 1000 + MAX_BATCH_CHARS // len("entry K1000X7 is ordinary ")
    for number in [1000, 2999, *range(boundary_number - 6, boundary_number + 6)]:
        assert f"K{number}X7" in await harness.recall_text(f"What about K{number}X7?", max_chars=300)


async def test_recall_includes_the_answer_to_a_matching_question(harness):
    harness.add_filler_messages()
    harness.add_message("Which wine goes with halibut?")
    harness.add_message("", role="assistant")
    harness.add_message("Try Chablis.", role="assistant")
    harness.add_filler_messages()
    assert "Chablis" in await harness.recall_text("What was the wine for halibut?", max_chars=130)


async def test_search_ranks_the_named_speaker_first(harness):
    for speaker in "Мария", "Olaf", "Priya":
        harness.add_message("I adopted a tortoise.", speaker=speaker)
        harness.add_filler_messages(speaker=speaker)
    for query, expected_speaker in ("Olaf's tortoise", "Olaf"), ("tortoise у Марии", "Мария"):
        results = await harness.service.search_messages("ann", query)
        assert results[0].message.speaker == expected_speaker


async def test_recall_expands_a_follow_up_with_recent_messages(harness):
    harness.add_message("Our Kyoto hotels: Gion Inn, then Kamo Lodge.")
    recent_texts = ["Which Kyoto hotels did we book?", "Gion Inn comes first."]
    assert "Kamo Lodge" in await harness.recall_text("and the second one?", recent_texts=recent_texts)
    assert await harness.recall_text("and the second one?") == ""
    assert await harness.recall_text("How do I descale a kettle?", recent_texts=recent_texts) == ""


async def test_recall_resolves_dates_in_the_user_timezone(harness):
    harness.add_message("Kettle", local_time="2025-02-27 23:50")
    harness.add_message("Violin", local_time="2025-02-28 00:10")
    harness.add_message("Tulips", local_time="2025-02-28 23:50")
    harness.add_message("Maps", local_time="2025-03-07")
    assert await harness.recall_text("What did I say two Fridays ago?") == "Violin\nTulips"
    assert await harness.recall_text("Что я говорил 7 марта?") == "Maps"
    assert await harness.recall_text("Book a table on Friday") == ""


async def test_recall_includes_an_update_to_a_frequently_repeated_fact(harness):
    for _ in range(30):
        harness.add_message("My dentist is Dr Okafor.")
    harness.add_filler_messages()
    harness.add_message("From now on my dentist is someone else: Dr Lindqvist, near the station.")
    assert "Lindqvist" in await harness.recall_text("Who is my dentist?", max_chars=400)


async def test_recall_includes_an_update_that_matches_only_the_old_fact(harness):
    harness.add_message("My dentist is Dr Okafor.")
    harness.add_filler_messages()
    harness.add_message("Okafor retired, so I go to Lindqvist now.")
    assert "Lindqvist" in await harness.recall_text("Who is my dentist?")


@pytest.mark.parametrize("is_chained", [False, True])
async def test_recall_prefers_the_latest_edit_to_the_original(harness, is_chained):
    original_id = harness.add_message("The locker code is 1111.")
    harness.add_filler_messages()
    first_edit_id = harness.add_message("It is 2222.", edited_message_id=original_id)
    harness.add_message("It is 3333.", edited_message_id=first_edit_id if is_chained else original_id)
    assert await harness.recall_text("locker code?", max_chars=70) == "It is 3333."


async def test_purge_erases_a_removed_message_from_database_file(harness, home):
    secret_id = harness.add_message("The password is qqzzsecret.")
    harness.add_message("I will remember the password.")
    await harness.service.index_pending()
    with harness.store.db.begin_transaction():
        harness.service.remove_from_index(harness.store.messages.get_many("ann", [secret_id]))
        harness.store.db.execute("DELETE FROM messages WHERE id = ?", secret_id)
    await harness.search_index.purge_deleted()
    harness.store.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert b"qqzz" not in home.database_path.read_bytes()
    assert await harness.recall_text("password") == "I will remember the password."


async def test_indexing_resumes_after_cancellation_and_restores_durability(harness):
    harness.store.db.execute("PRAGMA synchronous=FULL")
    indexing_task = asyncio.create_task(harness.service.run())
    await asyncio.sleep(0)
    with harness.store.db.begin_transaction():
        harness.add_filler_messages(1000)
    # This checks on every event loop iteration, so that the task is cancelled directly after its first batch.
    while not harness.count_chunks():
        await asyncio.sleep(0)
    indexing_task.cancel()
    assert harness.count_chunks() < 1000
    completion_flags = []
    restarted_service = RecallService(harness.store, harness.search_index, TIMEZONE)
    await restarted_service.index_pending(lambda indexed_count, total: completion_flags.append(indexed_count == total))
    assert harness.count_chunks() == 2 * 1000  # Each message is indexed as a chunk and as a sentence.
    assert completion_flags[0] is False
    assert completion_flags[-1] is True
    assert harness.store.db.fetch_value("PRAGMA synchronous") == 2


async def test_recall_uses_chunks_until_sentences_are_backfilled(harness):
    harness.add_filler_messages(600)
    harness.add_message("It rained all day long, again. The stopcock is behind the dryer.")
    await MessageIndexer(harness.store, harness.search_index).index_pending()
    budget = RecallBudget(999, WEAK_EVIDENCE_TOKENS, count_tokens)
    result = await harness.service.recall_for_turn(
        "ann", "a", "stopcock?", recent_texts=[], excluded_ids=set(), budget=budget
    )
    assert any("behind the dryer" in recalled.text for recalled in result.memories)
    namespaces = [get_sentence_namespace("ann", "a")]
    assert await harness.search_index.search_chunks(namespaces, "stopcock", 1) == []
    await harness.service.index_pending()
    [hit] = await harness.search_index.search_chunks(namespaces, "stopcock", 1)
    assert hit.text == "The stopcock is behind the dryer."


async def test_recall_expands_a_weak_match_to_the_adjacent_sentence(harness):
    filler = "It rained all day long, again. " * 9
    harness.add_message(filler + "We finally got ourselves a beagle. Her name is Biscuit.")
    text = await harness.recall_text("Compose a sonnet about astronomy, calligraphy, ceramics, textiles and a beagle")
    assert "Biscuit" in text
    assert len(text) <= 200


async def test_recall_omits_a_message_that_is_entirely_in_the_prompt(harness):
    sentence = "The plumber Gary Holt is on 07700 900123."
    harness.add_message(f"Worked! {sentence}")
    assert await harness.recall_text("Who is the plumber?", prompt_text=f"A search found: Worked! {sentence}") == ""
    assert "Worked!" in await harness.recall_text("Who is the plumber?", prompt_text=sentence)


async def test_recall_includes_replies_only_for_a_past_tense_lookup(harness):
    harness.add_message("Our heating shows F22, what now?")
    harness.add_message("Open the two filling valves.", role="assistant")
    harness.add_filler_messages(30)
    assert "valves" in await harness.recall_text("My heating is clanking, leaking and hissing, what was the fix?")
    present_tense_text = await harness.recall_text("My heating is clanking, leaking and hissing, what is the fix?")
    assert "F22" in present_tense_text
    assert "valves" not in present_tense_text
