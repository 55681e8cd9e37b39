"""Format a cell value as Excel displays it. Dates use ISO 8601, because Excel's output depends on the locale."""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

TOKEN_PATTERN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|[eE][-+]|.', re.IGNORECASE | re.DOTALL)
CONDITION_PATTERN = re.compile(r"\[([<>=]+) ?(-?\d+\.?\d*)\]")
COMPARISON_OPERATORS = {"<": operator.lt, ">": operator.gt, "=": operator.eq, "<=": operator.le, ">=": operator.ge}
DIGIT_PLACEHOLDERS = ("0", "#", "?")


def apply_number_format(value: object, number_format: str) -> str:
    """Return the display text of `value` under the Excel format code `number_format`."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return f"{value:.15g}" if number_format in ("General", "@", "") else _format_number(value, number_format)
    if isinstance(value, timedelta):
        return _format_duration(value, _extract_time_codes(number_format))
    if isinstance(value, time):
        return _format_time(value, _extract_time_codes(number_format))
    if isinstance(value, date):
        return _format_date(value, _extract_time_codes(number_format))
    return str(value)


def is_identifier_format(number_format: str) -> bool:
    """Return whether `number_format` displays an identifier, such as a postal code or a telephone number."""
    tokens = _parse_sections(number_format)[-1]
    mask = "".join("0" if token in DIGIT_PLACEHOLDERS else token for token in tokens)
    has_literal_between_digits = bool(re.search(r"0[^0.,/eE]+0", mask))
    return number_format.startswith("00") or (has_literal_between_digits and "/" not in mask and "E" not in mask)


@lru_cache(maxsize=1000)
def _parse_sections(number_format: str) -> list[list[str]]:
    """Return the tokens of each semicolon-separated section that applies to numbers."""
    sections: list[list[str]] = [[]]
    for token in TOKEN_PATTERN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [section for section in sections[:3] if "@" not in section] or [["General"]]


def _select_section(value: float, number_format: str) -> tuple[list[str], str]:
    """Return the tokens of the section that applies to `value`, and the sign to prepend."""
    sections = _parse_sections(number_format)
    sign = "-" if value < 0 else ""
    if CONDITION_PATTERN.search(number_format):
        for section in sections:
            condition = CONDITION_PATTERN.search("".join(section))
            if not condition or COMPARISON_OPERATORS.get(condition[1], operator.ne)(value, float(condition[2])):
                has_negative_marker = {"-", "\\-", "(", "\\("} & set(section[:3])
                return section, "" if has_negative_marker else sign
        return ["General"], sign
    if value < 0 and len(sections) > 1:
        # A section that marks negative values only by color needs the sign, because the output has no color.
        negative_marker = re.search("[-−(▲▼]|[CD]R", _render_literals(sections[1]), re.IGNORECASE)
        return sections[1], "" if negative_marker else sign
    if value == 0 and len(sections) > 2:
        return sections[2], sign
    return sections[0], sign


def _format_number(value: float, number_format: str) -> str:
    tokens, sign = _select_section(value, number_format)
    general_text = f"{abs(value):.15g}"
    placeholder_indexes = [index for index, token in enumerate(tokens) if token in DIGIT_PLACEHOLDERS]
    if not placeholder_indexes:
        text = "".join(general_text if token.lower() == "general" else _render_literal(token) for token in tokens)
        text = text.strip()
        return sign + text if text else f"{value:.15g}"
    start = placeholder_indexes[0]
    if start > 0 and tokens[start - 1] == ".":
        start -= 1
    end = placeholder_indexes[-1] + 1
    digit_tokens = tokens[start:end]
    magnitude = Decimal(general_text) * 100 ** tokens.count("%")
    while tokens[end : end + 1] == [","]:  # Each trailing comma scales the value by a thousand.
        magnitude /= 1000
        end += 1
    prefix = _render_literals(tokens[:start])
    suffix = _render_literals(tokens[end:])
    if "/" in digit_tokens + tokens[end : end + 1] and "?" in digit_tokens:
        return sign + prefix + _format_fraction(magnitude, "".join(tokens[start:]))
    digits = _format_digits(magnitude, digit_tokens)
    if not re.search("[1-9]", digits):
        sign = ""
    return " ".join(f"{sign}{prefix}{digits}{suffix}".split()) or "0"


def _format_digits(magnitude: Decimal, tokens: list[str]) -> str:
    """Format `magnitude` with the tokens that lie between a section's first and last digit placeholders."""
    exponent_index = next((index for index, token in enumerate(tokens) if token.upper() in ("E+", "E-")), len(tokens))
    point_index = tokens.index(".") if "." in tokens[:exponent_index] else exponent_index
    integer_tokens = tokens[:point_index]
    decimal_tokens = [token for token in tokens[point_index:exponent_index] if token in DIGIT_PLACEHOLDERS]
    if exponent_index < len(tokens):
        return f"{float(magnitude):.{len(decimal_tokens)}E}"
    rounded_value = Context(400, ROUND_HALF_UP).quantize(magnitude, Decimal(10) ** -len(decimal_tokens))
    group_separator = "," if "," in integer_tokens else ""
    integer_part, _, fractional_part = f"{rounded_value:{group_separator}f}".partition(".")
    fractional_part = fractional_part.rstrip("0").ljust(decimal_tokens.count("0"), "0")
    if integer_tokens and not group_separator:
        integer_part = _fill_placeholders(integer_part, integer_tokens)
    return f"{integer_part or 0}.{fractional_part}" if fractional_part else integer_part


def _fill_placeholders(digits: str, tokens: list[str]) -> str:
    """Substitute `digits` into the placeholders in `tokens` from right to left, keeping literals such as hyphens."""
    remaining_digits = list(digits.lstrip("0"))
    text = ""
    for token in reversed(tokens):
        if token not in DIGIT_PLACEHOLDERS:
            text = _render_literal(token) + text
        elif remaining_digits:
            text = remaining_digits.pop() + text
        else:
            text = token.strip("#?") + text
    return "".join(remaining_digits) + text


def _format_fraction(magnitude: Decimal, pattern: str) -> str:
    denominator_pattern = re.split(r"[^\d?#]", pattern.partition("/")[2])[0]
    if denominator_pattern.isdecimal() and int(denominator_pattern):
        denominator = int(denominator_pattern)
        numerator = round(magnitude * denominator)
    else:
        max_denominator = max(1, 10 ** len(denominator_pattern) - 1)
        numerator, denominator = Fraction(magnitude).limit_denominator(max_denominator).as_integer_ratio()
    integer_part, remainder = divmod(numerator, denominator)
    return f"{integer_part or ''} {remainder}/{denominator}".strip() if remainder else str(integer_part)


def _render_literals(tokens: list[str]) -> str:
    return "".join(map(_render_literal, tokens))


def _render_literal(token: str) -> str:
    """Return the text that `token` displays. Colors, conditions, spacing and fill characters display nothing."""
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _extract_time_codes(number_format: str) -> str:
    """Return the first section in lowercase, without quoted text, escapes, colors and locales."""
    tokens = _parse_sections(number_format)[0]
    return "".join(token for token in tokens if re.fullmatch(r".|\[[hms]+\]", token, re.IGNORECASE)).lower()


def _format_duration(value: timedelta, codes: str) -> str:
    sign = "-" if value < timedelta() else ""
    total_seconds = round(abs(value.total_seconds()))
    seconds_suffix = f":{total_seconds % 60:02}" if "s" in codes else ""
    if "[h" in codes:
        return f"{sign}{total_seconds // 3600}:{total_seconds // 60 % 60:02}{seconds_suffix}"
    if "[m" in codes:
        return f"{sign}{total_seconds // 60}{seconds_suffix}"
    return f"{sign}{total_seconds}"


def _format_time(value: time, codes: str) -> str:
    if ".0" in codes:
        timespec = "milliseconds"
    elif "s" in codes:
        timespec = "seconds"
    else:
        timespec = "minutes"
    text = value.isoformat(timespec)
    return text if "h" in codes or "s" not in codes else text.removeprefix("00:")


def _format_date(value: date, codes: str) -> str:
    text = value.isoformat(" ", "seconds").removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)
    return text.removesuffix("-01") if "y" in codes and "d" not in codes else text
