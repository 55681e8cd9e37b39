"""Extract the form field values and comments of a PDF page, which are annotations and not part of its text layer."""

import ctypes
from collections.abc import Iterator
from typing import Any

from pypdfium2 import raw

from knowledge.parsers.pdf.fragments import TextFragment

CHECKABLE_FIELD_TYPES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
NON_COMMENT_SUBTYPES = (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_LINK)
UNKNOWN_FIELD_TYPE = -1


def extract_form_fields(page: Any) -> Iterator[TextFragment]:
    for annotation, subtype in _iter_annotations(page):
        if subtype == raw.FPDF_ANNOT_WIDGET and (text := _format_field(page.formenv, annotation)):
            rect = raw.FS_RECTF()
            raw.FPDFAnnot_GetRect(annotation, rect)
            left, right = sorted((rect.left, rect.right))
            bottom, top = sorted((rect.bottom, rect.top))
            yield TextFragment(text, left, bottom, right, top)


def extract_comments(page: Any) -> Iterator[str]:
    for annotation, subtype in _iter_annotations(page):
        if subtype in NON_COMMENT_SUBTYPES:
            continue
        if text := _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"):
            author = _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"T")
            attribution = f" by {author}" if author else ""
            yield f"[note{attribution}: {text}]"


def _format_field(form: Any, widget: Any) -> str:
    """Return "value [name]" for a form field, or an empty string if it has no value."""
    field_type = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else UNKNOWN_FIELD_TYPE
    if field_type == UNKNOWN_FIELD_TYPE:
        # Some programs omit a field from the form's field list, so read the widget's own dictionary.
        value = _read_string(raw.FPDFAnnot_GetStringValue, widget, b"V")
        name = _read_string(raw.FPDFAnnot_GetStringValue, widget, b"T")
    else:
        value = _read_string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        name = _read_string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
        name = name or _read_string(raw.FPDFAnnot_GetFormFieldName, form, widget).rpartition(".")[2]
    if field_type in CHECKABLE_FIELD_TYPES:
        value = "☒" if raw.FPDFAnnot_IsChecked(form, widget) else "☐"
        if field_type == raw.FPDF_FORMFIELD_RADIOBUTTON:
            name += ": " + _read_string(raw.FPDFAnnot_GetFormFieldExportValue, form, widget)
    elif field_type in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        selected_labels = [
            _read_string(raw.FPDFAnnot_GetOptionLabel, form, widget, index)
            for index in range(raw.FPDFAnnot_GetOptionCount(form, widget))
            if raw.FPDFAnnot_IsOptionSelected(form, widget, index)
        ]
        value = ", ".join(selected_labels) or value
    return f"{value} [{name}]" if value else ""


def _iter_annotations(page: Any) -> Iterator[tuple[Any, int]]:
    """Yield the handle and subtype of each annotation. A handle is closed when the iteration continues."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            yield annotation, raw.FPDFAnnot_GetSubtype(annotation)
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _read_string(getter: Any, *arguments: object) -> str:
    """Call a PDFium function that writes a UTF-16 string to a buffer, and return it with whitespace collapsed."""
    byte_count = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(byte_count)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), byte_count)
    return " ".join(buffer.raw[:-2].decode("utf-16-le", "replace").split())
