"""Moves queued input into a turn: a run's own, that of the runs which merge with it, and steers.

Input joins only where a prompt is about to be built, so it never makes a paid reply late.
"""

from collections.abc import Sequence
from itertools import takewhile

from perdure.control import late_results
from perdure.domain.base import now
from perdure.domain.rules.checks import Stage
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.messages import Message
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.runs import Run, RunStatus
from perdure.memory.context.rendering import all_measured
from perdure.memory.erasure import erase
from perdure.store.db import notifications, schema
from perdure.store.runs import runs, waits
from perdure.store.runs.run_lifecycle import LockedRun
from perdure.store.runs.runs import IS_STEER

MOST_AT_ONCE = 200
WINDOW_SHARE = 0.25  # The most that the messages which join at once may take of the context window.


async def as_input(locked: LockedRun, said: Sequence[Message]) -> list[Message]:
    return await all_measured([await erase.without_erased(locked.conn, message) for message in said])


async def mergers(locked: LockedRun) -> list[Run]:
    """The messages right behind a run, as far as they can merge with it."""
    if locked.run.if_busy is not IfBusy.MERGE:
        return []
    others = (schema.runs.c.if_busy != IfBusy.STEER, schema.runs.c.id != locked.run.id)
    behind = await runs.queued(locked.conn, locked.conversation.id, MOST_AT_ONCE, *others)
    return list(takewhile(lambda run: run.if_busy is IfBusy.MERGE and locked.run.can_be_joined_by(run), behind))


async def merge(locked: LockedRun) -> None:
    """Has them join a run that has just started."""
    await _join(locked, await mergers(locked), taken=sum(message.tokens for message in locked.appended))


async def steers(locked: LockedRun, *, look_again: bool = False) -> list[Run]:
    """Those that wait to join the run. `look_again` also finds one that came while the lock was waited for."""
    if not (locked.may_have_steers or look_again):
        return []
    await late_results.collect(locked.conn, locked.conversation.id)
    waiting = await runs.queued(locked.conn, locked.conversation.id, MOST_AT_ONCE, IS_STEER)
    return [run for run in waiting if locked.run.can_be_joined_by(run)]


async def is_steered(locked: LockedRun, *, look_again: bool = False) -> bool:
    """Whether a message waits to which the run's calls must give way."""
    return any(not run.options.late_result_of for run in await steers(locked, look_again=look_again))


async def take_steers(locked: LockedRun) -> bool:
    """Returns whether there were any."""
    await _join(locked, waiting := await steers(locked), taken=0)
    return bool(waiting)


async def _join(locked: LockedRun, joining: Sequence[Run], taken: int) -> None:
    for run in joining:
        said = await as_input(locked, await runs.input_of(locked.conn, run.id))
        if locked.checks_on(Stage.INPUT) and not run.options.is_checked and any(m.is_from_outside for m in said):
            return
        size = sum(message.tokens for message in said)
        if taken and taken + size > locked.agent.context_window * WINDOW_SHARE:
            return
        taken += size
        await _share(locked, run)
        await locked.append(said)


async def _share(locked: LockedRun, joining: Run) -> None:
    turn, listeners = locked.run, joining.listeners
    if joining.options.late_result_of:
        listeners = [each for each in listeners if each not in turn.listeners]
    await runs.change(
        locked.conn,
        joining.id,
        **turn.model_dump(include={"turn_id", "template", "template_version"}),
        merged_into=turn.id,
        status=RunStatus.RUNNING,
        started_at=now(),
        listeners=listeners,
        input=None,
        requester=None,
    )
    await waits.remove(locked.conn, schema.waits.c.run_id == joining.id)
    notifications.announce(locked.conn, joining.id)
    requester = turn.requester
    if requester and requester.sender != (joining.requester or Requester()).sender:
        requester = requester.but(sender=None)  # A tool must not act for one sender in the name of another.
    streamed = {name: True for name in ("stream_steps", "stream_tokens") if getattr(joining.options, name)}
    await locked.change_run(
        plan=locked.plan.but(is_shared=True),
        options=turn.options.but(**streamed).asked_by(*joining.options.askers),
        requester=requester,
    )
