"""Rewrite the content that anydoc ignores as ordinary text, before anydoc parses a document.

This covers superscripts, subscripts, symbols, form fields, comments, page headers and footers, and slide boundaries.
Throughout the module, `w` and `p` are the WordprocessingML and PresentationML namespaces in lxml's `{uri}` notation.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from lxml import etree

from knowledge.parsers.office.package import OfficePackage
from knowledge.parsers.superscripts import SCRIPT_END, SUBSCRIPT_START, SUPERSCRIPT_START

SLIDE_START_MARKER = "\ufdd3"
ODF_TAG_TEMPLATE = "{urn:oasis:names:tc:opendocument:xmlns:%s:1.0}%s"
DRAWINGML_NAMESPACE = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
XML_SPACE_ATTRIBUTE = "{http://www.w3.org/XML/1998/namespace}space"
WORD_SPECIAL_TAGS = ("checkBox", "ddList", "sym", "ruby", "noBreakHyphen", "ptab")
SCRIPT_MARKERS_BY_ALIGNMENT = {"superscript": SUPERSCRIPT_START, "subscript": SUBSCRIPT_START}
CHECKBOX_TRANSLATION = str.maketrans("🗹🗷🞎🞏❑❒", "☑☒☐☐☐☐")
RTF_SCRIPT_PATTERN = re.compile(
    rb"(?<!\\)\\(super|sub|up[1-9]\d*)\b ?+((?:\\[a-z]+-?\d* ?|[\r\n])*+)((?:[^\\{}]|\\'..)+)"
)


def preprocess_part(package: OfficePackage, part_name: str) -> bytes:
    """Return the preprocessed content of a part, or its original content if no preprocessor applies."""
    if part_name.endswith(("html", ".htm")):
        return _preprocess_html(package.read(part_name))
    for pattern, preprocess in PART_PREPROCESSORS.items():
        if re.fullmatch(pattern, part_name):
            root = package.parse_part(part_name)
            preprocess(root, package, part_name)
            return bytes(etree.tostring(root, encoding="utf-8"))
    return package.read(part_name)


def format_comment(text: str, author: str | None = None) -> str:
    attribution = f" by {author}" if author else ""
    return f" [comment{attribution}: {' '.join(text.split())}]"


def extract_ooxml_text(element: Any) -> str:
    """Return the distinct paragraphs of a WordprocessingML or DrawingML element as one line."""
    paragraphs = (
        "".join(node.text or " " for node in paragraph.iter("{*}t", "{*}tab", "{*}br"))
        for paragraph in element.iter("{*}p")
    )
    text = " ".join(dict.fromkeys(paragraphs))
    return " ".join(text.split())


def _preprocess_word_part(root: Any, package: OfficePackage, part_name: str) -> None:
    w = f"{{{etree.QName(root).namespace}}}"
    _preprocess_word_runs(root, package, w)
    _replace_special_word_elements(root, package, part_name, w)
    for margin_type in ("header", "footer"):
        margin_texts = map(extract_ooxml_text, package.iter_related_parts(part_name, margin_type))
        for text in _format_margin_texts(margin_type, margin_texts):
            _append_nested_text(root.find(f"{w}body"), [f"{w}p", f"{w}r", f"{w}t"], text)


def _preprocess_word_runs(root: Any, package: OfficePackage, w: str) -> None:
    """Convert text in symbol fonts to Unicode, and add markers to superscripts and subscripts."""

    def get_vertical_alignment(element: Any) -> str:
        alignment_element = element.find(f"{w}rPr/{w}vertAlign")
        return "" if alignment_element is None else alignment_element.get(f"{w}val", "")

    alignments_by_style_id = {
        style.get(f"{w}styleId"): get_vertical_alignment(style)
        for styles_part in package.iter_related_parts("word/document.xml", "styles")
        for style in styles_part.iter(f"{w}style")
    }
    for run in root.iter(f"{w}r"):
        fonts = run.find(f"{w}rPr/{w}rFonts")
        font = "" if fonts is None else fonts.get(f"{w}ascii", "")
        if font.startswith(("Symbol", "Wingdings")):
            for text_element in run.iter(f"{w}t"):
                text_element.text = "".join(_decode_symbol(font, ord(char)) for char in text_element.text or "")
        alignment = get_vertical_alignment(run)
        style = run.find(f"{w}rPr/{w}rStyle")
        if not alignment and style is not None:
            alignment = alignments_by_style_id.get(style.get(f"{w}val"), "")
        if start_marker := SCRIPT_MARKERS_BY_ALIGNMENT.get(alignment):
            _add_script_markers(run.iter(f"{w}t"), start_marker)


def _replace_special_word_elements(root: Any, package: OfficePackage, part_name: str, w: str) -> None:
    """Replace comment references and the elements in `WORD_SPECIAL_TAGS` with text elements."""
    comments_by_id = {
        comment.get(f"{w}id"): comment
        for comments_part in package.iter_related_parts(part_name, "comments")
        for comment in comments_part
    }
    for element in list(root.iter(f"{w}commentReference", *(w + tag for tag in WORD_SPECIAL_TAGS))):
        comment = comments_by_id.get(element.get(f"{w}id"))
        if comment is None:
            text = _render_special_word_element(element, w)
        else:
            text = format_comment(extract_ooxml_text(comment), comment.get(f"{w}author"))
        if text:
            text_element = etree.Element(f"{w}t", {XML_SPACE_ATTRIBUTE: "preserve"})
            text_element.text = text
            anchor = next(element.iterancestors(f"{w}fldChar"), element)
            anchor.addprevious(text_element)
            element.getparent().remove(element)


def _render_special_word_element(element: Any, w: str) -> str:
    def get_child_value(tag: str, default: str) -> str:
        child = element.find(w + tag)
        return default if child is None else child.get(f"{w}val", "1")

    match element.tag.removeprefix(w):
        case "checkBox":
            state = get_child_value("checked", get_child_value("default", "0"))
            return "☐" if state in ("0", "false", "off") else "☒"
        case "ddList":
            options = [option.get(f"{w}val", "") for option in element.iter(f"{w}listEntry")]
            selected_index = int(get_child_value("result", get_child_value("default", "0")))
            return next(iter(options[selected_index:]), "")
        case "sym":
            return _decode_symbol(element.get(f"{w}font", ""), int(element.get(f"{w}char", "FFFD"), 16))
        case "ruby":
            return "".join(text_element.text or "" for text_element in element.iterfind(f"{w}rubyBase//{w}t"))
        case "noBreakHyphen":
            return "-"
    return " "


def _decode_symbol(font: str, code_point: int) -> str:
    """Return a symbol in Unicode. Symbol and Wingdings encode Greek letters and check boxes as Latin letters."""
    from mammoth.docx.dingbats import dingbats

    return chr(dingbats.get((font, code_point % 0xF000), code_point)).translate(CHECKBOX_TRANSLATION)


def _preprocess_slide(slide: Any, package: OfficePackage, part_name: str) -> None:
    p = f"{{{etree.QName(slide).namespace}}}"
    for run_properties in slide.iterfind(".//{*}rPr[@baseline]"):
        if baseline_offset := float(run_properties.get("baseline").rstrip("%")):
            start_marker = SUPERSCRIPT_START if baseline_offset > 0 else SUBSCRIPT_START
            _add_script_markers(run_properties.getparent().iter("{*}t"), start_marker)
    comments_text = "".join(
        format_comment(comment.findtext("{*}text") or extract_ooxml_text(comment))
        for comments_part in package.iter_related_parts(part_name, "comments")
        for comment in comments_part.iter("{*}cm")
    )
    text_shape_tags = [f"{p}sp", f"{p}txBody", *(DRAWINGML_NAMESPACE + tag for tag in ("p", "r", "t"))]
    for shape_tree in slide.iterfind("{*}cSld/{*}spTree"):
        _append_nested_text(shape_tree, text_shape_tags, SLIDE_START_MARKER)
        shape_tree.insert(0, shape_tree[-1])  # Move the marker before the slide's content.
        if comments_text:
            _append_nested_text(shape_tree, text_shape_tags, comments_text)


def _preprocess_opendocument(root: Any, package: OfficePackage, _part_name: str) -> None:
    style_parts = [package.parse_part("styles.xml")] if "styles.xml" in package.part_names else []
    flatten_opendocument(root, get_opendocument_script_styles(*style_parts, root))
    paragraph_tag = ODF_TAG_TEMPLATE % ("text", "p")
    text_box_tags = [ODF_TAG_TEMPLATE % ("drawing", "frame"), ODF_TAG_TEMPLATE % ("drawing", "text-box"), paragraph_tag]
    for slide in root.iter(ODF_TAG_TEMPLATE % ("drawing", "page")):
        _append_nested_text(slide, text_box_tags, SLIDE_START_MARKER)
        slide.insert(0, slide[-1])  # Move the marker before the slide's content.
    for body in root.iter(ODF_TAG_TEMPLATE % ("office", "text")):
        for margin_type in ("header", "footer"):
            margin_tag = ODF_TAG_TEMPLATE % ("style", margin_type)
            margins = (margin for style_part in style_parts for margin in style_part.iter(margin_tag))
            for text in _format_margin_texts(margin_type, map(extract_opendocument_text, margins)):
                _append_nested_text(body, [paragraph_tag], text)


def get_opendocument_script_styles(*roots: Any) -> dict[str, str]:
    """Map the name of each superscript or subscript style under `roots` to its start marker."""
    script_markers = {}
    for root in roots:
        for properties in root.iter(ODF_TAG_TEMPLATE % ("style", "text-properties")):
            position = properties.get(ODF_TAG_TEMPLATE % ("style", "text-position"), "")
            if re.match("su|-?[1-9]", position):
                style_name = properties.getparent().get(ODF_TAG_TEMPLATE % ("style", "name"), "")
                is_subscript = position.startswith(("sub", "-"))
                script_markers[style_name] = SUBSCRIPT_START if is_subscript else SUPERSCRIPT_START
    return script_markers


def flatten_opendocument(element: Any, script_markers: dict[str, str]) -> None:
    """Add markers to the spans whose style is in `script_markers`, and replace annotations with text spans."""
    for span in element.iter(ODF_TAG_TEMPLATE % ("text", "span")):
        if start_marker := script_markers.get(span.get(ODF_TAG_TEMPLATE % ("text", "style-name"))):
            span.text = start_marker + (span.text or "")
            span.tail = SCRIPT_END + (span.tail or "")
    for annotation in list(element.iter("{*}annotation")):
        if annotation.find("{*}p") is not None:
            comment = format_comment(extract_opendocument_text(annotation), annotation.findtext("{*}creator"))
            annotation.clear(keep_tail=True)
            annotation.tag = ODF_TAG_TEMPLATE % ("text", "span")
            annotation.text = comment


def extract_opendocument_text(element: Any) -> str:
    """Return the paragraphs under `element` joined by spaces. Its whitespace elements are modified in place."""
    for whitespace_element in element.iter("{*}s", "{*}tab", "{*}line-break"):
        whitespace_element.text = " "
    return " ".join("".join(paragraph.itertext()) for paragraph in element.iter("{*}p"))


def _preprocess_html(html: bytes) -> bytes:
    """Insert a script marker after each `sup` and `sub` tag."""
    for tag_pattern, marker in (
        (rb"<sup\b[^>]*(?<!/)>", SUPERSCRIPT_START),
        (rb"<sub\b[^>]*(?<!/)>", SUBSCRIPT_START),
        (rb"</su[pb]>", SCRIPT_END),
    ):
        html = re.sub(tag_pattern, rb"\g<0>&#%d;" % ord(marker), html)
    return html


def preprocess_rtf(data: bytes) -> bytes:
    """Add script markers, and convert comments, page headers and page footers to body text."""

    def add_script_markers(match: re.Match[bytes]) -> bytes:
        script_word, control_words, text = match.groups()
        if re.search(rb"\\(nosupersub|plain|up0|par\b|u-?\d)", control_words):
            return match[0]
        start_marker = SUBSCRIPT_START if script_word == b"sub" else SUPERSCRIPT_START
        template = rb"\%s %s{\uc0\u%d }%s{\uc0\u%d }"
        return template % (script_word, control_words, ord(start_marker), text, ord(SCRIPT_END))

    data = RTF_SCRIPT_PATTERN.sub(add_script_markers, data)
    data = re.sub(rb"\{\\\*\\annotation\b", rb"{ [comment]", data)
    return re.sub(rb"\{\\(header|footer)[lrf]?\b", rb"{Page \1: ", data)


def _format_margin_texts(margin_type: str, texts: Iterable[str]) -> list[str]:
    """Return a labeled line for each distinct page header or footer, except those that hold only a page number."""
    return [f"Page {margin_type}: {text}" for text in dict.fromkeys(texts) if re.search(r"[^\W\d]|\d{4}", text)]


def _add_script_markers(text_elements: Iterable[Any], start_marker: str) -> None:
    for element in text_elements:
        element.text = f"{start_marker}{element.text or ''}{SCRIPT_END}"


def _append_nested_text(parent: Any, tags: Iterable[str], text: str) -> None:
    """Append one nested element per tag to `parent`, and put `text` in the innermost one."""
    element = parent
    for tag in tags:
        element = etree.SubElement(element, tag)
    element.text = text


PART_PREPROCESSORS: dict[str, Callable[[Any, OfficePackage, str], None]] = {
    r"word/(document\d*|footnotes|endnotes)\.xml": _preprocess_word_part,
    r"ppt/slides/[^/]*\.xml": _preprocess_slide,
    r"content\.xml": _preprocess_opendocument,
}
