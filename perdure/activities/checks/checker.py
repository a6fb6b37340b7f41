"""Asks checks about subjects, and stores each verdict once."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

from pydantic import ValidationError
from temporalio.client import WorkflowFailureError

from perdure.activities.checks.rubric import RubricJudge, on_its_version
from perdure.activities.keeping import until_stored
from perdure.activities.model.paid import Bill
from perdure.domain.agents import Agent
from perdure.domain.errors import Invalid, Refusal
from perdure.domain.ids import derived_id, digest
from perdure.domain.rules.checks import MAX_REASON_CHARS, Check, CheckVerdict, Opinion, Ruling, Stage, Subject
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import StepStatus
from perdure.domain.text import clean_text
from perdure.domain.tools.tools import ToolKind
from perdure.runtime import Runtime
from perdure.store.agents import tools
from perdure.store.runs import steps, usage, verdicts
from perdure.store.runs.run_lifecycle import LockedRun, lock_run
from perdure.store.runs.usage import Totals
from perdure.tools.python.call import CallApi
from perdure.tools.results import Result, from_worker
from perdure.tools.toolbox import Invocation

TOOL_SECONDS = 30


@dataclass(frozen=True)
class Case:
    """What is to be judged, and for which run."""

    run: Run
    agent: Agent
    subjects: Sequence[Subject]
    key: str  # Of the message or the call. The same subject under the same key is judged once.
    step_id: str | None = None

    @property
    def questions(self) -> list[tuple[Check, Subject]]:
        checks = self.run.checks_among(self.agent.checks)
        return [(check, subject) for subject in self.subjects for check in checks if check.applies_to(subject)]


class Checker:
    """Holds no lock while a check runs."""

    def __init__(self, runtime: Runtime, call_api: CallApi) -> None:
        self.database = runtime.database
        self._runtime = runtime
        self._call_api = call_api
        self._rubrics = RubricJudge(runtime)

    async def objection(self, case: Case) -> CheckVerdict | None:
        """The first verdict that is not a pass. Raises Parked while a rubric's provider is down."""
        for check, subject in case.questions:
            verdict = await self._verdict(case, check, subject)
            if verdict.verdict is not Ruling.PASS:
                return verdict
        return None

    async def _verdict(self, case: Case, check: Check, subject: Subject) -> CheckVerdict:
        verdict_id, bill = derived_id("verdict", case.key, digest(check, subject)), None
        async with self.database.connection() as conn:
            for stored in await verdicts.find(conn, id=verdict_id):
                return stored
        try:
            if check.rubric:
                # Its own number, so that an attempt at it is told from the run's other checks.
                opinion, bill = await self._rubrics.ask(case.run.id, check, subject, int(verdict_id[-7:], 16))
            else:
                opinion = await self._ask_tool(case, check, subject, derived_id("call", verdict_id))
            ruling, reason = Ruling(opinion.verdict), opinion.reason or ""
        except Refusal as refusal:
            ruling, reason = Ruling.FAILED, str(refusal)
        verdict = CheckVerdict(
            id=verdict_id,
            run_id=case.run.id,
            step_id=case.step_id,
            check=check.label,
            on=check.on,
            verdict=ruling,
            reason=clean_text(reason[:MAX_REASON_CHARS]),
        )
        store = partial(_store, check, verdict, bill)
        if bill:
            return await bill.settle(self.database, store)

        async def alone() -> CheckVerdict:
            async with lock_run(self.database, case.run.id) as locked:
                return await store(locked)

        return await until_stored(self.database, case.run.id, alone)

    async def _ask_tool(self, case: Case, check: Check, subject: Subject, key: str) -> Opinion:
        async with self.database.connection() as conn:
            (tool,) = await tools.resolve(conn, case.agent.tenant_id, [check.tool or ""])
        if tool.kind.built_in or tool.kind is ToolKind.WORKFLOW:
            raise Invalid(f"{tool.name} cannot be a check.")
        given = subject.model_dump(mode="json", exclude_none=True)
        arguments = {name: value for name, value in given.items() if name in (tool.parameters["properties"] or given)}
        seconds = check.timeout_seconds or TOOL_SECONDS
        try:
            async with asyncio.timeout(seconds):
                result = await self._run(Invocation.in_run(case.run, tool, arguments, case.agent, key), seconds)
        except (TimeoutError, WorkflowFailureError):
            where = f" Is a worker serving the task queue {tool.task_queue}?" if tool.task_queue else ""
            raise Invalid(f"{tool.name} gave no verdict within {seconds:g} seconds.{where}") from None
        if not result.ok:
            raise Invalid(result.text)
        try:
            return Opinion.model_validate_json(result.text)
        except ValidationError:
            raise Invalid(
                f"{tool.name} must answer with `verdict` as pass, retry or block, and may add a `reason`."
            ) from None

    async def _run(self, call: Invocation, seconds: float) -> Result:
        toolbox = self._runtime.toolbox
        if call.tool.kind is not ToolKind.WORKER:
            async with toolbox.prepared(call, self._call_api) as run:
                return await run()
        # A worker can fetch secrets only for a call that has passed the fence.
        dispatch = await toolbox.dispatch(replace(call, requester=call.requester.without_secrets()))
        returned = await self._runtime.workflows.call_worker_tool(
            dispatch.but(idempotent=True), timedelta(seconds=seconds)
        )
        return from_worker(returned, call.tool.task_queue)


async def _store(check: Check, verdict: CheckVerdict, bill: Bill | None, locked: LockedRun) -> CheckVerdict:
    conn = locked.conn
    stored = await verdicts.find(conn, id=verdict.id)
    is_own = stored and stored[0].created_at == verdict.created_at  # Only the confirmation of its commit was lost.
    if bill and not is_own:
        await bill.count(conn)
        await steps.end(conn, bill.step.id, StepStatus.SUCCESS, error=None)
    if stored:
        return stored[0]
    if verdict.verdict is Ruling.RETRY and not await _may_send_back(locked, check):
        verdict = verdict.but(verdict=Ruling.BLOCK)
    await verdicts.add(conn, verdict)
    counted = Totals.of_verdict(verdict.verdict)
    await usage.add(conn, on_its_version(locked).run, locked.agent.memory_id, locked.agent.model.handle, counted)
    return verdict


async def _may_send_back(locked: LockedRun, check: Check) -> bool:
    """A run that is retried has its allowance anew."""
    if check.on is Stage.INPUT:
        return False
    return await verdicts.retries(locked.conn, locked.run_ids[locked.plan.closed_runs :], check) < check.retries
