"""Matching of numbers and alphanumeric codes regardless of their spacing, punctuation, case and numeral system."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, chain

MIN_CODE_CHARS = 4
MIN_LETTER_CODE_CHARS = 12  # A shorter string without a digit is a word.
MAX_TIME_DIGITS = 4
MIN_NATIONAL_NUMBER_DIGITS = 8
MAX_COUNTRY_CODE_DIGITS = 3
MIN_GROUPED_CODE_CHARS = 10  # This excludes dates.
MAX_GROUPED_CODE_CHARS = 34  # This is the length of the longest IBAN.
# A group has at least two characters and a digit, or is the four-letter bank code of an IBAN.
GROUP_PATTERN = r"(?:(?=[a-z]*+[0-9])[a-z0-9]{2,}+|(?<=[a-z]{2}[0-9]{2} )[a-z]{4}\b)"
GROUPED_CODE_PATTERN = re.compile(rf"\b{GROUP_PATTERN}(?:[-\u2013 ./()]{{1,3}}{GROUP_PATTERN})++")
SEPARATOR_RUN_PATTERN = re.compile(r"[\W_]+")
NON_ASCII_DIGIT_PATTERN = re.compile(r"[^\D0-9]")
LETTER_PATTERN = r"[^\W\d_]"
# Japanese input methods insert U+30FC for the hyphen key, and Unicode classifies it as a letter.
KATAKANA_HYPHEN_PATTERN = re.compile(r"(?<=\d)\u30fc(?=\d)")
PHONE_SEPARATOR_PATTERN = r"[\W_]{0,3}+"


def normalize_text(text: str) -> str:
    """Fold case and compatibility characters, and convert all decimal digits to ASCII."""
    if text.isascii():
        return text.lower()
    folded_text = KATAKANA_HYPHEN_PATTERN.sub("-", unicodedata.normalize("NFKC", text).casefold())
    return NON_ASCII_DIGIT_PATTERN.sub(lambda match: str(int(match[0])), folded_text)


def remove_separators(text: str) -> str:
    return SEPARATOR_RUN_PATTERN.sub("", text)


def is_code(text: str) -> bool:
    """Return whether `text` has enough letters and digits to be matched regardless of its separators."""
    characters = remove_separators(text)
    return len(characters) >= (MIN_LETTER_CODE_CHARS if characters.isalpha() else MIN_CODE_CHARS)


def iter_grouped_codes(text: str, *, include_subspans: bool = False) -> Iterator[str]:
    """Yield each long code that the normalized `text` writes in groups, such as an IBAN, without its separators.

    With `include_subspans`, also yield each run of its consecutive groups, since another number may be adjacent.
    """
    for match in GROUPED_CODE_PATTERN.finditer(text):
        groups = SEPARATOR_RUN_PATTERN.split(match[0])
        codes: Iterable[str] = ["".join(groups)]
        if include_subspans:
            max_group_count = MAX_GROUPED_CODE_CHARS // 2
            codes = chain.from_iterable(
                accumulate(groups[start : start + max_group_count]) for start in range(len(groups))
            )
        yield from (code for code in codes if MIN_GROUPED_CODE_CHARS <= len(code) <= MAX_GROUPED_CODE_CHARS)


def list_national_numbers(number: str) -> list[str]:
    """Return the digits of the normalized phone `number` after its trunk prefix or after each possible country code."""
    digits = remove_separators(number.replace("(0)", "") if "+" in number else number)
    if "+" in number or digits.startswith("00"):
        candidates = [digits.removeprefix("00")[length:] for length in range(1, MAX_COUNTRY_CODE_DIGITS + 1)]
    else:
        candidates = [digits[1:]] if digits.startswith("0") else []
    return [candidate for candidate in candidates if len(candidate) >= MIN_NATIONAL_NUMBER_DIGITS]


@lru_cache(maxsize=1000)
def compile_phone_pattern(national_number: str) -> re.Pattern[str]:
    """Return a pattern for `national_number` after the trunk prefix 0 or a country code, in a normalized text."""
    prefix_pattern = rf"(?<!\d)(?:0|(?:\+|00)\d{{1,{MAX_COUNTRY_CODE_DIGITS}}})"
    return re.compile(PHONE_SEPARATOR_PATTERN.join([prefix_pattern, *national_number]) + r"(?!\d)")


@lru_cache(maxsize=1000)
def compile_code_pattern(code: str, *, is_prefilter: bool = False) -> re.Pattern[str]:
    """Return a pattern for the letters and digits of `code` in a text that `normalize_text` returned.

    Any whitespace and up to three other separators may follow each character. Unless `is_prefilter`, a match cannot be
    a part of a longer number or word, and "1030" does not match the time "10:30".
    """
    characters = remove_separators(normalize_text(code))
    can_be_time = characters.isdecimal() and len(characters) <= MAX_TIME_DIGITS and ":" not in code
    punctuation = r"[^\w\s:]" if can_be_time and not is_prefilter else r"[^\w\s]"
    pattern = rf"\s*+(?:(?:{punctuation}|_)\s*+){{0,3}}+".join(characters)
    if is_prefilter:
        return re.compile(pattern)
    start_class, end_class = (r"\d" if characters[index].isdecimal() else LETTER_PATTERN for index in (0, -1))
    return re.compile(rf"(?<!{start_class}){pattern}(?!{end_class})")
