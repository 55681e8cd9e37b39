"""Checks that every question in the soak test is answered exactly once and in order."""

import itertools
import random
import re
from bisect import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

QUESTION_PATTERN = re.compile(r"\bq(\d+)\b")
FRAGMENT_PATTERN = re.compile(r"answer (\d+) turn (\d+) fragment (\d+) of (\d+)")
QUARANTINED_MESSAGE = "I have set it aside"
SHORT_FILLER_WORDS = 5
LONG_FILLER_WORDS = 350  # Two fragments of this length exceed Telegram's limit, so each is sent as its own message.


class Fragment(NamedTuple):
    """The header of one part of an answer. `number` runs from 1 to `total_count`."""

    question_id: int
    turn_id: int
    number: int
    total_count: int


class DeliveryTracker:
    """Records the questions and the generated answers, and compares them with the messages that were delivered.

    Attributes:
        question_ids: The ids of the questions in the order sent, keyed by (chat, bot).
        fragment_counts: The number of fragments in the answer, keyed by question id.
        previous_question_ids: The id of the preceding question, if the same user sent both to the same agent.
        batches: The ids of the questions that a turn answered, keyed by turn id.
        last_question_in_batch: For each question id, the last id of the most recent batch that included it.
        lost_responses: How often Telegram accepted a message but its HTTP response was lost, keyed by text.
        daemon_start_times: The monotonic start time of each daemon process.
    """

    def __init__(self):
        self.question_ids = defaultdict(list)
        self.fragment_counts = {}
        self.previous_question_ids = {}
        self.batches = {}
        self.last_question_in_batch = {}
        self.lost_responses = Counter()
        self.daemon_start_times = []
        self._turn_counter = itertools.count()
        self._last_coalescing_keys = {}

    @property
    def question_count(self):
        return len(self.fragment_counts)

    def register_question(self, chat, bot, fragment_count, coalescing_key=None):
        """Record a new question, and return the marker to include in its text.

        Consecutive questions to one bot in one chat may be coalesced if their `coalescing_key` is equal.
        """
        question_id = self.question_count
        earlier_ids = self.question_ids[chat, bot]
        if earlier_ids and self._last_coalescing_keys[chat, bot] == coalescing_key:
            self.previous_question_ids[question_id] = earlier_ids[-1]
        self._last_coalescing_keys[chat, bot] = coalescing_key
        self.fragment_counts[question_id] = fragment_count
        earlier_ids.append(question_id)
        return f"q{question_id}"

    def get_question_batch(self, unanswered_text):
        """Return the ids of the questions in `unanswered_text` that the current turn must answer."""
        *earlier_ids, last_id = map(int, QUESTION_PATTERN.findall(unanswered_text))
        batch = [last_id]
        while self.previous_question_ids.get(batch[0]) in earlier_ids:
            batch.insert(0, self.previous_question_ids[batch[0]])
        return batch

    def build_answer(self, unanswered_text):
        """Return the model's response. Its unique turn id distinguishes a second generation from a redelivery."""
        turn_id = next(self._turn_counter)
        batch = self.get_question_batch(unanswered_text)
        question_id = batch[-1]
        self.batches[turn_id] = batch
        self.last_question_in_batch |= dict.fromkeys(batch, question_id)
        fragment_count = self.fragment_counts[question_id]
        word_count = LONG_FILLER_WORDS if fragment_count > 1 else SHORT_FILLER_WORDS
        # The filler is distinct numbers, because Pinyon aborts a generation that repeats itself.
        filler = "".join(f" {word}" for word in random.Random(turn_id).sample(range(10**5, 10**6), word_count))
        return "\n\n".join(
            f"answer {question_id} turn {turn_id} fragment {index + 1} of {fragment_count}{filler}"
            for index in range(fragment_count)
        )

    def count_pending_turns(self, only_chat=None):
        """Return the number of turns whose last fragment is undelivered, excluding those reported as quarantined."""
        return sum(
            max(0, self._count_unanswered_batches(chat, bot) - _count_quarantine_notices(chat, bot))
            for chat, bot in self.question_ids
            if only_chat in (None, chat)
        )

    def compute_metrics(self):
        metrics = Counter(answered_twice=0, out_of_order=0, unexplained_duplicates=0)
        for (chat, bot), question_ids in self.question_ids.items():
            deliveries = _list_deliveries(chat, bot)
            fragments = [fragment for _, fragment in deliveries]
            metrics["answered_twice"] += self._count_repeated_answers(fragments)
            metrics["out_of_order"] += not self._is_in_order(fragments, question_ids)
            metrics["quarantined"] += _count_quarantine_notices(chat, bot)
            metrics.update(self._count_duplicates(deliveries))
        return {"unanswered": self.count_pending_turns(), **metrics}

    def count_unexpected_messages(self):
        """Return a Counter of the bots' messages that are not answers, with each number replaced by "N"."""
        texts = (message.text for chat, bot in self.question_ids for message in _list_bot_messages(chat, bot))
        return Counter(re.sub(r"\d+", "N", text)[:100] for text in texts if not FRAGMENT_PATTERN.search(text))

    def _count_repeated_answers(self, fragments):
        turn_ids = {fragment.turn_id for fragment in fragments}
        answered_ids = [question_id for turn_id in turn_ids for question_id in self.batches[turn_id]]
        return len(answered_ids) - len(set(answered_ids))

    def _is_in_order(self, fragments, question_ids):
        """Return whether `fragments` follow the order of `question_ids`, ignoring adjacent duplicates."""
        fragment_keys = ((fragment.question_id, fragment.number) for fragment in fragments)
        actual_order = [key for key, _ in itertools.groupby(fragment_keys)]
        answered_ids = {fragment.question_id for fragment in fragments}
        expected_order = [
            (question_id, index + 1)
            for question_id in question_ids
            if question_id in answered_ids
            for index in range(self.fragment_counts[question_id])
        ]
        return actual_order == expected_order

    def _count_duplicates(self, deliveries):
        """Count adjacent duplicates. Each must be explained by a restart between the two or by a lost response."""
        metrics = Counter()
        unmatched_losses = self.lost_responses.copy()
        for (message, fragment), (next_message, next_fragment) in itertools.pairwise(deliveries):
            if fragment != next_fragment:
                continue
            metrics["duplicate_fragments"] += 1
            if self._get_process_index(message) == self._get_process_index(next_message):
                metrics["unexplained_duplicates"] += unmatched_losses[message.text] < 1
                unmatched_losses[message.text] -= 1
        return metrics

    def _get_process_index(self, message):
        """Return the index of the daemon process that sent `message`."""
        return bisect(self.daemon_start_times, message.sent_at)

    def _count_unanswered_batches(self, chat, bot):
        answered_ids = {
            question_id
            for _, fragment in _list_deliveries(chat, bot)
            if fragment.number == fragment.total_count
            for question_id in self.batches[fragment.turn_id]
        }
        unanswered_ids = set(self.question_ids[chat, bot]) - answered_ids
        return len({self.last_question_in_batch.get(question_id, question_id) for question_id in unanswered_ids})


def _list_bot_messages(chat, bot):
    return [message for message in chat.messages if message.bot is bot and message not in bot.silent_messages]


def _list_deliveries(chat, bot):
    """Return a (message, fragment) pair for each fragment that `bot` delivered to `chat`."""
    return [
        (message, Fragment(*map(int, groups)))
        for message in _list_bot_messages(chat, bot)
        for groups in FRAGMENT_PATTERN.findall(message.text)
    ]


def _count_quarantine_notices(chat, bot):
    return sum(QUARANTINED_MESSAGE in message.text for message in _list_bot_messages(chat, bot))
