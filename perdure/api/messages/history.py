"""Pages of messages."""

from dataclasses import replace

from perdure.api.messages.shapes import LettaMessage, View, show
from perdure.api.shapes import Period
from perdure.domain.paging import Page
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run
from perdure.store.db.database import Connection
from perdure.store.runs import messages, runs

_LEAST_BATCH = 50


async def page_of_messages(
    conn: Connection,
    page: Page,
    view: View,
    *,
    instructions: str = "",
    errors: bool = False,
    period: Period | None = None,
    audience: Audience | None = None,
    **owners: str,
) -> list[LettaMessage]:
    """Lists messages in Letta's shapes.

    `limit` counts ids, so a page never ends among messages that share one.

    Clients stop at an empty page, so this reads on past stored messages that the view hides.
    """
    view = view.model_copy(update={"include_compaction_messages": True})
    batch, backwards = replace(page, limit=max(page.limit, _LEAST_BATCH)), bool(page.before)
    since, until = (period.since, period.until) if period else (None, None)
    visible: list[list[LettaMessage]] = []
    while len(visible) < page.limit and (
        groups := await messages.page_of_groups(conn, batch, since, until, audience, **owners)
    ):
        nearest_first = groups[::-1] if backwards else groups
        visible += filter(
            None, (show(group, view, instructions=instructions, errors=errors) for group in nearest_first)
        )
        farthest = nearest_first[-1][0].id
        batch = replace(batch, before=farthest) if backwards else replace(batch, after=farthest)
    visible = visible[: page.limit]
    ordered = visible[::-1] if backwards else visible
    return [item for items in ordered for item in (items if page.ascending else items[::-1])]


async def queued_input(conn: Connection, run: Run, view: View) -> list[LettaMessage]:
    """Without the links to its files, which work once it is in the conversation."""
    sent = [message.but(run_id=run.id) for message in await runs.input_of(conn, run.id) if message.role.is_input]
    return [item.model_copy(update={"files": None}) for message in sent for item in show([message], view)]
