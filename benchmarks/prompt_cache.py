"""The share of prompt tokens that a provider's cache can serve, over 200 turns with edits and compactions.

The scripted model counts as cached the start that a prompt shares with the one before. Summaries' prompts count too.
"""

import asyncio
from itertools import count

from harness import Api, AtLeast, report, sql

from perdure.testing import Call, ScriptedModel, Server

TURNS, EDIT_EVERY, WINDOW = 200, 5, 16_000
USAGE = "SELECT sum((usage ->> 'prompt_tokens')::int), sum((usage ->> 'cached_tokens')::int) FROM steps"
numbers = count()


def reply(request):
    if request.last.role == "user" and (number := next(numbers)) % EDIT_EVERY == 0:
        return Call("memory_insert", {"label": "human", "new_string": f"Something that was learned in turn {number}."})
    return "And so on. " * 25


async def talk(api):
    agent = await api.create_agent(context_window_limit=WINDOW)
    for _ in range(TURNS):
        await api.turn(agent)


with ScriptedModel() as model, Server(model) as server:
    script = model.script(provider="anthropic", otherwise=reply, summary="This and that happened. " * 40)
    asyncio.run(talk(Api(server, script.handle, lambda: "Tell me more about that. " * 8)))
    ((prompt, cached),) = sql(server, USAGE)
summaries = sum(request.is_summary for request in script.requests)
print(f"{len(script.requests)} requests, {summaries} of them summaries; {cached} of {prompt} tokens from the cache")
assert summaries, "it must compact"
report(("prompt tokens that a cache can serve", cached / prompt * 100, AtLeast(90), "%"))
