"""What other services import. It is light: each name loads only what it needs, and never a server's libraries."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.starter.client import AsyncPerdure, Perdure
    from perdure.starter.in_workflow import answer_approval, ask_agent, pause_agent, resume_agent
    from perdure.starter.plugin import PerdurePlugin
    from perdure.starter.tools import Pending, ToolContext, WorkerTools, tool
    from perdure.starter.types import (
        Agent,
        Block,
        Event,
        Fact,
        File,
        Found,
        PerdureError,
        Recalled,
        RecalledItem,
        Remembered,
        Reply,
        Retried,
        ReturnedFile,
        TalkKey,
        Template,
        Usage,
        WaitingCall,
    )

__all__ = [
    "Agent",
    "AsyncPerdure",
    "Block",
    "Event",
    "Fact",
    "File",
    "Found",
    "Pending",
    "Perdure",
    "PerdureError",
    "PerdurePlugin",
    "Recalled",
    "RecalledItem",
    "Remembered",
    "Reply",
    "Retried",
    "ReturnedFile",
    "TalkKey",
    "Template",
    "ToolContext",
    "Usage",
    "WaitingCall",
    "WorkerTools",
    "answer_approval",
    "ask_agent",
    "pause_agent",
    "resume_agent",
    "tool",
]

_MODULES = {
    **dict.fromkeys(["answer_approval", "ask_agent", "pause_agent", "resume_agent"], "in_workflow"),
    **dict.fromkeys(["AsyncPerdure", "Perdure"], "client"),
    **dict.fromkeys(["Pending", "ToolContext", "WorkerTools", "tool"], "tools"),
    "PerdurePlugin": "plugin",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'types')}"), name)
