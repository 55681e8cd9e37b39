"""Tests for rendering Markdown and LaTeX, and for splitting the result into Telegram messages."""

import random
from collections import Counter

import pytest

from bot.channels.telegram.fragments import build_entities, prepend_speaker, split_styled_text, strip_styles
from bot.channels.telegram.markdown_renderer import StyledText, render_markdown
from engine.parsing import output_parser
from tests.fakes.telegram import count_utf16_units, validate_text

MARKDOWN_SNIPPETS = [
    *["**", "*", "_", "__", "`", "~~", "\n", "\n\n", " ", "  ", "\t", "\\", "|", "[", "]", "(", ")", "<", ">", "!"],
    *["\n```py\n", "\n```\n", "\n> ", "\n- ", "\n    - ", "\n3. ", "\n# ", "\n---\n", "\n|a|b|\n|-|-|\n|1|", "&amp;"],
    *["List<String>", "<b>", "<!-- note -->", "[1]: http://a.org", "word", "слово", "中文", "😀", "👩‍👩‍👧", "é", "42"],
    *["[t](https://example.com/a_b)", "[t](http://localhost)", '![alt](x.png "title")', "[](http://a.b)", "\r\n"],
]


def render_with_spans(markdown):
    """Return the rendered text, and the style, text and attribute of each span."""
    rendered = render_markdown(markdown)
    spans = [(span.style, rendered.text[span.start : span.end], span.attribute) for span in rendered.spans]
    return rendered.text, spans


def remove_whitespace(text):
    return "".join(text.split())


def extract_entity_text(text, entity):
    start = 2 * entity["offset"]
    end = start + 2 * entity["length"]
    return text.encode("utf-16-le")[start:end].decode("utf-16-le")


def test_renderer_converts_markup_to_spans():
    text, spans = render_with_spans(
        "# Title\n\n*a* ~~b~~ `c` [d](https://example.com)\n\n> e\n\n```py\nf = 1\n```\n\n3. g\n   - h"
    )
    assert text == "Title\n\na b c d\n\ne\n\nf = 1\n\n3. g\n    • h"
    assert spans == [
        ("bold", "Title", ""),
        ("italic", "a", ""),
        ("strikethrough", "b", ""),
        ("code", "c", ""),
        ("text_link", "d", "https://example.com"),
        ("blockquote", "e", ""),
        ("pre", "f = 1", "py"),
    ]


def test_renderer_aligns_table_columns():
    expected_text = "Name  | N\n----- | -\napple | 1"
    text, spans = render_with_spans("|Name|N|\n|-|-|\n|**apple**|1|")
    assert text == expected_text
    assert spans == [("pre", expected_text, "")]


def test_renderer_aligns_table_with_wide_characters_and_line_breaks():
    assert render_markdown("|名称|N|\n|-|-|\n|苹果<br>pear|1|\n|tea|$2^3$|").text.split("\n") == [
        "名称 | N",
        "---- | --",
        "苹果 | 1",
        "pear |",
        "tea  | 2³",
    ]


def test_renderer_formats_wide_table_as_records():
    text, spans = render_with_spans(
        "|Plan|Price|Notes|\n|-|-|-|\n|First steps|$5|No calls<br/>No roaming|\n|Plus|$9|[All](https://a.org) of it|"
    )
    assert (
        text == "Plan: First steps\nPrice: $5\nNotes: No calls\nNo roaming\n\nPlan: Plus\nPrice: $9\nNotes: All of it"
    )
    assert spans == [
        ("bold", "Plan: First steps", ""),
        ("bold", "Plan: Plus", ""),
        ("text_link", "All", "https://a.org"),
    ]


@pytest.mark.parametrize(
    ("markdown", "expected_text", "expected_span_texts"),
    [
        ("**时间：**周六，**地点：**家", "时间：周六，地点：家", ["时间：", "地点："]),
        ("长**2+宽**2，这是**重点**，共**2+3**个", "长**2+宽**2，这是重点，共2+3个", ["重点", "2+3"]),
        ("要**2-3天**内，~~199~~99元", "要2-3天内，19999元", ["2-3天", "199"]),
        ("**on**/**off**", "on/off", ["on", "off"]),
        ("共**3**个**“重点”**内容", "共3个“重点”内容", ["3", "“重点”"]),
        ("**Note:**it is **F**irst, see **/help**", "Note:it is First, see /help", ["Note:", "F", "/help"]),
        ("**2*3** is *(a*b)*, ***so*** _(it is)_", "2*3 is (a*b), so (it is)", ["2*3", "(a*b)", "so", "so", "(it is)"]),
    ],
)
def test_renderer_parses_emphasis_next_to_punctuation_and_operators(markdown, expected_text, expected_span_texts):
    text, spans = render_with_spans(markdown)
    assert text == expected_text
    assert [span_text for _, span_text, _ in spans] == expected_span_texts


@pytest.mark.parametrize(
    ("latex", "expected_text"),
    [
        (r"$\frac{3}{4} \times 200$", "3/4 × 200"),
        (r"A $\rightarrow$ B costs $40k, or \$5", "A → B costs $40k, or $5"),
        (r"\(x^2 + y_{i+1} \le e^{a b}\)", "x² + yᵢ₊₁ ≤ e^(a b)"),
        (r"$$x = \frac{-b \pm \sqrt{b^2 - 4ac}}{2a}$$", "x = (-b ± √(b² - 4ac))/(2a)"),
        (r"$1\frac{1}{2} \div \frac12 = \frac{1}{2}x$", "1 1/2 ÷ (1/2) = (1/2)x"),
        ("\\[\n\\boxed{90^\\circ} \\text{ and } 5\\% \\approx \\$3\n\\]", "90° and 5% ≈ $3"),
        ("So:\n$$\na\n+ b\n- c\n$$\nand $ x = 1 $", "So:\n\na + b - c\n\nand x = 1"),
        (r"$\sqrt{2}x + \sqrt{2x}$", "√2 x + √(2x)"),
        (r"面积是$\pi r^2$。", "面积是π r²。"),
        (r"$\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}$", "[1, 2;\n3, 4]"),
    ],
)
def test_renderer_converts_latex_to_equivalent_unicode(latex, expected_text):
    assert render_markdown(latex) == StyledText(expected_text)


def test_renderer_preserves_operators_of_vertical_calculation():
    assert render_markdown("10\n- 3\n+ 4\n* 2\n= 15").text.split() == ["10", "-", "3", "+", "4", "*", "2", "=", "15"]
    assert render_markdown("5\n- 3\n- 1\n= 1").text.split() == ["5", "-", "3", "-", "1", "=", "1"]


def generate_expression(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(["3", "42", "0.5", "x", "n_1", "rate", "长", "宽度", "цена", "$40k", "5%", "a[i]", "f(y)"])
    operator = rng.choice([*"***+-/^<>=|", "**"])
    separator = rng.choice(["", " "])
    left = generate_expression(rng, depth - 1)
    right = generate_expression(rng, depth - 1)
    if operator == "**":  # The operands are restricted, because ** between Chinese words is valid bold markup.
        left = rng.choice(["x", "10", f"({left})"])
        right = rng.choice(["2", "n", "-1"])
    expression = separator.join([left, operator, right])
    return f"({expression})" if rng.random() < 0.3 else expression


def test_model_output_reaches_fragments_with_only_markup_removed():
    rng = random.Random(0)
    for _ in range(1000):
        markdown_phrases = [rng.choice(["", "## ", "> "]) + "So"]
        expected_phrases = ["So"]
        for _ in range(rng.randint(1, 6)):
            delimiter = rng.choice(["", "", "", "**", "*", "`", "~~"])
            literals = [generate_expression(rng), generate_expression(rng), rng.choice(output_parser.CONTROL_TAGS)]
            phrase = f"{rng.choice(['and', '所以'])} {rng.choice(literals)} then"
            expected_phrases.append(phrase)
            markdown_phrases.append(delimiter + phrase + delimiter)
        model_output = " ".join(markdown_phrases)
        markdown, _ = output_parser.parse_output(model_output, [])
        fragments = split_styled_text(render_markdown(markdown))
        assert "".join(fragment.text for fragment in fragments) == " ".join(expected_phrases), model_output


@pytest.mark.parametrize(
    "text",
    [
        "List<String> and <div class='x'>y</div> <!-- z -->",
        "a &amp; b &lt; c",
        "__init__ of snake_case_name is 2*3*4 or 2**3**4",
        "(3+4)*5 and then 2*6",
        "长*宽*高",
        "长**2+宽**(1/2)",
        "长**n+宽**n",
        "3~~5天，7~~9天",
        "* * * * *\n\n* 9 * * 1-5 backup",
        r"C:\*.txt and C:\Users\_me\$old",
        "(a+b)**2 + (c+d)**2, 长**2+宽**2, 5%*3 or 2%*4, a[i]*b[j]*-1, цена*число*2",
        "SELECT *, COUNT(*) from src/*.py, lib/*.py, **/build/** with f(**a) and g(**b)",
        "name (___) and age (___), x_{i} + {y}_{j}_",
        "handlers[0](x) and [1+2](3.5)",
        "> 5 kg is heavy\n>= 3 is not",
        "$40k to $60k, $5-$10, 5$ or 6$, $HOME/$USER, ${a}${b}, 从$5到$ 9",
        r"$\unheardof{x}*2*y$ and $\frac{1}$ and \[1\]",
        "$100 (US$) at a $$ or $$$ place, or a $$ one and a $$ one",
        "a line ends with <br> in HTML",
        r"in \\server\share and C:\Users",
        "[1]: https://example.com/source",
        "it costs $5 or $10 || more ||",
        "|a|\n|-|\n|1|a cell too many|",
        "> " * 40 + "deep",
        "*" * 3000 + "deep" + "*" * 3000,
        "```",
    ],
)
def test_renderer_preserves_literal_text(text):
    assert render_markdown(text).text == text


def test_renderer_inlines_urls_that_telegram_rejects():
    text, spans = render_with_spans("[app](http://localhost:8000) [doc](a.md)")
    assert text == "app (http://localhost:8000) doc (a.md)"
    assert spans == []


def test_splitter_preserves_all_links_within_entity_limit():
    markdown = " ".join(f"[{index}](https://example.com/{index})" for index in range(300))
    span_counts = [len(fragment.spans) for fragment in split_styled_text(render_markdown(markdown))]
    assert sum(span_counts) == 300
    assert max(span_counts) < 100


@pytest.mark.parametrize("seed", range(120))
def test_random_markdown_splits_into_valid_messages_without_loss(seed):
    rng = random.Random(seed)
    snippets = rng.sample(MARKDOWN_SNIPPETS, rng.randint(1, 25))
    markdown = "".join(rng.choices(snippets, k=rng.choice([5, 30, 200, 2500])))

    rendered = render_markdown(markdown)
    preserved_text = rendered.text + "".join(span.attribute for span in rendered.spans)
    for dropped_character in Counter(markdown) - Counter(preserved_text):
        assert dropped_character.isascii()
        assert not dropped_character.isalnum()
    may_have_bracketed_link_url = "(<" in remove_whitespace(markdown)
    if not may_have_bracketed_link_url:
        assert preserved_text.count("<") == markdown.count("<")

    for styled_text in (rendered, StyledText(markdown)):
        fragments = split_styled_text(styled_text)
        joined_text = "".join(fragment.text for fragment in fragments)
        assert remove_whitespace(joined_text) == remove_whitespace(styled_text.text)
        for fragment in fragments:
            message = prepend_speaker(fragment, "😀" * 60)
            entities = [entity.to_dict() for entity in build_entities(message)]
            assert validate_text(message.text, entities).get("entities", []) == entities
            assert count_utf16_units(strip_styles(message).text) <= 4096
            entity_texts = [extract_entity_text(message.text, entity) for entity in entities]
            assert entity_texts == [message.text[span.start : span.end] for span in message.spans]
