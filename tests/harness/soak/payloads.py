"""Attaches files, images and facts to some of the soak test's questions, and checks that they are processed."""

import re
import sqlite3
from collections import Counter
from contextlib import closing

from tests.fakes.model_server import build_tool_call
from tests.harness.images import build_image, decode_request_images

PAYLOAD_RATES = {"file": 0.06, "table": 0.03, "image": 0.06, "fact": 0.15}
FILE_TEMPLATES = {
    "file": ("parcel-{}.txt", "It is in locker {}.\n"),
    "table": ("prices-{}.csv", "item,place\nrope,locker {}\n"),
}
FACT_PATTERN = re.compile(r"My bicycle is in locker \d{7}\.")
LOCKER_PATTERN = re.compile(r"locker (\d{7})")
FIRST_LOCKER_NUMBER = 1_000_000  # The locker number in a payload is this plus the question id.
MAX_FACTS_PER_RESPONSE = 20


def sample_outcome(rng, rates):
    """Return a key of `rates` with the probability that is its value, or None with the remaining probability."""
    (outcome,) = rng.choices([*rates, None], [*rates.values(), 1 - sum(rates.values())])
    return outcome


class PayloadTracker:
    def __init__(self, rng):
        self._rng = rng
        self._kinds_by_question = {}
        self._chat_ids_by_question = {}
        self._missing_question_ids = set()
        self._leaked_question_ids = set()

    def send_question(self, user, text, question_id):
        """Send `text` as `user`, with a random payload or none."""
        kind = sample_outcome(self._rng, PAYLOAD_RATES)
        self._kinds_by_question[question_id] = kind
        self._chat_ids_by_question[question_id] = user.chat.id
        if kind in FILE_TEMPLATES:
            name_template, content_template = FILE_TEMPLATES[kind]
            content = content_template.format(FIRST_LOCKER_NUMBER + question_id)
            user.send_document(name_template.format(question_id), content.encode(), caption=text)
        elif kind == "image":
            user.send_image(build_image(size=_get_image_size(question_id)), caption=text)
        elif kind == "fact":
            user.send_text(text.replace("? ", f"? {_build_fact(question_id)} "))
        else:
            user.send_text(text)

    def inspect_request(self, request, question_ids):
        """Record the payloads of `question_ids` that `request` lacks, and those that it has from another chat.

        In the first request of a turn, missing files are not recorded. The tool calls that read them are returned.
        """
        present_ids = {int(number) - FIRST_LOCKER_NUMBER for number in LOCKER_PATTERN.findall(request.prompt)}
        chat_id = self._chat_ids_by_question.get(question_ids[-1])
        self._leaked_question_ids.update(
            question_id for question_id in present_ids if self._chat_ids_by_question[question_id] != chat_id
        )
        unread_file_ids = [
            question_id
            for question_id in question_ids
            if self._kinds_by_question.get(question_id) in FILE_TEMPLATES and question_id not in present_ids
        ]
        if unread_file_ids and request.tool_result is None:
            return [self._build_read_call(question_id) for question_id in unread_file_ids]
        image_sizes = {image.size for image in decode_request_images(request)}
        missing_image_ids = [
            question_id
            for question_id in question_ids
            if self._kinds_by_question.get(question_id) == "image" and _get_image_size(question_id) not in image_sizes
        ]
        self._missing_question_ids.update(unread_file_ids, missing_image_ids)
        return []

    def extract_facts(self, request):
        """Model script for fact extraction: call `remember` for each fact, and call it again if interrupted."""
        if request.tool_result and "You were interrupted" not in request.tool_result:
            return "none"
        transcript = "\n".join(request.texts[1:])
        facts = list(dict.fromkeys(FACT_PATTERN.findall(transcript)))[-MAX_FACTS_PER_RESPONSE:]
        return [build_tool_call("remember", fact=fact, quote=fact) for fact in facts] or "none"

    def compute_metrics(self, database_path):
        """Return the payload metrics. Each fact must be stored once, or its message must await extraction."""
        with closing(sqlite3.connect(database_path)) as connection:
            quote_rows = connection.execute("SELECT quote FROM facts").fetchall()
            pending_rows = connection.execute("SELECT text FROM messages JOIN unreviewed ON id = message").fetchall()
        stored_facts = Counter(fact for (quote,) in quote_rows for fact in FACT_PATTERN.findall(quote))
        pending_text = "\n".join(text for (text,) in pending_rows)
        sent_facts = [
            _build_fact(question_id) for question_id, kind in self._kinds_by_question.items() if kind == "fact"
        ]
        sent_counts = Counter(self._kinds_by_question.values())
        return {
            **{f"{kind}s_sent": sent_counts[kind] for kind in PAYLOAD_RATES},
            "facts_extracted": len(stored_facts),
            "facts_lost": sum(fact not in stored_facts and fact not in pending_text for fact in sent_facts),
            "facts_extracted_twice": stored_facts.total() - len(stored_facts),
            "attachments_missing_from_prompt": len(self._missing_question_ids),
            "cross_tenant_leaks": len(self._leaked_question_ids),
        }

    def _build_read_call(self, question_id):
        name_template, _ = FILE_TEMPLATES[self._kinds_by_question[question_id]]
        return build_tool_call("read_file", name=name_template.format(question_id))


def _build_fact(question_id):
    return f"My bicycle is in locker {FIRST_LOCKER_NUMBER + question_id}."


def _get_image_size(question_id):
    """Return a width and height that identify the image of `question_id`."""
    return 64 + question_id % 64, 64 + question_id // 64
