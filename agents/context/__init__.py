"""Prompt construction: the system prompt, the history, retrieval, and compaction to fit the context window."""
