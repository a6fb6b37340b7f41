"""Has a model judge a step's reply, with the prompt that an agent's own rubric gets."""

from collections.abc import Iterator

from perdure.cli.client import Client
from perdure.domain.base import Json
from perdure.domain.rules.checks import Check, Opinion, Stage, Subject
from perdure.memory.context import rubrics


def unmet(client: Client, agent: Json, wanted: str, said: str | None, turn: Json, reply: str) -> Iterator[str]:
    """`wanted` is a rubric's words, or the name of one of the agent's checks."""
    own = (Check(**each) for each in agent["checks"] if each["rubric"])
    check = next((each for each in own if each.label == wanted), None) or Check(on=Stage.OUTPUT, rubric=wanted)
    evidence = rubrics.evidence(Subject(on=Stage.OUTPUT, text=reply, is_final=True), [*_transcript(said, turn)])
    judge = client.post("/agents/", model=check.model or agent["model"], include_base_tools=False)["id"]
    try:
        answer = client.post(
            f"/agents/{judge}/messages",
            input=evidence,
            override_system=rubrics.instructions(check.rubric or "", Stage.OUTPUT),
            include_memory=False,
            response_format={"type": "json_schema", "json_schema": rubrics.answer_format(Stage.OUTPUT).json_schema},
        )
    finally:
        client.request("DELETE", f"/agents/{judge}")
    opinion = Opinion.model_validate_json(answer["messages"][-1]["content"])
    if opinion.verdict != "pass":
        yield f"expected the reply to meet the rubric {wanted!r}. {opinion.reason} It said: {reply!r}"


def _transcript(said: str | None, turn: Json) -> Iterator[str]:
    if said:
        yield rubrics.line("user", said)
    for message in turn["messages"]:
        for call in message.get("tool_calls") or ():
            yield rubrics.line("assistant", f"{call['name']}({call['arguments']})")
        for result in message.get("tool_returns") or ():
            yield rubrics.line("tool", result["tool_return"])
