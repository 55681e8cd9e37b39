"""The client for the tools of external MCP servers."""
