"""Memory pressure: an agent is warned before messages leave its view, so that it can save what matters."""

from dataclasses import replace

from perdure.domain.agents import Agent
from perdure.domain.messages import Role
from perdure.domain.protocol import StepRequest
from perdure.domain.runs import RunKind
from perdure.domain.tools import SAVING_TOOLS
from perdure.memory.context import prompt_texts
from perdure.memory.context.assembly import Context
from perdure.memory.context.rendering import notice
from perdure.store.run_lifecycle import LockedRun

THRESHOLD = 0.7  # Of the room for messages.
_PRESSURE = "memory pressure"


def saves_for_itself(agent: Agent) -> bool:
    return agent.compaction.warn and not agent.sleeptime and not agent.autoclear


async def with_warning(locked: LockedRun, context: Context, request: StepRequest) -> Context:
    """Once for each place of the window. Doing this twice adds nothing."""
    tools, start = sorted(SAVING_TOOLS.intersection(request.allowed)), locked.conversation.window.start
    can_save = tools and locked.run.kind is RunKind.TURN and saves_for_itself(locked.agent)
    if not can_save or request.compactions or locked.conversation.warned_start == start or context.fullness < THRESHOLD:
        return context
    warning = notice(prompt_texts.MEMORY_PRESSURE.format(tools=", ".join(tools))).but(name=_PRESSURE)
    if not replace(context, messages=[*context.messages, warning]).can_overfill:
        return context
    return replace(context, messages=[*context.messages, *await locked.append([warning], warned_start=start)])


def may_delay_compaction(context: Context, request: StepRequest) -> bool:
    """A warning is of no use after the fact, so the step that reads it may borrow from the room for its reply."""
    just_warned = any((last.role, last.name) == (Role.NOTICE, _PRESSURE) for last in context.messages[-1:])
    return just_warned and not request.compactions and context.can_overfill
