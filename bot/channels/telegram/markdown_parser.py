"""A Markdown parser for model output, which treats a symbol as markup only where it is unlikely to be literal.

The functions below are markdown-it rules. A rule returns whether it matched, and emits no token if `silent` is true.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote
from markdown_it.rules_inline import StateInline, emphasis

from bot.channels.telegram.latex import convert_latex_to_unicode

_CJK_RANGES = "\u3040-\u9fff\uac00-\ud7af"
# These four patterns match the context of a delimiter run: the preceding character, the run collapsed to a single
# asterisk, and the following characters.
_ITALIC_OPEN_PATTERN = re.compile(r"""[\s(\[“‘«"'*_~>—–:：，。、；！？（「]\*(?:[^\s,./;=)\]}]|\.\.)""")
_ITALIC_CLOSE_PATTERN = re.compile(r"[^\s(\[{/=]\*(?![^\W_]|[(\[{$√]|[-.]\w)|[^\s(\[{/=]\*-[^\W\d]{2}")
_BOLD_OPEN_PATTERN = re.compile(rf"[^A-Za-z0-9)\]/]\*[^\s,;)\]}}]|/\*\w|.\*[{_CJK_RANGES}“「（]", re.DOTALL)
_BOLD_CLOSE_PATTERN = re.compile(r"[^\s(\[{\w)\]]\*(?!/\*)|[\w)\]]\*(?!-?\d)")
_FORMULA_PATTERN = re.compile(
    r"(?<!\$)\$\$(?P<display>(?:\\.|[^$`\\]|\\\n)+)\$\$(?!\$)"
    r"|(?<![A-Za-z0-9$])\$(?P<dollars>(?:\\.|[^$`\\\n])+)\$(?![A-Za-z0-9({$])"
    r"|(?<!/)\\\((?P<round>[^`]+?)\\\)"
    r"|\\\[(?!\w*\\\])(?P<square>[^`]+?)\\\]"
)
_DISPLAY_MATH_DELIMITERS = {"$$": "$$", "\\[": "\\]"}  # Maps each opening delimiter to its closing delimiter.
_LATEX_SYNTAX_PATTERN = re.compile(r"\\[A-Za-z]{2}|[=^_] ?[\w{(-]")
# Matches the text between the dollar signs of two prices, as in "$40k to $60k".
_PROSE_PATTERN = re.compile(rf"^\s|[\s,/-]$|^[\d.]+, |^\d.*[A-Za-z]{{2}}|\w,? [A-Za-z]{{2}}|[{_CJK_RANGES}，。]")
# Matches x**y, whose asterisks must not close bold text, but not **F**irst.
_POWER_OPERATOR_PATTERN = re.compile(r"(?:^|\s)(?![\s*])\S*[A-Za-z0-9)\]]\*\*[A-Za-z]\Z")
_POWER_OPERATOR_LOOKBEHIND_CHARS = 80
# Matches the first asterisks of 长**2+宽**(1/2) and 长**2，是**重点**, which must not open bold text because the next
# pair is not a closing delimiter. It does not match 共**2+3**个, where the next pair is one.
_EXPONENT_PATTERN = re.compile(
    r"(?<=\w)\*\*(?:\d[\d.]*|[a-z])(?: ?[+=]|\*(?!\*)| [-*/] |[，。](?!\d))(?:(?!\*\*).)*(?<=[^\W\d])\*\*[\w(]"
)
_NUMERIC_RANGE_PATTERN = re.compile(r"(?<=\d)~~\d")
# Matches an unclosed strikethrough. Tildes between digits close it, as with the old and new price in ~~199~~99.
_OPEN_STRIKETHROUGH_PATTERN = re.compile(r"(?<!\d)~~[^~]*\Z")
_STRIKETHROUGH_LOOKBEHIND_CHARS = 40
_CRON_EXPRESSION_PATTERN = re.compile(r"\*(?: +[\d*][\d*,/-]*){4}(?: |$)")
_COMPARISON_PATTERN = re.compile(r">(?:=|>> | ?[-$]?\d+(?!\d|[.)] ))")


class ChatMarkdownParser(MarkdownIt):
    def __init__(self) -> None:
        # HTML and the disabled rules would consume literal text such as List<String>, &amp; and "[1]: source".
        super().__init__("commonmark", {"html": False})
        self.enable(["table", "strikethrough"])
        self.disable(["entity", "reference", "autolink", "lheading", "text_join"])
        self.inline.ruler.at("emphasis", _parse_emphasis)
        self.inline.ruler.before("escape", "formula", _parse_formula)
        self.inline.ruler.before("strikethrough", "range", _parse_numeric_range)
        self.block.ruler.before("table", "cron", _parse_cron_line, {"alt": ["paragraph"]})
        self.block.ruler.before("table", "display", _parse_display_math, {"alt": ["paragraph"]})
        self.block.ruler.at("blockquote", _parse_blockquote, {"alt": ["paragraph", "blockquote", "list"]})

    def normalizeLink(self, url: str) -> str:
        return url

    def validateLink(self, url: str) -> bool:
        """Return whether `url` resembles a URL or a path, so that handlers[0](x) and [1+2](3.5) are not links."""
        return bool(re.search(r"[.:/#][^\W\d]|://", url))


def _parse_emphasis(state: StateInline, silent: bool) -> bool:
    """Tokenize a delimiter run, and override whether it can open or close emphasis.

    CommonMark's flanking rules parse the asterisks of (3+4)*5*6 as italics, and those of **时间：**周六 as text.
    """
    start = state.pos
    if not emphasis.tokenize(state, silent):
        return False
    run_length = state.pos - start
    previous_character = state.src[start - 1] if start else " "
    context = f"{previous_character}*{state.src[state.pos : state.pos + 3]} "
    is_bold = run_length > 1 and state.src[start] == "*"
    open_pattern = _BOLD_OPEN_PATTERN if is_bold else _ITALIC_OPEN_PATTERN
    close_pattern = _BOLD_CLOSE_PATTERN if is_bold else _ITALIC_CLOSE_PATTERN
    lookbehind_start = max(0, start - _POWER_OPERATOR_LOOKBEHIND_CHARS)
    is_power_operator = _POWER_OPERATOR_PATTERN.search(state.src[lookbehind_start : state.pos + 1])
    is_exponent = _EXPONENT_PATTERN.match(state.src, start)
    for delimiter in state.delimiters[-run_length:]:
        delimiter.open = bool(open_pattern.match(context) and not is_exponent)
        delimiter.close = bool(close_pattern.match(context) and not is_power_operator)
    return True


def _parse_numeric_range(state: StateInline, silent: bool) -> bool:
    """Parse the tildes of a range such as 3~~5 as text rather than as strikethrough."""
    if not _NUMERIC_RANGE_PATTERN.match(state.src, state.pos):
        return False
    lookbehind_start = max(0, state.pos - _STRIKETHROUGH_LOOKBEHIND_CHARS)
    if _OPEN_STRIKETHROUGH_PATTERN.search(state.src[lookbehind_start : state.pos]):
        return False
    if not silent:
        state.pending += "~~"
    state.pos += 2
    return True


def _parse_formula(state: StateInline, silent: bool) -> bool:
    """Parse delimited LaTeX into a "formula" token. Its content is the source if conversion to Unicode fails."""
    match = _FORMULA_PATTERN.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    source = match[0]
    latex = match[match.lastgroup or 0]
    may_be_prices = source.startswith("$") and not latex.startswith("\n")
    if may_be_prices and _PROSE_PATTERN.search(latex) and not _LATEX_SYNTAX_PATTERN.search(latex):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content = convert_latex_to_unicode(latex) or source
        token.markup = source
    state.pos = match.end()
    return True


def _parse_display_math(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a multiline formula as one paragraph, even if one of its lines starts like a list item."""

    def get_stripped_line(line: int) -> str:
        return _get_line_text(state, line).strip()

    closing_delimiter = _DISPLAY_MATH_DELIMITERS.get(get_stripped_line(start_line))
    if closing_delimiter is None:
        return False
    terminators = ("", *_DISPLAY_MATH_DELIMITERS, "\\]")
    last_line = next((line for line in range(start_line + 1, end_line) if get_stripped_line(line) in terminators), None)
    if last_line is None or get_stripped_line(last_line) != closing_delimiter:
        return False
    if not silent:
        token = state.push("inline", "", 0)
        token.content = "\n".join(map(get_stripped_line, range(start_line, last_line + 1)))
        token.children = []
        state.line = last_line + 1
    return True


def _parse_cron_line(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a line such as "* * * * * backup" as text rather than as a horizontal rule or five nested lists."""
    text = _get_line_text(state, start_line)
    if not (_CRON_EXPRESSION_PATTERN.match(text) and "*" in text[1:]):
        return False
    if not silent:
        token = state.push("text", "", 0)
        token.content = text
        state.line = start_line + 1
    return True


def _parse_blockquote(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a blockquote, unless the line starts with a comparison such as "> 5" or ">="."""
    is_comparison = _COMPARISON_PATTERN.match(state.src, state.bMarks[start_line] + state.tShift[start_line])
    return not is_comparison and blockquote(state, start_line, end_line, silent)


def _get_line_text(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]]
