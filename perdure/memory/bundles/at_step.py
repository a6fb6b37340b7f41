"""An agent as it was when a step's prompt was sent."""

import asyncio
from datetime import datetime

from sqlalchemy import func, select

from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.memory.bundles import ArchiveCopy, BlockCopy, Bundle, ConversationCopy
from perdure.domain.memory.passages import Passage
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Step
from perdure.memory import blocks
from perdure.memory.bundles import exporting
from perdure.memory.bundles.spool import Spool
from perdure.memory.context import snapshots
from perdure.memory.skills import store as skills
from perdure.store.agents import agents, tools
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import conversations


async def pack_at(conn: Connection, step: Step, run: Run) -> Bundle:
    """The step's conversation becomes the main one. Which archives and folders it has is as of today."""
    agent = await agents.get(conn, step.tenant_id, step.agent_id)
    bundle, snapshot = (
        await exporting.pack(conn, agent, with_files=False),
        await conversations.get_snapshot(conn, step.snapshot_id),
    )
    copy, moment = next(each for each in bundle.agents if each.agent.id == agent.id), step.created_at
    assert run.plan, "a run with a step has been claimed"
    then = await _blocks_at(conn, step, snapshot)
    had = await tools.existing(conn, agent.tenant_id, [tool.name for tool in run.plan.tools])
    gated = {tool.name: tool.requires_approval for tool in run.plan.tools}
    rules = run.plan.rules[: len(run.plan.rules) - sum(gated.values())]  # A plan adds one for each gated tool.
    is_overridden = run.options.instructions or run.options.client_instructions
    was = agent.but(
        model=snapshot.model,
        context_window_limit=snapshot.context_window,
        instructions=agent.instructions if is_overridden else snapshots.own_instructions(agent, snapshot),
        response_format=agent.response_format if agent.type.heartbeats else snapshot.response_format,
        timezone=snapshot.timezone,
        rules=rules,
        flow=run.plan.flow,
        key=None,
        tags=[],  # Or the original's broadcasts would reach it.
        sleeptime=None,
        serves_id=None,
        template=None,  # Or its first run would bring it up to today's version.
        template_version=None,
        overrides=None,
        ancestors=[*dict.fromkeys([*agent.ancestors, agent.memory_id])],
    )
    ends = await _ends(conn, step, run)
    copies = await asyncio.to_thread(_conversations_at, copy.conversations, step, run, snapshot, ends)
    return Bundle(
        agents=[
            copy.but(
                agent=was,
                conversations=copies,
                blocks={each.block.id: copy.blocks.get(each.block.id, False) for each in then},
                tools={tool.name: gated[tool.name] for tool in had},
                claims=[claim for claim in bundle.agents[0].claims if claim.created_at <= moment],
                many_valued=bundle.agents[0].many_valued,
                single_valued=bundle.agents[0].single_valued,
                kept_gates=[*copy.kept_gates, *(name for name, is_gated in copy.tools.items() if is_gated)],
                archive_ids=bundle.agents[0].archive_ids,
                schedules=[],
                skills=await skills.files_at(conn, agent, moment),
            )
        ],
        blocks=then,
        archives=[await asyncio.to_thread(_archive_at, each, moment) for each in bundle.archives],
        tools=had,
    )


def _archive_at(copy: ArchiveCopy, moment: datetime) -> ArchiveCopy:
    return copy.but(passages=Spool(Passage, (passage for passage in copy.passages if passage.created_at <= moment)))


async def _blocks_at(conn: Connection, step: Step, snapshot: Snapshot) -> list[BlockCopy]:
    """Less any that has since been deleted."""
    found = []
    for block_id in snapshot.block_versions:
        if history := await exporting.revisions(conn, block_id, step.created_at):
            fields = history[-1].model_dump(include={"label", "value", "description", "limit", "read_only"})
            found.append(
                BlockCopy(block=(await blocks.get(conn, step.tenant_id, block_id)).but(**fields), revisions=history)
            )
    return found


async def _ends(conn: Connection, step: Step, run: Run) -> dict[str, int]:
    """Each conversation's last position at the time. By order of storing, since an import can date its messages."""
    table = schema.messages.c
    last = select(table.ordinal).filter_by(conversation_id=run.conversation_id, position=step.recipe.last_position)
    if not (ordinal := await conn.scalar(last)):
        raise Invalid("That step's messages have been erased, so there is nothing to fork.")
    earlier = select(table.conversation_id, func.max(table.position).label("end")).filter_by(agent_id=step.agent_id)
    rows = await conn.execute(earlier.where(table.ordinal <= ordinal).group_by(table.conversation_id))
    return {row.conversation_id: row.end for row in rows}


def _conversations_at(
    copies: list[ConversationCopy], step: Step, run: Run, snapshot: Snapshot, ends: dict[str, int]
) -> list[ConversationCopy]:
    own = next(each for each in copies if each.conversation.id == run.conversation_id)
    state = run.plan.start_state if run.plan else None
    summary_id = (
        next((m.id for m in own.messages if m.id == snapshot.summary_id), None) if snapshot.summary_id else None
    )
    changes = {"id": step.agent_id, "window": snapshot.window, "summary_id": summary_id, "state": state}
    main = ConversationCopy(
        conversation=own.conversation.model_copy(update=changes | {"model": None, "context_window_limit": None}),
        messages=Spool(Message, (m for m in own.messages if m.position <= step.recipe.last_position)),
    )
    others = []
    for each in (each for each in copies if each is not own and each.conversation.id in ends):
        # Only for recall: they keep their messages, and nothing in view.
        said = Spool(
            Message,
            (m for m in each.messages if m.position <= ends[each.conversation.id] and m.role is not Role.SUMMARY),
        )
        shelf: dict[str, object] = {
            "window": Window(start=ends[each.conversation.id] + 1),
            "summary_id": None,
            "hidden": True,
        }
        shelf |= {"id": new_id("conv")} if each.conversation.id == step.agent_id else {}
        others.append(ConversationCopy(conversation=each.conversation.model_copy(update=shelf), messages=said))
    return [main, *others]
