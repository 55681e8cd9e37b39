import pytest

from engine.parsing.repetition import truncate_repetition
from engine.remote.completion import CompletionAccumulator
from tests.engine.request_helpers import MATRIX_TEXT, build_chunk, build_request, generate_words


def accumulate_text(prompt, deltas):
    """Stream `deltas` until a loop is detected, and return the response text."""
    accumulator = CompletionAccumulator(build_request(prompt, max_tokens=4096))
    for delta in deltas:
        if not accumulator.finish_reason:
            accumulator.add_chunk(build_chunk(content=delta))
    return accumulator.build_response().text


@pytest.mark.parametrize("word_count", [1, 3, 40, 300])
def test_loop_is_truncated_after_first_period(word_count):
    unit = generate_words(word_count, seed=word_count) + ". "
    truncated_text = truncate_repetition("Start! " + unit * 400)
    assert truncated_text.startswith("Start!")
    assert len(truncated_text) <= len("Start! " + unit)


def test_aperiodic_text_is_not_a_loop():
    assert truncate_repetition(generate_words(3000)) is None
    table = "".join(f"| row {index} | the same long cell, {'again ' * 9}|\n" for index in range(99))
    assert truncate_repetition(table) is None


@pytest.mark.parametrize(
    "row", ["0 " * 20, "[1, 1, 1, 1, 1, 1, 1, 1, 1, 1],", "| name | to be filled in | none |", "ab & " * 9 + "ab \\\\"]
)
def test_identical_data_rows_are_allowed_up_to_a_limit(row):
    assert all(truncate_repetition("Here:\n" + f"{row}\n" * row_count) is None for row_count in range(100))
    assert len(truncate_repetition("Here:\n" + f"{row}\n" * 130)) <= len(f"Here:\n{row}\n")


def test_streamed_matrix_is_not_truncated():
    assert accumulate_text("Hi", MATRIX_TEXT) == MATRIX_TEXT


def test_repeated_prose_line_is_a_loop():
    assert truncate_repetition("- I am sorry, that was wrong of me.\n" * 40)


@pytest.mark.parametrize(
    ("prompt", "repeat_count", "expected_count"),
    [
        ("Write this line 50 times", 50, 50),
        ("write it fifty times", 50, 50),
        ("把这句话写50遍", 50, 50),
        ("Write this line 50 times", 110, 1),
        ("I take it 3 times a day, and I am 50", 50, 1),
        ("<quoted>I said so 50 times</quoted> Sorry?", 50, 1),
    ],
)
def test_requested_repetition_is_allowed(prompt, repeat_count, expected_count):
    line = "I will not talk in class again.\n"
    assert accumulate_text(prompt, [line] * repeat_count) == (line * expected_count).strip()
