"""Facts with a lifespan. Claims are kept, and each write derives the facts that it can change from them again."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from operator import itemgetter
from zoneinfo import ZoneInfo

from sqlalchemy import ARRAY, Text, delete, func, literal, or_, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import now
from perdure.domain.errors import NotFound
from perdure.domain.ids import digest
from perdure.domain.memory.facts import Declared, Fact, FactClaim, Statement, predicate_key, timeline
from perdure.domain.paging import Page
from perdure.domain.text import canonical, to_json_text
from perdure.memory.index.terms import terms_of
from perdure.store.db.database import AnyRow, Connection, columns, load
from perdure.store.db.paging import Condition, fetch_page
from perdure.store.db.schema import claims, fact_ledgers, facts, many_valued, single_valued

STAMP = "facts"  # Stands for all of an agent's facts, among the ids of its blocks.

_FACTS = select(*columns(facts, Fact))
_DECLARATIONS = {Declared.ONE: single_valued, Declared.MANY: many_valued}


@dataclass(frozen=True)
class Change:
    """What one write did to an agent's facts."""

    fact: Fact  # The one that the write was about, as it stands.
    closed: list[Fact]  # Others that held until this write.
    is_new: bool
    version: int


@dataclass(frozen=True)
class _Reach:
    """What one claim can change of its topic: nothing that ended before `since` and, with a `value`, no other."""

    since: datetime
    value: str | None

    def covers(self, statement: Statement) -> bool:
        return self.value in (None, _value(statement))


def _value(statement: Statement) -> str:
    return digest(canonical(statement.object))[:32]


def _topic(subject: str, predicate: str) -> str:
    return digest(canonical(subject), predicate_key(predicate))[:32]


def valid_at(moment: datetime) -> Condition:
    return (facts.c.valid_from <= moment) & or_(facts.c.valid_to.is_(None), facts.c.valid_to > moment)


async def _next_version(conn: Connection, agent_id: str) -> int:
    """Raises the version of an agent's facts, which also makes its writers take turns."""
    row = insert(fact_ledgers).values(agent_id=agent_id, version=1)
    bumped = row.on_conflict_do_update(index_elements=["agent_id"], set_={"version": fact_ledgers.c.version + 1})
    return int((await conn.execute(bumped.returning(fact_ledgers.c.version))).scalar_one())


async def record(conn: Connection, agent_id: str, claim: FactClaim, *, many: bool = False) -> Change:
    """Stores a claim, and derives the facts again. `many` declares the predicate many-valued."""
    version, topic = await _next_version(conn, agent_id), _topic(claim.subject, claim.predicate)
    if many:
        await _declare(conn, agent_id, claim.predicate, Declared.MANY, version)
    reach = await _reach(conn, agent_id, claim, ends_others=claim.replaces is not False)
    before = {fact.id: fact for fact in await _stored(conn, agent_id, topic, reach)}
    await _add(conn, agent_id, claim)
    derived = await _derive(conn, agent_id, topic, version, reach)
    own = derived[claim.id]
    shortened = [
        f
        for f in {f.id: f for f in derived.values()}.values()
        if f.id != own.id and f.id in before and f.valid_to and f.valid_to != before[f.id].valid_to
    ]
    return Change(own, shortened, own.id not in before, version)


async def retract(
    conn: Connection,
    agent_id: str,
    fact: Fact,
    at: datetime,
    message_id: str | None = None,
    said_at: datetime | None = None,
) -> Change:
    """Ends a fact.

    It overrides what restated the fact between `at` and `said_at`, which would otherwise begin it anew.
    """
    version, topic = await _next_version(conn, agent_id), _topic(fact.subject, fact.predicate)
    reach = await _reach(conn, agent_id, fact, ends_others=False)
    own = [key for key, each in (await _derive(conn, agent_id, topic, version, reach)).items() if each.id == fact.id]
    restated = update(claims).where(claims.c.id.in_(own), claims.c.valid_from.between(at, said_at or now()))
    moved = await conn.scalars(restated.values(valid_from=fact.valid_from).returning(claims.c.replaces))
    if any(replaces is not False for replaces in moved):
        reach = _Reach(reach.since, None)
    await _add(conn, agent_id, _retraction(fact, max(at, fact.valid_from)).but(message_id=message_id))
    if not (closed := (await _derive(conn, agent_id, topic, version, reach)).get(fact.id)):
        raise NotFound(f"Fact {fact.id} was not found.")
    return Change(closed, [], False, version)


def _retraction(fact: Fact, at: datetime) -> FactClaim:
    triple = fact.model_dump(include={"subject", "predicate", "object"})
    return FactClaim(**triple, valid_from=at, retracts=True, replaces=False)


async def remove(conn: Connection, agent_id: str, fact_id: str) -> list[str]:
    """Returns the ids that it may have been shown under. What it had closed stays closed."""
    version = await _next_version(conn, agent_id)
    fact = await get(conn, agent_id, fact_id)
    topic = _topic(fact.subject, fact.predicate)
    derived = await _derive(conn, agent_id, topic, version)
    ids = [claim_id for claim_id, each in derived.items() if each.id == fact.id]
    others = {each.id: each for each in derived.values() if each.id != fact.id}.values()
    key = canonical(fact.object)
    alike = [each for each in others if canonical(each.object) == key]
    retractions = [
        c.id
        for c in await _claims(conn, agent_id, topic, None)
        if c.retracts and canonical(c.object) == key and all(each.valid_to != c.valid_from for each in alike)
    ]
    removed = delete(claims).where(claims.c.id.in_([*ids, *retractions])).returning(claims.c.valid_from)
    moments = set(await conn.scalars(removed))
    resumed = {(canonical(each.object), each.valid_from) for each in others if each.valid_to != each.valid_from}
    for earlier in others:
        ended = earlier.valid_to
        if ended and ended in moments and (canonical(earlier.object), ended) not in resumed:
            await _add(conn, agent_id, _retraction(earlier, ended))
    await _derive(conn, agent_id, topic, version)
    return ids


async def remove_before(conn: Connection, agent_id: str, before: datetime, limit: int) -> list[str]:
    """Removes some of the claims that were made before a time, and returns their ids. A fact restated since stays."""
    old = select(claims.c.id).where(claims.c.agent_id == agent_id, claims.c.created_at < before).limit(limit)
    if not (ids := list(await conn.scalars(old))):
        return []
    version = await _next_version(conn, agent_id)
    removed = delete(claims).where(claims.c.id.in_(ids)).returning(claims.c.topic, claims.c.predicate_key)
    for topic in dict(gone := {(topic, key) for topic, key in await conn.execute(removed)}):
        left = await _claims(conn, agent_id, topic, None)
        asserted = {canonical(claim.object) for claim in left if not claim.retracts}
        orphans = [claim.id for claim in left if canonical(claim.object) not in asserted]  # They quote what they end.
        await conn.execute(delete(claims).where(claims.c.id.in_(orphans)))
        await _derive(conn, agent_id, topic, version)
    in_use = select(claims.c.predicate_key).filter_by(agent_id=agent_id)
    for table in _DECLARATIONS.values():
        unused = (table.c.predicate_key.in_({key for _, key in gone}), table.c.predicate_key.not_in(in_use))
        await conn.execute(delete(table).filter_by(agent_id=agent_id).where(*unused))
    return ids


async def take_back(
    conn: Connection, agent_id: str, message_ids: Sequence[str], since: datetime, until: datetime
) -> list[FactClaim]:
    """Removes what was claimed on those messages in that time. Returns those that stay, since others follow them."""
    own = select(*columns(claims, FactClaim)).filter_by(agent_id=agent_id)
    own = own.where(claims.c.message_id.in_(message_ids), claims.c.created_at.between(since, until))
    if not (made := [load(FactClaim, row) for row in await conn.execute(own)]):
        return []
    version, staying = await _next_version(conn, agent_id), []
    for topic in {_topic(claim.subject, claim.predicate) for claim in made}:
        in_order = sorted((await _claims(conn, agent_id, topic, None)).items(), key=itemgetter(1), reverse=True)
        last = [claim for claim, _ in takewhile(lambda pair: pair[0] in made, in_order)]
        staying += [claim for claim, _ in in_order[len(last) :] if claim in made]
        await conn.execute(delete(claims).where(claims.c.id.in_([claim.id for claim in last])))
        await _derive(conn, agent_id, topic, version)
    return staying


async def restore(
    conn: Connection, agent_id: str, arrivals: Sequence[FactClaim], many: Sequence[str], single: Sequence[str]
) -> None:
    """Stores the claims of an imported agent, which must have none yet."""
    if not (arrivals or many or single):
        return
    version = await _next_version(conn, agent_id)
    for predicate in many:
        await _declare(conn, agent_id, predicate, Declared.MANY, version)
    for predicate in single:
        await _declare(conn, agent_id, predicate, Declared.ONE, version)
    for claim in arrivals:
        await _add(conn, agent_id, claim)
    for topic in dict.fromkeys(_topic(claim.subject, claim.predicate) for claim in arrivals):
        await _derive(conn, agent_id, topic, version)


async def declare(conn: Connection, agent_id: str, predicate: str, declared: Declared) -> None:
    await _declare(conn, agent_id, predicate, declared, await _next_version(conn, agent_id))


async def _declare(conn: Connection, agent_id: str, predicate: str, declared: Declared, version: int) -> None:
    """Applies to the past too, as if it had always been declared."""
    if await _declaration(conn, agent_id, predicate) is declared:
        return
    row = {"agent_id": agent_id, "predicate_key": predicate_key(predicate)}
    for table in _DECLARATIONS.values():
        await conn.execute(delete(table).filter_by(**row))
    await conn.execute(insert(_DECLARATIONS[declared]).values(row))
    for topic in await conn.scalars(select(claims.c.topic).filter_by(**row).distinct()):
        await _derive(conn, agent_id, topic, version)


async def predicates_declared(conn: Connection, agent_id: str, declared: Declared) -> list[str]:
    key = _DECLARATIONS[declared].c.predicate_key
    return list(await conn.scalars(select(key).filter_by(agent_id=agent_id).order_by(key)))


async def _add(conn: Connection, agent_id: str, claim: FactClaim) -> None:
    keys = {"topic": _topic(claim.subject, claim.predicate), "predicate_key": predicate_key(claim.predicate)}
    await conn.execute(insert(claims), {**dict(claim), "agent_id": agent_id, **keys})


async def _declaration(conn: Connection, agent_id: str, predicate: str) -> Declared:
    row = {"agent_id": agent_id, "predicate_key": predicate_key(predicate)}
    both = select(select(single_valued).filter_by(**row).exists(), select(many_valued).filter_by(**row).exists())
    is_single, is_many = (await conn.execute(both)).one()
    if is_single:
        return Declared.ONE
    return Declared.MANY if is_many else Declared.NOTHING


async def _reach(conn: Connection, agent_id: str, statement: Statement, *, ends_others: bool) -> _Reach:
    if ends_others or await _declaration(conn, agent_id, statement.predicate) is Declared.ONE:
        return _Reach(statement.valid_from, None)
    return _Reach(statement.valid_from, _value(statement))


async def _claims(conn: Connection, agent_id: str, topic: str, reach: _Reach | None) -> dict[FactClaim, int]:
    """Each claim, with its place in the order of arrival."""
    query = select(*columns(claims, FactClaim), claims.c.ordinal).filter_by(agent_id=agent_id, topic=topic)
    rows = await conn.execute(query.where(claims.c.valid_from >= reach.since) if reach else query)
    return {load(FactClaim, row): row.ordinal for row in rows}


async def _stored(conn: Connection, agent_id: str, topic: str, reach: _Reach | None) -> dict[Fact, AnyRow]:
    query = _FACTS.add_columns(facts.c.slot, facts.c.ordinal).filter_by(agent_id=agent_id, topic=topic)
    if reach:
        query = query.where(facts.c.valid_to.is_(None) | (facts.c.valid_to >= reach.since))
    if reach and reach.value:
        query = query.where(facts.c.slot.in_([reach.value, ""]))
    found = {load(Fact, row): row for row in await conn.execute(query)}
    return {fact: row for fact, row in found.items() if not reach or reach.covers(fact)}


async def _derive(
    conn: Connection, agent_id: str, topic: str, version: int, reach: _Reach | None = None
) -> dict[str, Fact]:
    """Returns each asserting claim's fact. With a `reach`, the fact that held until then stands for its past."""
    later, rows = await _claims(conn, agent_id, topic, reach), await _stored(conn, agent_id, topic, reach)
    held = {
        FactClaim(**dict(fact), replaces=False): row.ordinal
        for fact, row in rows.items()
        if reach and fact.valid_from < reach.since
    }
    is_renamed = {claim.id for claim in held} & {claim.id for claim in later}  # After a claim that may leave it.
    needs_the_past = any(claim.replaces is None and not claim.retracts for claim in later)
    if held and (is_renamed or needs_the_past):
        return await _derive(conn, agent_id, topic, version)
    arrivals = [claim for claim, _ in sorted((held | later).items(), key=itemgetter(1))]
    declared = await _declaration(conn, agent_id, arrivals[0].predicate) if arrivals else Declared.NOTHING
    in_reach = [spell for spell in timeline(arrivals, declared) if not reach or reach.covers(spell.claims[0])]
    spells = [(spell, spell.fact(arrivals)) for spell in in_reach]
    slotted = {fact: "" if declared is Declared.ONE else _value(fact) for _, fact in spells}
    stored = {fact: row.slot for fact, row in rows.items()}
    await conn.execute(
        delete(facts).where(facts.c.id.in_([f.id for f, slot in stored.items() if slotted.get(f) != slot]))
    )
    for fact, slot in slotted.items():
        if stored.get(fact) != slot:
            terms = [*terms_of(f"{fact.subject} {fact.predicate} {fact.object}")]
            ordinal = select(claims.c.ordinal).filter_by(id=fact.id).scalar_subquery()
            await conn.execute(
                insert(facts).values(
                    **dict(fact),
                    agent_id=agent_id,
                    topic=topic,
                    slot=slot,
                    terms=terms,
                    version=version,
                    ordinal=ordinal,
                )
            )
    return {claim.id: fact for spell, fact in spells for claim in spell.claims}


async def get(conn: Connection, agent_id: str, fact_id: str) -> Fact:
    if row := (await conn.execute(_FACTS.filter_by(agent_id=agent_id, id=fact_id))).first():
        return load(Fact, row)
    raise NotFound(f"Fact {fact_id} was not found.")


async def unended(conn: Connection, agent_id: str, subject: str, predicate: str) -> list[Fact]:
    query = _FACTS.filter_by(agent_id=agent_id, topic=_topic(subject, predicate))
    lasting = facts.c.valid_to.is_(None) | ((facts.c.valid_to > now()) & (facts.c.valid_to > facts.c.valid_from))
    return [load(Fact, row) for row in await conn.execute(query.where(lasting).order_by(facts.c.ordinal))]


async def alongside(conn: Connection, agent_id: str, fact: Fact, limit: int) -> list[Fact]:
    """The latest other values of a fact's subject and predicate that hold now."""
    query = _FACTS.filter_by(agent_id=agent_id, topic=_topic(fact.subject, fact.predicate))
    query = query.where(valid_at(now()), facts.c.id != fact.id).order_by(facts.c.ordinal.desc())
    return [load(Fact, row) for row in await conn.execute(query.limit(limit))]


async def page_of(conn: Connection, agent_id: str, as_of: datetime | None, page: Page) -> list[Fact]:
    """Lists the facts that held at `as_of` or, without it, all that ever held."""
    query = _FACTS.filter_by(agent_id=agent_id)
    return [
        load(Fact, row) for row in await fetch_page(conn, query.where(valid_at(as_of)) if as_of else query, facts, page)
    ]


async def search(
    conn: Connection, agent_id: str, text: str, as_of: datetime | None, limit: int, offset: int
) -> list[Fact]:
    """Those with the most of the text's terms first, and then the latest."""
    query = _FACTS.filter_by(agent_id=agent_id)
    if as_of:
        query = query.where(valid_at(as_of))
    if terms := [*terms_of(text)]:
        term, asked = func.unnest(facts.c.terms).column_valued("term"), literal(terms, ARRAY(Text))
        shared = select(func.count(term)).where(term.in_(terms)).correlate(facts).scalar_subquery()
        query = query.where(facts.c.terms.bool_op("&&")(asked)).order_by(shared.desc())
    rows = await conn.execute(
        query.order_by(facts.c.valid_from.desc(), facts.c.ordinal.desc()).limit(limit).offset(offset)
    )
    return [load(Fact, row) for row in rows]


async def predicates(conn: Connection, agent_id: str, limit: int) -> dict[str, str]:
    """The commonest predicates of the latest facts, each with the id of one that has it."""
    latest = (
        select(facts.c.predicate, facts.c.id)
        .filter_by(agent_id=agent_id)
        .order_by(facts.c.ordinal.desc())
        .limit(2_000)
        .subquery()
    )
    common = select(latest.c.predicate, func.min(latest.c.id)).group_by(latest.c.predicate)
    rows = await conn.execute(common.order_by(func.count().desc(), latest.c.predicate).limit(limit))
    return {name: fact_id for name, fact_id in rows}  # noqa: C416


async def changed_since(conn: Connection, agent_id: str, version: int, limit: int) -> list[Fact]:
    query = _FACTS.where(facts.c.agent_id == agent_id, facts.c.version > version).order_by(facts.c.version.desc())
    return [load(Fact, row) for row in await conn.execute(query.limit(limit))]


async def next_change(conn: Connection, agent_id: str) -> datetime | None:
    """When a fact is next due to begin or end."""
    moments = [func.min(moment).filter(moment > now()) for moment in (facts.c.valid_from, facts.c.valid_to)]
    moment: datetime | None = await conn.scalar(select(func.least(*moments)).where(facts.c.agent_id == agent_id))
    return moment


async def learned_from(conn: Connection, agent_id: str, message_ids: Sequence[str]) -> list[str]:
    return list(
        await conn.scalars(select(facts.c.id).where(facts.c.agent_id == agent_id, facts.c.message_id.in_(message_ids)))
    )


def triple(statement: Statement) -> str:
    return to_json_text([statement.subject, statement.predicate, statement.object])


def line(fact: Fact, timezone: str) -> str:
    start, end = (
        moment and f"{moment.astimezone(ZoneInfo(timezone)):%Y-%m-%d}" for moment in (fact.valid_from, fact.valid_to)
    )
    return f"{triple(fact)} from {start}" + (f" until {end}" if end else "")
