"""What a model must be told before its next step. Notices are appended, so the prompt before them stays as it was."""

from dataclasses import replace

from perdure.domain.base import now
from perdure.domain.runs.loops import STEPS_OF_WARNING, Loop
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.protocol import StepRequest
from perdure.memory import blocks, facts
from perdure.memory.context import memory_versions, prompt_texts
from perdure.memory.context.assembly import Context, assemble
from perdure.memory.context.rendering import notice
from perdure.memory.context.snapshots import Setup
from perdure.store.runs.run_lifecycle import LockedRun

_MOST_FACTS = 30
_RULES = "rules"  # The name on notices that say what the rules allow. The latest one holds.
_LAST_STEP = "last step"
_FORMAT = "format"  # Likewise, for a request's own response format and its end.


async def with_notices(
    locked: LockedRun, setup: Setup, context: Context, request: StepRequest, loop: Loop | None
) -> Context:
    """Appends what has changed in memory, which rules and format hold, and any loop. A repeat adds nothing."""
    news, versions = await _news_of_blocks(locked, context)
    if facts.STAMP in context.changed_blocks:
        versions |= {
            s.id: s.version for s in await memory_versions.of_agent(locked.conn, locked.agent) if s.id == facts.STAMP
        }
        news += await _news_of_facts(locked)
    if any(message.tokens > context.snapshot.clip_tokens for message in news):
        # Clipped, a notice would leave the model believing that it knows the block.
        news, context = [], await assemble(locked.conn, setup, locked.conversation, cache_lifetime=None, rebuild=True)
    seen = {"seen_blocks": locked.conversation.seen_blocks | versions, "outdated": True} if news else {}
    new = [*news, *_news_of_rules(locked, context, request), *_news_of_format(locked, context)]
    if loop and loop.steps_left == STEPS_OF_WARNING:
        warning = prompt_texts.REPEATED_CALL if loop.result.ok else prompt_texts.REPEATED_FAILURE
        new.insert(0, notice(warning.format(tool=loop.result.tool)))
    if locked.run.is_last_step(request.step) and not _is_told(locked, context, _LAST_STEP):
        new.append(notice(prompt_texts.LAST_STEP).but(name=_LAST_STEP))
    if context.messages and context.messages[-1].role is Role.ASSISTANT:
        if request.remind_to_call:
            new.insert(0, notice(prompt_texts.CALL_A_TOOL.format(tools=", ".join(request.allowed))))
        new = new or [notice(prompt_texts.CARRY_ON)]  # Providers refuse to continue an assistant's message.
    if not new:
        return context
    return replace(context, messages=[*context.messages, *await locked.append(new, **seen)], changed_blocks=[])


async def _news_of_blocks(locked: LockedRun, context: Context) -> tuple[list[Message], dict[str, int]]:
    """A notice for each block that others have changed, and the versions that those tell of."""
    if not any(stamp.startswith("block-") for stamp in context.changed_blocks):
        return [], {}
    changed = [
        block for block in await blocks.of_agent(locked.conn, locked.agent.id) if block.id in context.changed_blocks
    ]
    news = []
    for block in changed:
        seen = await blocks.revisions(locked.conn, block.id, 1, before=locked.conversation.seen_blocks[block.id] + 1)
        known = seen[0].value if seen else ""  # That revision may just have been erased.
        news.append(notice(prompt_texts.MEMORY_CHANGED + prompt_texts.block_change(block.label, known, block.value)))
    return news, {block.id: block.version for block in changed}


async def _news_of_facts(locked: LockedRun) -> list[Message]:
    changed = await facts.changed_since(
        locked.conn, locked.agent.memory_id, locked.conversation.seen_blocks[facts.STAMP], _MOST_FACTS
    )
    lines = [f"{'True now' if fact.holds_at(now()) else 'Not true now'}: {facts.triple(fact)}" for fact in changed]
    return (
        [notice("\n".join([*lines, prompt_texts.FACTS_CHANGED])).but(cites=[fact.id for fact in changed])]
        if changed
        else []
    )


def _news_of_rules(locked: LockedRun, context: Context, request: StepRequest) -> list[Message]:
    guidance = prompt_texts.guidance(request, locked.plan, locked.agent.type.heartbeats)
    return _if_changed(context, _RULES, guidance or prompt_texts.NO_RULES, at_first=prompt_texts.NO_RULES)


def _news_of_format(locked: LockedRun, context: Context) -> list[Message]:
    current, usual = (
        prompt_texts.format_instructions(wanted) if wanted else prompt_texts.IN_PROSE
        for wanted in (locked.response_format, locked.agent.response_format)
    )
    return _if_changed(context, _FORMAT, current, at_first=usual)


def _is_told(locked: LockedRun, context: Context, name: str) -> bool:
    return any((m.role, m.name, m.run_id) == (Role.NOTICE, name, locked.run.id) for m in context.messages)


def _if_changed(context: Context, name: str, text: str, *, at_first: str) -> list[Message]:
    told = (m.text for m in reversed(context.messages) if m.name == name and m.role is Role.NOTICE)
    return [] if text == next(told, at_first) else [notice(text).but(name=name)]
