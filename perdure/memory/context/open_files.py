"""Which files an agent has open, and the section of its prompt that shows them."""

from collections.abc import Sequence

from sqlalchemy import delete, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.agents import Agent
from perdure.domain.errors import Invalid
from perdure.domain.memory.files import File, FileStatus, OpenFile
from perdure.domain.memory.passages import Archive, ArchiveKind
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory import archives, files
from perdure.memory.context import markup
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import agent_archives, open_files

LISTED = 100
_TAG_TOKENS = 40


async def of_agent(conn: Connection, agent: Agent) -> list[OpenFile]:
    """The most recently opened first. A folder that has been detached shows none."""
    attached = select(agent_archives.c.archive_id).filter_by(agent_id=agent.id)
    query = (
        select(*columns(open_files, OpenFile))
        .join(schema.files)
        .where(open_files.c.agent_id == agent.id, schema.files.c.folder_id.in_(attached))
    )
    return [load(OpenFile, row) for row in await conn.execute(query.order_by(open_files.c.opened_at.desc()))]


async def open_file(conn: Connection, agent: Agent, file: File, view: OpenFile) -> list[str]:
    """Returns the names of the files that were closed to make room."""
    if file.status not in (FileStatus.EMBEDDING, FileStatus.COMPLETED):
        raise Invalid(f"{file.name} cannot be opened. {file.error or 'It is still being read.'}")
    if view.first_line > file.lines:
        raise Invalid(f"{file.name} has only {file.lines} lines.")
    row = insert(open_files).values(agent_id=agent.id, **dict(view))
    await conn.execute(row.on_conflict_do_update(index_elements=["agent_id", "file_id"], set_=dict(view)))
    return await close(conn, agent, [each.file_id for each in (await of_agent(conn, agent))[agent.max_open_files :]])


async def close(conn: Connection, agent: Agent, file_ids: Sequence[str] | None = None) -> list[str]:
    """Those files, or all. Returns their names."""
    closing = delete(open_files).filter_by(agent_id=agent.id)
    closing = closing if file_ids is None else closing.where(open_files.c.file_id.in_(file_ids))
    closed = await files.with_ids(conn, await conn.scalars(closing.returning(open_files.c.file_id)))
    await conn.execute(update(agent_archives).filter_by(agent_id=agent.id).values(version=agent_archives.c.version + 1))
    return sorted(file.name for file in closed.values())


async def visible_lines(conn: Connection, agent: Agent, view: OpenFile) -> list[str]:
    found = await files.lines(conn, view.file_id, view.first_line, view.last_line, agent.open_file_chars)
    return [f"{number}: {line}" for number, line in enumerate(found, view.first_line)]


async def section(conn: Connection, agent: Agent, budget: int) -> str:
    folders = await archives.of_agent(conn, agent, ArchiveKind.FOLDER)
    shown = [await _listing(conn, folder, budget // 4 // len(folders)) for folder in folders]
    views = (await of_agent(conn, agent))[: agent.max_open_files]
    known = await files.with_ids(conn, [view.file_id for view in views])
    budget -= sum(map(tokens.count, shown))
    for left, view in zip(range(len(views), 0, -1), views, strict=True):
        if file := known.get(view.file_id):
            shown.append(_view(file, view, await visible_lines(conn, agent, view), budget // left))
            budget -= tokens.count(shown[-1])
    return "\n".join(["<files>", *shown, "</files>"])


async def _listing(conn: Connection, folder: Archive, budget: int) -> str:
    every = [to_json_text(f.name) + f", {f.lines} lines" for f in await files.readable(conn, [folder.id], LISTED + 1)]
    about = tokens.head("\n".join(filter(None, [folder.description, folder.instructions])), budget // 2)
    names = tokens.whole_lines(every[:LISTED], budget - tokens.count(about) - _TAG_TOKENS)
    more = ["There are more files. Search finds them too."] if len(names) < len(every) else []
    return markup.element("folder", "\n".join(filter(None, [about, *names, *more])), name=folder.name)


def _view(file: File, view: OpenFile, numbered: list[str], budget: int) -> str:
    fitting = tokens.whole_lines(numbered, budget - _TAG_TOKENS) or [tokens.head(numbered[0], budget - _TAG_TOKENS)]
    span = f"{view.first_line}-{view.first_line + len(fitting) - 1} of {file.lines}"
    return markup.element("open_file", "\n".join(fitting), name=file.name, lines=span)
