"""Redaction of API keys, tokens and passwords in imported records."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from memory.importers.records import ImportedAgent, ImportedMessage, ImportedSkill, ImportRecord, SkippedItem

REDACTED_TEXT = "[key removed]"
SECRET_NAME_PATTERN = r"(?:key|token|secret|passw(?:or)?d|credential)s?"
# This captures the value of a setting with a secret-like name, in JSON, JSON5, YAML or a .env file.
SECRET_SETTING_PATTERN = re.compile(
    rf"""(?:{SECRET_NAME_PATTERN}|access|refresh|auth(?:orization)?|_pass|_pat)"""
    rf"""["']?[ \t]*[:=][ \t]*["']?(?:Bearer )?([^\s"',]{{8,}})""",
    re.I,
)
ALPHANUMERIC_TOKEN_PATTERN = r"(?!https?:)(?=[\w+/.~=:-]{,60}\d)(?=[\w+/.~=:-]{,60}[a-z])\w[\w+/.~=:-]{14,}[\w=]"
# This matches well-known secret formats in any text, and long alphanumeric tokens that are labelled as secrets.
# A named group captures a prefix that is not redacted.
SECRET_PATTERN = re.compile(
    "|".join(
        (
            r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
            r"\b(?:sk|rk|xai|gsk|pplx|tvly|hf|r8|npm|pypi|ntn|glpat|xox[a-z]|xapp|gh[pousr]|github_pat)[-_]"
            r"(?=[\w-]{,60}[A-Z\d])[\w-]{20,}",
            r"\b(?:AKIA|ASIA)[A-Z\d]{16}\b|\bAIza[\w-]{30,}|\bya29\.[\w-]{20,}",
            r"(?<!\d)\d{6,12}:[\w-]{35}(?![\w-])",  # This is a Telegram bot token.
            r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",  # This is a JSON web token.
            r"(?P<webhook>hooks\.slack\.com/services/|discord(?:app)?\.com/api/webhooks/)[\w/-]+",
            r"(?P<login>://[^\s:/@]{0,99}:)[^\s/@$<{]+(?=@)",
            r"""(?P<variable>_(?:PASSWORD|PASS|SECRET)=["']?|"password": ?")[^\s"'$<{]{6,}""",
            rf"""(?i:(?P<label>(?:{SECRET_NAME_PATTERN}[*`"']*(?:\s*[:=]|\s+is\b|\s)|bearer\s|authorization: basic\s)"""
            rf"""[\s*`"']{{0,6}}){ALPHANUMERIC_TOKEN_PATTERN})""",
        )
    ),
    re.ASCII,
)
SECRET_FILE_PATTERN = re.compile(
    r"(.*[-_.])?(credentials?|secrets?|tokens?|cookies|auth|keys?)([-_.].*)?\.(json|ya?ml|txt|toml)"
    r"|.*\.(env|pem|key|p12|pfx)|id_(rsa|ed25519|ecdsa)",
    re.I,
)
# This matches setting values that are not secrets: a word such as "disabled", a number, a variable name or a path.
NON_SECRET_VALUE_PATTERN = re.compile(r"[a-z_-]{,15}|[\d.]+|[A-Z_]+|[$~/{\[].*")


class SecretRedactor:
    """Redacts matches of `SECRET_PATTERN`, and every occurrence of a secret value from the home's settings files."""

    def __init__(self, settings_texts: Iterable[str] = ()) -> None:
        values = {value for text in settings_texts for value in SECRET_SETTING_PATTERN.findall(text)}
        secrets = (value for value in values if not NON_SECRET_VALUE_PATTERN.fullmatch(value))
        # Longer secrets are replaced first, because one secret may contain another.
        self._secrets = sorted(secrets, key=len, reverse=True)
        self.redacted_count = 0

    def redact_records(self, records: Iterable[ImportRecord]) -> Iterator[ImportRecord]:
        """Yield `records` with their secrets redacted, and then the number of redactions for the report."""
        for record in records:
            match record:
                case ImportedMessage():
                    # Every message of a conversation repeats its title, so redactions in it are not counted.
                    yield replace(
                        record,
                        title=self.redact_secrets(record.title, update_count=False),
                        text=self.redact_secrets(record.text),
                        context_text=self.redact_secrets(record.context_text),
                    )
                case ImportedAgent():
                    yield replace(record, prompt=self.redact_secrets(record.prompt))
                case ImportedSkill():
                    files = {name: self.redact_secrets(text) for name, text in record.files.items()}
                    yield replace(record, files=files)
                case _:
                    yield record
        yield SkippedItem("keys and tokens, cut out of texts", self.redacted_count)

    def redact_secrets(self, text: str, *, update_count: bool = True) -> str:
        """Return `text` with each secret replaced by `REDACTED_TEXT`, and add to `redacted_count` if `update_count`."""
        initial_count = text.count(REDACTED_TEXT)
        for secret in self._secrets:
            text = text.replace(secret, REDACTED_TEXT)
        text = SECRET_PATTERN.sub(_redact_match, text)
        if update_count:
            self.redacted_count += text.count(REDACTED_TEXT) - initial_count
        return text


def _redact_match(match: re.Match[str]) -> str:
    prefix = match[match.lastgroup] if match.lastgroup else ""
    return prefix + REDACTED_TEXT
