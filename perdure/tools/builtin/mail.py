"""The tools with which an agent reaches other agents, its customer, and its own future."""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import Field

from perdure.domain.base import Json, now
from perdure.domain.dates import parse_moment
from perdure.domain.errors import BadArguments, Invalid, NotFound
from perdure.domain.runs.messages import Message, Role, Text
from perdure.domain.runs.reports import ReportStatus
from perdure.domain.runs.runs import RunOptions
from perdure.domain.runs.schedules import Schedule
from perdure.domain.runs.waits import Question
from perdure.domain.tools.tools import RETURN_CHARS, SCHEDULE_WAKEUP, TELL_CUSTOMER, clipped
from perdure.memory.context import rendering
from perdure.store.agents import tools
from perdure.store.runs import mail, schedules
from perdure.store.runs.mail import ExchangeLimits, Recipient
from perdure.tools.builtin.base import Ask, Builtin, Edit, EditScope
from perdure.tools.results import Result, failure

Said = Annotated[str, Field(pattern=r"\S")]
TEN_YEARS = 10 * 365 * 24 * 3600


class _Mail(Builtin):
    message: Said

    async def _letter(self, scope: EditScope) -> Message:
        # A run keeps the tools that it began with, but an operator who cuts an agent off means at once.
        if all(pin.name != self.name for pin in await tools.pins(scope.conn, scope.agent.id)):
            raise BadArguments(f"Not sent: {self.name} has been detached from you.")
        sender = scope.agent
        return Message(role=Role.AGENT, parts=[Text(text=self.message)], name=sender.name, sender_id=sender.id)


async def _the_one(scope: EditScope, agent_id: str) -> list[Recipient]:
    if (agent_id := agent_id.strip()) == scope.agent.id:
        raise Invalid("Not sent: that is your own id.")
    if not (found := await mail.with_id(scope.conn, scope.agent, agent_id)):
        raise NotFound(f"Not sent: there is no agent with the id {agent_id}.")
    return found


class SendToAgent(_Mail, Edit):
    """Send a message to another agent, and go on without waiting. It answers only if it sends you one too."""

    name = "send_message_to_agent_async"
    other_agent_id: str

    async def apply(self, scope: EditScope) -> str:
        (recipient,), letter = await _the_one(scope, self.other_agent_id), await self._letter(scope)
        await mail.send(
            scope.conn, scope.agent, scope.run, letter, [(recipient, None)], ExchangeLimits.of(scope.settings)
        )
        return "Sent."


class _Letter(_Mail, Ask):
    @abstractmethod
    async def recipients(self, scope: EditScope) -> list[Recipient]: ...

    async def send(self, scope: EditScope, call_key: str) -> None:
        assert scope.run, "only a run can wait"
        letter, to = await self._letter(scope), await self.recipients(scope)
        deadline = now() + timedelta(seconds=scope.settings.mail_wait_seconds)
        await mail.ask(
            scope.conn, scope.agent, scope.run, letter, to, ExchangeLimits.of(scope.settings), deadline, call_key
        )


def _answer(question: Question) -> Json:
    if not (report := question.result):
        return {"error": "Timed out with no reply. The agent has your message, but a later reply will not reach you."}
    if report.status is ReportStatus.CANCELLED:
        return {"error": "Its run was cancelled, or it was deleted."}
    reply = {"reply": clipped(report.text, RETURN_CHARS)} if report.text or not report.error else {}
    return reply | ({"error": report.error} if report.error else {})


class AskAgent(_Letter):
    """Send a message to another agent, and wait for its reply."""

    name = "send_message_to_agent_and_wait_for_reply"
    other_agent_id: str

    async def recipients(self, scope: EditScope) -> list[Recipient]:
        return await _the_one(scope, self.other_agent_id)

    @classmethod
    def result(cls, asked: Sequence[Question]) -> Result:
        answer = _answer(asked[0])
        if "error" in answer:
            return failure("\nIt said: ".join(filter(None, [answer["error"], answer.get("reply")])))
        return Result(answer["reply"] or "The agent ended its turn without saying anything.")


class AskTaggedAgents(_Letter):
    """Send a message to every other agent that has certain tags, and wait for all their replies."""

    name = "send_message_to_agents_matching_tags"
    match_all: list[str] = Field(default_factory=list, description="Tags that an agent must all have.")
    match_some: list[str] = Field(default_factory=list, description="If any are given, it must have one of these.")

    async def recipients(self, scope: EditScope) -> list[Recipient]:
        if not self.match_all and not self.match_some:
            raise BadArguments("Not sent: give at least one tag, in match_all or match_some.")
        over_budget = scope.settings.mail_messages + 1
        if not (found := await mail.with_tags(scope.conn, scope.agent, self.match_all, self.match_some, over_budget)):
            raise NotFound("Not sent: no other agent has those tags.")
        return found

    @classmethod
    def result(cls, asked: Sequence[Question]) -> Result:
        return Result([{"agent_id": each.key, "name": each.recipient_name, **_answer(each)} for each in asked])


class TellCustomer(Edit):
    """Show a message to the customer. They see nothing else of a turn that a service, schedule or agent began."""

    name = TELL_CUSTOMER
    text: Said

    async def apply(self, scope: EditScope) -> Result:
        if not scope.run or (scope.conversation and scope.conversation.side):
            raise BadArguments("Not shown: the customer does not read here.")
        return Result("Shown to the customer.", for_customer=self.text)


class ScheduleWakeup(Edit):
    """Have a note to yourself start a new turn later. Give either a time or a delay."""

    name = SCHEDULE_WAKEUP
    message: Said = Field(description="What you will need to know then.")
    time: str = Field("", description="YYYY-MM-DDTHH:MM, in your time zone.")
    delay_seconds: float = Field(0, ge=0, le=TEN_YEARS)

    async def apply(self, scope: EditScope) -> str:
        agent, due_at = scope.agent, self._due_at(scope)
        note = Message(role=Role.SYSTEM, parts=[Text(text=self.message)], name="your own wake-up note")
        asked = scope.run.options if scope.run else RunOptions()  # A reminder is for whoever asked for it.
        schedule = Schedule(
            tenant_id=agent.tenant_id,
            agent_id=agent.id,
            conversation_id=scope.conversation.id if scope.conversation else agent.id,
            messages=[note],
            options=RunOptions(audience=asked.audience, background=True).caused_by(asked),
            due_at=due_at,
            by_agent=True,
        )
        await schedules.add(scope.conn, schedule)
        return f"You will be woken on {rendering.local_time(due_at, agent.timezone)}."

    def _due_at(self, scope: EditScope) -> datetime:
        moment, least = parse_moment(self.time, scope.agent.timezone), scope.settings.least_wakeup_seconds
        if bool(moment) == bool(self.delay_seconds):
            raise BadArguments("Give either `time` or `delay_seconds`.")
        if ((moment - now()).total_seconds() if moment else self.delay_seconds) < least:
            clock = rendering.local_time(now(), scope.agent.timezone)
            raise Invalid(f"A wake-up must be at least {least:g} seconds away. It is now {clock}.")
        return moment or now() + timedelta(seconds=self.delay_seconds)
