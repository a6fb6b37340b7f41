"""What checks are shown of a reply, or of a script's call."""

from collections.abc import Sequence

from perdure.domain.base import Json
from perdure.domain.rules.checks import Check, Stage, Subject
from perdure.domain.rules.rules import RuleType
from perdure.domain.runs.messages import Message, Text
from perdure.domain.runs.protocol import StepRequest
from perdure.domain.runs.runs import RunPlan
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import ADDED_ARGUMENTS, SEND_MESSAGE, SPEECH_ARGUMENTS
from perdure.memory.context import rendering


def of_reply(message: Message, request: StepRequest, plan: RunPlan) -> list[Subject]:
    """Each call, and then all that it says as one text. A call that ends the turn is part of its answer."""
    subjects, said = [], [] if message.monologue else [message.text]
    for index, call in enumerate(message.calls):
        arguments = call.parsed() | plan.prefilled(call.name, request.prefills.get(call.name, ()) if index == 0 else ())
        subjects.append(_call(call.name, arguments))
        if call.name in SPEECH_ARGUMENTS:
            said.append(call.unparsed or _speech(call.name, arguments))
        elif _ends_turn(call.name, plan):
            said.append(f"{call.name}({subjects[-1].text})")
    if text := "\n".join(filter(None, said)):
        subjects.append(Subject(on=Stage.OUTPUT, text=text, is_final=_is_final(message, plan)))
    return subjects


def of_inner_call(tool: str, arguments: Json) -> list[Subject]:
    speech = _speech(tool, arguments)
    return [_call(tool, arguments), *([Subject(on=Stage.OUTPUT, text=speech)] if speech else [])]


def without_remarks(message: Message, plan: RunPlan, checks: Sequence[Check]) -> Message:
    """Drops the words beside a reply's calls if a rubric would have to read them, since it expects an outcome."""
    has_rubric = any(check.rubric and check.on is Stage.OUTPUT for check in checks)
    if not has_rubric or message.monologue or _is_final(message, plan):
        return message
    return rendering.measured(message.but(parts=[part for part in message.parts if not isinstance(part, Text)]))


def _call(tool: str, arguments: Json) -> Subject:
    own = {name: value for name, value in arguments.items() if name not in ADDED_ARGUMENTS}
    return Subject(on=Stage.TOOL, text=to_json_text(own), tool=tool, arguments=own)


def _speech(tool: str, arguments: Json) -> str:
    speech = arguments.get(SPEECH_ARGUMENTS[tool], "") if tool in SPEECH_ARGUMENTS else ""
    return speech if isinstance(speech, str) else to_json_text(speech)


def _is_final(message: Message, plan: RunPlan) -> bool:
    return not message.calls or any(_ends_turn(call.name, plan) for call in message.calls)


def _ends_turn(tool: str, plan: RunPlan) -> bool:
    return tool == SEND_MESSAGE or any((rule.type, rule.tool_name) == (RuleType.EXIT, tool) for rule in plan.rules)
