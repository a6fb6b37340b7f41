"""Has a model judge by a rubric. That is a step like any other: recorded, paid for, and waited for in an outage."""

import asyncio
from dataclasses import replace
from functools import partial

from perdure import schema_checks
from perdure.activities.model import budget, outages
from perdure.activities.model.paid import Bill, Payer
from perdure.activities.model.request import WASTED_REPLIES, Outgoing, record
from perdure.domain.errors import Invalid, Parked, RunOver
from perdure.domain.models.models import Model, ModelSettings
from perdure.domain.rules.checks import Check, Opinion, Stage, Subject
from perdure.domain.runs.messages import Message, Role, Text
from perdure.domain.runs.steps import Recipe, StepKind, StepStatus, Usage
from perdure.domain.runs.stop_reasons import StopReason
from perdure.llm.draft import Draft
from perdure.llm.faults import BrokenOff, FaultKind, ProviderFault
from perdure.memory.context import rendering, rubrics
from perdure.runtime import Runtime
from perdure.store.runs import conversations, messages, steps
from perdure.store.runs.run_lifecycle import LockedRun, lock_run

_LATEST_MESSAGES = 200


class RubricJudge:
    """Asks one rubric about one subject."""

    def __init__(self, runtime: Runtime) -> None:
        self._database = runtime.database
        self._models = runtime.models
        self._prices = runtime.prices
        self._settings = runtime.settings

    async def ask(self, run_id: str, check: Check, subject: Subject, number: int) -> tuple[Opinion, Bill]:
        """The caller settles the bill. Raises Parked in an outage, and a Refusal if no verdict will come."""
        async with lock_run(self._database, run_id) as locked:
            models = self._models.of(locked.run.tenant_id)
        chosen = await models.catalog.resolve(check.model, ModelSettings()) if check.model else None
        while True:
            async with lock_run(self._database, run_id) as locked:
                model = chosen or locked.agent.model
                if not (stop := await self._stop_if_spent(locked, model)):
                    outgoing = await self._record(locked, check, subject, model, number)
                    payer = Payer.of(on_its_version(locked), self._settings, self._prices)
            if stop:
                raise stop
            draft, estimate = Draft(), Usage(prompt_tokens=outgoing.snapshot.summary.tokens)
            try:
                await outgoing.send(self._database, models.providers, draft)
                return await _opinion_in(draft, subject.on), Bill(payer, outgoing.step, draft.usage, estimate)
            except ProviderFault as fault:
                if not outgoing.adapt_to(fault, models.providers):
                    bill = Bill(payer, outgoing.step, draft.usage)
                    if ending := await bill.settle(self._database, partial(self._after_fault, bill, fault)):
                        raise ending from None

    async def _stop_if_spent(self, locked: LockedRun, model: Model) -> Parked | RunOver | None:
        if failure := await budget.exhausted(locked, self._settings):
            return await outages.fail(locked, StopReason.INSUFFICIENT_CREDITS, failure.type, failure.message)
        return await budget.stop_if_spent(locked, model.handle, self._prices, self._settings)

    async def _record(self, locked: LockedRun, check: Check, subject: Subject, model: Model, number: int) -> Outgoing:
        work = [] if subject.on is Stage.INPUT else await _work_of(locked)
        profile = self._models.of(locked.run.tenant_id).providers.profile(locked.agent.id, model)
        snapshot = await asyncio.to_thread(
            rubrics.snapshot, check.rubric or "", subject, work, model, profile, locked.run.id
        )
        recipe = Recipe(
            renderer=rendering.RENDERER,
            first_position=locked.conversation.next_position,
            last_position=locked.conversation.next_position - 1,
            max_output_tokens=rubrics.output_tokens(snapshot),
        )
        await conversations.add_snapshot(locked.conn, locked.conversation, snapshot)
        earlier = await steps.attempts(locked.conn, locked.run.id, StepKind.CHECK, number)
        return await record(locked, StepKind.CHECK, number, earlier, snapshot, [], recipe, {})

    async def _after_fault(self, bill: Bill, fault: ProviderFault, locked: LockedRun) -> Exception | None:
        """None: ask again."""
        await bill.count(locked.conn)
        step = bill.step
        is_wasted = isinstance(fault, BrokenOff) or fault.kind is FaultKind.USELESS_REPLY
        if is_wasted and step.wasted_replies + 1 < WASTED_REPLIES:
            await steps.change(locked.conn, step.id, wasted_replies=step.wasted_replies + 1, error=str(fault))
            return None
        if fault.kind is FaultKind.PASSING and not is_wasted:
            return await outages.wait(locked, fault, self._settings)
        await steps.end(locked.conn, step.id, StepStatus.FAILED, error=str(fault))
        return Invalid(str(fault))


def on_its_version(locked: LockedRun) -> LockedRun:
    """A queued run has pinned no version yet, and what its checks use is counted for its agent's."""
    return replace(
        locked, run=locked.run.but(template=locked.agent.template, template_version=locked.agent.template_version)
    )


async def _work_of(locked: LockedRun) -> list[Message]:
    """What the turn was asked, and its latest calls and results."""
    asked = [message for message in await messages.inputs_of(locked.conn, locked.run_ids) if message.role.is_input]
    latest = await messages.latest(locked.conn, locked.conversation, _LATEST_MESSAGES)
    done = [m for m in latest if m.run_id in locked.run_ids and m.role in (Role.ASSISTANT, Role.TOOL, Role.NOTICE)]
    return [message for message in (*asked, *done) if not message.is_held_back]


async def _opinion_in(draft: Draft, on: Stage) -> Opinion:
    text = "\n".join(part.text for part in draft.parts() if isinstance(part, Text))
    answer, violation = await schema_checks.unwrapped(text, rubrics.answer_format(on))
    if violation:
        raise ProviderFault(FaultKind.USELESS_REPLY, "The model that reads the rubric did not answer with a verdict.")
    return Opinion.model_validate_json(answer)
