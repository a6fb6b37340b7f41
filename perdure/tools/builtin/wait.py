"""The tool with which an agent lets time pass."""

from collections.abc import Sequence
from datetime import timedelta

from pydantic import Field

from perdure.domain.base import now
from perdure.domain.ids import new_id
from perdure.domain.runs.waits import Question, WaitKind, place_of
from perdure.domain.tools.tools import LONGEST_WAIT_SECONDS, WAIT
from perdure.store.runs import waits
from perdure.tools.builtin.base import Ask, EditScope
from perdure.tools.results import Result


class Wait(Ask):
    """Wait for some time, at no cost. It ends early when a message comes, or the result of a call that was still
    running.
    """

    name = WAIT
    ends_at_news = True
    seconds: float = Field(gt=0, le=LONGEST_WAIT_SECONDS)

    async def send(self, scope: EditScope, call_key: str) -> None:
        assert scope.run, "only a run can wait"
        sleep = Question(
            id=new_id("question"),
            **place_of(scope.run),
            kind=WaitKind.SLEEP,
            call_key=call_key,
            key=self.name,
            recipient_name="the clock",
            due_at=now() + timedelta(seconds=self.seconds),
        )
        await waits.add(scope.conn, [sleep])

    @classmethod
    def result(cls, asked: Sequence[Question]) -> Result:
        seconds = (now() - asked[0].created_at).total_seconds()
        why = "" if asked[0].resolved_at else " It ended early, because of the message that follows."
        return Result(f"You have waited for {seconds:,.0f} seconds.{why}")
