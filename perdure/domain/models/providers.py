"""The providers and families of models that Perdure knows. A new one is one entry.

`facts` are fields of a Profile. Later ones win: a family's, then the provider's, then those of the provider's models.

The facts were checked against pydantic-ai's model profiles, which we do not use: they are flags for its own classes,
hold no wording of errors, and change with each release, while ours are stored in snapshots and must keep their meaning.
Its schema transformers also raise on a recursive schema, and our users' services may pin another version of it.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from perdure.domain.base import Json
from perdure.domain.models.profiles import DialectName


@dataclass(frozen=True)
class Family:
    """What is true of some models, whoever serves them."""

    pattern: str  # Matches at the start of a model's id, or after a vendor's prefix such as `openai/` or `anthropic.`.
    facts: Json
    dialect: DialectName | None = None  # Set if the facts hold for that dialect alone.

    def has(self, model_id: str, dialect: DialectName) -> bool:
        return self.dialect in (None, dialect) and bool(re.search(rf"(^|[/.])({self.pattern})", model_id.lower()))


@dataclass(frozen=True)
class Provider:
    """What is true of one provider: its address, its variables and its profile."""

    facts: Json = field(default_factory=dict)
    models: tuple[Family, ...] = ()
    dialect: DialectName = "chat"
    hosts: str | None = None  # A pattern for the `host` or `host:port` of its URLs.
    owner: str | None = None  # What its listing of models says under `owned_by`.
    url: str | None = None
    url_variable: str | None = None
    key_variable: str | None = None
    path: str = ""  # Where its API is, if the operator gives only the host.
    cloud: Literal["azure", "foundry", "bedrock", "vertex"] | None = None  # These sign in their own way, and list none.

    @property
    def has_handle(self) -> bool:
        """Whether its name is a handle's provider without being set up as an endpoint."""
        return bool(self.url or self.cloud)


_LOW_TO_HIGH = ("low", "medium", "high")
_LOW_TO_MAX = (*_LOW_TO_HIGH, "xhigh", "max")
_REASONER = {"output_limit_field": "max_completion_tokens", "temperature_while_reasoning": False, "inline_tags": False}
_NO_VERBOSITY = {"refused_settings": ("verbosity",)}
_NO_IMAGE_LINKS = {"image_links": False}
_THINKING_OFF = {"no_reasoning_body": {"thinking": {"type": "disabled"}}}
_THINKS_BETWEEN_CALLS = {"forced_calls": False, "reasoning_back": "always"}
_MISTRAL = {"short_call_ids": True, "user_after_tool": False}
_CLAUDE = {"thought_argument": "step_note", "schemas": "plain_keys", "forced_calls": False, "inline_tags": False}
# A grammar that holds the whole reply to a format leaves the model no way to call a tool.
_SELF_HOSTED = {"format_with_tools": False, "control_tokens": True}

# Each starts with what is true of its newest models, so that one which is not listed yet is treated as they are.
FAMILIES = (
    Family(r"gpt-[34]", {"efforts": (), "inline_tags": False}),
    Family(r"gpt-[5-9]|o\d", {**_REASONER, "efforts": _LOW_TO_MAX, "thinks_by_default": True}),
    Family(r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)", {"efforts": ("none", *_LOW_TO_MAX)}),
    Family(r"gpt-5\.[1-5]", {"efforts": ("none", *_LOW_TO_HIGH, "xhigh")}),
    Family(r"gpt-5\.[1-4]", {"thinks_by_default": False}),
    Family(r"gpt-5\.1", {"efforts": ("none", *_LOW_TO_HIGH)}),
    Family(r"gpt-5($|-)", {"efforts": ("minimal", *_LOW_TO_HIGH)}),
    Family(r"gpt-5\.\d-pro", {"efforts": ("medium", "high", "xhigh"), "thinks_by_default": True}),
    Family(r"gpt-5\.\d-chat", {"efforts": ("medium",), "thinks_by_default": True}),
    Family(r"o\d|gpt-oss|gpt-5\.1-codex", {"efforts": _LOW_TO_HIGH, "thinks_by_default": True}),
    # These read `instructions` after the conversation, where no cache can serve them.
    Family(r"gpt-(6\.[2-9]|[7-9])", {"instructions_as_input": True}),
    Family(r"gpt-(4o|4\.1|[5-9])|o1($|-2|-pro)|o3($|-2|-pro)|o4", {"pdfs": True}, "responses"),
    Family(r"claude", {"pdfs": True}, "messages"),
    Family(r"claude", _CLAUDE),
    Family(r"claude", {"thinking_types": ("adaptive",), "thinks_by_default": True}, "messages"),
    Family(r"claude-((opus|sonnet)-5(?![-.]\d\b)|haiku-5)", {"thinking_types": ("adaptive", "disabled")}, "messages"),
    Family(
        r"claude-(3|\w+-4)", {"thinking_types": ("enabled",), "thinks_by_default": False, "efforts": ()}, "messages"
    ),
    Family(r"claude-opus-4[-.]5", {"efforts": _LOW_TO_HIGH}, "messages"),
    Family(
        r"claude-\w+-4[-.]6",
        {"thinking_types": ("adaptive", "enabled"), "efforts": (*_LOW_TO_HIGH, "max")},
        "messages",
    ),
    Family(r"claude-\w+-4[-.][78]", {"thinking_types": ("adaptive",), "efforts": _LOW_TO_MAX}, "messages"),
    Family(r"gemini", {"schemas": "simple", "inline_tags": False}),
    Family(r"gemini-[12]", {"format_with_tools": False}),
    Family(r"gemini-(?![12])", {"call_signatures": True}),
    Family(r"(open-)?(mistral|mixtral|ministral|magistral|codestral|devstral|pixtral|voxtral)", _MISTRAL),
    Family(r"deepseek-(v[4-9]|flash|reasoner)", _THINKS_BETWEEN_CALLS),
    Family(r"kimi", {**_THINKS_BETWEEN_CALLS, "schemas": "simple"}),
    Family(r"grok", {"schemas": "simple"}),
)

# In the order in which their models are suggested.
PROVIDERS = {
    "anthropic": Provider(
        _CLAUDE,
        dialect="messages",
        hosts=r"api\.anthropic\.com",
        url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        key_variable="ANTHROPIC_API_KEY",
    ),
    "openai": Provider(
        {"output_limit_field": "max_completion_tokens", "inline_tags": False},
        dialect="responses",
        hosts=r"(\w+\.)?api\.openai\.com",
        url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        key_variable="OPENAI_API_KEY",
    ),
    "ollama": Provider(
        {
            **_SELF_HOSTED,
            **_NO_IMAGE_LINKS,
            "schemas": "simple",
            "short_call_ids": False,
            "reasoning_back": "with_calls",
        },
        dialect="ollama",
        hosts=r".*:11434|ollama\.com",
        url="http://127.0.0.1:11434",
        url_variable="OLLAMA_BASE_URL",
    ),
    "gemini": Provider(
        {
            "schemas": "simple",
            "parallel_calls_field": False,
            "refused_settings": ("frequency_penalty", "verbosity"),
            "embedding_batch": 100,
        },
        (
            Family(r"gemini", {"efforts": ("minimal", *_LOW_TO_HIGH)}),
            Family(r"gemini-.*pro", {"efforts": _LOW_TO_HIGH}),
            Family(r"gemini-2\.5-flash", {"efforts": ("none", *_LOW_TO_HIGH)}),
        ),
        hosts=r"generativelanguage\.googleapis\.com",
        url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variable="GEMINI_API_KEY",
        path="/v1beta/openai",
    ),
    "openrouter": Provider(
        # It translates efforts, limits and reasoning for whichever provider it routes to.
        {"efforts": None, "output_limit_field": "max_tokens", "reasoning_back": "with_calls", "call_signatures": False},
        (
            Family(r"claude", {"extra_body": {"cache_control": {"type": "ephemeral"}}}),
            Family(r"claude|gemini|gpt-(4o|4\.1|[5-9])", {"pdfs": True}),
        ),
        hosts=r"openrouter\.ai",
        url="https://openrouter.ai/api/v1",
        key_variable="OPENROUTER_API_KEY",
    ),
    "mistral": Provider(
        {**_MISTRAL, **_NO_VERBOSITY, "stream_options": False, "reasoning_back": "never", "format_with_tools": False},
        hosts=r"(api|codestral)\.mistral\.ai",
        url="https://api.mistral.ai/v1",
        key_variable="MISTRAL_API_KEY",
    ),
    "deepseek": Provider(
        {**_THINKS_BETWEEN_CALLS, **_THINKING_OFF, **_NO_VERBOSITY, "response_format": "json_object"},
        (Family(r"deepseek", {"efforts": ("low", "high", "max")}),),
        hosts=r"api\.deepseek\.com",
        url="https://api.deepseek.com",
        key_variable="DEEPSEEK_API_KEY",
    ),
    "kimi": Provider(
        {
            **_THINKS_BETWEEN_CALLS,
            **_NO_VERBOSITY,
            **_NO_IMAGE_LINKS,
            "schemas": "simple",
            "response_format": "json_object",
        },
        (
            Family(r"kimi", {"efforts": (*_LOW_TO_HIGH, "max")}),
            Family(r"kimi-k2\.[56]", _THINKING_OFF),
        ),
        hosts=r"api\.(moonshot\.(ai|cn)|kimi\.com)",
        url="https://api.moonshot.ai/v1",
        key_variable="MOONSHOT_API_KEY",
    ),
    "groq": Provider(
        {"reasoning_back": "never", "format_with_tools": False, **_NO_VERBOSITY},
        hosts=r"api\.groq\.com",
        url="https://api.groq.com/openai/v1",
        key_variable="GROQ_API_KEY",
    ),
    "xai": Provider(
        {"schemas": "simple", "refused_settings": ("frequency_penalty", "verbosity"), "inline_tags": False},
        (
            Family(r"grok-4\.[5-9]", {"efforts": _LOW_TO_HIGH}),
            Family(r"grok-4\.3", {"efforts": ("none", *_LOW_TO_HIGH)}),
        ),
        hosts=r"api\.x\.ai",
        url="https://api.x.ai/v1",
        key_variable="XAI_API_KEY",
    ),
    "azure": Provider(
        {"output_limit_field": "max_completion_tokens", "ask_for_encrypted_reasoning": True},
        (Family(r"gpt-[34]", {"ask_for_encrypted_reasoning": False}),),
        dialect="responses",
        hosts=r".*\.(openai|cognitiveservices)\.azure\.com",
        url_variable="AZURE_OPENAI_ENDPOINT",
        key_variable="AZURE_OPENAI_API_KEY",
        path="/openai/v1",
        cloud="azure",
    ),
    "foundry": Provider(
        _CLAUDE,
        dialect="messages",
        url_variable="ANTHROPIC_FOUNDRY_BASE_URL",
        key_variable="ANTHROPIC_FOUNDRY_API_KEY",
        path="/anthropic",
        cloud="foundry",
    ),
    "bedrock": Provider({**_CLAUDE, **_NO_IMAGE_LINKS, "automatic_cache": False}, dialect="messages", cloud="bedrock"),
    "vertex": Provider({**_CLAUDE, **_NO_IMAGE_LINKS, "automatic_cache": False}, dialect="messages", cloud="vertex"),
    "vllm": Provider(_SELF_HOSTED, owner="vllm"),
    "lmstudio": Provider(
        {**_SELF_HOSTED, **_NO_IMAGE_LINKS, "schemas": "simple"}, hosts=r".*:1234", owner="organization_owner"
    ),
    "llamacpp": Provider({**_SELF_HOSTED, "schemas": "simple"}, owner="llamacpp"),
    "generic": Provider(),
}


def provider_at(host: str) -> str | None:
    """The name of the provider whose URLs have this `host` or `host:port`."""
    return next((name for name, each in PROVIDERS.items() if each.hosts and re.fullmatch(each.hosts, host)), None)


def known_facts(provider: Provider, model_id: str, dialect: DialectName) -> Json:
    facts: Json = {}
    for family in (*FAMILIES, Family("", provider.facts), *provider.models):
        facts |= family.facts if family.has(model_id, dialect) else {}
    return facts
