"""The tools that come with a folder."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence

import regex
from pydantic import BaseModel, ConfigDict, Field

from perdure.domain.agents import Agent
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.memory.files import File, OpenFile
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.text import as_typed
from perdure.llm import tokens
from perdure.memory import archives, files
from perdure.memory.context import open_files
from perdure.memory.search import queries
from perdure.store.db.database import Connection
from perdure.store.runs import conversations
from perdure.tools.builtin.base import Edit, EditScope, Lookup, LookupScope
from perdure.tools.builtin.result_pages import NOTE_TOKENS, Count, Offset, after_earlier_pages, page, query_of
from perdure.tools.results import Result

GREP_SECONDS = 20
GREP_MATCHES = 20
_LINE_CHARS = 400
_PART_OF_PATTERN = regex.compile(r"\[(?:\\.|[^\]\\])*+\]|\\[\x00-\x7f]|\\?(?<letter>\X)")  # A class stays as it is.


async def _find(conn: Connection, agent: Agent, name: str) -> File:
    """Finds a file by its name or, where folders share one, by `folder/name`."""
    found = {}
    for folder in await archives.of_agent(conn, agent, ArchiveKind.FOLDER):
        if file := await files.named(conn, folder.id, name) or await files.named(
            conn, folder.id, name.removeprefix(f"{folder.name}/")
        ):
            found[f"{folder.name}/{file.name}"] = file
    if len(found) > 1:
        raise Invalid(f"Several files are named {name}. Ask for one of: {', '.join(found)}.")
    if not found:
        raise NotFound(f"No file is named {name}. Use a name from <files> or from a search.")
    return next(iter(found.values()))


class FileRequest(BaseModel):
    """One file to open, and which of its lines."""

    model_config = ConfigDict(extra="forbid")

    file_name: str
    offset: Offset | None = Field(None, description="Lines to skip.")
    length: int | None = Field(None, ge=1, le=10**8, description="Lines to show.")


class OpenFiles(Edit):
    """Show files in the <files> section of your prompt. Opening one again moves to other lines of it."""

    name = "open_files"
    file_requests: list[FileRequest]
    close_all_others: bool = False

    async def apply(self, scope: EditScope) -> str:
        conn, agent = scope.conn, scope.agent
        if len(self.file_requests) > agent.max_open_files:
            raise Invalid(f"You can have {agent.max_open_files} files open at once.")
        closed, opened = await open_files.close(conn, agent) if self.close_all_others else [], []
        for request in self.file_requests:
            file, skipped = await _find(conn, agent, request.file_name), request.offset or 0
            view = OpenFile(
                file_id=file.id, first_line=skipped + 1, last_line=request.length and skipped + request.length
            )
            closed += await open_files.open_file(conn, agent, file, view)
            opened.append(file.name)
        if scope.conversation:
            await conversations.change(conn, scope.conversation, snapshot_id=None)  # So that the next step shows them.
        said = {
            "Now shown in <files>, as far as there is room": opened,
            "Closed": [name for name in closed if name not in opened],
        }
        return "\n".join(f"{what}: {', '.join(names)}" for what, names in said.items() if names) or "Nothing changed."


class GrepFiles(Lookup):
    """Find the lines in your files that match a regular expression, whatever their case."""

    name = "grep_files"
    pattern: str = Field(min_length=1, max_length=1_000)
    include: str = Field(
        "", max_length=1_000, description="A regular expression for the names of the files to look in."
    )
    context_lines: int = Field(1, ge=0, le=20)
    offset: Offset = Field(0, description="Matches to skip.")

    async def find(self, scope: LookupScope) -> str:
        matches, notes = list[str](), list[str]()
        try:
            async for match in self._matches(scope, time.monotonic() + GREP_SECONDS):
                matches.append(match)
                if len(matches) > self.offset + GREP_MATCHES:
                    break
        except regex.error as error:
            raise Invalid(f"That is not a regular expression: {error}.") from None
        except TimeoutError:
            notes.append(f"The search was stopped after {GREP_SECONDS} seconds. Narrow it, or simplify the pattern.")
        wanted = matches[self.offset : self.offset + GREP_MATCHES]
        shown = tokens.whole_lines(wanted, scope.result_tokens - NOTE_TOKENS) or wanted[:1]
        if len(matches) > self.offset + len(shown):
            notes.append(f"More matches: offset={self.offset + len(shown)}.")
        return "\n--\n".join([*shown, *notes]) or "Nothing was found."

    async def _matches(self, scope: LookupScope, deadline: float) -> AsyncIterator[str]:
        pattern, include = (_Pattern(each) for each in (self.pattern, self.include))
        async with scope.database.connection() as conn:
            every = await files.readable(conn, await archives.ids_of_agent(conn, scope.agent, ArchiveKind.FOLDER))
        for index, _ in await asyncio.to_thread(_hits, include, [file.name for file in every], deadline):
            file, line = every[index], 1
            while line <= file.lines:
                async with scope.database.connection() as conn:
                    if not (some := await files.pages(conn, file.id, line)):
                        break
                lines = [each for _, on_page in some for each in on_page]
                for at, column in await asyncio.to_thread(_hits, pattern, lines, deadline):
                    around = range(max(at - self.context_lines, 0), min(at + self.context_lines + 1, len(lines)))
                    starts = {at: max(column - _LINE_CHARS // 2, 0)}
                    yield "\n".join(
                        f"{file.name}:{line + n}{':' if n == at else '-'} {lines[n][starts.get(n, 0) :][:_LINE_CHARS]}"
                        for n in around
                    )
                line += len(lines)


class _Pattern:
    """Finds what is written as the pattern has it, and what only looks the same."""

    def __init__(self, pattern: str) -> None:
        # Counted repeats are unrolled when a pattern is compiled, which no timeout covers.
        if math.prod(max(int(count), 1) for count in regex.findall(r"\{(\d+)", pattern)) > 100_000:
            raise Invalid("The pattern's counted repeats are too large.")
        self._exact = regex.compile(pattern, regex.IGNORECASE)
        self._typed = regex.compile(_PART_OF_PATTERN.sub(_part_as_typed, pattern), regex.IGNORECASE)

    def search(self, line: str, deadline: float) -> "regex.Match[str] | None":
        def in_time(pattern: "regex.Pattern[str]", text: str) -> "regex.Match[str] | None":
            return pattern.search(text, timeout=max(deadline - time.monotonic(), 1e-6), concurrent=True)

        found, typed = in_time(self._exact, line), as_typed(line)
        if found or (typed == line and self._typed.pattern == self._exact.pattern):
            return found
        return in_time(self._typed, typed)


def _part_as_typed(part: "regex.Match[str]") -> str:
    """A full-width bracket becomes a plain one, and must then still stand for itself."""
    letter = part["letter"]
    return part[0] if not letter or letter.isascii() else regex.escape(as_typed(letter))


def _hits(pattern: _Pattern, lines: Sequence[str], deadline: float) -> list[tuple[int, int]]:
    found = ((number, pattern.search(line, deadline)) for number, line in enumerate(lines))
    return [(number, match.start()) for number, match in found if match]


class SemanticSearchFiles(Lookup):
    """Search your files by words and meaning."""

    name = "semantic_search_files"
    query: str
    limit: Count = 5
    offset: Offset = Field(0, description="Results to skip.")

    async def find(self, scope: LookupScope) -> Result:
        query = await after_earlier_pages(scope, self, query_of(scope, self.query, self.limit, self.offset))
        async with scope.database.connection() as conn:
            folder_ids = await archives.ids_of_agent(conn, scope.agent, ArchiveKind.FOLDER)
        found = await queries.find_passages(scope.indexer, folder_ids, query)
        async with scope.database.connection() as conn:
            known = await files.with_ids(conn, [passage.file_id for passage, _ in found.scored])
        hits = [
            (p.id, {"file": known[p.file_id].name, **(p.metadata or {}), "line": p.line, "text": p.text})
            for p, _ in found.scored
            if p.file_id in known
        ]
        return page(hits, query, scope.result_tokens, words_only=found.words_only)


FILE_TOOLS = [OpenFiles.name, GrepFiles.name, SemanticSearchFiles.name]
