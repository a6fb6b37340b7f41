"""What other services import. It is light: it loads no database driver, web framework or model SDK."""

from perdure.starter.tools import ToolContext, WorkerTools, tool

__all__ = ["ToolContext", "WorkerTools", "tool"]
