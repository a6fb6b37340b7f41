"""Which profile and which credentials each endpoint gets, through the official SDKs."""

import asyncio
import base64
import json
import os
import struct
import time
from itertools import count
from zlib import crc32

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from perdure.domain.errors import SetupError
from perdure.domain.models.models import Model
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Message, Role, Text
from perdure.llm.dialects.requests import request_for
from perdure.llm.draft import Draft
from perdure.llm.endpoints import Endpoints
from perdure.llm.faults import BadKey, ProviderFault, Silence
from perdure.llm.providers import Providers
from perdure.settings import load_settings
from perdure.testing.server import isolated_environment
from tests.support.raw_server import raw_server

JSON, SSE = {"content-type": "application/json"}, {"content-type": "text/event-stream"}
CLAUDE_EVENTS = [
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hi."}},
    {"type": "message_stop"},
]
OPENAI_EVENTS = [  # Each dialect passes over the other's.
    {"type": "response.output_text.delta", "delta": "Hi.", "choices": [{"delta": {"content": "Hi."}}]},
    {"type": "response.completed", "response": {}, "choices": [{"finish_reason": "stop"}]},
]


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """No cloud library may find this machine's own credentials, or ask a metadata service for some."""
    clean = {k: v for k, v in isolated_environment().items() if not k.startswith(("AWS_", "GOOGLE_", "AZURE_"))}
    clean |= {
        "HOME": str(tmp_path),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    }
    monkeypatch.setattr(os, "environ", clean | {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "google.json")})
    return os.environ


def named(name, **settings):
    return {f"PERDURE_ENDPOINTS__{name}__{setting}".upper(): value for setting, value in settings.items()}


def aws_frame(event):
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    pairs = {b":event-type": b"chunk", b":message-type": b"event"}
    headers = b"".join(bytes([len(k)]) + k + b"\x07" + struct.pack(">H", len(v)) + v for k, v in pairs.items())
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", crc32(frame))


def provider(request):
    if request.path.startswith("/token"):
        token = {"access_token": "signed-in", "expires_in": 3600, "expires_on": int(time.time()) + 3600}
        return 200, JSON, json.dumps({**token, "token_type": "Bearer", "resource": "any"}).encode()
    if "invoke-with-response-stream" in request.path:
        return 200, {"content-type": "application/vnd.amazon.eventstream"}, map(aws_frame, CLAUDE_EVENTS)
    events = CLAUDE_EVENTS if "system" in request.json else OPENAI_EVENTS
    return 200, SSE, [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode() for each in events]


@pytest.fixture
def server():
    with raw_server(provider) as server:
        yield server


def ask(handle):
    async def run():
        providers, model, draft = Providers(load_settings()), Model(handle=handle, window=9000), Draft()
        profile, hello = providers.profile("", model), [Message(role=Role.USER, parts=[Text(text="Hello")])]
        body = request_for(Prompt(model, profile, 9000, "Be brief.", hello, [], [], False, 100, None, "key"))
        try:
            await providers.complete(handle, profile, body, draft, background=False)
        finally:
            await providers.close()
        return draft.parts()[0].text

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("url", "profile", "dialect", "called"),
    [
        ("https://api.openai.com/v1", "openai", "responses", None),
        ("https://acme.openai.azure.com", "azure", "responses", "https://acme.openai.azure.com/openai/v1"),
        ("https://api.anthropic.com/v1", "anthropic", "messages", "https://api.anthropic.com"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "gemini", "chat", None),
        ("https://openrouter.ai/api/v1", "openrouter", "chat", None),
        ("https://api.mistral.ai/v1", "mistral", "chat", None),
        ("https://api.deepseek.com", "deepseek", "chat", None),
        ("https://api.moonshot.cn/v1", "kimi", "chat", None),
        ("https://api.groq.com/openai/v1", "groq", "chat", None),
        ("https://api.x.ai/v1", "xai", "chat", None),
        ("http://localhost:1234/v1", "lmstudio", "chat", None),
        ("http://gpu:11434/v1", "ollama", "ollama", None),
        ("https://api.mistral.ai.example.com/v1", "generic", "chat", None),
    ],
)
def test_a_host_chooses_its_profile(environment, url, profile, dialect, called):
    environment |= named("lab", url=url)
    endpoint = Endpoints(load_settings()).of("lab/any")
    assert (endpoint.provider_name, endpoint.dialect, endpoint.url) == (profile, dialect, called or url)


def test_a_provider_s_own_variable_sets_it_up_and_the_old_handles_keep_their_dialects(environment):
    environment |= {"GROQ_API_KEY": " gsk_1\n", "OPENAI_BASE_URL": "https://api.openai.com/v1"}
    environment |= named("bedrock", url="http://gateway/v1")
    endpoints = Endpoints(load_settings())
    assert [(each.name, each.api_key, each.dialect) for each in endpoints.configured()] == [
        ("bedrock", None, "chat"),
        ("groq", "gsk_1", "chat"),
    ]
    assert [endpoints.of(f"{name}/any").dialect for name in ("openai", "openai-proxy")] == ["responses", "chat"]
    assert [endpoints.of(f"{name}/any").needs for name in ("kimi", "azure")] == [
        "MOONSHOT_API_KEY",
        "AZURE_OPENAI_ENDPOINT",
    ]


def test_the_operator_has_the_last_word_on_a_profile(environment):
    environment |= named("lab", url="http://lab/v1", profile="llama.cpp", dialect="responses")
    environment |= named("lab", deployments='{"Prod-1": "gpt-6.2-sol"}', overrides__forced_calls="false")
    environment |= named("lab", overrides__extra_body='{"top_k": 5}', overrides__efforts='["low"]')
    profile = Endpoints(load_settings()).of("lab/any").profile("Prod-1", {"forced_calls": True})
    assert (profile.dialect, profile.schemas, profile.instructions_as_input) == ("responses", "simple", True)
    assert (profile.forced_calls, profile.extra_body, profile.efforts) == (False, {"top_k": 5}, ("low",))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (named("lab", url="http://lab", profile="mistrall"), "LAB__PROFILE: there is no such profile"),
        (named("lab", url="http://lab", overrides__force_calls="0"), "LAB__OVERRIDES__FORCE_CALLS"),
        (named("lab", url="http://lab", overrides__overflow_wording="("), "not a regular expression"),
        (named("lab", url="http://lab", headers='{"a b": "c"}'), "not the name of a header"),
        (named("lab", api_key="secret"), "PERDURE_ENDPOINTS__LAB__URL is not set"),
        ({"MISTRAL_API_KEY": "\u201csecret\u201d"}, "MISTRAL_API_KEY: has a character"),
        ({"OLLAMA_BASE_URL": "localhost:11434"}, "OLLAMA_BASE_URL: must start with http"),
    ],
)
def test_a_mistake_in_an_endpoint_is_named_at_the_start(environment, variables, cause):
    environment |= variables
    with pytest.raises(SetupError, match=cause) as caught:
        Endpoints(load_settings())
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_one_endpoint_s_credentials_never_go_to_another(environment, server, dialect):
    vendor = "OPENAI" if dialect == "chat" else "ANTHROPIC"
    ambient = ("API_KEY", "ORG_ID", "PROJECT_ID", "ADMIN_KEY", "AUTH_TOKEN", "WORKSPACE_ID")
    environment |= {f"{vendor}_{name}": f"theirs-{name}" for name in ambient} | {f"{vendor}_BASE_URL": server.url}
    environment[f"{vendor}_CUSTOM_HEADERS"] = "X-Gateway: theirs-gateway\nAuthorization: Bearer theirs-token"
    environment |= named("lab", url=server.url, dialect=dialect, api_key="own-key", headers='{"X-Team": "blue"}')
    environment |= named("open", url=server.url, dialect=dialect)
    assert [ask(f"{name}/any") for name in ("lab", "open", vendor.lower())] == ["Hi."] * 3
    lab, keyless, own = (json.dumps(request.headers) for request in server.requests)
    assert ("theirs" in lab + keyless, "own-key" in lab, '"x-team": "blue"' in lab) == (False, True, True)
    assert ("theirs-gateway" in own, "own-key" in own + keyless, "blue" in own) == (True, False, False)
    assert ("theirs-ORG_ID" if dialect == "chat" else '"anthropic-workspace-id": "theirs-WORKSPACE_ID"') in own


def test_a_redirect_to_another_server_is_not_followed(environment, server):
    with raw_server(lambda request: (307, {"location": server.url + request.path}, b"")) as first:
        environment |= {"ANTHROPIC_BASE_URL": first.url, "ANTHROPIC_API_KEY": "key"}
        with pytest.raises(ProviderFault, match="redirects to"):
            ask("anthropic/any")
    assert server.requests == []


def test_bedrock_signs_with_the_machine_s_aws_credentials_and_says_when_it_has_none(environment, server):
    environment |= named("bedrock", region="eu-west-1") | {"ANTHROPIC_BEDROCK_BASE_URL": server.url}
    with pytest.raises(BadKey, match="Could not sign in to bedrock"):
        ask("bedrock/any")
    environment |= {"AWS_ACCESS_KEY_ID": "AKIDTEST", "AWS_SECRET_ACCESS_KEY": "test"}
    assert ask("bedrock/eu.anthropic.claude-sonnet-5-6") == "Hi."
    (request,) = server.requests
    assert request.path == "/model/eu.anthropic.claude-sonnet-5-6/invoke-with-response-stream"
    assert "Credential=AKIDTEST/" in request.headers["authorization"]
    assert "/eu-west-1/bedrock/" in request.headers["authorization"]
    assert ("cache_control" in request.json, "cache_control" in request.json["messages"][-1]["content"][-1]) == (
        False,
        True,
    )


def test_vertex_signs_in_with_google_s_default_credentials(environment, server, tmp_path):
    environment |= named("vertex", region="europe-west1", project="acme") | {"ANTHROPIC_VERTEX_BASE_URL": server.url}
    with pytest.raises(BadKey, match="Could not sign in to vertex"):
        ask("vertex/any")
    key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    account = {"type": "service_account", "client_email": "a@example.com", "private_key": key.decode()}
    (tmp_path / "google.json").write_text(
        json.dumps({**account, "token_uri": f"{server.url}/token", "universe_domain": "example.com"})
    )
    assert ask("vertex/claude-sonnet-5-6") == "Hi."
    request = server.requests[-1]
    assert request.path.endswith(
        "/acme/locations/europe-west1/publishers/anthropic/models/claude-sonnet-5-6:streamRawPredict"
    )
    assert request.headers["authorization"].startswith("Bearer ey")


@pytest.mark.parametrize(
    ("name", "variable", "path"),
    [
        ("azure", "AZURE_OPENAI_ENDPOINT", "/openai/v1/responses"),
        ("foundry", "ANTHROPIC_FOUNDRY_BASE_URL", "/anthropic/v1/messages"),
    ],
)
def test_azure_and_foundry_take_a_key_or_an_entra_identity(environment, server, name, variable, path):
    environment |= {variable: server.url, "AZURE_OPENAI_API_KEY": "a-key", "ANTHROPIC_FOUNDRY_API_KEY": "a-key"}
    assert ask(f"{name}/prod") == "Hi."
    environment |= named(name, entra="true")
    with pytest.raises(BadKey, match=f"Could not sign in to {name}"):
        ask(f"{name}/prod")
    environment |= {"IDENTITY_ENDPOINT": f"{server.url}/token", "IDENTITY_HEADER": "test"}  # As on App Service.
    environment["AZURE_TOKEN_CREDENTIALS"] = "ManagedIdentityCredential"
    assert ask(f"{name}/prod") == "Hi."
    with_key, _, with_entra = server.requests
    assert (with_key.path, "a-key" in json.dumps(with_key.headers)) == (path, True)
    assert (with_entra.headers["authorization"], "a-key" in json.dumps(with_entra.headers)) == (
        "Bearer signed-in",
        False,
    )


@pytest.mark.parametrize("keep_alive", [b": ping\n\n", b'data: {"choices": [{"delta": {"content": ""}}]}\n\n'])
def test_a_stream_of_keep_alives_alone_times_out(environment, keep_alive):
    with raw_server(lambda _: (200, SSE, (time.sleep(0.05) or keep_alive for _ in count()))) as server:
        environment |= named("lab", url=server.url) | {"PERDURE_MODEL_TIMEOUT_SECONDS": "0.5"}
        with pytest.raises(Silence):
            ask("lab/any")


def test_a_slow_reply_that_keeps_coming_does_not_time_out(environment):
    words = [b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'] * 20
    frames = [*words, b'data: {"choices": [{"finish_reason": "stop"}]}\n\n']
    with raw_server(lambda _: (200, SSE, (time.sleep(0.2) or frame for frame in frames))) as server:
        environment |= named("lab", url=server.url) | {"PERDURE_MODEL_TIMEOUT_SECONDS": "3"}
        assert ask("lab/any") == "a" * 20
