"""Reads agents from a server that has Letta's REST API, as agent files that keep their ids."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from perdure.cli.client import Client
from perdure.domain.base import Json
from perdure.starter.types import PerdureError

PAGE = 200
_EVERYTHING = ["agent.blocks", "agent.tools", "agent.sources", "agent.tags", "agent.managed_group", "agent.secrets"]
_ROLES = {"system": "system", "user": "user", "summary": "summary", "tool_return": "tool"}
_AGENT_FIELDS = (
    *("id", "name", "description", "system", "agent_type", "llm_config", "embedding_config", "model_settings", "tags"),
    *("compaction_settings", "response_format", "tool_rules", "metadata", "timezone", "message_buffer_autoclear"),
    *("enable_sleeptime", "max_files_open", "per_file_view_window_char_limit"),
)


def listed(server: Client, path: str, **query: Any) -> list[Json]:
    """Yields all of a list.

    Oldest first, which is the one order in which Letta's paging visits everything. It may repeat an item.
    """
    found: list[Json] = []
    seen: set[tuple[object, ...]] = set()
    while page := server.get(path, limit=PAGE, order="asc", **query):
        fresh = [item for item in page if _identity(item) not in seen]
        if not fresh:
            break
        found += fresh
        seen.update(map(_identity, fresh))
        query["after"] = page[-1]["id"]
    return found


def _identity(item: Json) -> tuple[object, ...]:
    return item["id"], item.get("message_type"), item.get("otid")


def messages_of(server: Client, agent_id: str) -> list[Json]:
    return listed(server, f"/agents/{agent_id}/messages", use_assistant_message=False)


def passages_of(server: Client, agent_id: str) -> list[Json]:
    found: dict[str, Json] = {}
    query: Json = {}
    while page := [
        p
        for p in server.get(f"/agents/{agent_id}/archival-memory", limit=PAGE, ascending=True, **query)
        if p["id"] not in found
    ]:
        found |= {
            each["id"]: {name: value for name, value in each.items() if name != "embedding" and value is not None}
            for each in page
        }
        query["after"] = page[-1]["id"]
    return [*found.values()]


def state_of(server: Client, agent_id: str) -> Json:
    return dict(server.get(f"/agents/{agent_id}", include=_EVERYTHING))


def group_of(state: Json) -> Json | None:
    group = state.get("managed_group") or state.get("multi_agent_group")
    return group if group and group["manager_type"] == "sleeptime" and group["agent_ids"] else None


def blocks_of(state: Json) -> list[Json]:
    return list(state.get("blocks") or state["memory"]["blocks"])


def counts(server: Client, agent_id: str) -> Counter[str]:
    state, found = state_of(server, agent_id), Counter[str]()
    for message in messages_of(server, agent_id):
        kind = message["message_type"]
        found["messages"] += (
            kind in ("user_message", "assistant_message") and bool(message["content"]) and not _is_event(message)
        )
        found["calls"] += len(_calls(message))
    found.update(blocks=len(blocks_of(state)), tools=len(state["tools"]), passages=len(passages_of(server, agent_id)))
    for folder in state.get("sources") or ():
        found["files"] += sum(
            f["processing_status"] != "error" for f in listed(server, f"/folders/{folder['id']}/files")
        )
    return found


def _is_event(message: Json) -> bool:
    """Whether a message is one of Letta's own heartbeats or alerts, which it lists as the user's."""
    start = "".join(str(message["content"])[:40].split())
    return start.startswith(
        tuple(f'{{"type":"{kind}"' for kind in ("heartbeat", "login", "system_alert", "system_message"))
    )


def agent_file(server: Client, agent_id: str) -> Json:
    """Exports an agent, with its sleep-time agent if it has one."""
    main = state_of(server, agent_id)
    group = group_of(main)
    states = [main, *(state_of(server, each) for each in (group["agent_ids"][:1] if group else []))]
    # Here, a sleep-time agent uses its agent's archives, so any of its own go to that agent.
    archives = [*{each["id"]: each for state in reversed(states) for each in _archives(server, state)}.values()]
    folders = {each["id"]: each for state in states for each in state.get("sources") or ()}
    config = group and {
        "manager_type": "sleeptime",
        "manager_agent_id": agent_id,
        "sleeptime_agent_frequency": group["sleeptime_agent_frequency"],
    }
    return {
        "agents": [
            _agent(server, state, [each["id"] for each in archives] if state is main else []) for state in states
        ],
        "groups": [{"agent_ids": [states[1]["id"]], "manager_config": config}] if group else [],
        "blocks": [*{block["id"]: _block(server, block) for state in states for block in blocks_of(state)}.values()],
        "tools": [*{tool["id"]: {**tool, "perdure": tool} for state in states for tool in state["tools"]}.values()],
        "sources": [*folders.values()],
        "files": [file for each in folders for file in listed(server, f"/folders/{each}/files", include_content=True)],
        "perdure": {"archives": archives},
    }


def _block(server: Client, attached: Json) -> Json:
    """Reads a block as it is for all who share it."""
    return dict(server.get(f"/blocks/{attached['id']}")) if attached.get("read_only") else attached


def _archives(server: Client, state: Json) -> Iterator[Json]:
    described: dict[str, Json] = {}
    with suppress(PerdureError):  # Older servers have no such route.
        described = {each["id"]: each for each in listed(server, "/archives/", agent_id=state["id"])}
    passages: dict[str, list[Json]] = {archive_id: [] for archive_id in described}
    for each in passages_of(server, state["id"]):
        archive_id = each["archive_id"] = each.get("archive_id") or state["id"].replace("agent", "archive")
        passages.setdefault(archive_id, []).append(each)
    for archive_id, held in passages.items():
        fallback = {"name": f"Notes of {state['name']}", "embedding_config": state.get("embedding_config")}
        yield {**described.get(archive_id, fallback), "id": archive_id, "passages": held}


def _agent(server: Client, state: Json, archive_ids: list[str]) -> Json:
    restricted = [block["id"] for block in blocks_of(state) if block.get("read_only")]
    return {
        **{name: state.get(name) for name in _AGENT_FIELDS},
        "block_ids": [block["id"] for block in blocks_of(state)],
        "tool_ids": [tool["id"] for tool in state["tools"]],
        "source_ids": [each["id"] for each in state.get("sources") or ()],
        "messages": _stored(messages_of(server, state["id"])),
        "in_context_message_ids": state.get("message_ids"),
        "perdure": {
            **{name: state.get(name) for name in ("key", "flow", "created_at")},
            "archive_ids": archive_ids,
            "read_only_blocks": [each for each in restricted if not server.get(f"/blocks/{each}")["read_only"]],
            "secret_names": [each["key"] for each in state.get("secrets") or ()],
        },
    }


def _calls(message: Json) -> list[Json]:
    if message["message_type"] not in ("tool_call_message", "approval_request_message"):
        return []
    return message["tool_calls"] if isinstance(message.get("tool_calls"), list) else [message["tool_call"]]


def _stored(shown: list[Json]) -> list[Json]:
    """The API shows one stored message as several with the same id. This joins them again."""
    stored: dict[str, Json] = {}
    for each in shown:
        kind = each["message_type"].removesuffix("_message")
        role = "approval" if kind == "approval_response" else _ROLES.get(kind, "assistant")
        blank = {"id": each["id"], "role": role, "created_at": each["date"], "name": each.get("name")}
        message = stored.setdefault(each["id"], {**blank, "content": [], "tool_calls": [], "tool_returns": []})
        if content := each.get("content") or each.get("summary"):
            message["content"] += [{"type": "text", "text": content}] if isinstance(content, str) else content
        if each.get("reasoning"):
            message["content"].append({"type": "reasoning", "reasoning": each["reasoning"]})
        message["tool_calls"] += [{"id": call["tool_call_id"], "function": call} for call in _calls(each)]
        if kind == "tool_return":
            message["tool_returns"] += [
                {**r, "func_response": r["tool_return"]} for r in each.get("tool_returns") or [each]
            ]
    return [*stored.values()]
