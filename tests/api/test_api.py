import re
from typing import get_type_hints
from uuid import uuid4

import letta_client
import pytest
from letta_client import types
from letta_client.types import conversations as their_conversations

from perdure.api.agents import shapes as agents
from perdure.api.approvals import shapes as approvals
from perdure.api.archives import shapes as archives
from perdure.api.archives.passage_routes import PassageQuery, SearchQuery
from perdure.api.blocks import shapes as blocks
from perdure.api.conversations import shapes as conversations
from perdure.api.files import shapes as files
from perdure.api.mcp_servers.shapes import ConfigInput
from perdure.api.messages import inputs
from perdure.api.recall.routes import MessageSearch, PassageSearch
from perdure.api.rules import shapes as rules
from perdure.api.runs import shapes as runs
from perdure.api.schedules import shapes as schedules
from perdure.api.server import model_shapes as models
from perdure.api.server.routes import ModelQuery, TagQuery
from perdure.api.steps import shapes as steps
from perdure.api.tools import shapes as tools
from perdure.testing import Answer, Call
from tests.support.helpers import HUMAN, eventually, kinds, sql, workflow_of

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (types.AgentCreateParams, agents.AgentCreate),
        (types.AgentUpdateParams, agents.AgentUpdate),
        (types.AgentListParams, agents.AgentQuery),
        (types.BlockCreateParams, blocks.BlockCreate),
        (types.BlockListParams, blocks.BlockQuery),
        (types.MessageCreateParam, inputs.MessageInput),
        (types.LlmConfigParam, models.LlmConfigInput),
        (types.EmbeddingConfigParam, models.EmbeddingConfigInput),
        (types.OpenAIModelSettingsParam, models.ModelSettingsInput),
        (types.AnthropicModelSettingsParam, models.ModelSettingsInput),
        (types.agent_create_params.CompactionSettings, models.CompactionInput),
        (types.agents.message_create_params.MessageCreateParamsStreaming, inputs.StreamableRequest),
        (types.agents.MessageCreateAsyncParams, inputs.SendRequest),
        (types.agents.MessageListParams, conversations.MessageQuery),
        (types.ConversationUpdateParams, conversations.ConversationUpdate),
        (types.ConversationListParams, conversations.ConversationQuery),
        (their_conversations.MessageCreateParams, conversations.ConversationSendRequest),
        (their_conversations.MessageListParams, conversations.ConversationMessageQuery),
        (their_conversations.MessageStreamParams, conversations.ResumeRequest),
        (types.agents.ScheduleCreateParams, schedules.ScheduleCreate),
        (types.agents.PassageCreateParams, archives.PassageCreate),
        (types.MessageSearchParams, MessageSearch),
        (types.PassageSearchParams, PassageSearch),
        (types.ArchiveCreateParams, archives.ArchiveCreate),
        (types.ArchiveListParams, archives.ArchiveQuery),
        (types.FolderCreateParams, archives.FolderCreate),
        (types.FolderUpdateParams, archives.FolderUpdate),
        (types.agents.FileListParams, files.AgentFileQuery),
        (types.agents.PassageListParams, PassageQuery),
        (types.agents.PassageSearchParams, SearchQuery),
        (types.ModelListParams, ModelQuery),
        (types.RunListParams, runs.RunQuery),
        (types.StepListParams, steps.StepQuery),
        (types.TagListParams, TagQuery),
        (types.ToolCreateParams, tools.ToolUpdate),
        (types.agents.ApprovalCreateParam, approvals.AnswerInput),
        (types.agents.ToolReturnParam, approvals.CallAnswer),
        (types.ChildToolRuleParam, rules.ToolRule),
        (types.ConditionalToolRuleParam, rules.ToolRule),
        (types.CreateStreamableHTTPMcpServerParam, ConfigInput),
        (types.CreateStdioMcpServerParam, ConfigInput),
        (types.ToolListParams, tools.ToolQuery),
    ],
    ids=lambda kind: kind.__name__,
)
def test_every_field_that_the_client_can_send_is_accounted_for(theirs, ours):
    assert set(get_type_hints(theirs)) <= {*ours.model_fields, *ours.unsupported, *ours.without_effect}


def test_health_and_the_api_reference_need_nothing_from_elsewhere(letta, http, server):
    assert letta.health().status == "ok"
    assert "/v1/agents/{agent_id}/context" in http.get(f"{server.url}/openapi.json").json()["paths"]
    assets = re.findall(r'(?:src|href)="(.+?)"', http.get(f"{server.url}/docs").text)
    assert assets
    assert all(asset.startswith("/") and http.get(server.url + asset).is_success for asset in assets)


def test_models_are_listed_even_where_the_endpoint_lists_none(letta):
    handles = [model.handle for model in letta.models.list()]
    assert {"anthropic/claude-sonnet-5-6", "openai-proxy/default", "openai/gpt-6.1-terra"} <= set(handles)
    assert {model.provider_name for model in letta.models.list(provider_name="anthropic")} == {"anthropic"}
    assert ("local/all-MiniLM-L6-v2", 384) in [(m.handle, m.embedding_dim) for m in letta.models.embeddings.list()]


def test_an_agent_is_created_changed_and_read_back(make_agent, letta):
    fields = {
        "name": "a/b 語",
        "description": "D",
        "system": "S",
        "tags": ["x"],
        "metadata": {"k": [1]},
        "timezone": "Asia/Tokyo",
    }
    agent = make_agent(**fields)
    assert [tool.name for tool in agent.state.tools] == ["conversation_search", "memory_insert", "memory_replace"]
    assert agent.state.memory.blocks[0].value == agent.state.blocks[0].value == HUMAN["value"]
    agent.update(description="E", context_window_limit=5000)
    agent.send()
    state = letta.agents.retrieve(agent.id, include=["agent.blocks"])
    assert {name: getattr(state, name) for name in fields} == {**fields, "description": "E"}
    assert (state.llm_config.context_window, state.last_stop_reason, len(state.message_ids)) == (5000, "end_turn", 3)
    assert agent.requests[0].system.startswith("S\n\nAbout your memory")
    assert agent.history()[0].content == "S"


def test_agents_are_found_by_name_and_tags(make_agent, letta):
    a, b = str(uuid4()), str(uuid4())
    both, one = make_agent(name=f"{a} 100%", tags=[a, b]), make_agent(name=f"{a} 1000", tags=[a])

    def found(**query):
        return [agent.id for agent in letta.agents.list(**query)]

    assert found(tags=[a, b]) == found(query_text=a.upper()) == [one.id, both.id]
    assert (
        found(tags=[a, b], match_all_tags=True) == found(name=f"{a} 100%") == found(query_text=f"{a} 100%") == [both.id]
    )
    both.send()
    assert found(tags=[a], order_by="last_run_completion", limit=1) == [both.id, one.id]
    with pytest.raises(letta_client.NotFoundError, match="paging cursor"):
        found(order_by="last_run_completion", after="nothing")
    assert found(tags=[a], last_stop_reason="end_turn") == [both.id]
    assert letta.tags.list(name=a) == [a]


def test_deleting_an_agent_ends_its_workflow_and_removes_what_only_it_owned(make_agent, letta, server):
    given = letta.blocks.create(label="given", value="")
    agent = make_agent(REMEMBER, memory_blocks=[HUMAN, {"label": "lent", "value": ""}], block_ids=[given.id])
    own, lent = agent.block().id, agent.block("lent").id
    make_agent(block_ids=[lent])
    letta.agents.passages.create(agent.id, text="A note.")
    agent.send()
    letta.agents.delete(agent.id)
    with pytest.raises(letta_client.NotFoundError):
        agent.send()
    kept = sql(server, "SELECT id FROM blocks WHERE id = ANY(%s)", [own, lent, given.id])
    assert {row[0] for row in kept} == {lent, given.id}
    assert sql(server, "SELECT 1 FROM messages WHERE agent_id = %s", agent.id) == []
    eventually(lambda: workflow_of(server, agent).status.name == "COMPLETED")


def test_tools_are_listed_attached_and_detached(make_agent, letta):
    agent = make_agent(include_base_tools=False)
    (tool,) = letta.tools.list(name="archival_memory_search")
    assert letta.tools.retrieve(tool.id).json_schema["parameters"]["required"] == ["query"]
    letta.agents.tools.attach(tool.id, agent_id=agent.id)
    agent.send()
    assert letta.agents.tools.detach(tool.id, agent_id=agent.id).tools == []
    agent.send()
    assert [request.tools for request in agent.requests] == [["archival_memory_search"], []]


def test_runs_and_steps_show_what_happened(make_agent, letta):
    agent = make_agent(REMEMBER, Answer("Done.", reasoning="Some reasoning."), provider="openai")
    usage = agent.send().usage
    (run,) = agent.runs()
    first, second = letta.runs.steps.list(run.id, order="asc")
    assert (run.status, run.stop_reason, run.background) == ("completed", "end_turn", False)
    assert kinds(letta.runs.messages.list(run.id)) == ["user", "tool_call", "tool_return", "reasoning", "assistant"]
    assert kinds(letta.steps.messages.list(first.id)) == ["tool_call", "tool_return"]
    assert (
        first.total_tokens + second.total_tokens == usage.total_tokens == letta.runs.usage.retrieve(run.id).total_tokens
    )
    assert letta.steps.retrieve(second.id).reasoning_tokens == usage.reasoning_tokens > 0
    assert letta.steps.metrics.retrieve(first.id).tool_execution_ns > 0
    assert letta.steps.trace.retrieve(first.id).request_json == agent.requests[0].body
    letta.steps.feedback.create(first.id, feedback="positive", tags=["good"])
    assert [step.id for step in letta.steps.list(agent_id=agent.id, has_feedback=True, tags=["good"])] == [first.id]
    assert list(letta.runs.list(agent_id=agent.id, active=True)) == []
    assert kinds(letta.messages.retrieve(agent.history()[-1].id)) == ["reasoning", "assistant"]


@pytest.mark.parametrize("limit", [1, 2, 3])
@pytest.mark.parametrize("order", ["asc", "desc", None])
def test_the_client_s_own_paging_visits_every_item_once(make_agent, letta, limit, order):
    tag, speech = str(uuid4()), Call("send_message", {"thinking": "Hm.", "message": "Hi."})
    labelled = [{"label": label, "value": "", "tags": [tag]} for label in ("human", "b", "c", "d")]
    steps = [Answer(calls=[REMEMBER] * 3), speech, Answer(calls=[speech, REMEMBER]), speech]
    agent = make_agent(*steps, agent_type="memgpt_v2_agent", memory_blocks=labelled, tags=[tag])
    for _ in range(3):
        agent.send()
        make_agent(memory_blocks=[], block_ids=[agent.state.blocks[0].id], tags=[tag])
    run = agent.runs()[0]
    listings = [
        lambda **page: letta.agents.list(tags=[tag], **page),
        lambda **page: letta.agents.messages.list(agent.id, **page),
        lambda **page: letta.agents.messages.list(agent.id, include_return_message_types=["user_message"], **page),
        lambda **page: letta.agents.blocks.list(agent.id, **page),
        lambda **page: letta.agents.tools.list(agent.id, **page),
        lambda **page: letta.blocks.list(tags=[tag], **page),
        lambda **page: letta.blocks.agents.list(agent.state.blocks[0].id, **page),
        lambda **page: letta.tools.list(search="memory", **page),
        lambda **page: letta.runs.list(agent_id=agent.id, **page),
        lambda **page: letta.runs.messages.list(run.id, **page),
        lambda **page: letta.steps.list(agent_id=agent.id, **page),
    ]
    ordering = {"order": order} if order else {}

    def seen(items):
        return [(item.id, getattr(item, "otid", None)) for item in items]

    for listing in listings:
        whole = seen(listing(limit=1000, **ordering).items)
        assert len(set(whole)) == len(whole) >= 3
        assert seen(listing(limit=limit, **ordering)) == whole
        last_id = whole[-1][0]
        backwards = list(listing(limit=limit, before=last_id, **ordering).iter_pages())
        assert [key for page in backwards[::-1] for key in seen(page.items)] == [k for k in whole if k[0] != last_id]
    assert letta.agents.messages.list(agent.id, limit=1).items[0].content == "Hi."


def test_deleting_while_paging_visits_every_item(make_agent, letta):
    tag = str(uuid4())
    made = [make_agent(tags=[tag]).id for _ in range(5)]
    for agent in letta.agents.list(tags=[tag], limit=2):
        letta.agents.delete(made.pop())
        assert agent.id not in made
    assert made == []


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"model": None}, 400, "model"),
        ({"model": "nowhere/x"}, 404, "nowhere/x"),
        ({"model": "gpt-6-luna"}, 404, "<provider>/<id>"),
        ({"embedding": "letta/letta-free"}, 404, "letta/letta-free"),
        ({"tools": ["no_such_tool"]}, 404, "no_such_tool"),
        ({"block_ids": ["block-x"]}, 404, "block-x"),
        ({"memory_blocks": [HUMAN, HUMAN]}, 409, "human"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "nope"}}}, 400, "not a valid JSON Schema"),
        ({"timezone": "Mars/Olympus"}, 422, "Mars/Olympus"),
        ({"agent_type": "voice_convo_agent"}, 422, "agent_type"),
        ({"identity_ids": ["x"]}, 422, "does not support `identity_ids`"),
        ({"colour": "red"}, 422, "colour"),
        ({"memory_blocks": [{**HUMAN, "is_template": True}]}, 422, "is_template"),
        ({"llm_config": {"model_endpoint": "http://elsewhere"}}, 422, "model_endpoint"),
        ({"context_window_limit": 10}, 422, "context_window_limit"),
    ],
)
def test_an_agent_that_cannot_be_made_is_refused_by_name_and_leaves_nothing(http, fields, status, named):
    name = str(uuid4())
    answer = http.post("/agents/", json={"name": name, "model": "openai/x", **fields})
    assert (answer.status_code, answer.headers["x-should-retry"]) == (status, "false")
    assert named in answer.json()["detail"]
    assert http.get("/agents/", params={"name": name}).json() == []


def test_fields_that_are_off_or_empty_are_accepted(make_agent):
    assert make_agent(hidden=False, identity_ids=[], project_id=None).state.name.startswith("agent_")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("{}", "either `input` or `messages`"),
        ('{"input": "a", "messages": [{"role": "user", "content": "b"}]}', "either `input` or `messages`"),
        ('{"input": " "}', "empty"),
        ('{"input": "a", "max_steps": 0}', "max_steps"),
        ('{"input": "a", "return_logprobs": true}', "return_logprobs"),
        ('{"input": [{"type": "image", "source": {"type": "url", "url": "file:///etc/passwd"}}]}', "must start with"),
        ('{"input": [{"type": "image", "source": {"media_type": "image/png", "data": "???"}}]}', "not base64"),
        ('{"input": "a"', "not usable JSON"),
        ('{"input": ' + "[" * 100_000, "nested more than 64"),
        ("[]", "dictionary"),
    ],
    ids=lambda value: value[:40],
)
def test_a_message_that_cannot_be_taken_is_refused_with_its_cause(make_agent, http, body, named):
    agent = make_agent()
    answer = http.post(f"/agents/{agent.id}/messages", content=body, headers={"content-type": "application/json"})
    assert (answer.status_code, agent.runs()) == (422, [])
    assert named in answer.json()["detail"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/agents/not-an-id", 422),
        ("/agents/agent-00000000-0000-4000-8000-000000000000", 404),
        ("/agents/?name=%00", 422),
        ("/agents/?limit=0", 422),
        ("/agents/?identity_id=x", 422),
        ("/agents/?after=agent-unknown", 404),
        ("/identities", 404),
    ],
)
def test_bad_urls(http, path, status):
    answer = http.get(path)
    assert (answer.status_code, type(answer.json()["detail"])) == (status, str)


def test_a_body_over_the_limit_is_refused(http):
    answer = http.post("/blocks/", json={"label": "big", "value": "x" * 33 * 2**20})
    assert answer.status_code == 413
    assert "33554432" in answer.text


@pytest.mark.parametrize("headers", [{"origin": "https://elsewhere.example"}, {"host": "elsewhere.example"}])
def test_with_no_key_a_foreign_page_is_turned_away(http, headers):
    assert http.get("/agents/", headers=headers).status_code == 403


def test_the_client_pages_to_the_end_of_a_queued_run_s_messages(make_agent, letta, http):
    agent = make_agent()
    http.post(f"/agents/{agent.id}/pause").raise_for_status()
    run = agent.enqueue("Later")
    assert [message.content for message in letta.runs.messages.list(run.id)] == ["Later"]
