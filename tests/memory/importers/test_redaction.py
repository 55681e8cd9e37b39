import pytest

from memory.importers.redaction import SecretRedactor


@pytest.mark.parametrize(
    "text",
    [
        "ghp_" + "Ab1" * 12,
        "123456789:" + "Ab1-_" * 7,
        "-----BEGIN RSA PRIVATE KEY-----\nAb1\n-----END RSA PRIVATE KEY-----",
        "postgres://ann:Ab1@db/x",
        "export SMTP_PASSWORD='Ab1xyz'",
        "-H 'Authorization: Bearer Ab1Ab1Ab1Ab1Ab1Ab1'",
        "**API key:** `Ab1Ab1Ab1Ab1Ab1Ab1`",
        "my token is Ab1Ab1Ab1Ab1Ab1Ab1.",
        "https://example.org/?apikey=Ab1Ab1Ab1Ab1Ab1Ab1&q=1",
    ],
)
def test_redactor_removes_known_secret_formats(text):
    assert "Ab1" not in SecretRedactor([]).redact_secrets(text)


def test_redactor_preserves_text_without_secrets():
    settings_text = (
        '{"maxTokens": 12345678, "apiKeyEnv": "X", "auth": "disabled", "token": "${BOT}", "key": "MY_API_KEY"}'
    )
    text = (
        "The key is under the mat. MY_API_KEY=$KEY, disabled, 12345678, sk-learn-compatible-estimators, commit 3fa9c0de"
    )
    assert SecretRedactor([settings_text]).redact_secrets(text) == text
