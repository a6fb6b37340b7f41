"""Routes that apply templates, roll their versions out and back, and compare them."""

from typing import Annotated

from fastapi import Query

from perdure.api import routing
from perdure.api.agents.agent_definitions import definition_of
from perdure.api.dependencies import Caller, Scope
from perdure.api.runs.standing import shown_wait
from perdure.api.shapes import MAX_INT, AgentId, Input, Period
from perdure.api.templates import template_checks
from perdure.api.templates.shapes import (
    Applied,
    Checked,
    NameInPath,
    PromoteRequest,
    RollbackRequest,
    TemplatePut,
    TemplateResponse,
    VersionFigures,
    VersionResponse,
)
from perdure.domain.base import Json
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.templates import Template, Version
from perdure.store.agents import templates
from perdure.store.db.database import Connection
from perdure.store.runs import attention, holds, usage
from perdure.store.runs.usage import Totals, UsageFilter

routes = routing.router("templates")
_ONE = "/templates/{name}"


@routes.put(_ONE)
async def apply_template(caller: Caller, name: NameInPath, body: TemplatePut) -> Applied:
    """Makes a version, unless `agent` is unchanged, and rolls it out. Each agent takes it up with its next run."""
    definition = await template_checks.checked(caller, body.agent, [])
    async with caller.database.transaction() as conn:
        await templates.lock_name(conn, caller.tenant_id, name)
        old = await templates.find(conn, caller.tenant_id, name)
        known = old and await _same_version(conn, old, body)
        number = known or (old.latest + 1 if old else 1)
        if old:
            template_checks.compared((await _current(conn, old)).definition, definition)
        first = Template(tenant_id=caller.tenant_id, name=name, version=1, latest=1)
        await templates.save(conn, template := (old or first).rolled_out(number, body.rollout))
        if not known:
            await templates.add_version(
                conn, template, Version(number=number, source=body.source(), definition=definition)
            )
        await holds.release_budgets(conn, caller.tenant_id, name)  # Its budget may be higher now.
    return Applied(name=name, version=number)


@routes.post(_ONE + "/check")
async def check_template(caller: Caller, name: NameInPath, body: TemplatePut) -> Checked:
    """Refuses what PUT would refuse, or else says what it would do. It changes nothing."""
    definition = await template_checks.checked(caller, body.agent, notes := list[str]())
    async with caller.database.connection() as conn:
        old = await templates.find(conn, caller.tenant_id, name)
        known, current = (await _same_version(conn, old, body), await _current(conn, old)) if old else (None, None)
    if current:
        notes += template_checks.compared(current.definition, definition)
    elif body.rollout < 1:
        notes.append("A first version has no other to stand beside, so all agents get it.")
    return Checked(
        name=name,
        version=known or (old.latest + 1 if old else 1),
        is_new=not known,
        agent=body.source(),
        current=current and VersionResponse.of(current),
        notes=notes,
    )


async def _current(conn: Connection, template: Template) -> Version:
    return await templates.version(conn, template.tenant_id, template.name, template.version)


async def _same_version(conn: Connection, template: Template, body: TemplatePut) -> int | None:
    for number in dict.fromkeys(filter(None, [template.canary, template.version, template.latest])):
        if (await templates.version(conn, template.tenant_id, template.name, number)).source == body.source():
            return number
    return None


@routes.post(_ONE + "/promote")
async def promote_canary(caller: Caller, name: NameInPath, body: PromoteRequest | None = None) -> Applied:
    """Gives the canary's version to another share of the agents: by default, to all."""
    async with caller.database.transaction() as conn:
        template = await _locked(conn, caller, name)
        if not template.canary:
            raise Conflict(f"The template {name} has no canary. All its agents are on version {template.version}.")
        await templates.save(conn, template.rolled_out(template.canary, body.rollout if body else 1))
        await holds.release_budgets(conn, caller.tenant_id, name)
    return Applied(name=name, version=template.canary)


@routes.post(_ONE + "/rollback")
async def roll_back_template(caller: Caller, name: NameInPath, body: RollbackRequest | None = None) -> Applied:
    """Puts all agents on a version that exists."""
    async with caller.database.transaction() as conn:
        template = await _locked(conn, caller, name)
        number = (body and body.version) or (
            template.version if template.canary else next(reversed(template.earlier), None)
        )
        if not number:
            raise Invalid(f"All agents of {name} have had no version before {template.version}. Name one.")
        version = await templates.version(conn, caller.tenant_id, name, number)
        if number != template.version:  # Its tools may be gone. Ending a canary must work whatever else is wrong.
            await template_checks.try_out(conn, caller, version.definition)
        await templates.save(conn, template.rolled_out(number, 1))
        await holds.release_budgets(conn, caller.tenant_id, name)
    return Applied(name=name, version=number)


@routes.post(_ONE + "/pause")
async def pause_template(caller: Caller, name: NameInPath, _: Input | None = None) -> TemplateResponse:
    """Pauses all of its agents, and any that join it, in one write."""
    return await _set_paused(caller, name, paused=True)


@routes.post(_ONE + "/resume")
async def resume_template(caller: Caller, name: NameInPath, _: Input | None = None) -> TemplateResponse:
    """An agent that was paused by itself stays so."""
    return await _set_paused(caller, name, paused=False)


async def _set_paused(scope: Scope, name: str, *, paused: bool) -> TemplateResponse:
    async with scope.database.transaction() as conn:
        await holds.pause_template(conn, scope.tenant_id, name, paused=paused)
    return await retrieve_template(scope, name)


async def _locked(conn: Connection, scope: Scope, name: str) -> Template:
    await templates.lock_name(conn, scope.tenant_id, name)
    return await templates.get(conn, scope.tenant_id, name)


@routes.get("/templates/")
async def list_templates(caller: Caller) -> list[TemplateResponse]:
    async with caller.database.connection() as conn:
        return await _shown(conn, caller, await templates.of_tenant(conn, caller.tenant_id))


@routes.get(_ONE)
async def retrieve_template(caller: Caller, name: NameInPath) -> TemplateResponse:
    async with caller.database.connection() as conn:
        return (await _shown(conn, caller, [await templates.get(conn, caller.tenant_id, name)]))[0]


async def _shown(conn: Connection, scope: Scope, found: list[Template]) -> list[TemplateResponse]:
    counts = await templates.agent_counts(conn, scope.tenant_id, [each.name for each in found])
    paused = await holds.paused_templates(conn, scope.tenant_id)
    return [
        TemplateResponse(
            **dict(each),
            rollout=each.share if each.canary else 1,
            agents=counts.get(each.name, 0),
            paused=each.name in paused,
        )
        for each in found
    ]


@routes.get(_ONE + "/versions")
async def list_template_versions(
    caller: Caller,
    name: NameInPath,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    before: Annotated[int | None, Query(ge=1, le=MAX_INT, description="Only lower numbers.")] = None,
) -> list[VersionResponse]:
    """Newest first."""
    async with caller.database.connection() as conn:
        found = await templates.versions(conn, await templates.get(conn, caller.tenant_id, name), limit, before)
    return [*map(VersionResponse.of, found)]


@routes.get(_ONE + "/comparison")
async def compare_versions(
    caller: Caller, name: NameInPath, period: Annotated[Period, Query()]
) -> list[VersionFigures]:
    """Sums for each version that has run. With a canary: for it and the rest, by default since it began."""
    async with caller.database.large_transaction(caller.tenant_id) as conn:
        template = await templates.get(conn, caller.tenant_id, name)
        since = period.since or (template.changed_at if template.canary else None)
        wanted = UsageFilter(since=since, until=period.until, template=name)
        found = await usage.report(conn, caller.tenant_id, wanted, "template_version", caller.prices.own_cost)
        held = await attention.waits_by_version(conn, caller.tenant_id, name)
    have_run = sorted({*(number for _, number in found if isinstance(number, int)), *held})
    versions = [template.version, template.canary] if template.canary else have_run
    return [
        VersionFigures(
            **vars(found.get((name, version), Totals())),
            version=version,
            waiting_runs=sum(row.total for row in held.get(version, ())),
            waiting_for=[shown_wait(row).description for row in held.get(version, ())],
        )
        for version in versions
    ]


@routes.delete(_ONE)
async def delete_template(caller: Caller, name: NameInPath) -> dict[str, str]:
    """Refused while any agent is on it."""
    async with caller.database.transaction() as conn:
        await templates.lock_name(conn, caller.tenant_id, name)
        await templates.remove(conn, caller.tenant_id, name)
    return {"message": f"The template {name} was deleted."}


@routes.get("/agents/{agent_id}/definition")
async def retrieve_agent_definition(caller: Caller, agent_id: AgentId) -> Json:
    """An agent's settings, as the `agent` of a template. A block that it can write has its first value."""
    agent = await caller.agent((await caller.agent(agent_id)).memory_id)
    async with caller.database.snapshot() as conn:
        return await definition_of(conn, agent)
