"""Client tools for `perdure chat --local-tools`. The file tools stay inside the current folder."""

import os
import re
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field, ValidationError

from perdure.domain.base import Json
from perdure.domain.errors import Invalid, describe_violations
from perdure.domain.tools.tools import RETURN_CHARS, clipped

COMMAND_SECONDS = 120
MAX_LINES = 500
MAX_FILE_BYTES = 10 * 2**20
_SKIPPED = {".git", ".venv", "node_modules", "__pycache__"}


class LocalTool(BaseModel, ABC):
    """A client tool that works in the user's current folder."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, folder: Path) -> str: ...


def _inside(folder: Path, path: str | Path) -> Path:
    if not (resolved := (folder / path).resolve()).is_relative_to(folder):
        raise Invalid(f"{path} is outside the folder.")
    return resolved


def _read(file: Path) -> str:
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise Invalid(f"{file.name} is not a file of at most {MAX_FILE_BYTES // 2**20} MB.")
    return file.read_bytes().decode()


def _files(start: Path) -> Iterator[Path]:
    if start.is_file():
        yield start
    for parent, folders, names in os.walk(start):
        folders[:] = sorted(set(folders) - _SKIPPED)
        yield from (Path(parent, name) for name in sorted(names))


def _some(lines: Iterator[str]) -> str:
    shown = list(islice(lines, MAX_LINES + 1))
    if len(shown) > MAX_LINES:
        shown[-1] = f"[Stopped after {MAX_LINES} lines.]"
    return "\n".join(shown) or "Nothing."


class ListFiles(LocalTool):
    """List the files under a path in the user's folder."""

    name = "list_local_files"
    path: str = "."

    def run(self, folder: Path) -> str:
        return _some(str(file.relative_to(folder)) for file in _files(_inside(folder, self.path)))


class ReadFile(LocalTool):
    """Read a text file in the user's folder, with line numbers."""

    name = "read_local_file"
    path: str
    first_line: int = Field(1, ge=1)

    def run(self, folder: Path) -> str:
        numbered = enumerate(_read(_inside(folder, self.path)).splitlines(), 1)
        return _some(f"{number}: {line}" for number, line in islice(numbered, self.first_line - 1, None))


class SearchFiles(LocalTool):
    """Find the lines that match a regular expression, in the files under a path in the user's folder."""

    name = "search_local_files"
    pattern: str
    path: str = "."

    def run(self, folder: Path) -> str:
        return _some(self._matches(folder, re.compile(self.pattern), _inside(folder, self.path)))

    def _matches(self, folder: Path, pattern: re.Pattern[str], start: Path) -> Iterator[str]:
        for file in _files(start):
            with suppress(Invalid, OSError, UnicodeDecodeError):
                for number, line in enumerate(_read(_inside(folder, file)).splitlines(), 1):
                    if pattern.search(line):
                        yield f"{file.relative_to(folder)}:{number}: {line[:300]}"


class EditFile(LocalTool):
    """Replace text that occurs once in a file in the user's folder. With an empty old_text, create the file."""

    name = "edit_local_file"
    path: str
    old_text: str = ""
    new_text: str

    def run(self, folder: Path) -> str:
        file = _inside(folder, self.path)
        if not self.old_text:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("xb") as new:
                new.write(self.new_text.encode())
            return f"Created {self.path}."
        text = _read(file)
        # The model was shown lines without their endings, and the file should keep its own.
        old, new_text = (
            part.replace("\n", "\r\n") if "\r\n" in text else part for part in (self.old_text, self.new_text)
        )
        if (found := text.count(old)) != 1:
            raise Invalid(f"old_text occurs {found} times in {self.path}, not once.")
        file.write_bytes(text.replace(old, new_text).encode())
        return f"Edited {self.path}."


class RunCommand(LocalTool):
    """Run a shell command in the user's folder, and get its output."""

    name = "run_local_command"
    command: str

    def run(self, folder: Path) -> str:
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                self.command,
                shell=True,
                cwd=folder,
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            try:
                ending = f"Exit code {process.wait(COMMAND_SECONDS)}."
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(process.pid, signal.SIGKILL)
                ending = f"Stopped by the user, or after {COMMAND_SECONDS} seconds (code {process.wait()})."
            output.seek(0)
            return f"{ending}\n{output.read(RETURN_CHARS * 4).decode(errors='replace')}"


_ALL: tuple[type[LocalTool], ...] = (ListFiles, ReadFile, SearchFiles, EditFile, RunCommand)
TOOLS = {tool.name: tool for tool in _ALL}
SCHEMAS = [
    {"name": name, "description": tool.__doc__, "parameters": tool.model_json_schema()} for name, tool in TOOLS.items()
]


def run(name: str, arguments: Json, folder: Path) -> tuple[bool, str]:
    try:
        return True, clipped(TOOLS[name].model_validate(arguments).run(folder.resolve()), RETURN_CHARS - 100)
    except ValidationError as error:
        return False, describe_violations(error.errors())
    except UnicodeDecodeError:
        return False, "That file is not UTF-8 text."
    except (Invalid, OSError, re.error) as error:
        return False, str(error)
