"""Measure how accurately /forget detects later texts that repeat an erased message.

    python -m benchmarks.erasure_matching DATA [--split tuning]

LoCoMo's observations are model-written sentences about one message each, like the lines of a summary. In BEAM, one
exchange is erased, and the later responses of the same chat and the responses of another chat are classified.
"""

import random
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from benchmarks.chat_datasets import DatasetChat, DatasetMessage, load_beam, load_locomo
from benchmarks.common import SPLITS, create_argument_parser
from knowledge.search.lexicon import Lexicon
from memory.erasure.distinctive_terms import DistinctiveTerms, Phrase

ERASED_MESSAGES_PER_CHAT = 40
ERASED_EXCHANGES_PER_CHAT = 8


class RepetitionDetector:
    """Classifies texts by the distinctive terms of the messages at `erased_indexes`."""

    def __init__(self, lexicon: Lexicon, messages: Sequence[DatasetMessage], erased_indexes: range) -> None:
        self._terms = DistinctiveTerms(lexicon.get_word_rarities)
        for index in erased_indexes:
            message = messages[index]
            self._terms.add_text(message.text, index, "person" if message.role == "user" else "model")
        self._ignored_phrases: set[Phrase] = set()
        for message in messages[: erased_indexes.start]:
            self.ignore_phrases(message.text)

    def ignore_phrases(self, text: str) -> None:
        """Stop matching the phrases of `text`, which is a source independent of the erased messages."""
        self._ignored_phrases |= self._terms.find_phrases(text)

    def is_repetition(self, text: str) -> bool:
        return bool(self._terms.find_significant_phrases(text) - self._ignored_phrases)


def measure_summary_sentences(chats: list[DatasetChat], lexicon: Lexicon) -> None:
    rng = random.Random(0)
    related_results = []
    later_results = []
    for chat in chats:
        for observation in rng.sample(chat.observations, ERASED_MESSAGES_PER_CHAT):
            index = observation.message_index
            detector = RepetitionDetector(lexicon, chat.messages, range(index, index + 1))
            related_results.append(detector.is_repetition(observation.text))
            later_results += [
                detector.is_repetition(other.text) for other in chat.observations if other.message_index > index + 3
            ]
    print(
        f"LoCoMo, sentences erased: about the message {mean(related_results):.1%}, "
        f"about a later message {mean(later_results):.1%}"
    )


def measure_responses(chats: list[DatasetChat], lexicon: Lexicon) -> None:
    rng = random.Random(0)
    later_results = []
    unrelated_results = []
    for chat, other_chat in zip(chats, [*chats[1:], chats[0]], strict=True):
        for index in rng.sample(range(0, len(chat.messages) - 30, 2), ERASED_EXCHANGES_PER_CHAT):
            detector = RepetitionDetector(lexicon, chat.messages, range(index, index + 2))
            unrelated_results += [detector.is_repetition(response.text) for response in other_chat.messages[1:60:2]]
            for message in chat.messages[index + 2 :]:
                if message.role == "user":
                    detector.ignore_phrases(message.text)
                else:
                    later_results.append(detector.is_repetition(message.text))
    print(
        f"BEAM, responses erased: later in the chat {mean(later_results):.1%}, "
        f"in another chat {mean(unrelated_results):.1%}"
    )


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="held-out")
    options = parser.parse_args()
    split = SPLITS[options.split]
    lexicon = Lexicon()
    measure_summary_sentences(load_locomo(options.data)[split], lexicon)
    measure_responses(load_beam(options.data)[split], lexicon)


if __name__ == "__main__":
    main()
