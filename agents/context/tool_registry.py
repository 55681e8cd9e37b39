"""The registry of builtin and MCP tools, and the selection of a persona's tools."""

from collections.abc import Sequence

from agents.mcp.tools import McpTools
from agents.personas import MIN_CONTEXT_WINDOW, Persona
from agents.prompts.token_budget import TokenBudget
from agents.prompts.tokens import approximate_tokens
from agents.tool import Tool, build_tools, get_tool_specs

BUILTIN_TOOLS_ALIAS = "builtin"  # In a persona's tool list, this name selects all builtin tools.
MAX_PROMPT_AND_TOOLS_RATIO = 0.45  # It applies to the part of the context window above MIN_CONTEXT_WINDOW.


class ToolRegistry:
    def __init__(self, mcp_tools: McpTools) -> None:
        self._mcp_tools = mcp_tools
        self._builtin_tools: list[Tool] = []
        self._reserved_names = {BUILTIN_TOOLS_ALIAS}
        self._mcp_tools_by_agent: dict[str, list[Tool]] = {}

    def register_providers(self, providers: Sequence[object], *, disabled_providers: Sequence[object] = ()) -> None:
        """Register the tools that `providers` declare. Their order is the order in the prompt.

        The names of a disabled provider's tools stay reserved, so that they are not taken for names of MCP servers.
        """
        for provider in providers:
            self._reserved_names.update(spec.name for spec in get_tool_specs(type(provider)).values())
            if provider not in disabled_providers:
                self._builtin_tools += build_tools(provider)

    async def refresh_external_tools(self, persona: Persona) -> None:
        """Load the MCP tools that `persona` lists, starting their servers if necessary."""
        requested_names = [name for name in persona.tools or () if name not in self._reserved_names]
        self._mcp_tools_by_agent[persona.name] = await self._mcp_tools.load_tools(requested_names)

    def list_tools(self, persona: Persona, token_budget: TokenBudget) -> tuple[Tool, ...]:
        omitted_names = self.list_omitted_tool_names(persona, token_budget)
        builtin_tools = [tool for tool in self._list_requested_tools(persona) if tool.spec.name not in omitted_names]
        mcp_tools = self._mcp_tools_by_agent.get(persona.name, ()) if persona.tools else ()
        return (*builtin_tools, *mcp_tools)

    def list_omitted_tool_names(self, persona: Persona, token_budget: TokenBudget) -> list[str]:
        """Return the builtin tools that do not fit the context window. A tool that `persona` names is never omitted."""
        explicit_names = persona.tools or ()
        remaining_tokens = (token_budget.context_window - MIN_CONTEXT_WINDOW) * MAX_PROMPT_AND_TOOLS_RATIO
        remaining_tokens -= approximate_tokens(persona.prompt)
        tools = self._list_requested_tools(persona)
        tools.sort(key=lambda tool: (tool.spec.name not in explicit_names, -tool.spec.priority))
        omitted_names = []
        for tool in tools:
            remaining_tokens -= tool.approximate_token_count
            if remaining_tokens < 0 and tool.spec.name not in explicit_names:
                omitted_names.append(tool.spec.name)
        return omitted_names

    def _list_requested_tools(self, persona: Persona) -> list[Tool]:
        requested_names = {BUILTIN_TOOLS_ALIAS} if persona.tools is None else set(persona.tools)
        return [
            tool
            for tool in self._builtin_tools
            if {BUILTIN_TOOLS_ALIAS, tool.spec.name} & requested_names and tool.spec.is_available(persona)
        ]
