"""The `Model` backend for OpenAI-compatible servers."""
