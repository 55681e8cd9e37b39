"""Converts LaTeX formulas to plain Unicode text, because Telegram does not typeset them."""

import re
from collections import deque
from functools import cache

from runtime.errors import PinyonError

_TOKEN_PATTERN = re.compile(r"\\(?:begin|end)\{\w+\*?\}|\\[A-Za-z]+|\\.|\s+|.", re.DOTALL)
_END_OF_INPUT = ""
_SUPERSCRIPTS = dict(zip("0123456789+-=()nikmxT∘′*", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁼⁽⁾ⁿⁱᵏᵐˣᵀ°′*", strict=True))
_SUBSCRIPTS = dict(zip("0123456789+-=()nijkmxt", "₀₁₂₃₄₅₆₇₈₉₊₋₌₍₎ₙᵢⱼₖₘₓₜ", strict=True))
_SINGLE_TERM_PATTERN = re.compile(r"√?(?:\d+(?:[.,]\d+)*|\w|\([^()]*\))[⁰¹²³⁴-⁹ⁿ₀-ₜᵢⱼ!°]*|[\u3040-\u9fff]+")
_FONT_COMMAND_PATTERN = re.compile(
    r"text(?:bf|it|rm|tt|sf)?|math(?:bf|it|rm|tt|sf|cal)|boldsymbol|operatorname|mbox|boxed"
)
_LAYOUT_COMMAND_PATTERN = re.compile(r"left|right|[bB]igg?[lr]?|displaystyle|limits|hline|!")
_FUNCTION_NAME_PATTERN = re.compile(
    r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|lg|exp|lim|max|min|sup|inf|det|gcd|deg|dim|arg"
)
_COMBINING_ACCENTS = {
    "bar": "\u0304",
    "overline": "\u0305",
    "hat": "\u0302",
    "vec": "\u20d7",
    "dot": "\u0307",
    "tilde": "\u0303",
}
_BLACKBOARD_BOLD_LETTERS = {"N": "ℕ", "Z": "ℤ", "Q": "ℚ", "R": "ℝ", "C": "ℂ", "E": "𝔼", "P": "ℙ"}
# These take precedence over pylatexenc's symbol table.
_SYMBOL_OVERRIDES = {
    **{character: character for character in "{}%$&#_"},
    **dict.fromkeys([",", ";", ":", " ", "quad", "qquad"], " "),
    **{"implies": "⇒", "iff": "⇔", "ne": "≠", "neg": "¬", "land": "∧", "lor": "∨", "mid": "|", "|": "‖"},
    **{"mod": " mod ", "bmod": " mod ", "lt": "<", "gt": ">", "degree": "°", "prime": "′", "triangle": "△"},
}
# A fraction that is followed by one of these tokens is an operand, and needs parentheses.
_TIGHT_BINDING_TOKENS = ("(", "{", "^", "!", "\\left", "\\sqrt", "\\pi", "\\frac")
# Each environment has an opening delimiter, a cell separator and a closing delimiter.
_ENVIRONMENT_DELIMITERS = {
    **dict.fromkeys(["matrix", "pmatrix", "bmatrix"], ("[", ", ", "]")),
    **dict.fromkeys(["aligned", "align", "equation", "gathered", "split"], ("", " ", "")),
    "vmatrix": ("|", ", ", "|"),
    "cases": ("{ ", " ", " }"),
}


class _UnsupportedLatexError(PinyonError):
    """The formula is malformed, or uses an unknown command or environment."""


def convert_latex_to_unicode(latex: str) -> str | None:
    """Return `latex` as Unicode text, or None if it is empty, malformed or uses anything unsupported."""
    try:
        return _normalize_whitespace(_LatexParser(latex).parse_until(_END_OF_INPUT)) or None
    except _UnsupportedLatexError, IndexError, RecursionError:  # IndexError means an unexpected end of input.
        return None


class _LatexParser:
    """A recursive descent parser whose methods consume tokens and return their Unicode form."""

    def __init__(self, latex: str) -> None:
        self._tokens = deque([*_TOKEN_PATTERN.findall(latex), _END_OF_INPUT])
        self._cell_separator = "&"

    def parse_until(self, end_token: str) -> str:
        text = ""
        while (token := self._tokens.popleft()) != end_token:
            text += self._parse_token(token, text)
        return text

    def _parse_token(self, token: str, preceding_text: str = "") -> str:
        match token:
            case "{":
                return self.parse_until("}")
            case "}" | "":
                raise _UnsupportedLatexError(f"unbalanced braces or unexpected end of input at token {token!r}")
            case "^" | "_":
                return _format_script(token, self._parse_argument())
            case "&":
                return self._cell_separator
            case "\\\\":
                return "\n"
            case "\\frac" | "\\dfrac" | "\\tfrac":
                return self._parse_fraction(preceding_text)
            case _ if token.startswith("\\begin{"):
                return self._parse_environment(token)
            case _ if token.startswith("\\"):
                return self._parse_command(token[1:])
        return " " if token.isspace() else token

    def _parse_command(self, name: str) -> str:
        if _FONT_COMMAND_PATTERN.fullmatch(name):
            return self._parse_argument()
        if _LAYOUT_COMMAND_PATTERN.fullmatch(name):
            if self._tokens[0] == ".":  # The period of \left. or \right. is an invisible delimiter.
                self._tokens.popleft()
            return ""
        if _FUNCTION_NAME_PATTERN.fullmatch(name):
            next_token = self._tokens[0]
            needs_space = next_token.startswith(("\\", "{")) and next_token != "\\left"
            return f"{name} " if needs_space else name
        if name in _COMBINING_ACCENTS:
            return "".join(character + _COMBINING_ACCENTS[name] for character in self._parse_argument())
        match name:
            case "sqrt":
                return self._parse_root()
            case "binom":
                return f"C({self._parse_argument()}, {self._parse_argument()})"
            case "pmod":
                return f" (mod {self._parse_argument()})"
            case "mathbb":
                return "".join(_BLACKBOARD_BOLD_LETTERS.get(letter, letter) for letter in self._parse_argument())
        return _SYMBOL_OVERRIDES.get(name) or _get_symbol(name)

    def _parse_argument(self) -> str:
        while self._tokens[0].isspace():
            self._tokens.popleft()
        return self._parse_token(self._tokens.popleft())

    def _parse_root(self) -> str:
        degree = _format_script("^", self.parse_until("]")[1:]) if self._tokens[0] == "[" else ""
        radical = f" {degree}√" if degree else "√"
        root = radical + _parenthesize_if_compound(self._parse_argument())
        # Without the space, \sqrt{2}x would become √2x, which reads as the root of 2x.
        return f"{root} " if self._tokens[0].isalnum() else root

    def _parse_fraction(self, preceding_text: str) -> str:
        """Return a fraction with the parentheses or space that preserve its value: 1 1/2, (1/2)x, 3 ÷ (1/2)."""
        numerator = _parenthesize_if_compound(self._parse_argument())
        denominator = _parenthesize_if_compound(self._parse_argument())
        fraction = f"{numerator}/{denominator}"
        next_token = next(token for token in self._tokens if not token.isspace())
        is_operand = next_token.isalnum() or next_token in _TIGHT_BINDING_TOKENS
        if is_operand or preceding_text.rstrip().endswith(("/", "÷", ")")):
            return f"({fraction})"
        return f" {fraction}" if preceding_text[-1:].isalnum() else fraction

    def _parse_environment(self, begin_token: str) -> str:
        name = begin_token.removeprefix("\\begin{").rstrip("*}")
        if name not in _ENVIRONMENT_DELIMITERS:
            raise _UnsupportedLatexError(f"unknown environment {name!r}")
        outer_cell_separator = self._cell_separator
        opening, self._cell_separator, closing = _ENVIRONMENT_DELIMITERS[name]
        end_token = begin_token.replace("begin", "end", 1)
        body = _normalize_whitespace(self.parse_until(end_token)).replace(" ,", ",")
        self._cell_separator = outer_cell_separator
        row_separator = ";\n" if opening else "\n"
        return opening + body.replace("\n", row_separator) + closing


def _parenthesize_if_compound(expression: str) -> str:
    expression = expression.strip()
    return expression if _SINGLE_TERM_PATTERN.fullmatch(expression) else f"({expression})"


def _format_script(operator: str, text: str) -> str:
    """Return `text` in superscript ("^") or subscript ("_") characters, or after `operator` if Unicode lacks one."""
    script_characters = _SUPERSCRIPTS if operator == "^" else _SUBSCRIPTS
    characters = text.replace(" ", "")
    if all(character in script_characters for character in characters):
        return "".join(script_characters[character] for character in characters)
    return operator + (characters if len(characters) == 1 else f"({text.strip()})")


def _normalize_whitespace(text: str) -> str:
    return "\n".join(" ".join(line.split()) for line in text.strip().split("\n"))


@cache
def _load_symbol_table() -> dict[str, str]:
    """Return pylatexenc's single-character replacements, keyed by command name.

    Its converter is not used, because it silently drops unknown commands and renders (a+b)/c as a+b/c.
    """
    from pylatexenc.latex2text import get_default_latex_context_db

    replacements = {spec.macroname: spec.simplify_repl for spec in get_default_latex_context_db().iter_macro_specs()}
    return {name: symbol for name, symbol in replacements.items() if isinstance(symbol, str) and len(symbol) == 1}


def _get_symbol(name: str) -> str:
    if len(name) == 1 or name not in _load_symbol_table():
        raise _UnsupportedLatexError(f"unknown command {name!r}")
    return _load_symbol_table()[name]
