"""What a request brought beside its messages, such as a chat client's system prompt, goes when its message goes."""

from collections.abc import Collection

from sqlalchemy import JSON, cast, select, update
from sqlalchemy.dialects.postgresql import JSONB

from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.messages import ERASED, Message, Role
from perdure.domain.runs.runs import Run, RunOptions, RunStatus
from perdure.domain.tools.tools import ToolSchema
from perdure.store.db.database import Connection, load
from perdure.store.db.schema import messages, runs, snapshots, steps
from perdure.store.runs import turns
from perdure.store.runs.runs import RUNS

_FORMAT_NOTICE = "format"  # As `memory/context/notices.py` names it.
_INPUT = (Role.USER, Role.SYSTEM, Role.AGENT, Role.APPROVAL)


async def runs_with_texts(conn: Connection, erased: Collection[Message]) -> list[Run]:
    """Of the runs that these messages asked for, and the later ones of their turns, those that hold such a text."""
    asking = {message.run_id for message in erased if message.run_id and message.role in _INPUT}
    found, reached_turns = [], set()
    for run in await turns.runs_of(conn, asking):
        if run.id in asking or run.turn_id in reached_turns:
            reached_turns.add(run.turn_id)
            found.append(run)
    return [run for run in found if _blank(run.options) != run.options]


async def format_notices(conn: Connection, asked: Collection[Run]) -> list[str]:
    """The ids of the notices that told the model of these requests' own formats. A later turn is told afresh."""
    told = select(messages.c.id).filter_by(role=Role.NOTICE, name=_FORMAT_NOTICE)
    return list(await conn.scalars(told.where(messages.c.run_id.in_([run.id for run in asked if run.options.format]))))


async def scrub(conn: Connection, conversation_id: str, rewritten: Collection[Message]) -> list[str]:
    """Blanks those texts in finished runs, and in the prompts that only they used. Returns the ids of the prompts."""
    found = await runs_with_texts(conn, [message for message in rewritten if message.is_erased])
    never_begun = RUNS.filter_by(conversation_id=conversation_id, status=RunStatus.CANCELLED, started_at=None)
    found += [load(Run, row) for row in await conn.execute(never_begun)]  # These have no message to erase.
    found = [run for run in found if run.status.finished and _blank(run.options) != run.options]
    if not found:
        return []
    for run in found:
        await conn.execute(update(runs).filter_by(id=run.id).values(options=_blank(run.options)))
    with_format = steps.c.run_id.in_([run.id for run in found if run.options.format])
    without_format = cast(cast(steps.c.recipe, JSONB).delete_path(["format"]), JSON)
    await conn.execute(update(steps).where(with_format).values(recipe=without_format))
    return await _scrub_snapshots(conn, conversation_id, found)


async def _scrub_snapshots(conn: Connection, conversation_id: str, blanked: Collection[Run]) -> list[str]:
    """A prompt is spared while another request that brought the same text still uses it."""
    options = runs.c.options
    still_has_text = (
        (options["instructions"].as_string() != ERASED)
        | (options["client_instructions"].as_string() != ERASED)
        | (options["client_tools"][0]["description"].as_string() != ERASED)
    )
    in_use = select(steps.c.id).join(runs).where(steps.c.snapshot_id == snapshots.c.id)
    by_them = in_use.where(runs.c.id.in_([run.id for run in blanked])).exists()
    theirs = select(snapshots.c.content).where(
        snapshots.c.conversation_id == conversation_id,
        by_them | ~in_use.exists(),
        ~in_use.where(still_has_text).exists(),
    )
    scrubbed_ids = []
    for content in await conn.scalars(theirs):
        snapshot = stored = Snapshot.model_validate(content)
        for run in blanked:
            snapshot = _without_texts(snapshot, run.options)
        if snapshot != stored:
            await conn.execute(update(snapshots).filter_by(id=snapshot.id).values(content=snapshot))
            scrubbed_ids.append(snapshot.id)
    return scrubbed_ids


def _blank(options: RunOptions) -> RunOptions:
    return options.but(
        instructions=options.instructions and ERASED,
        client_instructions=options.client_instructions and ERASED,
        client_tools=[_blank_tool(tool) for tool in options.client_tools],
        format=None,
        compaction=None,
    )


def _blank_tool(tool: ToolSchema) -> ToolSchema:
    return ToolSchema(name=tool.name, description=ERASED, parameters={"type": "object", "properties": {}})


def _without_texts(snapshot: Snapshot, options: RunOptions) -> Snapshot:
    shown = snapshot.instructions.text
    if options.instructions:  # They took the place of the agent's own, so the rest is only what Perdure adds.
        shown = ERASED if shown.startswith(options.instructions.partition("{CORE_MEMORY}")[0]) else shown
    elif (sent := options.client_instructions) and shown.endswith(sent):
        shown = shown.removesuffix(sent) + ERASED
    offered = {tool.name for tool in options.client_tools}
    tools = [_blank_tool(tool) if tool.name in offered else tool for tool in snapshot.tools]
    return snapshot.but(instructions=snapshot.instructions.but(text=shown), tools=tools)
