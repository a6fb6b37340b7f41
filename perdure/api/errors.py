"""Error bodies as Letta's clients expect them, or OpenAI's on its routes."""

import re
from uuid import uuid4

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from perdure.domain.base import Json
from perdure.domain.errors import Conflict, Forbidden, NotFound, OverLimit, Refusal, TooLate, describe_violations
from perdure.domain.runs.approvals import ApprovalPending
from perdure.domain.runs.runs import Failure
from perdure.logs import log_defect
from perdure.store.db.database import is_transient

_OPENAI_PATHS = re.compile(r"(/v1)?/(chat/completions|responses.*|embeddings|files|models/(?!embedding).+)")
_FAILURE_STATUS = {
    "llm_bad_request": 400,
    "llm_authentication": 400,  # Not 401: it is the server's key that is wrong, not the caller's.
    "context_window_exceeded": 400,
    "llm_insufficient_credits": 402,
    "llm_rate_limit": 429,
    "token_limit": 429,
    "budget": 429,
    "no_price": 400,
    "blocked": 400,
}


class RunFailed(Exception):
    """The run that a caller waited for has failed."""

    def __init__(self, run_id: str, failure: Failure) -> None:
        self.run_id = run_id
        self.failure = failure


def install(app: FastAPI) -> None:
    """Handles the errors of requests that reach no route. `routing` handles the others'."""
    app.add_exception_handler(HTTPException, answer)


async def answer(request: Request, error: Exception) -> JSONResponse:
    status, body = _described(request, error)
    if _OPENAI_PATHS.fullmatch(request.url.path) and (detail := body.get("detail")):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        described = detail if isinstance(detail, dict) else {"message": detail}
        # OpenAI's clients know no 422 or 409, and some send the request again for minutes.
        status, body = 400 if status in (409, 422) else status, {"error": {"type": kind, "code": None, **described}}
    # `letta-client` re-sends after 409, 429 and 5xx unless it is told not to.
    return JSONResponse(body, status, headers={"x-should-retry": "true" if status == 503 else "false"})


def _described(request: Request, error: Exception) -> tuple[int, Json]:
    match error:
        case ApprovalPending():
            return (
                409,
                {"detail": {"code": "PENDING_APPROVAL", "message": str(error), "pending_request_id": error.message_id}},
            )
        case OverLimit():
            return 429, {"detail": str(error)}
        case Forbidden():
            return 403, {"detail": str(error)}
        case TooLate():
            return 410, {"detail": str(error)}
        case Refusal():
            status = 404 if isinstance(error, NotFound) else 409 if isinstance(error, Conflict) else 400
            return status, {"detail": str(error)}
        case RunFailed(failure=failure):
            described = {
                "type": failure.type,
                "message": failure.message,
                "detail": failure.message,
                "run_id": error.run_id,
            }
            return (_FAILURE_STATUS.get(failure.type, 500), {"error": described})
        case RequestValidationError():
            return _invalid(describe_violations(error.errors()))
        case HTTPException(status_code=400, __cause__=Exception() as cause):  # FastAPI's, for a body's `key:`.
            if isinstance(cause, Refusal) or is_transient(cause):
                return _described(request, cause)
            return 400, {"detail": error.detail}
        case HTTPException(status_code=422):
            return _invalid(error.detail)
        case HTTPException(status_code=404 | 405):
            return error.status_code, {"detail": f"Perdure does not serve {request.method} {request.url.path}."}
        case ClientDisconnect():
            return 400, {"detail": "The request ended before its body did."}
        case HTTPException():
            return error.status_code, {"detail": error.detail}
    if is_transient(error):
        return 503, {"detail": "The database is not available. Try again."}
    log_defect("a request failed", error, method=request.method, path=request.url.path)
    return 500, {"detail": "Perdure failed. The server's log says where."}


def _invalid(detail: str) -> tuple[int, Json]:
    return 422, {"trace_id": uuid4().hex, "detail": detail}
