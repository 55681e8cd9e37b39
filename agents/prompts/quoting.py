"""Quoting of untrusted text in prompts."""

import re


def quote_untrusted(source: str, text: str) -> str:
    """Wrap `text` in a `<quoted>` element that names `source`. Neither argument can close the element."""
    escaped_text = re.sub(r"<(?=\s*/?\s*quoted)", "&lt;", text, flags=re.IGNORECASE)
    escaped_source = re.sub(r'["<>\n]', " ", source)
    return f'<quoted from="{escaped_source}">\n{escaped_text}\n</quoted>'
