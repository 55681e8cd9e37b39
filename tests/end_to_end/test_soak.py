"""A short soak test, and the failure detection of its delivery tracker."""

import pytest

from tests.fakes.telegram import FakeTelegram
from tests.harness.app import OWNER_ID
from tests.harness.soak.delivery_tracker import DeliveryTracker
from tests.harness.soak.driver import SoakConfig, get_failures, run_soak


async def test_short_soak_has_no_failures(tmp_path):
    metrics = await run_soak(SoakConfig(messages=120, kills=5, worker_kills=0, hangs=0), tmp_path)
    assert get_failures(metrics) == {}, metrics
    assert metrics["messages"] == 120
    assert metrics["kills"] == 5
    assert metrics["files_sent"] > 0
    assert metrics["images_sent"] > 0
    assert metrics["facts_extracted"] > 0


@pytest.mark.parametrize(
    ("delivered_labels", "crash_count", "expected_failures"),
    [
        ("AB", 0, {}),
        ("AAB", 1, {}),
        ("A", 0, {"unanswered": 1}),
        ("BA", 0, {"out_of_order": 1}),
        ("AaB", 1, {"answered_twice": 1}),
        ("AAB", 0, {"unexplained_duplicates": 1}),
        ("AAAB", 1, {"unexplained_duplicates": 1}),
        ("C", 0, {}),
        ("B", 0, {"unanswered": 1}),
        ("AC", 0, {"answered_twice": 1}),
    ],
)
def test_delivery_tracker_detects_failures(delivered_labels, crash_count, expected_failures):
    """Answers A and a are two generations for the first question, B is for the second, and C is for both."""
    tracker = DeliveryTracker()
    bot = FakeTelegram().add_bot()
    chat = bot.get_private_user(OWNER_ID).chat
    first_marker = tracker.register_question(chat, bot, 1)
    second_marker = tracker.register_question(chat, bot, 1)
    prompts = {"C": f"{first_marker} {second_marker}", "A": first_marker, "a": first_marker, "B": second_marker}
    answers = {label: tracker.build_answer(prompt) for label, prompt in prompts.items()}
    for label in delivered_labels:
        bot.sendMessage(OWNER_ID, answers[label])
    for index, message in enumerate(chat.messages):
        message.sent_at = index
    tracker.daemon_start_times = [0.5] * crash_count
    assert get_failures(tracker.compute_metrics()) == expected_failures
