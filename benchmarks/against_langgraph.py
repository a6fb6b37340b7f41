"""A long window's turn, and what 206 turns store, against LangGraph with its Postgres checkpointer.

./run uv run --group benchmarks python benchmarks/against_langgraph.py

The peer is a one-node graph in this process. It runs once with the same model over HTTP, and once with no model call.
"""

import asyncio
import os
import sqlite3
from contextlib import closing, contextmanager
from statistics import median
from uuid import uuid4

from harness import Api, caught_up, database_url, history, instant, question, reply, report, sql, timed
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import START, MessagesState, StateGraph

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel, Server

STORED_TURNS, ROUNDS, TURNS = 206, 5, 14
os.environ["LANGSMITH_TRACING"] = "false"


@contextmanager
def langgraph(server, answer):
    """Yields a function that starts a thread with some messages, and returns its turn."""
    with PostgresSaver.from_conn_string(database_url(server).removesuffix("postgres") + "peer") as saver:
        saver.setup()
        graph = StateGraph(MessagesState).add_node("model", lambda state: {"messages": [answer(state["messages"])]})
        compiled = graph.add_edge(START, "model").compile(saver)

        async def start(initial_message_sequence=()):
            thread = {"configurable": {"thread_id": str(uuid4())}}
            if initial_message_sequence:
                compiled.update_state(thread, {"messages": initial_message_sequence}, "model")

            async def turn():
                state = compiled.invoke({"messages": [("user", question())]}, thread, durability="sync")
                assert state["messages"][-1].type == "ai"

            return turn

        yield start


def stored_bytes(server, database):
    """With indexes. Temporal's share is ours alone."""
    ((postgres,),) = sql(server, "SELECT pg_database_size(%s)", database)
    with closing(sqlite3.connect(f"file:{server.data_dir}/temporal/temporal.db?mode=ro", uri=True)) as temporal:
        pages, size = (temporal.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
    return postgres, pages * size * (database == "postgres")


async def growth(server, start, database):
    before = stored_bytes(server, database)
    await timed(await start(), STORED_TURNS - 1)
    await caught_up(server)
    return [(after - earlier) / 1e6 for earlier, after in zip(before, stored_bytes(server, database), strict=True)]


async def measure(server, model):
    handle = instant(model, "openai-proxy", reply)
    api = Api(server, handle, question)
    chat = ChatOpenAI(model=handle.partition("/")[2], base_url=f"{model.url}/v1", api_key="scripted", streaming=True)
    sql(server, "CREATE DATABASE peer")
    with (
        langgraph(server, lambda messages: chat.invoke([("system", "I am helpful."), *messages])) as over_http,
        langgraph(server, lambda _: AIMessage(reply())) as with_no_call,
    ):
        await api.load_embedding_model()
        stored = [await growth(server, api.start_agent, "postgres"), await growth(server, with_no_call, "peer")]
        starts = {"Perdure": api.start_agent, "LangGraph": over_http, "LangGraph, no model call": with_no_call}
        samples = {name: ([], []) for name in starts}
        for _ in range(ROUNDS):
            for name, start in starts.items():
                for found, opening in zip(samples[name], ([], history(TURNS)), strict=True):
                    turn = await start(initial_message_sequence=opening)
                    await caught_up(server)
                    found += await timed(turn, TURNS)
    return stored, {name: [*map(median, both)] for name, both in samples.items()}


with ScriptedModel() as model, Server(model, {"PERDURE_EMBEDDING": LOCAL_EMBEDDING}) as server:
    (ours, theirs), times = asyncio.run(measure(server, model))
for name, (new, long) in times.items():
    print(f"{name:26}{new:6.1f} ms when new,{long:6.1f} ms with 400 messages")
print(f"Stored: Perdure {ours[0]:.2f} MB in Postgres and {ours[1]:.2f} MB in Temporal; LangGraph {theirs[0]:.2f} MB")
report(
    ("400 messages, over LangGraph", times["Perdure"][1] / times["LangGraph"][1], 1, "x"),
    ("the same, over it with no model call", times["Perdure"][1] / times["LangGraph, no model call"][1], 1.25, "x"),
    ("stored for 206 turns, over LangGraph", sum(ours) / sum(theirs), 0.1, "x"),
)
