"""Sets up the log, and keeps users' text out of it."""

import logging
import sys
import traceback
from pathlib import Path
from typing import Literal

import structlog
from structlog.typing import EventDict, Processor

log: structlog.stdlib.BoundLogger = structlog.get_logger()
_PACKAGE = str(Path(__file__).parent)


def configure_logging(level: str, style: Literal["json", "text"]) -> None:
    """Sets the log's level and format. Libraries' records get the same form as ours."""
    stamp: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    render: Processor = (
        structlog.processors.JSONRenderer()
        if style == "json"
        else structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty())
    )
    handler, formatter = logging.StreamHandler(), structlog.stdlib.ProcessorFormatter
    handler.setFormatter(
        formatter(
            foreign_pre_chain=[*stamp, structlog.stdlib.add_logger_name, _without_messages],
            processors=[formatter.remove_processors_meta, render],
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # Temporal logs every failed attempt with a traceback; we log the cause once, where it happens.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    # The MCP client quotes URLs and messages. Its failures reach whoever called the tool.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    # Uvicorn repeats an error that we have logged, with its message.
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.exc_info is None)
    structlog.configure(
        processors=[*stamp, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def log_defect(event: str, error: BaseException, **context: object) -> None:
    log.error(event, **_origin(error), **context)


def _origin(error: BaseException) -> dict[str, str]:
    """Where an error arose, without its message, which may quote a conversation."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames[:-1] if frame.filename.startswith(_PACKAGE)]
    return {"error": type(error).__name__, "stack": "".join(traceback.format_list(ours + frames[-1:]))}


def _without_messages(_logger: object, _method: str, event: EventDict) -> EventDict:
    _, error, _ = event.pop("exc_info", (None, None, None))
    if event["logger"] == "asyncio":  # Its further lines quote the error.
        event["event"] = event["event"].partition("\n")[0]
    return {**event, **_origin(error)} if error else event
