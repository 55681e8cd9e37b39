"""Parsers of model output: reasoning, tool calls and repetition loops."""
