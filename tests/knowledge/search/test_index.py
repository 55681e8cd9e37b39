"""Tests the search index in keyword-only mode, without a vector worker."""

import random

import pytest

from knowledge.search.chunk import Chunk
from knowledge.search.evidence import STRONG_EVIDENCE, WEAK_EVIDENCE

TEXTS = {
    "en": "The engineers were repairing both bridges.",
    "ru": "Мы купили зелёные велосипеды в Казани.",
    "de": "Die Versicherungen für das Café wurden gekündigt.",
    "zh": "我的护照放在卧室的抽屉里。",
    "ja": "来週の会議は大阪で行います。",
    "ko": "여권은 서랍에 있습니다.",
    "th": "หนังสือเดินทางอยู่ในลิ้นชัก",
    "hi": "मेरी किताबें अलमारी में हैं",
    "code": "Order ZX-4471-B failed in parse_config on 10.0.3.17",
    "other code": "Order ZX-4417-B and B-4471 passed on 10.0.17.3",
}
FILLER = "Nothing much is said in this sentence at all. "


@pytest.fixture
def populated_index(keyword_index):
    for key, text in TEXTS.items():
        keyword_index.replace_chunks("s", key, [Chunk(text)])
    return keyword_index


async def search_keys(index, query, **options):
    return [hit.key for hit in await index.search_chunks(["s"], query, 10, **options)]


async def test_search_matches_across_scripts_and_inflections(populated_index):
    expected_top_keys = {
        "who repaired the bridge": "en",
        "где зеленый велосипед": "ru",
        "Versicherung kündigen": "de",
        "CAFE": "de",
        "护照在哪里": "zh",
        "会議はどこ": "ja",
        "여권이 어디": "ko",
        "ลิ้นชัก": "th",
        "किताब": "hi",
        "zx4471b": "code",
        "ＺＸ-4417-B": "other code",
        "10.0.3.17": "code",
        "10.0.17.3": "other code",
        "config": "code",
    }
    top_keys = {query: (await search_keys(populated_index, query))[0] for query in expected_top_keys}
    assert top_keys == expected_top_keys


async def test_search_treats_fts_syntax_and_unusual_unicode_as_text(populated_index):
    rng = random.Random(1)
    tokens = [*"\"'*^:(){}-+\0\ud800%\\\n😀\u0301ﷺ½™ ", " OR ", " NOT ", "NEAR(", "terms:", "x" * 300, "İ", "ー", "ﾞ"]
    for _ in range(150):
        noise = "".join(rng.choices(tokens, k=rng.randint(0, 12)))
        populated_index.replace_chunks("s", "noise", [Chunk(f"{noise} walrus {noise}", noise)])
        assert {"en", "noise"} <= set(await search_keys(populated_index, f"{noise} bridges walrus {noise}"))
    assert (await search_keys(populated_index, "lorem ipsum " * 500_000 + "bridges"))[0] == "en"
    assert await search_keys(populated_index, "") == []


async def test_other_namespaces_affect_neither_hits_nor_scores(populated_index):
    expected_hits = await populated_index.search_chunks(["s"], "bridges order", 10)
    for number in range(12):
        populated_index.replace_chunks(f"s{number}", "en", [Chunk("bridges " * 30)] * 20)
    assert await populated_index.search_chunks(["s"], "bridges order", 10) == expected_hits
    hits = await populated_index.search_chunks(["s", "s3"], "bridges", 50)
    assert {hit.namespace for hit in hits} == {"s", "s3"}


async def test_search_reflects_random_replacements_and_removals(keyword_index):
    rng = random.Random(2)
    words_by_key = {}
    for _ in range(200):
        key = rng.choice("abcd")
        word = rng.choice(["apple", "plum"])
        if rng.randrange(2) == 0:
            keyword_index.replace_chunks("s", key, [Chunk(word)])
            words_by_key[key] = word
        else:
            keyword_index.remove_chunks("s", [key])
            words_by_key.pop(key, None)
        expected_keys = sorted(key for key in words_by_key if words_by_key[key] == word)
        assert sorted(await search_keys(keyword_index, word)) == expected_keys


async def test_replace_chunks_rolls_back_with_enclosing_transaction(populated_index, store):
    with pytest.raises(ZeroDivisionError), store.db.begin_transaction():
        populated_index.replace_chunks("s", "en", [Chunk("walrus")])
        raise ZeroDivisionError
    assert await search_keys(populated_index, "walrus") == []
    assert await search_keys(populated_index, "bridges") == ["en"]


async def test_key_filters_apply_before_the_candidate_limit(keyword_index):
    for number in range(100):
        keyword_index.replace_chunks("s", str(number), [Chunk("walrus " + FILLER * number)])
    assert await search_keys(keyword_index, "walrus", keys=["70"]) == ["70"]
    assert await search_keys(keyword_index, "walrus", keys=[]) == []
    assert await search_keys(keyword_index, "walrus", excluded_keys=[str(number) for number in range(99)]) == ["99"]


@pytest.mark.parametrize(
    ("query", "min_evidence", "expected_keys"),
    [
        ("What is the capital of Peru?", WEAK_EVIDENCE, []),
        ("Thanks! Who was repairing the bridges?", STRONG_EVIDENCE, ["en"]),
        ("My neighbour keeps pestering everybody about parcels, couriers and ZX-4471-B", STRONG_EVIDENCE, ["code"]),
    ],
)
async def test_evidence_separates_relevant_from_irrelevant_hits(populated_index, query, min_evidence, expected_keys):
    hits = await populated_index.search_chunks(["s"], query, 5)
    assert [hit.key for hit in hits if hit.evidence >= min_evidence] == expected_keys


async def test_correct_spelling_fixes_typos_and_preserves_rare_words(keyword_index):
    keyword_index.replace_chunks("s", "1", [Chunk("Priyanka has the stopcock and my passport. Мой стоматолог уехал.")])
    keyword_index.replace_chunks("s", "query", [Chunk("Where is my pasport?")])
    expected_corrections = {
        "Wehre is my pasport?": "where is my passport?",
        "Does Priyanak have the stopcokc?": "Does priyanka have the stopcock?",
        "Где мой стомотолог?": "Где мой стоматолог?",
        "Is the kettle near Priyanka, or ZX-4471?": "Is the kettle near Priyanka, or ZX-4471?",
    }
    for query, expected in expected_corrections.items():
        assert await keyword_index.correct_spelling(["s"], query, excluded_keys=["query"]) == expected


async def test_snippet_is_verbatim_within_limit_and_contains_match(keyword_index):
    rng = random.Random(3)
    for _ in range(100):
        filler, fact = rng.choice([(FILLER, "The walrus weighs 900 kg. "), ("天气不错我们出去走走", "海象重九百公斤")])
        text = filler * rng.randint(0, 60) + fact + filler * rng.randint(0, 60)
        keyword_index.replace_chunks("s", "k", [Chunk(text)])
        [hit] = await keyword_index.search_chunks(["s"], "walrus 海象", 1)
        max_chars = rng.choice([120, 300, 600])
        snippet = hit.extract_snippet(max_chars)
        assert len(snippet) <= max_chars
        assert fact.strip() in snippet
        assert snippet.strip("…") in text
        for max_chars in range(4):
            assert len(hit.extract_snippet(max_chars)) <= max_chars


@pytest.mark.parametrize(("live_chunk_count", "expected_keys"), [(0, []), (3000, ["live"])])
async def test_purge_erases_deleted_terms_from_database_file(
    keyword_index, store, home, live_chunk_count, expected_keys
):
    live_chunks = [Chunk(f"word{number} {FILLER}") for number in range(live_chunk_count)]
    with store.db.begin_transaction():
        keyword_index.replace_chunks("s", "secret", [Chunk("qqzzsecret")])
        keyword_index.replace_chunks("s", "live", live_chunks)
        keyword_index.replace_chunks("s", "transient", [Chunk("jjxxsecret")])
        keyword_index.remove_chunks("s", ["transient"])
    keyword_index.remove_chunks("s", ["secret"])
    await keyword_index.purge_deleted()
    store.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    database_bytes = home.database_path.read_bytes()
    assert b"qqzz" not in database_bytes
    assert b"jjxx" not in database_bytes
    assert await search_keys(keyword_index, "word7") == expected_keys


async def test_search_retries_when_a_chunk_is_replaced_concurrently(populated_index, monkeypatch):
    search_similar = populated_index._vector_client.search_similar
    replacement_text = "The engineers closed both bridges."
    pending_replacements = [replacement_text]

    async def replace_chunk_and_search(*arguments):
        if pending_replacements:
            populated_index.replace_chunks("s", "en", [Chunk(pending_replacements.pop())])
        return await search_similar(*arguments)

    monkeypatch.setattr(populated_index._vector_client, "search_similar", replace_chunk_and_search)
    hits = await populated_index.search_chunks(["s"], "bridges", 1)
    assert [hit.text for hit in hits] == [replacement_text]
