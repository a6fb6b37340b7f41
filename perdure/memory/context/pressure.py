"""Memory pressure: an agent is warned before messages leave its view, so that it can save what matters."""

from dataclasses import replace

from perdure.domain.agents import Agent
from perdure.domain.runs.messages import Role
from perdure.domain.runs.protocol import StepRequest
from perdure.domain.runs.runs import RunKind
from perdure.domain.tools.tools import Trait, names_with
from perdure.memory.context import prompt_texts
from perdure.memory.context.assembly import Context
from perdure.memory.context.rendering import notice
from perdure.store.agents import tools
from perdure.store.runs.run_lifecycle import LockedRun

THRESHOLD = 0.7  # Of the room for messages.
_PRESSURE = "memory pressure"


def saves_for_itself(agent: Agent) -> bool:
    return agent.compaction.warn and not agent.sleeptime and not agent.autoclear


async def with_warning(locked: LockedRun, context: Context, request: StepRequest) -> Context:
    """Adds the memory-pressure warning, once for each position of the window."""
    start, can_save = (
        locked.conversation.window.start,
        locked.run.kind is RunKind.TURN and saves_for_itself(locked.agent),
    )
    if not can_save or request.compactions or locked.conversation.warned_start == start:
        return context
    if context.fullness(locked.agent.compaction) < THRESHOLD:
        return context
    saving = names_with(Trait.SAVES, await tools.pinned(locked.conn, locked.plan.tools)).intersection(request.allowed)
    if not saving:
        return context
    warning = notice(prompt_texts.MEMORY_PRESSURE.format(tools=", ".join(sorted(saving)))).but(name=_PRESSURE)
    if not replace(context, messages=[*context.messages, warning]).can_overfill:
        return context
    return replace(context, messages=[*context.messages, *await locked.append([warning], warned_start=start)])


def may_delay_compaction(context: Context, request: StepRequest) -> bool:
    """Whether this step may overfill the window, so that the model can act on the warning it just got."""
    just_warned = any((last.role, last.name) == (Role.NOTICE, _PRESSURE) for last in context.messages[-1:])
    return just_warned and not request.compactions and context.can_overfill
