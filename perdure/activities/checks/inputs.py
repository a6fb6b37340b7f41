"""Checks what a run was sent, while that is still outside the conversation."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from perdure.activities.checks.checker import Case, Checker
from perdure.domain.errors import Parked, RunOver
from perdure.domain.rules.checks import Stage, Subject
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.runs import RunKind, RunStatus
from perdure.store.db import schema
from perdure.store.runs import runs, verdicts, waits
from perdure.store.runs.run_lifecycle import LockedRun, lock_run

_AT_ONCE = 8


def is_unchecked(locked: LockedRun) -> bool:
    """Whether it is about to take in a message or a client's results, which its checks have yet to see."""
    run = locked.run
    has_input = run.status is RunStatus.CREATED or len(run.chain) > 1
    return has_input and not run.options.is_checked and bool(locked.checks_on(Stage.INPUT))


async def check_all(checker: Checker, run_ids: Sequence[str]) -> None:
    """Each of these runs is then checked, over, or parked."""
    slots = asyncio.Semaphore(_AT_ONCE)

    async def check_one(run_id: str) -> None:
        with suppress(RunOver, Parked):
            async with slots:
                await _check(checker, run_id)

    for outcome in await asyncio.gather(*map(check_one, run_ids), return_exceptions=True):
        if outcome:
            raise outcome


async def _check(checker: Checker, run_id: str) -> None:
    async with lock_run(checker.database, run_id) as locked:
        texts = await _texts(locked) if is_unchecked(locked) else []
        case = Case(locked.run, locked.agent, [Subject(on=Stage.INPUT, text=text) for text in texts], run_id)
    objection = await checker.objection(case)
    async with lock_run(checker.database, run_id) as locked:
        if objection:
            await verdicts.erase_prompts(locked.conn, [run_id])  # What is blocked is not kept.
        if objection and locked.run.kind is RunKind.NOTE:  # A person's answer to it has been given, and stands.
            said = await runs.input_of(locked.conn, run_id)
            await locked.change_run(input=[message for message in said if not message.role.is_input])
        elif objection:
            await locked.block(objection)
            return
        await locked.change_run(options=locked.run.options.but(is_checked=True))


async def _texts(locked: LockedRun) -> list[str]:
    if locked.run.status is RunStatus.CREATED:
        sent = [message for message in await runs.input_of(locked.conn, locked.run.id) if message.is_from_outside]
        sent = [message for message in sent if message.role.is_input or locked.run.kind is not RunKind.NOTE]
        return ["\n".join(message.written for message in sent)] if sent else []
    answered = schema.waits.c.run_id == locked.run.chain[-2]
    found = await waits.find(locked.conn, Approval, waits.IS_APPROVAL, answered)
    return [
        each.result.result for each in found if each.next_run_id == locked.run.id and each.result and each.result.result
    ]
