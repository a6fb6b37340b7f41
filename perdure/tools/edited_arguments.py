"""Checks the arguments that an approver gives a call in place of the model's."""

from collections.abc import Sequence

from perdure.domain.errors import BadArguments, Invalid
from perdure.domain.runs.messages import Decision
from perdure.domain.tools.tools import ADDED_ARGUMENTS
from perdure.store.agents import tools
from perdure.store.db.database import Database
from perdure.store.runs import approvals, messages, runs
from perdure.tools.builtin.registry import BUILTINS
from perdure.tools.toolbox import checked_arguments


async def check(
    database: Database, conversation_id: str, decisions: Sequence[Decision], request_id: str | None = None
) -> None:
    """Raises Invalid, so that the call goes on waiting. Call it before the transaction that decides."""
    for decision in decisions:
        if (edited := decision.arguments) is None:
            continue
        async with database.connection() as conn:
            asked = await approvals.about_call(conn, conversation_id, decision.call_id, request_id)
            plan = (await runs.get(conn, asked.tenant_id, asked.run_id)).plan
            found = await tools.pinned(conn, [pin for pin in plan.tools if pin.name == asked.tool] if plan else [])
            fixed = (await messages.get(conn, asked.agent_id, asked.message_id)).call_at(asked.call_index).prefilled
        if changed := [name for name, value in (fixed or {}).items() if edited.get(name, value) != value]:
            raise Invalid(f"`arguments`: a rule of the agent sets `{changed[0]}`, so it cannot be changed.")
        for tool in found:
            is_closed = tool.parameters["properties"] and not tool.parameters.get("additionalProperties")
            if is_closed and (unknown := set(edited) - {*tool.parameters["properties"], *ADDED_ARGUMENTS}):
                raise Invalid(f"`arguments`: {tool.name} has no `{min(unknown)}`.")
            try:
                await checked_arguments(tool, arguments := edited | (fixed or {}))
                if tool.kind.built_in:
                    BUILTINS[tool.name].parse(arguments)
            except BadArguments as error:
                raise Invalid(f"`arguments`: {error}") from None
