"""Runs a model's code inside the sandbox. Its source is sent there as that of a tool, so it imports nothing of ours."""

import ast
import os
import sys
import traceback
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

WORKING_FOLDER = Path("/tmp/work")
SCRATCH = WORKING_FOLDER / "scratch"
SCRATCH_BYTES = 10 * 2**20  # Written by one call. With more, its result would be too large to come back.


def run(code: str, files: dict[str, bytes]) -> dict[str, Any]:
    """Returns the value of the code's last expression or its error, and the files that it made or changed."""
    WORKING_FOLDER.mkdir()
    os.chdir(WORKING_FOLDER)
    sys.path.insert(0, str(WORKING_FOLDER))
    _put_python_on_the_path()
    SCRATCH.mkdir()
    for name, data in files.items():
        with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):  # A newer file has taken its place.
            (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            path.chmod(0o755)  # A skill's script may be run by its name.
    value = error = None
    try:
        value = _evaluated(code)
    except SystemExit as ended:
        error = f"It exited with {ended.code}." if ended.code else None
    except BaseException as raised:  # noqa: BLE001
        frames = [each for each in traceback.extract_tb(raised.__traceback__) if each.filename != "<tool>"]
        error = "".join([*traceback.format_list(frames[-5:]), *traceback.format_exception_only(raised)])
    return {"value": value, "error": error, "files": [*_new_files(files)], "scratch": _scratch(files)}


def _put_python_on_the_path() -> None:
    """So that a script which the code starts gets the same interpreter and libraries."""
    (programs := WORKING_FOLDER.with_name("bin")).mkdir()
    for name in ("python", "python3"):
        (programs / name).symlink_to(sys.executable)
    os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = ":".join(filter(None, sys.path))


def _evaluated(code: str) -> str | None:
    module, names = ast.parse(code, "<code>"), {"__name__": "__main__"}
    last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, "<code>", "exec", dont_inherit=True), names)
    value = eval(compile(ast.Expression(last.value), "<code>", "eval"), names) if isinstance(last, ast.Expr) else None
    return None if value is None else repr(value)


def _new_files(given: dict[str, bytes]) -> list[dict[str, Any]]:
    found = []
    for path in sorted(WORKING_FOLDER.rglob("*")):
        name = path.relative_to(WORKING_FOLDER).as_posix()
        if path.is_file() and not name.startswith((".", "skills/", "scratch/")) and "__pycache__" not in name:
            found.append({"type": "file", "name": name, "data": path.read_bytes()})
    return [each for each in found if each["data"] and each["data"] != given.get(str(each["name"]))]


def _scratch(given: dict[str, bytes]) -> dict[str, str | None] | str:
    """Each file, with its data if that has changed."""
    found: dict[str, str | None] = {}
    room = SCRATCH_BYTES
    for path in SCRATCH.rglob("*"):
        name = path.relative_to(WORKING_FOLDER).as_posix()
        if not path.is_file():
            continue
        if path.stat().st_size == len(given.get(name, b"")) and path.read_bytes() == given.get(name):
            found[name] = None
        elif (room := room - path.stat().st_size) < 0:
            return "too much"
        else:
            found[name] = b64encode(path.read_bytes()).decode()
    return found
