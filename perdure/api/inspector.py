"""Serves the inspector's pages. They hold no data, so they need no key.

They are plain modules on a vendored Preact, with no build step. They never parse markup, and poll through `useLive`.
"""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_PAGES = Path(__file__).with_name("static")
# Nothing inline and nothing from elsewhere, so that not even a defect of ours could make text into a script.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {"content-security-policy": _POLICY, "cache-control": "no-cache"}


class _Pages(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


def install(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def inspector() -> Response:
        return FileResponse(_PAGES / "index.html", headers=_HEADERS)

    app.mount("/inspector", _Pages(directory=_PAGES))
