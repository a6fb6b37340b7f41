"""The tool that hands a side task to a fresh window."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import Field

from perdure.domain.errors import Invalid, NotFound
from perdure.domain.runs.attachments import MAX_BYTES, MAX_FILES
from perdure.domain.runs.messages import File, Message, Role, Text
from perdure.domain.runs.reports import ReportStatus
from perdure.domain.runs.waits import Question
from perdure.domain.tools.tools import DELEGATE, RETURN_CHARS, clipped
from perdure.memory.context import prompt_texts, rendering
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, messages, tasks
from perdure.tools.builtin.base import Ask, EditScope
from perdure.tools.results import Result, failure


class Delegate(Ask):
    """Have a helper do a side task that needs much reading, and get only its answer. It has your memory and most of
    your tools, but does not see this conversation. Several calls in one reply run at the same time.
    """

    name = DELEGATE
    task: str = Field(pattern=r"\S", description="All that it needs to know, and what it should answer with.")

    async def send(self, scope: EditScope, call_key: str) -> None:
        run, conversation, most = scope.run, scope.conversation, scope.settings.task_depth
        assert run, "only a run can wait"
        assert run.plan
        assert conversation
        if (depth := (conversation.side.depth if conversation.side else 0) + 1) > most:
            raise Invalid(f"Not started: tasks can be nested {most} deep. Do it yourself.")
        plan = run.plan.for_a_task(conversation.state, scope.allowed, may_delegate=depth < most)
        said = [rendering.notice(prompt_texts.TASK), Message(role=Role.USER, parts=[Text(text=self.task)], name="task")]
        await tasks.start(scope.conn, scope.agent, run, depth, call_key, plan, said, scope.settings)

    @classmethod
    def result(cls, asked: Sequence[Question]) -> Result:
        if not (report := asked[0].result):
            return failure("The task took too long, and was stopped.")
        if report.status is ReportStatus.CANCELLED:
            return failure("The task was cancelled.")
        answer = clipped(report.text, RETURN_CHARS)
        if report.error:
            return failure("\nIt said: ".join(filter(None, [report.error, answer])))
        return Result(answer or "The task ended without an answer.")

    @classmethod
    async def files(cls, conn: Connection, asked: Sequence[Question]) -> list[tuple[File, str]]:
        """The newest of each name that the task's tools made, as far as one message holds them."""
        found: dict[str, tuple[File, str]] = {}
        with suppress(NotFound):
            own = await conversations.get(conn, asked[0].key)
            for message in await messages.latest_with_files(conn, own, MAX_FILES, MAX_BYTES):
                for file, data in zip(message.files, message.file_data or (), strict=False):
                    if len(found) < MAX_FILES and sum(f.size for f, _ in found.values()) + file.size <= MAX_BYTES:
                        found.setdefault(file.name, (file, data))
        return [*found.values()]
