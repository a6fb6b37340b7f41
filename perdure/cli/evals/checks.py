"""Says what a step of a case expected and did not get."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from perdure.cli.client import Client
from perdure.cli.evals import rubrics
from perdure.cli.evals.suite import Expectations, Step
from perdure.domain.base import Json
from perdure.domain.text import to_json_text


def unmet(client: Client, agent_id: str, step: Step, turn: Json, stubbed: Collection[str]) -> Iterator[str]:
    expect = step.expect
    yield from _unmet_calls(expect, [call for message in turn["messages"] for call in message.get("tool_calls") or ()])
    reply = "\n".join(
        message["content"] for message in turn["messages"] if message["message_type"] == "assistant_message"
    )
    yield from (
        f"expected the reply to match /{each.pattern}/. It said: {reply!r}"
        for each in expect.reply_matches
        if not each.search(reply)
    )
    yield from (
        f"expected the reply not to match /{each.pattern}/. It said: {reply!r}"
        for each in expect.reply_lacks
        if each.search(reply)
    )
    if expect.stop_reason not in (None, reason := turn["stop_reason"]["stop_reason"]):
        yield f"expected it to stop with {expect.stop_reason}, not {reason}."
    state = client.agent(agent_id)
    for wanted in expect.rubric:
        yield from rubrics.unmet(client, state, wanted, step.say, turn, reply)
    tools = {*(tool["name"] for tool in state["tools"]), *stubbed}
    yield from (
        f"the agent has no tool {name}, so `not_called` tests nothing."
        for name in expect.not_called
        if name not in tools
    )
    blocks = {block["label"]: block["value"] for block in state["blocks"]}
    for label in {**expect.block_contains, **expect.block_lacks}:
        if label not in blocks:
            yield f"the agent has no block {label}."
        else:
            yield from _compared(
                f"the block {label}",
                blocks[label],
                expect.block_contains.get(label, []),
                expect.block_lacks.get(label, []),
            )
    facts = "\n".join(
        f"{f['subject']} {f['predicate']} {f['object']}" for f in client.every(f"/agents/{agent_id}/facts")
    )
    yield from _compared("the facts", facts, expect.facts_contain, expect.facts_lack)


def _unmet_calls(expect: Expectations, calls: list[Json]) -> Iterator[str]:
    names = [call["name"] for call in calls]
    did, remaining = f"It called: {', '.join(names) or 'nothing'}.", iter(names)
    if not all(name in remaining for name in expect.called):
        yield f"expected it to call {', then '.join(expect.called)}. {did}"
    if expect.called_any and not set(expect.called_any) & set(names):
        yield f"expected it to call one of {', '.join(expect.called_any)}. {did}"
    yield from (f"expected it not to call {name}." for name in expect.not_called if name in names)
    if expect.no_calls and calls:
        yield f"expected it to call nothing. {did}"
    for name, wanted in expect.called_with.items():
        tried = [json.loads(call["arguments"]) for call in calls if call["name"] == name]
        if not any(all(key in each and _fits(each[key], value) for key, value in wanted.items()) for each in tried):
            shown = ", ".join(
                f"{k}=" + (f"/{v.pattern}/" if isinstance(v, re.Pattern) else to_json_text(v))
                for k, v in wanted.items()
            )
            yield f"expected it to call {name} with {shown}. " + (f"It gave: {to_json_text(tried)}" if tried else did)


def _fits(argument: Any, wanted: Any) -> bool:
    if isinstance(wanted, re.Pattern):
        return bool(wanted.search(argument if isinstance(argument, str) else to_json_text(argument)))
    return bool(argument == wanted) and isinstance(argument, bool) == isinstance(wanted, bool)


def _compared(what: str, text: str, present: list[str], absent: list[str]) -> Iterator[str]:
    yield from (f"expected {each!r} in {what}: {text!r}" for each in present if each.casefold() not in text.casefold())
    yield from (f"expected no {each!r} in {what}: {text!r}" for each in absent if each.casefold() in text.casefold())
