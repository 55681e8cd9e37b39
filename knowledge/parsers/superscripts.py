"""Render superscripts and subscripts as plain text, so that their digits do not merge with the preceding number."""

import re

# Parsers enclose a superscript or subscript in these Unicode noncharacters, which are reserved for internal use.
SUPERSCRIPT_START = "\ufdd0"
SUBSCRIPT_START = "\ufdd1"
SCRIPT_END = "\ufdd2"
SCRIPT_RUN_PATTERN = re.compile(
    f"([{SUPERSCRIPT_START}{SUBSCRIPT_START}])"
    f"((?:[^{SUPERSCRIPT_START}{SUBSCRIPT_START}{SCRIPT_END}\n]|{SCRIPT_END}\\1)*){SCRIPT_END}?"
)
UNMARKED_SCRIPT_PATTERN = re.compile(r"st|nd|rd|th|e|er|re|ème|o|a|[®™©°*†‡]+|\[.*\]|", re.IGNORECASE)


def render_script_markers(text: str) -> str:
    """Replace the markers in `text` with operators (10^6, 101_2), or remove them where none is needed (1st, H2O)."""

    def render_run(match: re.Match[str]) -> str:
        start_marker = match[1]
        run_text = match[2].replace(SCRIPT_END + start_marker, "")
        script = run_text.strip()
        previous_char = text[match.start() - 1 : match.start()]
        next_char = text[match.end() : match.end() + 1]
        is_subscript = start_marker == SUBSCRIPT_START
        if UNMARKED_SCRIPT_PATTERN.fullmatch(script) or (is_subscript and not previous_char.isdigit()):
            return run_text
        adjoins_next_word = next_char.isalnum() and run_text.endswith(script)
        is_unambiguous = re.fullmatch(r"[-−+]?[\w,.]+", script) and not adjoins_next_word
        operator = "_" if is_subscript else "^"
        operand = script if is_unambiguous else f"({script})"
        return run_text.replace(script, operator + operand, 1)

    return SCRIPT_RUN_PATTERN.sub(render_run, text).replace(SCRIPT_END, "")
