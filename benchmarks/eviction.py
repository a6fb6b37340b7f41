"""A conversation in which every turn reads a long result, with and without the shrinking of old results."""

import asyncio

from harness import Api, report, sql

from perdure.testing import Call, ScriptedModel, Server

TURNS, WINDOW = 60, 16_000
TOOL = (
    "def read_report():\n    'Reads the latest report.'\n    import uuid\n    return f'{uuid.uuid4()}' + ' word' * 2500"
)
USAGE = """SELECT sum((usage ->> 'prompt_tokens')::int), sum((usage ->> 'cached_tokens')::int),
    count(*) FILTER (WHERE kind = 'summary') FROM steps WHERE agent_id = %s"""


def reply(request):
    return "And so on. " * 15 if request.last.role == "tool" else Call("read_report")


async def talk(server, api, shrink):
    await api.post("/tools/", source_code=TOOL)
    settings = {"context_window_limit": WINDOW, "compaction_settings": {"shrink_results": shrink, "warn": False}}
    agent = await api.create_agent(tools=["read_report"], **settings)
    for _ in range(TURNS):
        await api.turn(agent)
    ((prompt, cached, summaries),) = sql(server, USAGE, agent)
    print(
        f"shrink_results={shrink}: {prompt} prompt tokens, {cached / prompt:.0%} of them cached; {summaries} summaries"
    )
    return prompt - cached, summaries


with ScriptedModel() as model, Server(model) as server:
    found = []
    for shrink in (False, True):
        script = model.script(provider="anthropic", otherwise=reply, summary="This and that happened. " * 40)
        found.append(asyncio.run(talk(server, Api(server, script.handle), shrink)))
(uncached, summaries), (uncached_after, summaries_after) = found
report(
    ("summaries, with shrinking over without", summaries_after / summaries, 0.25, "x"),
    ("tokens that no cache serves, likewise", uncached_after / uncached, 1, "x"),
)
