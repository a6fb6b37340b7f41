"""The tool that runs a model's own code."""

import asyncio
from base64 import b64decode
from dataclasses import replace
from itertools import count
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import Base64Bytes, Field, TypeAdapter

from perdure.domain.errors import BadArguments
from perdure.domain.runs.messages import Image, Message
from perdure.domain.tools.tools import RUN_CODE
from perdure.memory.skills import checks
from perdure.memory.skills import store as skills
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, messages, scratch
from perdure.tools.builtin.base import Lookup, LookupScope
from perdure.tools.results import Result

GIVEN_BYTES = 50 * 2**20  # Of messages' files, and as much again of skills' and of scratch/.
_ScratchPath = Annotated[str, Field(pattern=rf"^{scratch.FOLDER}(/[^/]+)+$", max_length=500)]
_SCRATCH: TypeAdapter[dict[str, bytes | None]] = TypeAdapter(
    Annotated[dict[_ScratchPath, Base64Bytes | None], Field(max_length=1_000)]
)
_SCRATCH_LOST = "Its changes to scratch/ were not kept. That holds 1,000 files and 50 MB, and one call can write 10 MB."
_MESSAGES_WITH_FILES = 20
_NAME_CHARS = 60  # So that it fits a file system in any script.


class RunCode(Lookup):
    """Run Python, and get what it prints and the value of its last line. Each call starts afresh, with no network.
    Files from the conversation are in its working folder, and files that it writes there are sent to the user.
    Those under scratch/ are not sent, and stay for your next calls in this turn.
    """

    name = RUN_CODE
    parallel = False  # One call may read what the last has left.
    code: str = Field(max_length=1_000_000)
    language: str = Field("python", description="Only python.")

    async def find(self, scope: LookupScope) -> Result:
        if self.language.strip().lower() not in ("python", "python3", "py"):
            raise BadArguments(f"run_code runs only python, not {self.language[:50]}. Its subprocess can run a shell.")
        async with scope.database.connection() as conn:
            shown = await _latest_with_files(conn, scope.conversation_id or scope.agent.id)
            given = await self._skill_files(conn, scope) | await scratch.of_run(conn, scope.run_id)
        result = await scope.run_python(self.code, await asyncio.to_thread(_files_of, shown) | given)
        outcome = result.value if result.ok else {"error": result.text}
        said = [result.stdout.rstrip(), result.stderr.rstrip(), outcome.get("value"), outcome.get("error")]
        text = "\n".join(filter(None, map(str, filter(None, said)))) or "It ran, and printed nothing."
        ran = replace(result, value=text, unmasked=None, ok=not outcome.get("error"), stdout="", stderr="")
        return _with_scratch(ran, outcome.get("scratch"), given)

    async def _skill_files(self, conn: Connection, scope: LookupScope) -> dict[str, bytes]:
        """Those of the skills that the code names or, if it names only their folder, of all."""
        found: dict[str, bytes] = {}
        held = await skills.of_agent(conn, scope.agent)
        for skill in [each for each in held if each.name in self.code] or held * ("skills" in self.code):
            if sum(map(len, found.values())) < GIVEN_BYTES:
                content = checks.as_bytes(await skills.files_of(conn, skill))
                found |= {f"skills/{skill.name}/{path}": data for path, data in content.items()}
        return found


def _with_scratch(result: Result, reported: Any, given: dict[str, bytes]) -> Result:
    """`reported` has each file under scratch/, with its data if that has changed. The code may have written it."""
    if reported is None:
        return result
    try:
        files = _SCRATCH.validate_python(reported)
        if any(".." in path.split("/") for path in files):
            raise ValueError
    except ValueError:
        return replace(result, note=_SCRATCH_LOST)
    if sum(len(given.get(path, b"") if data is None else data) for path, data in files.items()) > GIVEN_BYTES:
        return replace(result, note=_SCRATCH_LOST)
    written = {path: data for path, data in files.items() if data is not None}
    removed = [path for path in given if path.startswith(f"{scratch.FOLDER}/") and path not in files]
    return replace(result, scratch=scratch.Changes(written=written, removed=removed) if written or removed else None)


async def _latest_with_files(conn: Connection, conversation_id: str) -> list[Message]:
    """Newest first, from the window. A delegated task also has those of the conversation that it came from."""
    conversation = await conversations.get(conn, conversation_id)
    found = await messages.latest_with_files(conn, conversation, _MESSAGES_WITH_FILES, GIVEN_BYTES)
    if conversation.side and conversation.side.parent_id:
        found += await _latest_with_files(conn, conversation.side.parent_id)
    return found


def _files_of(newest_first: list[Message]) -> dict[str, bytes]:
    """Of two messages' files with one name, the newer. The latest images are image-1.png and so on."""
    found: dict[str, bytes] = {}
    images = [inline for m in newest_first for part in m.parts if isinstance(part, Image) and (inline := part.inline())]
    named = [pair for message in newest_first for pair in _by_path(message).items()]
    named += [(f"image-{number}.{kind.partition('/')[2]}", data) for number, (kind, data) in enumerate(images, 1)]
    for name, data in named:
        if sum(map(len, found.values())) < GIVEN_BYTES:
            found.setdefault(name, b64decode(data))
    return found


def _by_path(message: Message) -> dict[str, str]:
    """A message's files, by paths that stay in the working folder. A second a.txt is a-2.txt."""
    found: dict[str, str] = {}
    for file, data in zip(message.files, message.file_data or (), strict=False):
        parts = [part for part in file.name.replace("\\", "/").split("/") if part not in ("", ".", "..")] or ["file"]
        path = PurePosixPath(
            *(part if len(part.encode()) <= _NAME_CHARS * 4 else part[-_NAME_CHARS:] for part in parts)
        )
        path = "files" / path if path.parts[0] in ("skills", scratch.FOLDER) else path
        names = (str(path.with_stem(f"{path.stem}-{number}") if number > 1 else path) for number in count(1))
        found[next(name for name in names if name not in found)] = data
    return found
