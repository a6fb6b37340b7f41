"""Takes a script from one of its calls to the next."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace

from perdure.activities.checks import subjects
from perdure.activities.checks.checker import Case, Checker
from perdure.activities.definition import implements
from perdure.activities.inner_call import as_written, machine_in
from perdure.activities.interceptor import TryAgain
from perdure.activities.late_calls import lock_call
from perdure.activities.model import consent
from perdure.activities.open_call import OpenCall
from perdure.control import joining
from perdure.domain.base import Json
from perdure.domain.errors import Refusal, RunOver
from perdure.domain.rules.checks import CheckVerdict, Ruling
from perdure.domain.runs import activities
from perdure.domain.runs.attachments import MAX_BYTES, MAX_FILES
from perdure.domain.runs.calls import Call, Consent, Objection, Outcome, call_key
from perdure.domain.runs.messages import File
from perdure.domain.runs.protocol import CallRequest, ScriptStep
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import RUN_SCRIPT, SEND_MESSAGE, TELL_CUSTOMER, ToolSchema
from perdure.settings import Settings
from perdure.store.agents import tools
from perdure.store.db.database import Database
from perdure.store.runs import approvals, inner_calls
from perdure.store.runs.inner_calls import InnerCallRow
from perdure.store.runs.steps import StoredCall
from perdure.tools.builtin.script import RunScript
from perdure.tools.results import Result, failure, refused
from perdure.tools.scripts import Answer, Interpreter, Script, Wanted

_NOT_FOR_SCRIPTS = (RUN_SCRIPT, SEND_MESSAGE, TELL_CUSTOMER)  # What is said must be in a message.
_STEERED = "The script was stopped, because a new message has come. Read that before you go on."
_RUNS_ON = "Its call to {tool} is still running, and that result will come later, as a message."
_SENT_BACK = "The script was stopped, because a check has refused its call to {tool}. Put this right: {reason}"
_ERASED = "The script was stopped, because something that it had read or written has been erased."


class ScriptActivities:
    """The `run_script` activity."""

    def __init__(self, database: Database, interpreter: Interpreter, checker: Checker, settings: Settings) -> None:
        self._checker = checker
        self._database = database
        self._interpreter = interpreter
        self._settings = settings

    @implements(activities.RUN_SCRIPT)
    async def run_script(self, request: CallRequest) -> ScriptStep:
        async with lock_call(self._database, request) as found:
            if settled := await found.outcome_so_far():
                return ScriptStep(call=settled)
            last = await inner_calls.last(found.locked.conn, found.stored)
            if last and not last.outcome:
                return _next(found, last)
            if last and last.is_erased:
                return await _end(found, failure(_ERASED))
            if last and last.outcome is Outcome.SET_ASIDE:
                return await _end(found, failure(f"{_STEERED} {_RUNS_ON.format(tool=last.tool)}"))
            if last and await joining.is_steered(found.locked):
                return await _end(found, failure(_STEERED))
            await found.stop_if_paused()
            try:
                script = await _script(found)
            except Refusal as refusal:
                return await _end(found, refused(refusal))
        made = last.part if last else 0
        start = self._interpreter.take_paused(script.key, made)
        answers = self._answers(found.stored, start.answered if start else 0, made)
        wanted = await self._interpreter.advance(script, start, answers)
        if isinstance(wanted, Wanted) and made >= self._settings.script_calls:
            wanted = failure(f"The script was stopped, since it may make at most {made:,} calls.")
        needed = await _consent(found, wanted) if isinstance(wanted, Wanted) else None
        objection = await self._checked(found, made + 1, wanted) if isinstance(wanted, Wanted) else None
        async with lock_call(self._database, request) as found:
            if found.stored.call.outcome or await inner_calls.last(found.locked.conn, found.stored) != last:
                raise TryAgain(0.01)  # Another attempt has got further.
            if isinstance(wanted, Result):
                return await _end(found, wanted)
            if last and await joining.is_steered(found.locked):  # While it computed.
                return await _end(found, failure(_STEERED))
            if objection and objection.verdict is Ruling.RETRY:
                return await _end(found, failure(_SENT_BACK.format(tool=wanted.tool, reason=objection.reason)))
            if objection:
                await found.locked.block(objection)
            elif step := await self._add(found, made + 1, wanted, needed):
                return step
        raise RunOver  # It is blocked, or has paused.

    async def _checked(self, script: OpenCall, part: int, wanted: Wanted) -> CheckVerdict | None:
        locked, stored = script.locked, script.stored
        if not locked.checks:
            return None
        judged = subjects.of_inner_call(wanted.tool, wanted.arguments | _prefilled(script, wanted.tool))
        key = call_key(stored.step_id, stored.index, part)
        return await self._checker.objection(Case(locked.run, locked.agent, judged, key, stored.step_id))

    async def _answers(self, script: StoredCall, after: int, until: int) -> AsyncIterator[Answer]:
        async for row in inner_calls.between(self._database, script, after, until):
            if row.result is None:  # It has ended meanwhile.
                raise TryAgain(0.01)
            yield Answer(row.digest, Result.from_json(row.result))

    async def _add(self, script: OpenCall, part: int, wanted: Wanted, needed: Consent | None) -> ScriptStep | None:
        """Stores a script's next call. Returns None if that has paused the turn."""
        stored, machine = script.stored, machine_in(script)
        objection = machine.objection(Call(tool=wanted.tool, consent=Consent.APPROVED))
        if objection is Objection.TURN_OVER:
            return await _end(script, failure("The script was stopped, because one of its calls has ended the turn."))
        row = InnerCallRow(
            step_id=stored.step_id,
            index=stored.index,
            part=part,
            key=call_key(stored.step_id, stored.index, part),
            tool=wanted.tool,
            arguments=to_json_text(wanted.arguments),
            digest=wanted.digest,
            consent=None if objection else needed,
        )
        await inner_calls.add(script.locked.conn, row)
        if not stored.call.script:
            await script.note_progress(machine.progress())
        if row.consent is not Consent.PENDING:
            return _next(script, row)
        asked = as_written(row).but(prefilled=_prefilled(script, wanted.tool) or None)
        inner = replace(stored, call=row.call, part=part)
        await approvals.pause_script(script.locked, asked, inner, approvals.Policy.of(self._settings))
        return None


async def _script(found: OpenCall) -> Script:
    locked = found.locked
    code = RunScript.parse((await found.invocation()).arguments).code
    offered: list[ToolSchema] = [*await tools.pinned(locked.conn, locked.plan.tools), *locked.run.options.client_tools]
    functions = {tool.name.replace("-", "_"): tool for tool in offered if tool.name not in _NOT_FOR_SCRIPTS}
    return Script(found.stored.idempotency_key, code, found.reply.created_at, locked.agent.timezone, functions)


def _prefilled(script: OpenCall, tool: str) -> Json:
    return script.locked.plan.prefilled(tool, machine_in(script).prefills().get(tool, ()))


async def _consent(script: OpenCall, wanted: Wanted) -> Consent | None:
    """A script needs each result before it can go on, so no approval is deferred."""
    if wanted.tool not in machine_in(script).gated():
        return None
    arguments = wanted.arguments | _prefilled(script, wanted.tool)
    needed = await consent.for_arguments(wanted.tool, arguments, script.locked.plan)
    return Consent.PENDING if needed is Consent.DEFERRED else needed


def _next(script: OpenCall, row: InnerCallRow) -> ScriptStep:
    outer = script.request
    request = CallRequest.judged_by(machine_in(script), row.call, outer.run_id, outer.step, outer.index)
    may_set_aside = request.may_set_aside and outer.may_set_aside
    request = request.but(part=row.part, of_verdict=outer.of_verdict, may_set_aside=may_set_aside)
    return ScriptStep(call=row.call, request=request)


async def _end(script: OpenCall, result: Result) -> ScriptStep:
    """Its result may hold anything that its calls quoted, and comes with their files."""
    conn, stored = script.locked.conn, script.stored
    if stored.call.script:
        quoting = [*map(Result.from_json, await inner_calls.quoting(conn, stored))]
        files, note = _newest_files(quoting)
        if not result.ok:
            counts = Counter(await inner_calls.tools_run(conn, [stored.run_id], stored.step_id))
            made = ", ".join(f"{tool} ({count})" for tool, count in counts.most_common()) or "none"
            note = f"The calls that it had made, with any that failed: {made}. They are not undone. {note}".strip()
        result = replace(result, cites=await inner_calls.close(conn, stored), files=files, note=note)
    return ScriptStep(call=await script.settle(result))


def _newest_files(results: list[Result]) -> tuple[list[tuple[File, str]], str]:
    """As many as one message holds, and a note if that is not all."""
    every = [pair for result in results for pair in result.files]
    kept = every[-MAX_FILES:]
    while sum(file.size for file, _ in kept) > MAX_BYTES:
        kept.pop(0)
    left_out = len(every) - len(kept)
    return kept, f"The first {left_out} of its calls' files were too many to be kept." if left_out else ""
