"""The tool with which a model has its other tools called from code."""

from pydantic import Field

from perdure.domain.tools.tools import RUN_SCRIPT, ToolKind
from perdure.tools.builtin.base import Builtin


class RunScript(Builtin):
    """Run a short Python script that calls your other tools as plain functions, with keyword arguments. Use it for many
    calls, or to sift long results. Each call gives the tool's result, or raises RuntimeError. You see only the value of
    the script's last line, and nothing that it prints. It can import json, re, math and datetime, and has no files,
    network or async.
    """

    name = RUN_SCRIPT
    kind = ToolKind.SCRIPT
    code: str = Field(pattern=r"\S", max_length=100_000)
