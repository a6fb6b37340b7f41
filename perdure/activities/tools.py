"""Runs tool calls. An edit commits with its result; an outside effect comes after a fence."""

from collections.abc import Awaitable
from dataclasses import replace
from uuid import uuid4

from temporalio import activity

from perdure import schema_checks, tracing
from perdure.activities.definition import implements
from perdure.activities.interceptor import TryAgain
from perdure.activities.keeping import until_stored
from perdure.activities.late_calls import SetAsideCall, lock_call
from perdure.activities.open_call import OpenCall
from perdure.control import joining
from perdure.domain.errors import Parked, Refusal, RunOver
from perdure.domain.runs import activities
from perdure.domain.runs.calls import Call, Consent, Objection
from perdure.domain.runs.protocol import Asked, CallRequest, ConversationRef, Fenced, Returned
from perdure.domain.runs.waits import Blocks, Question, WaitKind
from perdure.domain.tools.tools import RETURN_CHARS, ToolKind
from perdure.logs import log_defect
from perdure.memory.context import prompt_texts
from perdure.runtime import Runtime
from perdure.store.db.database import is_transient
from perdure.store.runs import approvals, scratch, started_calls, waits
from perdure.tools.builtin.base import Ask
from perdure.tools.builtin.core_memory import apply_changes
from perdure.tools.builtin.registry import BUILTINS, answer_to, edit
from perdure.tools.python.call import CallApi
from perdure.tools.results import OUTCOME_UNKNOWN, Result, failure, from_worker, refused
from perdure.tools.toolbox import MAX_RESULT_TOKENS, Invocation

MAX_LATE_CALLS = 100  # In the background at once, in one conversation.
_UNKNOWN = failure(OUTCOME_UNKNOWN.format(cause="its worker stopped"))


class ToolActivities:
    """The activities that run a tool call and store its result."""

    def __init__(self, runtime: Runtime, call_api: CallApi) -> None:
        self._settings = runtime.settings
        self._database = runtime.database
        self._toolbox = runtime.toolbox
        self._vault = runtime.vault
        self._call_api = call_api

    @implements(activities.SETTLE_CALL)
    async def settle_call(self, request: CallRequest) -> Call:
        """Stores a result that takes one transaction: a refusal, an edit, or a client's or worker's answer."""
        if request.objection is Objection.WRONG_FORMAT:
            return await self._store(request, await self._wrong_format(request), RETURN_CHARS)
        async with lock_call(self._database, request) as found:
            if found.stored.call.outcome:
                return found.stored.call
            if request.objection is Objection.DEFERRED:
                return await found.defer(approvals.Policy.of(self._settings))
            if request.objection:
                return await found.refuse()
            if found.stored.call.consent is Consent.RETURNED:
                return await found.settle(await found.client_result())
            if await found.must_give_way():
                return await found.skip()
            if request.returned:
                return await self._take_from_worker(found, request.returned)
            try:
                call = await found.invocation()
                async with found.locked.conn.savepoint():
                    result = await _traced(
                        call, edit(call.tool, call.arguments, await found.edit_scope(self._settings))
                    )
            except Exception as error:  # noqa: BLE001
                return await _refuse(found, error)
            return await found.settle(result, call.tool.return_chars)

    async def _take_from_worker(self, found: OpenCall, returned: Returned) -> Call:
        tool = found.pinned  # It may have been deleted meanwhile, but it has run.
        result = from_worker(returned, tool.task_queue if tool else None)
        result = result.without(self._vault.secrets_of(found.locked.run.requester))
        if tracing.is_on() and not result.is_pending and (started := await found.started()):
            tracing.record_call(found.locked.run, started.key, started.call_key, started.created_at, ok=result.ok)
        return await found.take(result, tool.return_chars if tool else RETURN_CHARS, self._settings)

    @implements(activities.COLLECT_CALL)
    async def collect_call(self, request: CallRequest) -> Call:
        """Gives a call that was started ahead its result. If it did not begin after all, it is returned without."""
        async with lock_call(self._database, request) as found:
            return await found.outcome_so_far() or found.stored.call

    @implements(activities.ASK_AGENTS)
    async def ask_agents(self, request: CallRequest) -> Asked:
        """Sends the questions the first time, and settles the call once all are answered or time is up."""
        async with lock_call(self._database, request) as found:
            return await self._ask(found)

    async def _ask(self, found: OpenCall) -> Asked:
        locked, request, key = found.locked, found.request, found.stored.idempotency_key
        if found.stored.call.outcome:
            return Asked(call=found.stored.call)
        tool = BUILTINS[found.written.name]
        assert issubclass(tool, Ask)
        if await found.must_give_way():  # Results are stored in the calls' order, so not yet if it is only to start.
            return Asked(call=found.stored.call if request.only_start else await found.skip())
        if not found.stored.started_by:
            await found.stop_if_paused()
            try:
                async with locked.conn.savepoint():
                    call = await found.invocation()
                    scope = replace(await found.edit_scope(self._settings), allowed=request.allowed)
                    await tool.parse(call.arguments).send(scope, key)
            except Exception as error:  # noqa: BLE001
                if request.only_start and not is_transient(error):  # Results are stored in the calls' order.
                    return Asked(call=found.stored.call)
                return Asked(call=await _refuse(found, error))
            await found.pass_fence(call.tool, locked.run.id)
        asked = await waits.find(locked.conn, Question, waits.IS_ASKED, run_id=locked.run.id, call_key=key)
        if request.only_start:
            task = ConversationRef(agent_id=locked.agent.id, conversation_id=asked[0].key)
            return Asked(call=found.stored.call, task=None if asked[0].resolved_at else task)
        # A script reads no late result, so one that is queued would end each of its waits.
        find_news = joining.is_steered if request.part else joining.steers
        has_news = tool.ends_at_news and await find_news(locked, look_again=True)
        if not (has_news or all(question.resolved_at for question in asked)):
            if request.may_set_aside and await joining.is_steered(locked, look_again=True):
                return Asked(call=await found.set_aside())
            await waits.set_blocks(locked.conn, locked.run.id, key, Blocks.RUN)
            raise Parked
        await locked.stop_waiting(call_key=key)
        result = await answer_to(locked.conn, tool.name, asked)
        return Asked(call=await found.settle(result, len(result.text)))

    @implements(activities.SET_ASIDE)
    async def set_aside(self, request: CallRequest) -> Call:
        """Has a slow call give way, if a steer waits or it is one for the background. Otherwise it changes nothing."""
        async with lock_call(self._database, request) as found:
            if isinstance(found, SetAsideCall):
                return await found.set_aside()
            if request.in_background:
                return await found.outcome_so_far() or await _to_background(found)
            if found.stored.call.outcome or not await joining.is_steered(found.locked, look_again=True):
                return found.stored.call
            has_begun = found.stored.started_by or (found.pinned and found.pinned.kind.built_in)  # Those pass no fence.
            return await (
                found.set_aside() if has_begun or found.stored.call.consent is Consent.APPROVED else found.skip()
            )

    @implements(activities.FENCE_CALL)
    async def fence_call(self, request: CallRequest) -> Fenced:
        try:
            async with lock_call(self._database, request) as found:
                if settled := await found.outcome_so_far():
                    return Fenced(call=settled)
                await found.stop_if_paused()
                call = await found.invocation()
            dispatch = await self._toolbox.dispatch(call)  # With no lock held, since it checks the arguments.
        except Refusal as refusal:
            return Fenced(call=await self._store(request, refused(refusal), RETURN_CHARS))
        async with lock_call(self._database, request) as found:
            if settled := await found.outcome_so_far():
                return Fenced(call=settled)
            if not await found.pass_fence(call.tool, request.owner or ""):
                return Fenced(call=await found.take(_UNKNOWN, RETURN_CHARS, self._settings))
            conn, started = found.locked.conn, self._toolbox.started(call, found.locked.run)
            if call.tool.kind is ToolKind.WORKER and not (call.tool.background and isinstance(found, SetAsideCall)):
                await waits.add_once(conn, started)
                return Fenced(call=found.stored.call, dispatch=dispatch)
            # It may outlast this execution of the agent's workflow.
            kind = WaitKind.WORKFLOW if call.tool.kind is ToolKind.WORKFLOW else WaitKind.CALLBACK
            await waits.put(conn, started := started.let_go(kind).but(is_followed=True))
            await started_calls.follow(conn, started, dispatch, self._settings.heartbeat_seconds)
            return Fenced(call=await found.collect(started))

    @implements(activities.RUN_TOOL)
    async def run_tool(self, request: CallRequest) -> Call:
        """Runs a tool that may take a while, with no lock held."""
        limit = RETURN_CHARS
        try:
            async with lock_call(self._database, request) as found:
                if settled := await found.outcome_so_far():
                    return settled
                call = await found.invocation()
                if found.stored.started_by and not call.tool.idempotent:
                    return await found.take(_UNKNOWN, limit, self._settings)
                if call.tool.kind.built_in:
                    room = (await found.edit_scope(self._settings)).snapshot.clip_tokens - 20
                    call = replace(call, result_tokens=min(room, MAX_RESULT_TOKENS))
            limit = call.tool.return_chars
            result = await self._run_fenced(request, call)
        except Exception as error:  # noqa: BLE001
            result = _as_result(error, request)
        return await self._store(request, result, limit)

    async def _run_fenced(self, request: CallRequest, call: Invocation) -> Result:
        async with self._toolbox.prepared(call, self._call_api) as run:
            # It may have waited long for a slot, and could now outlast the grace period.
            if activity.in_activity() and activity.is_worker_shutdown():
                raise TryAgain(0.1)
            if not call.tool.kind.built_in:
                async with lock_call(self._database, request) as found:
                    await found.stop_if_paused()
                    if found.stored.call.outcome or not await found.pass_fence(call.tool, uuid4().hex):
                        return _UNKNOWN
                    await waits.add_once(found.locked.conn, self._toolbox.started(call, found.locked.run))
            return await _traced(call, run())

    async def _store(self, request: CallRequest, result: Result, limit: int) -> Call:
        async def store() -> Call:
            async with lock_call(self._database, request) as found:
                if found.stored.call.outcome:
                    return found.stored.call
                if result.scratch and not found.locked.run.status.finished:
                    await scratch.save(found.locked.conn, found.locked.run, result.scratch)
                applied = result
                if result.block_changes:
                    applied = await apply_changes(await found.edit_scope(self._settings), result)
                return await found.take(applied, limit, self._settings)

        return await until_stored(self._database, request.run_id, store)

    async def _wrong_format(self, request: CallRequest) -> Result:
        async with lock_call(self._database, request) as found:
            speech, wanted = found.written.speech(), found.locked.response_format
        violation = wanted and (await schema_checks.unwrapped(speech or "", wanted))[1]
        said = prompt_texts.WRONG_FORMAT.format(violation=violation or "another message in it did not")
        return Result(said, ok=False, ran=False)


async def _to_background(found: OpenCall) -> Call:
    await found.stop_if_paused()
    if (
        await waits.count(found.locked.conn, waits.IS_LATE, conversation_id=found.locked.conversation.id)
        < MAX_LATE_CALLS
    ):
        return await found.set_aside()
    full = f"This call was not made, because {MAX_LATE_CALLS} others are still running. Wait for some to end."
    return await found.settle(Result(full, ok=False, ran=False))


async def _traced(call: Invocation, work: Awaitable[Result]) -> Result:
    with tracing.tool_span(call.tool.name, call.idempotency_key, call.arguments) as span:
        result = await work
        if not result.ok:
            tracing.mark_failed(span, "tool_error")
        elif tracing.captures_content():
            span.set_attribute("gen_ai.tool.call.result", result.text)
        return result


async def _refuse(found: OpenCall, error: Exception) -> Call:
    result = _as_result(error, found.request)
    await found.journal(result.text)
    return await found.settle(result)


def _as_result(error: Exception, request: CallRequest) -> Result:
    if is_transient(error) or isinstance(error, RunOver | TryAgain | Parked):
        raise error
    if isinstance(error, Refusal):
        return refused(error)
    log_defect("a tool failed", error, run=request.run_id)
    return failure(f"The tool failed unexpectedly ({type(error).__name__}).")
