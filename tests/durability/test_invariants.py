"""The test plays the workflow, so that it can repeat, delay and race activities at will. No worker runs."""

import asyncio
import threading

import pytest

from benchmarks.harness import ApiServer
from perdure.activities.checks.checker import Checker
from perdure.activities.claims import ClaimActivities
from perdure.activities.compaction import CompactionActivities
from perdure.activities.interceptor import TryAgain
from perdure.activities.model.call import ModelActivities
from perdure.activities.runs import RunActivities
from perdure.activities.tools import ToolActivities
from perdure.activities.watch import RunWatch
from perdure.domain.errors import RunOver
from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.protocol import CallRequest, CompactRequest, ConversationRef, Ending, Returned, StepRequest
from perdure.domain.runs.stop_reasons import StopReason
from perdure.runtime import open_runtime
from perdure.testing import Answer, Call
from tests.support.helpers import QUICK, eventually, kinds, of_kind, said, sql

pytestmark = pytest.mark.anyio

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def server(model):
    with ApiServer(model, QUICK) as server:
        yield server


class Activities:
    def __init__(self, runtime):
        database, settings = runtime.database, runtime.settings
        self.inbox, self.tools = (
            RunActivities(database, settings),
            ToolActivities(runtime, None),
        )
        self.model, self.compactor = (
            ModelActivities(runtime, Checker(runtime, None)),
            CompactionActivities(runtime),
        )

        self.claims = ClaimActivities(runtime, self.model, Checker(runtime, None), RunWatch(database, runtime.events))

    async def claim(self, agent):
        return (await self.claims.claim(ConversationRef.main(agent.id))).run

    def step(self, run, step=0):
        return self.model.call_model(
            StepRequest(run_id=run.id, step=step, allowed=["any", "of", "its", "tools"], must_call=False)
        )

    def finish(self, run, reason=StopReason.END_TURN):
        return self.inbox.finish(Ending(run_id=run.id, reason=reason))


@pytest.fixture
async def activities(own_settings):
    async with open_runtime(own_settings(), upgrade=False) as runtime:
        yield Activities(runtime)


async def test_claim_never_pops(make_agent, activities):
    agent = make_agent()
    first, second = agent.enqueue("one"), agent.enqueue("two")
    claims = await asyncio.gather(*(activities.claim(agent) for _ in range(5)))
    assert {claim.id for claim in claims} == {first.id}
    assert said(agent.history(), "user") == ["one"]
    await activities.finish(first)
    assert (await activities.claim(agent)).id == second.id


async def test_finish_is_a_compare_and_set(make_agent, activities):
    agent = make_agent()
    run = agent.enqueue()
    await activities.claim(agent)
    assert [await activities.finish(run), await activities.finish(run, StopReason.ERROR)] == [True, False]
    assert agent.runs()[0].stop_reason == "end_turn"


async def test_a_repeated_write_finds_the_first_result(make_agent, activities):
    note = Call("archival_memory_insert", {"content": "A note."})
    search = Call("conversation_search", {})
    agent = make_agent(otherwise=Answer(calls=[REMEMBER, note, search]), tools=["archival_memory_insert"])
    run = agent.enqueue()
    await activities.claim(agent)
    replies = await asyncio.gather(*(activities.step(run) for _ in range(4)))
    asked = len(agent.requests)
    assert replies == [await activities.step(run)] * 4
    assert len(agent.requests) == asked
    for index, settle in enumerate([activities.tools.settle_call] * 2 + [activities.tools.run_tool]):
        calls = await asyncio.gather(*(settle(CallRequest(run_id=run.id, step=0, index=index)) for _ in range(4)))
        assert [call.outcome for call in calls] == [Outcome.SUCCESS] * 4
    assert kinds(agent.history()) == ["system", "user", "tool_call", "tool_return"]
    assert (len(agent.history()[-1].tool_returns), len(agent.revisions())) == (3, 2)
    assert agent.context()["num_archival_memory"] == 1


async def test_a_run_resumes_through_claim_with_its_outcomes_so_far(make_agent, activities):
    agent = make_agent(Answer(calls=[REMEMBER, REMEMBER]))
    run = agent.enqueue()
    await activities.claim(agent)
    await activities.step(run)
    await activities.tools.settle_call(CallRequest(run_id=run.id, step=0, index=0))
    (reply,) = (await activities.claim(agent)).replies
    assert [call.outcome for call in reply.calls] == [Outcome.SUCCESS, None]


@pytest.mark.parametrize("ending", ["finished", "cancelled", "deleted"])
async def test_nothing_is_written_once_a_run_is_over(make_agent, letta, activities, ending):
    block = letta.blocks.create(label="human", value="")
    agent = make_agent(REMEMBER, memory_blocks=[], block_ids=[block.id])
    run = agent.enqueue()
    await activities.claim(agent)
    await activities.step(run)
    if ending == "finished":
        await activities.finish(run, StopReason.ERROR)
    else:
        (letta.agents.messages.cancel if ending == "cancelled" else letta.agents.delete)(agent.id)
    with pytest.raises(RunOver):
        await activities.tools.settle_call(CallRequest(run_id=run.id, step=0, index=0))
    with pytest.raises(RunOver):
        await activities.step(run, 1)
    assert letta.blocks.retrieve(block.id).value == ""
    assert (await activities.claims.claim(ConversationRef.main(agent.id))).agent_deleted == (ending == "deleted")


async def test_a_cancel_gives_every_open_call_a_closing_result(make_agent, letta, activities):
    agent = make_agent(Answer(calls=[REMEMBER, REMEMBER]), provider="anthropic")
    run = agent.enqueue()
    await activities.claim(agent)
    await activities.step(run)
    await activities.tools.settle_call(CallRequest(run_id=run.id, step=0, index=0))
    letta.agents.messages.cancel(agent.id)
    assert [entry.status for entry in of_kind(agent.history(), "tool_return")[0].tool_returns] == ["success", "error"]
    run = agent.enqueue()
    await activities.claim(agent)
    await activities.step(run)
    assert said(agent.history()) == ["OK."]


async def test_a_late_reply_to_an_outdated_prompt_is_dropped(make_agent, letta, activities):
    late, newer = threading.Event(), threading.Event()
    agent = make_agent(Answer("Outdated.", wait=late), Answer("Current.", wait=newer))
    run = agent.enqueue()
    await activities.claim(agent)
    attempts = []
    for count in (1, 2):
        attempts.append(asyncio.create_task(activities.step(run)))
        await asyncio.to_thread(agent.script.wait_for_requests, count)
        letta.agents.blocks.update("human", agent_id=agent.id, value=f"Version {count}")
    late.set()
    with pytest.raises(TryAgain):
        await attempts[0]
    newer.set()
    await attempts[1]
    assert said(agent.history()) == ["Current."]
    assert [step.status for step in letta.runs.steps.list(run.id, order="asc")] == ["failed", "success"]


async def test_a_repeated_compaction_evicts_once(make_agent, letta, activities, server):
    agent = make_agent(
        initial_message_sequence=[{"role": "user", "content": f"Message {n}"} for n in range(10)],
        compaction_settings={"warn": False},
    )
    request = asyncio.create_task(asyncio.to_thread(letta.agents.messages.compact, agent.id))
    await asyncio.to_thread(eventually, lambda: sql(server, "SELECT 1 FROM runs WHERE agent_id = %s", agent.id))
    run = await activities.claim(agent)
    await asyncio.gather(*(activities.compactor.compact(CompactRequest(run_id=run.id)) for _ in range(3)))
    await activities.compactor.compact(CompactRequest(run_id=run.id))
    await activities.finish(run)
    await request
    assert (agent.context()["num_messages"], len(of_kind(agent.history(), "summary"))) == (7, 1)


async def test_a_run_that_cannot_start_fails_and_does_not_block_the_inbox(make_agent, activities, server):
    agent = make_agent()
    broken, sound = agent.enqueue("one"), agent.enqueue("two")
    sql(server, """UPDATE runs SET input = '[{"role": "nobody"}]' WHERE id = %s""", broken.id)
    assert (await activities.claim(agent)).id == sound.id
    assert agent.runs()[0].status == "failed"


@pytest.fixture
async def worker_call(make_agent, letta, activities):
    """An agent whose model has just called a tool in a user's worker, and the request to run it."""
    letta.tools.upsert(source_code=None, json_schema={"name": "ship"}, extra_body={"task_queue": "orders"})
    agent = make_agent(Call("ship"), tools=["ship"])
    run = agent.enqueue()
    await activities.claim(agent)
    await activities.step(run)
    return agent, CallRequest(run_id=run.id, step=0, index=0)


async def test_only_the_first_owner_passes_the_fence_and_a_late_result_does_not_replace_unknown(
    worker_call, activities
):
    agent, request = worker_call
    fence = activities.tools.fence_call
    first, again = await fence(request.but(owner="first")), await fence(request.but(owner="first"))
    assert first.dispatch == again.dispatch is not None
    assert (await fence(request.but(owner="second"))).dispatch is None
    await activities.tools.settle_call(request.but(returned=Returned(value="Late.")))
    assert "outcome is unknown" in agent.history()[-1].tool_return


async def test_nothing_passes_the_fence_after_a_cancel(worker_call, letta, activities):
    agent, request = worker_call
    letta.agents.messages.cancel(agent.id)
    with pytest.raises(RunOver):
        await activities.tools.fence_call(request.but(owner="first"))


async def test_a_repeated_fence_keeps_the_files_that_the_worker_has_sent(worker_call, http, activities):
    agent, request = worker_call
    key = (await activities.tools.fence_call(request.but(owner="first"))).dispatch.input.idempotency_key
    sent = {"idempotency_key": key, "files": [{"name": "label.txt", "data": "SGk="}]}
    http.put(f"/runs/{request.run_id}/files", json=sent).raise_for_status()
    await activities.tools.fence_call(request.but(owner="first"))
    await activities.tools.settle_call(request.but(returned=Returned(value="Shipped.")))
    assert "label.txt" in agent.history()[-1].tool_return


async def test_a_wait_that_cannot_be_resolved_does_not_block_the_inbox(make_agent, letta, activities, server):
    agent, later = make_agent(), {"type": "recurring", "cron_expression": "0 0 1 1 *"}
    letta.agents.schedule.create(agent.id, messages=[{"role": "user", "content": "Hi"}], schedule=later)
    sql(server, "UPDATE waits SET payload = '{}', due_at = now() WHERE agent_id = %s", agent.id)
    run = agent.enqueue()
    claim = await activities.claims.claim(ConversationRef.main(agent.id))
    assert (claim.run.id, claim.alarm_seconds > 60) == (run.id, True)
