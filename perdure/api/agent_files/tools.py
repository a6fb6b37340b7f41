"""Stores a file's tools. Their source is parsed, and never run."""

import re

from perdure.api.agent_files.format import OURS_OF_A_TOOL, StoredTool, as_far_as_valid, some
from perdure.api.tools.shapes import ToolUpdate
from perdure.domain.errors import Refusal
from perdure.domain.tools.tools import ClientReach, Tool, ToolKind
from perdure.store.agents import tools
from perdure.store.db.database import Connection

_FIELDS = (
    "source_code",
    "description",
    "json_schema",
    "pip_requirements",
    "return_char_limit",
    "default_requires_approval",
    "enable_parallel_execution",
    "tags",
    "metadata_",
)


async def install(conn: Connection, tenant_id: str, stored: StoredTool, replace: bool, notes: list[str]) -> Tool | None:
    if stored.tool_type != "external_mcp" and not stored.tool_type.startswith("letta_"):
        await tools.make_way(conn, tenant_id, stored.name)
    where, old = f"Tool {stored.name}", next(iter(await tools.existing(conn, tenant_id, [stored.name])), None)
    if old and old.name != stored.name:
        old = None
    if stored.tool_type == "external_mcp":
        if not (old and old.kind is ToolKind.MCP):
            notes.append(f"{where}: left out. Add its MCP server here, and attach it.")
            return None
        return old
    if stored.tool_type.startswith("letta_"):
        if not old:
            notes.append(f"{where}: left out, since Perdure has no such built-in tool.")
        return old
    if not (new := await _custom(stored, notes)):
        return None
    if new.task_queue and not (old and old.task_queue == new.task_queue):
        notes.append(f"{where}: its calls will go to whichever worker serves the task queue {new.task_queue}.")
    if new.workflow_type and not (old and old.workflow_type == new.workflow_type):
        notes.append(f"{where}: each of its calls will start the workflow {new.workflow_type}.")
    # Exports name the reach of every tool, so a file's is no sign that anyone has asked for it.
    reach = new.client.within(old.client if old else ClientReach.AGENT)
    if reach is ClientReach.AGENT and re.search(r"\bclient\.", new.source or ""):
        notes.append(f'{where}: its `client` reaches only its own agent. For more, update it with `client: "tenant"`.')
    new = new.but(client=reach)
    if old is None:
        await tools.save(conn, tenant_id, new)
        return new
    # A file must not quietly lift a safeguard.
    new = new.but(id=old.id, requires_approval=old.requires_approval or new.requires_approval, locked=old.locked)
    if new.but(schema_given=old.schema_given) == old:
        return old
    if not replace or old.locked or not old.kind.is_users_own:
        notes.append(f"{where}: the one that this server already has is used, though it differs.")
        return old
    notes.append(f"{where}: it replaced another of that name, for every agent that has it.")
    await tools.save(conn, tenant_id, new)
    return new


async def _custom(stored: StoredTool, notes: list[str]) -> Tool | None:
    where = f"Tool {stored.name}"
    if stored.rest.get("source_type") in ("typescript", "javascript"):
        notes.append(f"{where}: left out, since Perdure runs only Python.")
        return None
    fields = some(stored.rest, *_FIELDS) | some(stored.perdure, *OURS_OF_A_TOOL)
    schema = fields.get("json_schema")
    fields["json_schema"] = {**(schema if isinstance(schema, dict) else {}), "name": stored.name}
    try:
        return await as_far_as_valid(ToolUpdate, fields, notes, where).new_tool()
    except Refusal as refusal:
        notes.append(f"{where}: left out. {refusal}")
        return None
