"""The declaration of tools, and the values that a tool receives when it is called."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

import httpx
from pydantic import ConfigDict, ValidationError, create_model

from agents.personas import Persona
from agents.prompts.tokens import TokenFeatures, approximate_feature_tokens, extract_schema_features
from engine.model import Priority, ToolSchema
from memory.repositories.chats import Chat
from memory.repositories.conversations import Conversation
from runtime.errors import ToolError

type ToolArguments = Mapping[str, Any]
type ToolMethod = Callable[..., Awaitable[str]]
# The URL or query that a SEND call transmits, or the text that an INSTRUCT call stores for a later prompt.
type Payload = httpx.URL | str

_SPEC_ATTRIBUTE = "tool_spec"


@dataclass(frozen=True)
class RunContext:
    """The origin of a turn. An agent that is asked by another agent inherits it."""

    chat: Chat
    inbox_item_id: int
    chain_id: int
    user_id: int = 0
    priority: Priority = Priority.INTERACTIVE
    callers: tuple[str, ...] = ()  # The names of the agents that delegated this turn, outermost first.
    use_short_window: bool = False
    is_delegated_task: bool = False  # A delegated task runs in the background, so the chat does not wait for it.


@dataclass(frozen=True)
class ToolContext:
    """The conversation and position of one tool call."""

    run_context: RunContext
    conversation: Conversation
    message_id: int  # The assistant message that contains the call.
    call_index: int  # The index among the calls of that message.
    quoted_message_ids: list[int] = field(default_factory=list)  # A tool appends the messages that its result quotes.
    in_context_message_ids: Set[int] = frozenset()  # The messages that the prompt contains in full.


class ToolEffect(Enum):
    """What a tool call can read or change. `ToolPolicy` decides from this whether the call may run."""

    READ = auto()  # It reads the tenant's own data.
    WRITE = auto()  # It changes the tenant's own data.
    INSTRUCT = auto()  # It stores text that a later prompt presents as an instruction or a fact.
    SEND = auto()  # It sends data to another host.
    EXTERNAL_ACTION = auto()  # It acts on the host or on an outside account.


@dataclass(frozen=True, kw_only=True)
class ToolSpec:
    """The name and effect of a tool. As a decorator, it declares a method as a builtin tool.

    The method's first parameter is a `ToolContext`. The model reads its docstring and its other parameters.
    """

    name: str
    effect: ToolEffect
    # An idempotent call is repeated after a crash. Any other is reported to the model as having an unknown outcome.
    idempotent: bool = False
    # A small context window omits the builtin tools of lowest priority, so a tool ranks below those that it needs.
    priority: int = 0
    # The names of the tools whose earlier results this call makes stale, so that the model may repeat those calls.
    invalidates: tuple[str, ...] = ()
    # For SEND and INSTRUCT, a method with the parameters of the tool's method. It returns an empty string for a call
    # that has no such effect. An INSTRUCT tool may omit it only if the tool stores nothing but trusted text.
    get_payload: Callable[..., Awaitable[Payload]] | None = None
    is_available: Callable[[Persona], bool] = lambda _: True

    def __call__[Method: ToolMethod](self, method: Method) -> Method:
        setattr(method, _SPEC_ATTRIBUTE, self)
        return method


async def _get_empty_payload(tool_context: ToolContext, arguments: ToolArguments) -> Payload:
    return ""


@dataclass(frozen=True)
class Tool:
    """A builtin or MCP tool that is ready to be called."""

    spec: ToolSpec
    schema: ToolSchema
    run: Callable[[ToolContext, ToolArguments], Awaitable[str]]
    get_payload: Callable[[ToolContext, ToolArguments], Awaitable[Payload]] = _get_empty_payload

    @property
    def is_external(self) -> bool:
        """Whether results come from outside Pinyon, in which case they are quoted and indexed."""
        return self.spec.effect in (ToolEffect.SEND, ToolEffect.EXTERNAL_ACTION)

    @cached_property
    def features(self) -> TokenFeatures:
        return extract_schema_features(self.schema)

    @cached_property
    def approximate_token_count(self) -> int:
        return approximate_feature_tokens(self.features)


def get_tool_specs(provider_type: type) -> dict[str, ToolSpec]:
    """Return the specs that `provider_type` declares, by method name, in definition order."""
    members = vars(provider_type).items()
    return {name: getattr(member, _SPEC_ATTRIBUTE) for name, member in members if hasattr(member, _SPEC_ATTRIBUTE)}


def build_tools(provider: object) -> list[Tool]:
    """Return a tool for every method of `provider` that is decorated with a `ToolSpec`."""
    specs = get_tool_specs(type(provider))
    return [_build_tool(spec, provider, getattr(provider, method_name)) for method_name, spec in specs.items()]


def _build_tool(spec: ToolSpec, provider: object, method: ToolMethod) -> Tool:
    _, *parameters = inspect.signature(method).parameters.values()
    fields: dict[str, Any] = {
        parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for parameter in parameters
    }
    arguments_model = create_model(spec.name, __config__=ConfigDict(extra="forbid"), **fields)

    def validate_arguments(arguments: ToolArguments) -> dict[str, Any]:
        try:
            return dict(arguments_model.model_validate(arguments))
        except ValidationError as error:
            raise ToolError("; ".join(f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors())) from error

    async def validate_and_run(tool_context: ToolContext, arguments: ToolArguments) -> str:
        return await method(tool_context, **validate_arguments(arguments))

    async def get_payload(tool_context: ToolContext, arguments: ToolArguments) -> Payload:
        if spec.get_payload is None:
            return ""
        return await spec.get_payload(provider, tool_context, **validate_arguments(arguments))

    description = " ".join((method.__doc__ or "").split())
    schema = ToolSchema(spec.name, description, _compact_schema(arguments_model.model_json_schema()))
    return Tool(spec, schema, validate_and_run, get_payload)


def _compact_schema(json_schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return `json_schema` without titles and defaults, which would cost tokens in every prompt."""
    properties = {
        name: {keyword: value for keyword, value in property_schema.items() if keyword not in ("title", "default")}
        for name, property_schema in json_schema["properties"].items()
    }
    return {"type": "object", "properties": properties, "required": json_schema.get("required", [])}
