import logging
import sys
import traceback
from pathlib import Path

import structlog

log: structlog.stdlib.BoundLogger = structlog.get_logger()
_PACKAGE = str(Path(__file__).parent)


def configure_logging(level: str) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s [%(levelname)s] %(name)s: %(message)s")
    # Temporal logs every failed attempt with a traceback; we log the cause once, where it happens.
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)
    # The MCP client quotes URLs and messages. Its failures reach whoever called the tool.
    logging.getLogger("mcp").setLevel(logging.CRITICAL)
    # Uvicorn repeats an error that we have logged, with its message.
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.exc_info is None)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty()),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )


def log_defect(event: str, error: BaseException, **context: object) -> None:
    """Logs where an unexpected error arose, without its message, which may quote a conversation."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames[:-1] if frame.filename.startswith(_PACKAGE)]
    log.error(event, error=type(error).__name__, stack="".join(traceback.format_list(ours + frames[-1:])), **context)
