"""Skills: folders with a SKILL.md, in the Agent Skills format."""

import re
from datetime import datetime

from pydantic import Field

from perdure.domain.base import Record, now
from perdure.domain.ids import new_id

SKILL_FILE = "SKILL.md"
SKILL_OPEN, SKILL_WRITE = "skill_open", "skill_write"
SKILL_NAME = re.compile(r"(?=.{1,64}\Z)[a-z0-9]+(-[a-z0-9]+)*")
MAX_SKILLS = 1_000  # Of one agent.
MAX_FILES = 500
MAX_BYTES = 10 * 2**20  # Of one skill's files together.
MAX_DESCRIPTION_CHARS = 4_096  # The specification has 1,024, which published skills go past.


class SkillFiles(Record):
    """A skill's content, by path."""

    files: dict[str, str]
    binary_files: dict[str, str] = Field(default_factory=dict)  # In base64.

    @property
    def paths(self) -> list[str]:
        return sorted([*self.files, *self.binary_files])


class Skill(Record):
    """A skill, less its files."""

    id: str = Field(default_factory=lambda: new_id("skill"))
    name: str
    description: str
    version: int = 1
    created_with: str | None = None  # The agent that it was made for. Only that one can write it.
    created_at: datetime = Field(default_factory=now)


class SkillRevision(Record):
    """Who made one version of a skill, and when."""

    version: int
    author: str
    step_id: str | None = None
    created_at: datetime = Field(default_factory=now)
