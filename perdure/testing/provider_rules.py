"""What particular providers and models refuse, in their own words.

Written from their documentation and error reports, and not from Perdure's profiles, which these rules are to test.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from perdure.domain.base import Json
from perdure.domain.ids import digest
from perdure.testing.checks import require

Rule = Callable[[Json], None]


def call_signature(call_id: str) -> str:
    return digest("signed", call_id)


def reasoning_details(reasoning: str) -> list[Json]:
    return [{"type": "reasoning.text", "text": reasoning, "index": 0, "signature": digest("signed", reasoning)}]


def check_provider(provider: str, body: Json) -> None:
    for rule in (_tool_roots, *RULES.get(provider, ())):
        rule(body)


def _schemas(body: Json) -> list[Json]:
    tools = [tool.get("function", tool) for tool in body.get("tools", [])]
    return [tool.get("parameters") or tool.get("input_schema") or {} for tool in tools]


def _nodes(schema: Any) -> Iterator[Any]:
    """A schema and those within it."""
    yield schema
    if isinstance(schema, dict):
        named = [each for name in ("properties", "$defs") for each in schema.get(name, {}).values()]
        listed = [each for name in ("anyOf", "oneOf", "allOf") for each in schema.get(name, [])]
        for child in (*named, *listed, *([schema["items"]] if "items" in schema else [])):
            yield from _nodes(child)


def _every_node(body: Json) -> list[Any]:
    return [node for schema in _schemas(body) for node in _nodes(schema)]


def _assistants(body: Json) -> list[Json]:
    return [message for message in body["messages"] if message["role"] == "assistant"]


def _tool_roots(body: Json) -> None:
    for schema in _schemas(body):
        require(
            schema.keys().isdisjoint({"anyOf", "oneOf", "allOf"}),
            "input_schema does not support oneOf, allOf, or anyOf at the top level",
        )


def _anthropic(body: Json) -> None:
    model, kind = body["model"], body.get("thinking", {}).get("type")
    names = [name for node in _every_node(body) if isinstance(node, dict) for name in node.get("properties", {})]
    require(
        all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in names),
        "input_schema.properties: Property keys should match pattern",
    )
    require(not any(isinstance(node, list) for node in _every_node(body)), "input_schema: JSON schema is invalid")
    if re.search(r"(sonnet|opus|haiku|fable)-5|opus-4-[78]", model):
        require(kind != "enabled", '"thinking.type.enabled" is not supported for this model')
        require({"thinking", "reasoning"}.isdisjoint(names), "this asks for a reasoning_extraction refusal")
    if "haiku-4-5" in model:
        require(kind != "adaptive", "adaptive thinking is not supported on this model")
        require("effort" not in body.get("output_config", {}), "This model does not support the effort parameter.")
    if "-4-6" in model:
        require(
            body.get("output_config", {}).get("effort") != "xhigh", "This model does not support effort level 'xhigh'."
        )


def _openai(body: Json) -> None:
    model, effort = body["model"], body.get("reasoning", {}).get("effort") or body.get("reasoning_effort")
    for node in _every_node(body):
        require(
            node.get("type") != "array" or "items" in node, "Invalid schema for function: array schema missing items."
        )
    if model.startswith("gpt-4"):
        require(effort is None, "Unsupported parameter: 'reasoning.effort' is not supported with this model.")
    if re.match(r"gpt-6\.[23]|o\d", model):
        require(effort not in ("none", "minimal"), f"Unsupported value: '{effort}' is not supported with this model.")
    if re.match(r"gpt-6|o\d", model):
        require(
            effort == "none" or "temperature" not in body,
            "Unsupported parameter: 'temperature' is not supported with this model.",
        )
        require("max_tokens" not in body, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if model.startswith("gpt-6") and "messages" in body:
        require(
            effort == "none" or "tools" not in body,
            "Function tools with reasoning are not supported here. Please use /v1/responses instead.",
        )


def _mistral(body: Json) -> None:
    for name in ("stream_options", "max_completion_tokens", "verbosity"):
        require(name not in body, f"body.{name}: Extra inputs are not permitted")
    require(
        ("tool", "user") not in pairwise(message["role"] for message in body["messages"]),
        "Unexpected role 'user' after role 'tool'",
    )
    for call in (call for message in _assistants(body) for call in message.get("tool_calls", [])):
        require(
            re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]),
            f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9.",
        )


def _no_reasoning_back(body: Json) -> None:
    for name in ("reasoning", "reasoning_content"):
        require(all(name not in message for message in _assistants(body)), f"property '{name}' is unsupported")


def _no_format_with_tools(body: Json) -> None:
    require(not ("response_format" in body and "tools" in body), "json mode cannot be combined with tool calling")


def _thinks_between_calls(body: Json) -> None:
    require(body.get("reasoning_effort") != "none", "reasoning_effort: none is not supported")
    if body.get("thinking") != {"type": "disabled"}:
        require(body.get("tool_choice") != "required", "Thinking mode does not support this tool_choice")
        calling = [message for message in _assistants(body) if "tool_calls" in message]
        require(
            all(message.get("reasoning_content") for message in calling),
            "The reasoning_content in the thinking mode must be passed back to the API.",
        )
    require(
        body.get("response_format", {}).get("type") != "json_schema", "This response_format type is unavailable now"
    )


def _simple_schemas(body: Json) -> None:
    known = {"type", "description", "enum", "properties", "required", "items", "anyOf"}
    for node in _every_node(body):
        where = "tools.function.parameters"
        require(isinstance(node, dict) and node.keys() <= known, f"{where}: a keyword is not supported")
        require(isinstance(node.get("type"), str) != ("anyOf" in node), f"{where}: one type is required")
        require(all(isinstance(each, str) for each in node.get("enum", [])), f"{where}: enum is only for strings")
        require(set(node.get("required", [])) <= node.get("properties", {}).keys(), f"{where}: property is not defined")


def _gemini(body: Json) -> None:
    require("frequency_penalty" not in body, 'Unknown name "frequency_penalty": Cannot find field.')
    last_user = max(at for at, message in enumerate(body["messages"]) if message["role"] == "user")
    for first, *_ in (each["tool_calls"] for each in body["messages"][last_user:] if "tool_calls" in each):
        signature = first.get("extra_content", {}).get("google", {}).get("thought_signature")
        valid = (call_signature(first["id"]), "skip_thought_signature_validator")
        require(signature in valid, "Function call is missing a thought_signature in functionCall parts.")


def _openrouter(body: Json) -> None:
    for message in _assistants(body):
        require("reasoning" not in message, "Provider returned error: the reasoning has lost its details")
        if details := message.get("reasoning_details"):
            require(details == reasoning_details(details[0]["text"]), "Invalid signature in thinking block")


def _bedrock(body: Json) -> None:
    require("cache_control" not in body, "cache_control: Extra inputs are not permitted")


RULES: dict[str, tuple[Rule, ...]] = {
    "anthropic": (_anthropic,),
    "bedrock": (_anthropic, _bedrock),
    "openai": (_openai,),
    "azure": (_openai,),
    "gemini": (_gemini, _simple_schemas),
    "openrouter": (_openrouter,),
    "mistral": (_mistral, _no_reasoning_back, _no_format_with_tools),
    "deepseek": (_thinks_between_calls,),
    "kimi": (_thinks_between_calls, _simple_schemas),
    "groq": (_no_reasoning_back, _no_format_with_tools),
    "xai": (_simple_schemas,),
    "vllm": (_no_format_with_tools,),
    "lmstudio": (_simple_schemas, _no_format_with_tools),
    "llamacpp": (_simple_schemas, _no_format_with_tools),
    "ollama": (_simple_schemas,),
}
