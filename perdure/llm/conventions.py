"""A model call as OpenTelemetry's GenAI conventions describe one."""

from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from perdure import tracing
from perdure.domain.base import Json, given
from perdure.domain.runs.messages import Message, Part, Reasoning, Role, Text, ToolCall, ToolResult
from perdure.domain.text import to_json_text
from perdure.llm.draft import Draft
from perdure.llm.endpoints import Endpoint
from perdure.llm.faults import ProviderFault

# Where the conventions' name for a provider differs from ours.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_ROLES = {Role.USER: "user", Role.AGENT: "user", Role.ASSISTANT: "assistant", Role.TOOL: "tool"}


def of_request(endpoint: Endpoint, model_id: str) -> tracing.Attributes:
    name = endpoint.name if endpoint.provider_name == "generic" else endpoint.provider_name
    attributes: Json = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(name, name),
        "gen_ai.request.model": model_id,
        "gen_ai.request.stream": True,
    }
    if (url := urlsplit(endpoint.url)).hostname:
        attributes["server.address"] = url.hostname
        attributes["server.port"] = url.port or (443 if url.scheme == "https" else 80)
    return attributes


def of_prompt(conversation_id: str, shown: Sequence[Message]) -> tracing.Attributes:
    attributes = {"gen_ai.conversation.id": conversation_id}
    if tracing.captures_content():
        messages = [{"role": _ROLES.get(each.role, "system"), "parts": _parts(each.parts)} for each in shown]
        attributes["gen_ai.input.messages"] = to_json_text([each for each in messages if each["parts"]])
    return attributes


def of_reply(draft: Draft) -> tracing.Attributes:
    usage = draft.usage
    attributes: Json = {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
    }
    with suppress(ProviderFault):  # Whoever has asked deals with a reply that is of no use.
        parts = draft.parts()
        reason = draft.cut_off_by or ("tool_call" if any(isinstance(part, ToolCall) for part in parts) else "stop")
        attributes["gen_ai.response.finish_reasons"] = [reason]
        if tracing.captures_content():
            reply = {"role": "assistant", "parts": _parts(parts), "finish_reason": reason}
            attributes["gen_ai.output.messages"] = to_json_text([reply])
    return given(**attributes)


def _parts(parts: Sequence[Part]) -> list[Json]:
    """Without files and images."""
    described: list[Json] = []
    for part in parts:
        match part:
            case Text():
                described.append({"type": "text", "content": part.text})
            case Reasoning():
                described.append({"type": "reasoning", "content": part.text})
            case ToolCall():
                described.append({"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.parsed()})
            case ToolResult():
                described.append({"type": "tool_call_response", "id": part.call_id, "response": part.text})
    return described
