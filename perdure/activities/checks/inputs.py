"""Checks what a run was sent, while that is still outside the conversation."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import update

from perdure.activities.checks.checker import Case, Checker
from perdure.domain.errors import Parked, RunOver
from perdure.domain.rules.checks import Stage, Subject
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.messages import Decision
from perdure.domain.runs.runs import RunKind, RunStatus
from perdure.memory.erasure import redaction
from perdure.store.db import schema
from perdure.store.runs import messages, runs, verdicts, waits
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
            await _drop_results(locked)
            await locked.block(objection)
            return
        await locked.change_run(options=locked.run.options.but(is_checked=True))


async def _drop_results(locked: LockedRun) -> None:
    """Those of a client's tools were stored when they came, with the answer that they were part of."""
    for asked in await _answered(locked):
        await waits.save(locked.conn, asked.but(result=asked.result and redaction.blank_decision(asked.result)))
    for answer in await messages.of_run(locked.conn, locked.run.id):
        blank = redaction.without_decisions(
            answer, [part.call_id for part in answer.parts if isinstance(part, Decision)]
        )
        await locked.conn.execute(update(schema.messages).filter_by(id=answer.id).values(parts=blank.parts))


async def _answered(locked: LockedRun) -> list[Approval]:
    """The calls of the pause from which the run goes on."""
    before = schema.waits.c.run_id.in_(locked.run.chain[-2:-1])
    found = await waits.find(locked.conn, Approval, waits.IS_APPROVAL, before)
    return [each for each in found if each.next_run_id == locked.run.id]


async def _texts(locked: LockedRun) -> list[str]:
    if locked.run.status is RunStatus.CREATED:
        sent = [message for message in await runs.input_of(locked.conn, locked.run.id) if message.is_from_outside]
        sent = [message for message in sent if message.role.is_input or locked.run.kind is not RunKind.NOTE]
        return ["\n".join(message.written for message in sent)] if sent else []
    return [each.result.result for each in await _answered(locked) if each.result and each.result.result]
