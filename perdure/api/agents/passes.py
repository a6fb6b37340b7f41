"""Shows what a pass over a transcript has read and written."""

from datetime import datetime

from pydantic import BaseModel, Field

from perdure.domain.runs.messages import ToolResult
from perdure.domain.runs.runs import Run, RunStatus
from perdure.domain.tools.tools import Trait
from perdure.memory import blocks
from perdure.store.db.database import Connection
from perdure.store.runs import messages
from perdure.tools.builtin.registry import has_trait


class BlockChange(BaseModel):
    block_id: str
    label: str
    version: int
    diff: str


class Write(BaseModel):
    tool: str
    arguments: str
    ok: bool
    result: str


class Pass(BaseModel):
    id: str = Field(description="That of its run.")
    status: RunStatus
    error: str | None
    conversation_id: str
    message_ids: list[str] = Field(description="What it read.")
    blocks: list[BlockChange]
    writes: list[Write] = Field(description="To blocks, facts and archival memory, the refused ones too.")
    created_at: datetime


async def shown_pass(conn: Connection, run: Run) -> Pass:
    assert run.options.reflection
    written = await messages.of_run(conn, run.id)
    arguments = {call.id: call.arguments for message in written for call in message.calls}
    results = [part for message in written for part in message.parts if isinstance(part, ToolResult)]
    revisions = await blocks.revisions_in(conn, [message.step_id for message in written if message.step_id])
    return Pass(
        **run.model_dump(include={"id", "status"}),
        error=run.failure.message if run.failure else None,
        conversation_id=run.options.reflection.conversation_id,
        message_ids=[each for each in written[0].cites if each.startswith("message-")] if written else [],
        blocks=[BlockChange(**dict(each), diff=await blocks.diff(conn, each)) for each in revisions],
        writes=[
            Write(tool=r.tool, arguments=arguments.get(r.call_id, "{}"), ok=r.ok, result=r.text)
            for r in results
            if has_trait(r.tool, Trait.WRITES_MEMORY) or not r.ok
        ],
        created_at=run.created_at,
    )
