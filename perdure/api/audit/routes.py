"""Routes that read the audit log."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated

from fastapi import Query
from fastapi.responses import StreamingResponse
from pydantic import Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.shapes import Name, PageQuery, Period
from perdure.domain.base import now
from perdure.domain.paging import Page
from perdure.store.agents import audit
from perdure.store.agents.audit import Entry, Filter, Outcome

routes = routing.router("audit")
_EXPORTED_AT_ONCE = 1000


class AuditFilter(Period):
    actor: str | None = Field(None, max_length=300, description="A key's id, `oidc:<subject>`, `signal` and so on.")
    action: Name | None = Field(None, description="Any part of it, such as `DELETE`, `/export` or `verdict`.")
    agent_id: Name | None = Field(None, description="It may have been deleted.")
    about: Name | None = Field(None, description="Any other id, or `template:<name>`.")
    outcome: Outcome | None = None

    def wanted(self) -> Filter:
        about = [each for each in (self.agent_id, self.about) if each]
        return Filter(**self.given("actor", "action", "outcome", "since", "until"), about=about)


class AuditQuery(AuditFilter, PageQuery):
    pass


@routes.get("/audit")
@routes.get("/audit/", include_in_schema=False)
async def list_audit_entries(caller: Caller, query: Annotated[AuditQuery, Query()]) -> list[Entry]:
    """Who did what, newest first."""
    async with caller.database.connection() as conn:
        return await audit.search(conn, caller.tenant_id, query.wanted(), query.page(caller.tenant_id, "desc"))


@routes.get("/audit/export", response_class=StreamingResponse, responses={200: {"content": {"application/jsonl": {}}}})
async def export_audit_log(caller: Caller, query: Annotated[AuditFilter, Query()]) -> StreamingResponse:
    """All the entries that match, oldest first, with one JSON object on each line."""
    wanted = query.wanted().but(until=query.until or now())

    async def lines() -> AsyncIterator[str]:
        page = Page(_EXPORTED_AT_ONCE, ascending=True, tenant_id=caller.tenant_id)
        while True:
            async with caller.database.connection() as conn:
                entries = await audit.search(conn, caller.tenant_id, wanted, page)
            if not entries:
                return
            yield "".join(f"{entry.model_dump_json()}\n" for entry in entries)
            page = replace(page, after=entries[-1].id)

    return StreamingResponse(lines(), media_type="application/jsonl")
