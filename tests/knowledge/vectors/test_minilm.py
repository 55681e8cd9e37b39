"""Tests that the numpy MiniLM matches sentence-transformers, whose vectors existing indexes contain."""

import subprocess
import sys
import unicodedata

import pytest

from knowledge.vectors import minilm
from knowledge.vectors.embedder import Embedder, SentenceTransformerModel
from runtime.environment import build_hub_environment

LONG_TEXT = "The committee reviewed the budget. Пчёлы делают мёд из нектара. 会议推迟到下周二举行。" * 12
TEXTS = [
    *("", " \n", "ok", "My dog is called Rex.", "Die Steuererklärung ist im April fällig.", "Где запасной ключ?"),
    *("我把备用钥匙放在花盆下面。", "駅まで歩いて１０分です", "Tôi sống ở Việt Nam", "مَرْحَبًا بكم", "नमस्ते दुनिया", "น้ำดื่ม"),
    *("def f(x):\r\n\treturn x**2  # ﬁne", "❤️ 👍🏽 𓀀𓀁 1 299,50 €", LONG_TEXT),
]


@pytest.fixture(scope="module")
def embedder():
    return Embedder(minilm.MODEL_NAME)


def list_windows(embedder, text):
    return [(window_text.strip(), token_count) for window_text, token_count in embedder.split_into_windows(text)]


def test_minilm_vectors_and_windows_match_sentence_transformers(embedder, monkeypatch):
    monkeypatch.setattr(minilm, "MiniLM", lambda: SentenceTransformerModel(minilm.MODEL_NAME))
    reference_embedder = Embedder(minilm.MODEL_NAME)
    similarities = (embedder.embed_documents(TEXTS) * reference_embedder.embed_documents(TEXTS)).sum(axis=1)
    assert similarities == pytest.approx(1, abs=2e-5)
    _, query_vector = embedder.embed_queries(["Hi", LONG_TEXT])
    [expected_query_vector] = reference_embedder.embed_queries([LONG_TEXT])
    assert query_vector @ expected_query_vector == pytest.approx(1, abs=2e-5)
    windows = list_windows(embedder, LONG_TEXT)
    assert windows == list_windows(reference_embedder, LONG_TEXT)
    assert len(windows) > 2


def test_minilm_embeds_nfd_and_nfc_filenames_identically(embedder):
    filename = "Hợp đồng thuê nhà, 계약서"
    [nfc_vector] = embedder.embed_queries([filename])
    [nfd_vector] = embedder.embed_queries([unicodedata.normalize("NFD", filename)])  # macOS filenames use NFD.
    assert nfd_vector @ nfc_vector == pytest.approx(1, abs=1e-6)


def test_minilm_loads_offline_from_existing_cache_without_torch(tmp_path):
    model_directory = tmp_path / f"models--{minilm.MODEL_NAME.replace('/', '--')}"
    revision = "0" * 40
    (model_directory / "refs").mkdir(parents=True)
    (model_directory / "refs/main").write_text(revision)
    snapshot_directory = model_directory / "snapshots" / revision
    snapshot_directory.mkdir(parents=True)
    for filename in ("tokenizer.json", "model.safetensors"):
        (snapshot_directory / filename).symlink_to(minilm._fetch_model_file(filename))
    script = (
        "import sys; from knowledge.vectors.embedder import Embedder; "
        f"Embedder({minilm.MODEL_NAME!r}); print(*sys.modules)"
    )
    environment = build_hub_environment() | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path / "missing"),
        "SENTENCE_TRANSFORMERS_HOME": str(tmp_path),
    }
    imported_modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert not {"torch", "transformers", "tokenizers"} & set(imported_modules)
