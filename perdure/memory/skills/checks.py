"""Checks a skill's files, and reads them from a zip. Every refusal names the file that causes it."""

import re
import zipfile
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import BinaryIO

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from perdure.domain.errors import Invalid
from perdure.domain.memory.skills import MAX_BYTES, MAX_DESCRIPTION_CHARS, MAX_FILES, SKILL_FILE, SKILL_NAME, SkillFiles
from perdure.domain.text import clean_text
from perdure.memory.file_reader.text import decoded

_FRONT_MATTER = re.compile(r"\A\ufeff?\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_CUT_BY_A_COMMENT = re.compile(r"^description: +[^\s\"'|>].* #\S", re.MULTILINE)
_PLAIN_TEXT = re.compile(r"^(description:\s+|(?!name:)[\w-]+: +)(\w.*(?:\n\s*\n +\S.*|\n +\S.*)*)", re.MULTILINE)
_FRONT_MATTER_CHARS = 20_000
_MAX_PATH_BYTES = 255
_LITTER = re.compile(r"(^|/)(\.[^./]|__MACOSX/|__pycache__/|Thumbs\.db$)")


def described(content: SkillFiles, wanted_name: str | None = None) -> tuple[str, str]:
    """A skill's name and description. Raises Invalid if anything about it is wrong."""
    _check_paths(content.paths)
    if (size := sum(map(len, as_bytes(content).values()))) > MAX_BYTES:
        raise Invalid(f"The skill's files take {size:,} bytes, and the limit is {MAX_BYTES:,}.")
    if SKILL_FILE not in content.files:
        near = ", ".join([path for path in content.paths if path.lower().endswith(SKILL_FILE.lower())][:5])
        cause = f"A skill needs a {SKILL_FILE} at its top."
        if near:
            cause += f" It has {near}. Send one skill at a time, with that file as text and in those capitals."
        raise Invalid(cause)
    fields = _front_matter(content.files[SKILL_FILE])
    name, description = fields.get("name"), fields.get("description")
    name = "-".join(name.lower().split()) if isinstance(name, str) else ""
    if not SKILL_NAME.fullmatch(name):
        raise Invalid(f"{SKILL_FILE}: `name` must be up to 64 letters and digits, with single hyphens between.")
    if wanted_name not in (None, name):
        raise Invalid(f"{SKILL_FILE}: `name` is {name}, and the skill is to be named {wanted_name}.")
    if not (isinstance(description, str) and 0 < len(description.strip()) <= MAX_DESCRIPTION_CHARS):
        raise Invalid(f"{SKILL_FILE}: `description` must be a text of 1 to {MAX_DESCRIPTION_CHARS:,} characters.")
    return name, " ".join(clean_text(description).split())


def _front_matter(text: str) -> Mapping[str, object]:
    start = "\n".join(text[:_FRONT_MATTER_CHARS].replace("\xa0", " ").splitlines())
    if not (found := _FRONT_MATTER.match(start)):
        raise Invalid(f"{SKILL_FILE} must start with its `name` and `description` in YAML, between two lines of ---.")
    if _CUT_BY_A_COMMENT.search(found[1]):
        raise Invalid(f"{SKILL_FILE}: YAML would end the `description` at its #. Put the text in quotes.")
    quoted = _PLAIN_TEXT.sub(_in_quotes, found[1])
    try:
        fields = YAML(typ="base", pure=True).load("\n" + quoted)  # With its lines numbered as the file's.
    except (YAMLError, RecursionError) as error:
        raise Invalid(f"{SKILL_FILE} is not valid YAML. A text that starts with a sign needs quotes. {error}") from None
    return fields if isinstance(fields, dict) else {}


def _in_quotes(field: re.Match[str]) -> str:
    """Other agents take a `: ` in a text, where YAML does not."""
    name, text = field.groups()
    if not re.search(r":(\s|$)", text):
        return field[0]
    escaped = text.rstrip().replace("'", "''")
    return f"{name}'{escaped}'"


def _check_paths(paths: list[str]) -> None:
    if len(paths) > MAX_FILES:
        raise Invalid(f"The skill has {len(paths)} files, and the limit is {MAX_FILES}.")
    folders = {str(parent) for path in paths for parent in PurePosixPath(path).parents}
    for number, path in enumerate(paths):
        if {"", ".", ".."} & {*path.split("/")} or re.search(r"[\\\x00-\x1f]|^[A-Za-z]:", path):
            raise Invalid(
                f"The path {path[:300]!r} leaves the skill's folder, or is not plain. Write it as scripts/run.py."
            )
        if len(path.encode()) > _MAX_PATH_BYTES:
            raise Invalid(f"The path {path[:300]!r} is longer than {_MAX_PATH_BYTES} bytes.")
        if path in folders or (number and path == paths[number - 1]):
            raise Invalid(f"The path {path!r} names two things.")


def as_bytes(content: SkillFiles) -> dict[str, bytes]:
    found = {path: text.encode() for path, text in content.files.items()}
    for path, data in content.binary_files.items():
        try:
            found[path] = b64decode(data, validate=True)
        except ValueError:
            raise Invalid(f"The binary file {path} is not in base64.") from None
    return found


def is_litter(path: str) -> bool:
    """Whether it is hidden, or something that an operating system or Python has left there."""
    return bool(_LITTER.search(path))


def from_markdown(file: BinaryIO) -> SkillFiles:
    return _sorted_by_kind({SKILL_FILE: file.read(MAX_BYTES + 1)})


def from_zip(file: BinaryIO) -> SkillFiles:
    """Reads a zip of a skill's files, or of its folder."""
    try:
        with zipfile.ZipFile(file) as archive:
            named = {each.filename.replace("\\", "/"): each for each in archive.infolist()}
            wanted = {path: each for path, each in named.items() if not path.endswith("/") and not is_litter(path)}
            _check_paths(sorted(wanted))
            if (size := sum(each.file_size for each in wanted.values())) > MAX_BYTES:
                raise Invalid(f"The zip unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}.")
            # Never more than it has declared, whatever it holds.
            contents = {path: archive.open(each).read(each.file_size) for path, each in wanted.items()}
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError, ValueError) as error:
        raise Invalid(f"That is not a zip that can be read: {error}") from None
    tops = {path.partition("/")[0] + "/" for path in contents}
    top = tops.pop() if len(tops) == 1 else ""
    return _sorted_by_kind({path.removeprefix(top): data for path, data in contents.items()})


def _sorted_by_kind(contents: Mapping[str, bytes]) -> SkillFiles:
    """What is not text in UTF-8 is kept as it is, for scripts to read."""
    texts = {
        path: text
        for path, data in contents.items()
        if (text := clean_text(data.decode(errors="replace"))).encode() == data
    }
    if SKILL_FILE in contents and SKILL_FILE not in texts:
        texts[SKILL_FILE] = clean_text(decoded(contents[SKILL_FILE]))
    return SkillFiles(
        files=texts, binary_files={p: b64encode(data).decode() for p, data in contents.items() if p not in texts}
    )
