"""Writes a bundle as an agent file. What Letta's format has no place for goes under keys named `perdure`."""

from collections.abc import Iterator
from itertools import count

from perdure.api.agent_files.format import FORMAT, OURS_OF_A_TOOL
from perdure.api.messages.shapes import shown_content
from perdure.api.rules.shapes import show_rule
from perdure.api.server.model_shapes import EmbeddingConfig, LlmConfig, show_compaction, show_format, show_settings
from perdure.api.tools.shapes import ToolResponse
from perdure.domain.agents import JOB_SETTINGS
from perdure.domain.base import Json, now
from perdure.domain.memory.bundles import AgentCopy, ArchiveCopy, Bundle, ConversationCopy
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.memory.skills import SkillFiles
from perdure.domain.runs.messages import Message, Role, ToolResult
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import Tool
from perdure.memory.skills import checks


class _Names(dict[str, str]):
    """Letta numbers each kind of thing from 0, within the file."""

    def __init__(self) -> None:
        self._numbers: dict[str, Iterator[int]] = {}

    def __missing__(self, own_id: str) -> str:
        kind = own_id.partition("-")[0]
        self[own_id] = f"{kind}-{next(self._numbers.setdefault(kind, count()))}"
        return self[own_id]


def write(bundle: Bundle) -> Json:
    names, main = _Names(), bundle.agents[0].agent
    folders = [each for each in bundle.archives if each.archive.kind is ArchiveKind.FOLDER]
    agents = [_agent(copy, bundle, names) for copy in bundle.agents]
    groups = []
    if settings := main.sleeptime:
        config = {
            "manager_type": "sleeptime",
            "manager_agent_id": names[main.id],
            "sleeptime_agent_frequency": settings.frequency,
            "idle_seconds": settings.idle_seconds,
        }
        shared = [names[block_id] for block_id in bundle.agents[0].blocks]
        groups = [
            {
                "id": "group-0",
                "description": "",
                "agent_ids": [names[settings.helper_id]],
                "shared_block_ids": shared,
                "manager_config": config,
            }
        ]
    return {
        "agents": agents,
        "groups": groups,
        "blocks": [
            {
                **each.block.model_dump(exclude={"version"}),
                "id": names[each.block.id],
                "perdure": {"revisions": each.revisions},
            }
            for each in bundle.blocks
        ],
        "files": [
            {
                "id": names[each.file.id],
                "source_id": names[folder.archive.id],
                "file_name": each.file.name,
                "file_type": each.file.media_type,
                "processing_status": "completed",
                "content": "\n".join(each.pages),
                "perdure": {"page_lines": [page.count("\n") + 1 for page in each.pages]},
            }
            for folder in folders
            for each in folder.files
        ],
        "sources": [_archive(each, names) for each in folders],
        "tools": [_tool(each, names) for each in bundle.tools],
        "mcp_servers": [],
        **({"skills": [*map(_skill, bundle.agents[0].skills)]} if bundle.agents[0].skills else {}),
        "metadata": {},
        "created_at": now(),
        "perdure": {
            "format": FORMAT,
            "tools": {names[t.id]: ToolResponse.of(t).model_dump(include=OURS_OF_A_TOOL) for t in bundle.tools},
            "archives": [
                {**_archive(each, names), "passages": each.passages} for each in bundle.archives if each not in folders
            ],
        },
    }


def _archive(copy: ArchiveCopy, names: _Names) -> Json:
    described = copy.archive.model_dump(include={"name", "description", "instructions", "metadata"})
    return {
        "id": names[copy.archive.id],
        **described,
        "embedding_chunk_size": copy.archive.chunk_tokens,
        "embedding_config": EmbeddingConfig.of(copy.embedding),
    }


def _skill(content: SkillFiles) -> Json:
    return {"name": checks.described(content)[0], **content.model_dump(exclude_defaults=True)}


def _tool(tool: Tool, names: _Names) -> Json:
    return {**ToolResponse.of(tool).model_dump(exclude=OURS_OF_A_TOOL), "id": names[tool.id]}


def _agent(copy: AgentCopy, bundle: Bundle, names: _Names) -> Json:
    agent, tools = copy.agent, {tool.name: tool for tool in bundle.tools}
    agent_id = names[agent.id]
    prompt = {
        "id": names[f"message-of-{agent.id}"],
        "role": "system",
        "content": _text(agent.instructions),
        "created_at": agent.created_at,
    }
    messages = [
        {**each, "type": "message", "agent_id": agent_id} for each in (prompt, *_in_view(copy.conversations[0], names))
    ]
    return {
        "id": agent_id,
        **agent.model_dump(include={"name", "description", "timezone", "tags", "metadata"}),
        "agent_type": agent.type,
        "system": agent.instructions,
        "llm_config": LlmConfig.of(agent.model, agent.context_window),
        "model_settings": show_settings(agent.model),
        "embedding_config": EmbeddingConfig.of(agent.embedding),
        "compaction_settings": show_compaction(agent.compaction),
        "response_format": show_format(agent.response_format),
        "message_buffer_autoclear": agent.autoclear,
        "enable_sleeptime": agent.sleeptime is not None,
        "max_files_open": agent.max_open_files,
        "per_file_view_window_char_limit": agent.open_file_chars,
        "include_base_tools": False,
        "include_base_tool_rules": False,
        "block_ids": [names[each] for each in copy.blocks],
        "tool_ids": [names[tools[name].id] for name in copy.tools],
        "tool_rules": [*map(show_rule, agent.rules)],
        "source_ids": [names[each] for each in copy.archive_ids if each.startswith(ArchiveKind.FOLDER.id_prefix)],
        "group_ids": ["group-0"] if agent.sleeptime else [],
        "files_agents": [
            {
                "agent_id": agent_id,
                "file_id": names[v.file_id],
                "is_open": True,
                "start_line": v.first_line,
                "end_line": v.last_line,
            }
            for v in copy.open_files
        ],
        "messages": messages,
        "in_context_message_ids": [each["id"] for each in messages],
        "perdure": {
            "conversations": [*map(dict, copy.conversations)],
            **{name: getattr(copy, name) for name in ("claims", "many_valued", "single_valued")},
            **{name: getattr(copy, name) for name in ("kept_gates", "secret_names")},
            **{name: getattr(agent, name) for name in ("key", "flow", "fallback_model", "tokens_per_day", "retention")},
            "job_settings": agent.model_dump(mode="json", include={*JOB_SETTINGS}, exclude_defaults=True),
            "memory_instructions": agent.memory_instructions,
            "follows_model_window": agent.context_window_limit is None,
            "read_only_blocks": [names[each] for each, restricted in copy.blocks.items() if restricted],
            "approvals": {name: gated for name, gated in copy.tools.items() if gated is not None},
            "archive_ids": [names[each] for each in copy.archive_ids],
            # A callback's URL often holds a token. That there was one is all that an import needs to know.
            "schedules": [each.but(callback_url=each.callback_url and "left out") for each in copy.schedules],
        },
    }


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text else []


def _in_view(copy: ConversationCopy, names: _Names) -> Iterator[Json]:
    conversation = copy.conversation
    held = [m for m in copy.messages if conversation.window.holds(m.position) or m.id == conversation.summary_id]
    summary = [message for message in held if message.id == conversation.summary_id]
    shown = [
        message for message in held if message.role not in (Role.SUMMARY, Role.APPROVAL) and not message.replaced_at
    ]
    for message in (*summary, *shown):
        yield {"id": names[message.id], "created_at": message.created_at, "name": message.name, **_stored(message)}


def _stored(message: Message) -> Json:
    if isinstance(result := message.parts[0], ToolResult):
        packed = to_json_text({"status": "OK" if result.ok else "Failed", "message": result.text})
        returned = {
            "tool_call_id": result.call_id,
            "status": "success" if result.ok else "error",
            "func_response": packed,
        }
        return {
            "role": "tool",
            "name": result.tool,
            "content": _text(packed),
            "tool_call_id": result.call_id,
            "tool_returns": [returned],
        }
    if message.role is Role.ASSISTANT:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.calls
        ]
        return {"role": "assistant", "content": _text(message.text), "tool_calls": calls or None}
    if message.role is Role.USER:
        return {
            "role": "user",
            "content": _text(content) if isinstance(content := shown_content(message), str) else content,
        }
    if message.role in (Role.NOTICE, Role.SUMMARY):
        return {"role": "user", "content": _text(to_json_text({"type": "system_alert", "message": message.text}))}
    return {"role": "system", "content": _text(message.text)}
