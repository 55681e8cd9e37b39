"""The builtin tools, and the approval and execution of tool calls."""
