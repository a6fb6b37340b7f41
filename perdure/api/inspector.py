"""Serves the inspector's pages. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_PAGES = Path(__file__).with_name("static")
# Nothing inline and nothing from elsewhere, so that not even a defect of ours could make text into a script.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def install(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def inspector() -> Response:
        return FileResponse(
            _PAGES / "index.html", headers={"content-security-policy": _POLICY, "cache-control": "no-cache"}
        )

    app.mount("/inspector", StaticFiles(directory=_PAGES))
