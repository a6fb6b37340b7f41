"""Our own client, and the examples that use it."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from uuid import uuid4

import pytest

from perdure.embedded.service import free_port
from perdure.starter import AsyncPerdure, Perdure, PerdureError
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import BROADCAST, ROOT, echo

EXAMPLES = ROOT / "examples"
REMEMBER = Call("memory_insert", {"label": "a/b", "new_string": "Likes tea"})


@pytest.fixture
def perdure(server):
    with Perdure(server.url) as client:
        yield client


def example(name, *arguments, typed=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, input=typed, stdout=subprocess.PIPE, text=True, check=True, timeout=90).stdout


def test_a_key_gives_one_agent_however_many_create_it_at_once(perdure, model, letta):
    key, handle = f"customer/{uuid4()}", model.script().handle
    assert perdure.find_agent(key) is None
    with ThreadPoolExecutor(6) as pool:
        agents = list(pool.map(lambda n: perdure.create_agent(key=key, model=handle, blocks={"n": str(n)}), range(6)))
    assert agents == [perdure.find_agent(key)] * 6
    assert letta.agents.create(model="gone/model", extra_body={"key": key}).id == agents[0].id
    perdure.delete_agent(agents[0].id)
    assert perdure.create_agent(key=key, model=handle).id != agents[0].id


def test_the_sync_client_asks_approves_and_reads_memory(perdure, model):
    script = model.script(REMEMBER, "Noted.", Fault(401, "Wrong key."), REMEMBER, Answer(wait=threading.Event()))
    gated = [{"type": "requires_approval", "tool_name": REMEMBER.name}]
    agent = perdure.create_agent(model=script.handle, blocks={"a/b": ""}, tool_rules=gated)
    paused = perdure.ask(agent.id, "Hi", key="k")
    assert (paused.status, perdure.send(agent.id, "Hi", key="k")) == ("awaiting_approval", paused.run_id)
    with pytest.raises(TimeoutError):
        perdure.wait(paused.run_id, timeout=0.2, through_approvals=True)
    perdure.answer_approval(paused.run_id, paused.approvals[0].tool_call_id, approve=True)
    assert (perdure.wait(paused.run_id).text, perdure.blocks(agent.id)["a/b"].value) == ("Noted.", "Likes tea")
    assert perdure.set_block(agent.id, "a/b", "Coffee").value in perdure.context(agent.id)["core_memory"]
    assert "Wrong key." in perdure.ask(agent.id, "Hi").error
    paused = perdure.ask(agent.id, "Hi")
    perdure.answer_approval(paused.run_id, paused.approvals[0].tool_call_id, approve=False)
    perdure.cancel(agent.id, paused.run_id)
    assert perdure.wait(paused.run_id).status == "cancelled"
    perdure.unschedule(agent.id, perdure.schedule(agent.id, "Hi", at=datetime(2999, 1, 1, tzinfo=UTC)))
    with pytest.raises(PerdureError, match="colour") as refusal:
        perdure.create_agent(model=script.handle, colour="red")
    assert refusal.value.status == 422


def test_the_async_client_asks_and_streams_in_a_conversation(server, model):
    async def use():
        async with AsyncPerdure(server.url) as perdure:
            agent = await perdure.create_agent(model=model.script(otherwise=echo).handle)
            conversation = await perdure.create_conversation(agent.id)
            reply = await perdure.ask(agent.id, "one", conversation_id=conversation)
            events = [event async for event in perdure.stream(agent.id, "two words", conversation_id=conversation)]
            return (
                reply.text,
                "".join(event.text for event in events),
                (await perdure.context(agent.id))["num_messages"],
            )

    assert asyncio.run(use()) == ("one", "two words", 0)


def test_a_stream_says_when_a_reply_starts_over(perdure, model):
    agent = perdure.create_agent(model=model.script(Answer("one two three four", stall=0.5, drop=True), "uno").handle)
    events = list(perdure.stream(agent.id, "Hi"))
    (retry,) = [event for event in events if event.type == "retry"]
    assert retry.data["discard"] == events[0].data["id"]
    assert "".join(event.text for event in events[events.index(retry) :]) == "uno"


def test_a_missing_key_or_a_time_with_no_zone_is_refused(perdure):
    with pytest.raises(ValueError, match="valid string"):
        perdure.find_agent(None)
    with pytest.raises(ValueError, match="timezone"):
        perdure.schedule("agent", "Hi", at=datetime(2999, 1, 1))  # noqa: DTZ001


def test_the_client_gives_up_on_a_server_that_stays_away():
    with (
        Perdure(f"http://127.0.0.1:{free_port()}", patience=0.2) as perdure,
        pytest.raises(PerdureError, match="No answer"),
    ):
        perdure.find_agent("k")


@pytest.mark.parametrize(
    ("name", "heavy"), [("Perdure", "temporalio"), ("ask_agent", "httpx2"), ("WorkerTools", "httpx2")]
)
def test_each_import_is_light(name, heavy):
    unwanted = {"sqlalchemy", "fastapi", "openai", "anthropic", "psycopg", heavy}
    check = f"import sys; from perdure.starter import {name}; assert not {unwanted} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_order_workflow_example(server, model, http):
    http.delete("/agents/key:customer-4711")  # Another test runs this example too, with another script.
    script = model.script(Call("refund", {"order_id": "A-17"}), "Your money is on its way.")
    said = example("order_workflow.py", script.handle, server.temporal_address, server.url, typed="y\n")
    assert (
        said
        == 'Allow refund({"order_id": "A-17"})? [y/n] [payments] refunded A-17\ncompleted: Your money is on its way.\n'
    )


def test_the_supervisor_example(server, model):
    def act(request):
        if BROADCAST in request.tools:
            asked = any(turn.role == "tool" for turn in request.turns)
            return (
                f"{request.text.count('Reviewed.')} replies"
                if asked
                else Call(BROADCAST, {"message": "?", "match_all": ["reviewer"]})
            )
        field = request.system.partition("plans for ")[2].partition(".")[0]
        noted = any(turn.role == "tool" for turn in request.turns)
        return "Reviewed." if noted else Call("memory_insert", {"label": "findings", "new_string": field})

    verdict, _, *findings = example("supervisor.py", model.script(otherwise=act).handle, server.url).splitlines()
    assert (verdict, sorted(findings)) == ("3 replies", ["cost", "security", "usability"])


def test_the_background_agent_example(server, model):
    script = model.script(Call("memory_insert", {"label": "journal", "new_string": "All quiet."}))
    assert example("background_agent.py", script.handle, server.url, "*/2 * * * * *").endswith(
        "OK.\nJournal:\nAll quiet.\n"
    )
